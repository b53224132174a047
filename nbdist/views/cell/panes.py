"""A cell's result, arranged in panes: which ranks share one, in what order, and what each says."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nbdist.coordinator.snapshots import CellResult, Output, RankResult
from nbdist.flags import spell_ranks
from nbdist.views import outputs
from nbdist.views.cell import repeats
from nbdist.views.markup import colour_class, duration, escape, plain, state_badge
from nbdist.wire.messages.jobs import TENSOR_MIME

FEW = 4
"""Up to this many ranks keep a pane each while they run, so that the layout holds still."""

_NAMES_SHOWN = 4

_WIDTHS = 22, 32, 44, 60, 80, 120
"""The columns of text for which panel.css has a width of pane."""


@dataclass(frozen=True)
class Pane:
    """Ranks that have exactly the same to show."""

    ranks: tuple[RankResult, ...]
    elastic: bool = False
    """Whether the cell goes on, or has succeeded, without the ranks that were lost."""

    @property
    def first(self) -> RankResult:
        return self.ranks[0]

    @property
    def at_fault(self) -> bool:
        return self.first.state == "failed" or (self.first.state == "lost" and not self.elastic)

    @property
    def classes(self) -> tuple[str, ...]:
        colour = colour_class(self.first.rank) if len(self.ranks) == 1 else "nbd-many"
        return ("nbd-pane", colour, *(["nbd-fault"] if self.at_fault else []))

    @property
    def name(self) -> str:
        return spell_ranks(rank.rank for rank in self.ranks)

    @property
    def where(self) -> str:
        machines = _some((rank.machine for rank in self.ranks), "machines")
        return f"{machines}, {_some((rank.device for rank in self.ranks), 'devices')}"

    @property
    def time(self) -> str:
        seconds = [rank.seconds for rank in self.ranks]
        least, most = duration(min(seconds)), duration(max(seconds))
        return "" if not max(seconds) else most if least == most else f"{least} to {most}"

    @property
    def remark(self) -> str:
        prompt = self.first.prompt
        return f"asks for input: {prompt.text}".strip() if prompt else self.first.detail

    @property
    def error(self) -> str:
        """The traceback, with its colours."""
        failure = self.first.failure
        if failure is None:
            return ""
        return "\n".join(failure.traceback) or f"{failure.name}: {failure.message}"


def arrange(result: CellResult) -> list[Pane]:
    """Ranks at fault first. Ranks share a pane only if nothing but their time and place differs."""
    merge = result.done or len(result.ranks) > FEW
    groups: list[list[RankResult]] = []
    # Outputs are dicts, so candidates are found by a hashable part and then compared in full.
    candidates: dict[object, list[list[RankResult]]] = {}
    warnings = repeats.Warnings()
    for rank in sorted(result.ranks, key=lambda rank: rank.rank):
        rank = repeats.rewrite_rank(rank, warnings.as_first_printed(rank.rank))
        texts = tuple(str(out.get("text") or _repr(out)) for out in rank.outputs)
        key = (rank.state, rank.detail, rank.failure, rank.prompt, texts) if merge else rank.rank
        alike = candidates.setdefault(key, [])
        group = next((g for g in alike if _shown(g[0]) == _shown(rank)), None)
        if group is None:
            group = []
            alike.append(group)
            groups.append(group)
        group.append(rank)
    elastic = result.elastic and (result.ok or not result.done)
    panes = [Pane(tuple(group), elastic) for group in groups]
    panes.sort(key=lambda pane: not pane.at_fault)
    return [_warned_once(pane, warnings) for pane in panes] if warnings.ranks else panes


def _warned_once(pane: Pane, warnings: repeats.Warnings) -> Pane:
    """A warning that is in several panes stays in that of its lowest rank, and names them all."""
    own = {rank.rank for rank in pane.ranks}

    def rewrite(warning: str, printed: str) -> str:
        ranks = warnings.ranks.get(warning, [])
        if own.issuperset(ranks):
            return printed
        return f"[{spell_ranks(ranks)}] {printed}" if ranks[0] in own else ""

    return Pane(tuple(repeats.rewrite_rank(rank, rewrite) for rank in pane.ranks), pane.elastic)


def as_text(result: CellResult, panes: Sequence[Pane]) -> str:
    blocks = [pane_text(pane) for pane in panes]
    # A rank's own error is the cause of whatever the group suffered, so it comes first.
    blocks.insert(sum(pane.at_fault for pane in panes), _verdict(result, panes))
    return plain("\n".join(filter(None, [*blocks, *_notes(result)])))


def pane_text(pane: Pane) -> str:
    head = f"[{pane.name}] {pane.where}: {pane.first.state}"
    lines = [f"{head} ({pane.time})" if pane.time else head]
    lines += map(outputs.as_text, pane.first.outputs)
    return "\n".join([*lines, *filter(None, [pane.error, _remark(pane)])])


def as_html(result: CellResult, panes: Sequence[Pane]) -> str:
    faults = "".join(pane_html(pane) for pane in panes if pane.at_fault)
    others = [pane for pane in panes if not pane.at_fault]
    grid = "".join(map(pane_html, others))
    return (
        f"{faults}{verdict_html(result, panes)}"
        + (f'<section class="{" ".join(grid_classes(others))}">{grid}</section>' if grid else "")
        + notes_html(result)
    )


def pane_html(pane: Pane) -> str:
    body = "".join(map(outputs.as_html, pane.first.outputs))
    return frame(pane, head_html(pane) + body_html(body) + foot_html(pane))


def frame(pane: Pane, inside: str) -> str:
    return f'<section class="{" ".join(pane.classes)}">{inside}</section>'


def head_html(pane: Pane) -> str:
    each = "\n".join(
        f"rank {rank.rank}: {rank.machine}, {rank.device}, {duration(rank.seconds)}"
        for rank in pane.ranks
    )
    return (
        f'<header title="{escape(each)}"><b>{pane.name}</b> '
        f'<span class="nbd-where">{escape(pane.where)}</span> '
        f"<span>{state_badge(pane.first.state)} <small>{pane.time}</small></span></header>"
    )


def body_html(inside: str) -> str:
    return f'<section class="nbd-body">{inside}</section>' if inside else ""


def foot_html(pane: Pane) -> str:
    error = outputs.preformatted(pane.error, "nbd-error") if pane.error else ""
    remark = _remark(pane)
    return error + (f'<div class="nbd-remark">{escape(remark)}</div>' if remark else "")


def verdict_html(result: CellResult, panes: Sequence[Pane]) -> str:
    verdict = _verdict(result, panes)
    return f'<pre class="nbd-verdict">{escape(verdict)}</pre>' if verdict else ""


def notes_html(result: CellResult) -> str:
    return "".join(f'<div class="nbd-note">{escape(note)}</div>' for note in _notes(result))


def grid_classes(panes: Sequence[Pane]) -> tuple[str, ...]:
    """Panes stand side by side as far as their widest output allows."""
    widest = max((_width(out) for pane in panes for out in pane.first.outputs), default=0)
    if any(pane.first.failure and pane.first.failure.traceback for pane in panes):
        widest = 80
    fit = next((columns for columns in _WIDTHS if widest <= columns), "all")
    return ("nbd-grid", f"nbd-fits-{fit}", *(["nbd-dense"] if len(panes) > 2 * FEW else []))


def _notes(result: CellResult) -> list[str]:
    """The cell's notes, without those that a rank's pane already shows."""
    details = {rank.detail for rank in result.ranks}
    return [note for note in result.notes if note not in details]


def _verdict(result: CellResult, panes: Sequence[Pane]) -> str:
    """The verdict, unless a traceback that comes before it has just said the same."""
    said = any(pane.at_fault and result.verdict in plain(pane.error) for pane in panes)
    return "" if said else result.verdict


def _remark(pane: Pane) -> str:
    return "" if pane.error and pane.remark in pane.error else pane.remark


def _width(output: Output) -> int:
    """About how many characters wide it is."""
    if outputs.is_picture(output):
        return 44
    if outputs.needs_front_end(output):
        return 60
    if TENSOR_MIME in output.get("data", ()):
        return min(44, max(map(len, outputs.as_text(output).split("\n"))) - 8)
    text = plain(output["text"][-4000:]) if "text" in output else outputs.as_text(output)
    return max(map(len, text.split("\n")))


def _repr(output: Output) -> object:
    return output.get("data", {}).get("text/plain")


def _shown(rank: RankResult) -> list[tuple[object, ...]]:
    """Its outputs, without the counters and ids that differ between kernels and are never drawn."""
    drawn = ("output_type", "name", "text", "data", "metadata")
    return [tuple(output.get(key) for key in drawn) for output in rank.outputs]


def _some(names: Iterable[str], plural: str) -> str:
    unique = list(dict.fromkeys(names))
    return " + ".join(unique) if len(unique) <= _NAMES_SHOWN else f"{len(unique)} {plural}"
