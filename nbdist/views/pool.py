"""A pool's live view: progress by machine, and each task's arguments, result and output."""

from collections.abc import Iterable, Iterator
from operator import truediv

from nbdist.client.pool.status import PoolStatus, TaskRun
from nbdist.views import outputs
from nbdist.views.display.slot import Slot
from nbdist.views.markup import asset, columns, count, duration, escape, page, plain, text_bar

MOST_CHARACTERS = 300_000
"""Of the tasks' output that is drawn. The failures come first, and then the newest."""

_HEADINGS = "machine", "done", "failed", "retried", "a task takes", "now"
_MARKS = {"done": "✓", "failed": "✕", "retried": "↻", "running": "▶"}


def follow(slot: Slot, updates: Iterable[PoolStatus]) -> None:
    """Until the pool is closed. A terminal is told only when the pool has run out of tasks."""
    for status in updates:
        if not status.unfinished:
            slot.show_final(*draw(status), widget=False)
        elif slot.redraws:
            slot.show(*draw(status))


def draw(status: PoolStatus) -> tuple[str, str]:
    rows = [
        (
            m.name,
            *map(str, (m.done, m.failed, m.retried)),
            duration(m.seconds / m.done) if m.done else "",
            m.state,
        )
        for m in status.machines
    ]
    table = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in (("th", _HEADINGS), *(("td", row) for row in rows))
    )
    texts, parts = [_headline(status), columns([_HEADINGS, *rows])], []
    runs = [*reversed(status.failures), *status.running, *reversed(status.finished)]
    room, left_out = MOST_CHARACTERS, status.left_out
    for index, run in enumerate(runs):
        html = _row(run)
        if (room := room - len(html)) < 0:
            left_out += len(runs) - index
            break
        texts.append(plain("\n".join([f"{_title(run)}  ({_where(run)})", *_text(run)]).rstrip()))
        parts.append(html)
    if left_out:
        texts.append(
            f"{count(left_out, 'more task')} not shown. Each future's .ran has its output."
        )
        parts.append(f'<div class="nbd-muted">{escape(texts[-1])}</div>')
    script = f"(list => {{{asset('pool.js')}}})(document.currentScript.previousElementSibling)"
    body = (
        f'<div>{escape(texts[0])}</div><div class="nbd-machines-table"><table>{table}</table></div>'
        f'<div class="nbd-tasks" data-pool="{status.id}">{"".join(parts)}</div>'
        f"<script>{script}</script>"
    )
    return "\n".join(texts), page(body, "pool")


def _headline(status: PoolStatus) -> str:
    ended = status.done + status.failed + status.cancelled
    total, pool = ended + status.unfinished, "Closed pool" if status.closed else "Pool"
    if not total:
        return f"{pool}: no tasks" + " yet." * (not status.closed)
    running = len({run.number for run in status.running})
    others = {
        "failed": status.failed,
        "cancelled": status.cancelled,
        "running": running,
        "waiting": status.unfinished - running,
    }
    rest = "".join(f", {number:,} {word}" for word, number in others.items() if number > 0)
    left = f" About {duration(seconds)} left." if (seconds := _seconds_left(status)) >= 1 else ""
    done = f"{status.done:,} of {count(total, 'task')} done"
    return f"{pool}: {text_bar(ended / total)} {done}{rest}.{left}"


def _seconds_left(status: PoolStatus) -> float:
    """The time left if each busy rank keeps its machine's pace so far, or 0 if not known."""
    if not (status.done and status.running):
        return 0.0
    typical = sum(m.seconds for m in status.machines) / status.done
    paces = {m.name: m.seconds / m.done for m in status.machines if m.done}
    runs = [run.result for run in status.running if run.result]
    takes = [max(paces.get(run.machine, typical), 1e-6) for run in runs]
    rests = [max(pace - run.seconds, 0.0) for run, pace in zip(runs, takes, strict=True)]
    tasks = status.unfinished - len(runs) + sum(map(truediv, rests, takes))
    return max(tasks / sum(1 / pace for pace in takes), *rests)


def _title(run: TaskRun) -> str:
    outcome = {"done": f" → {run.outcome}", "running": ""}.get(run.state, f": {run.outcome}")
    return f"{_MARKS[run.state]} Task {run.number}: {run.call}{outcome}"


def _where(run: TaskRun) -> str:
    if (result := run.result) is None:
        return "on no rank"
    retried = ", retried" * (run.state == "retried")
    return f"rank {result.rank}, {result.machine}, {duration(result.seconds)}{retried}"


def _row(run: TaskRun) -> str:
    line = (
        f'<span class="nbd-state nbd-is-{run.state}">{escape(_title(run))}</span>'
        f" <small>{escape(_where(run))}</small>"
    )
    if not (inside := "".join(_html(run))):
        return f'<div class="nbd-task">{line}</div>'
    opened = " open" * (run.state == "running")
    key = f"{run.number}{'r' * (run.state == 'retried')}"
    return (
        f'<details data-task="{key}"{opened}><summary class="nbd-task">{line}</summary>'
        f"{inside}</details>"
    )


def _text(run: TaskRun) -> Iterator[str]:
    return map(outputs.as_text, run.result.outputs if run.result else ())


def _html(run: TaskRun) -> Iterator[str]:
    if run.result:
        yield from map(outputs.as_html, run.result.outputs)
        if failure := run.result.failure:
            yield outputs.preformatted("\n".join(failure.traceback) or failure.message)
