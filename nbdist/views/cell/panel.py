"""The results panel: a widget while its cell runs, then static HTML that needs no kernel."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import comm

from nbdist.coordinator.snapshots import CellResult, Output
from nbdist.system.interruptible import deferred_interrupt
from nbdist.views import outputs
from nbdist.views.cell import panes
from nbdist.views.cell.terminal import Ticker
from nbdist.views.cell.widgets import StandIn, WidgetStates
from nbdist.views.display.slot import Display, Slot
from nbdist.views.markup import page
from nbdist.views.trace.drawing import draw

if TYPE_CHECKING:
    from nbdist.views.cell.live import LiveView

QUICK = 0.25
"""For this many seconds a cell is drawn without a widget tree, which most cells never need."""

PANE_RATE = 100
"""How many panes are redrawn a second. Jupyter's server drops messages beyond 1,000 a second."""

COPY_INTERVAL = 0.9
"""Seconds between renewals of the HTML that is saved while a cell runs: about each heartbeat."""

COPY_RATE = 200_000
"""How many characters of that HTML are sent a second, at most."""

KEPT = 32
"""How many ended cells keep a widget, for a page that was reloaded while they ran."""

_NOT_SAVED = (
    '<div class="nbd-note">This page was loaded after the cell began, so it cannot save this '
    "result. %dist_wait shows a copy that is saved.</div>"
)

_kept: deque["LiveView"] = deque()


def subject(result: CellResult) -> object:
    """The same for all the panels of one cell. An earlier kernel's cell may have its number."""
    return result.number, result.code


class Panel:
    """Make it while its cell runs. `update` may then be called from any thread."""

    def __init__(self, widgets: WidgetStates | None = None) -> None:
        self._slot = Slot()
        self._widgets = widgets or WidgetStates()
        self._models: set[str] = set()
        """The ids of the ranks' widgets that it shows."""
        self._ticker = None if self._slot.redraws else Ticker()
        self._lock = threading.Lock()
        self._thread = threading.current_thread()
        self._born = time.monotonic()
        self._next_copy = self._next_draw = 0.0
        self._drawn = False
        self._last: CellResult | None = None
        self._trace = ("", "")
        self._redraw_due = False
        self._live: LiveView | None = None

    def update(self, result: CellResult) -> None:
        with deferred_interrupt(), self._lock:
            if self._last is not None:
                return
            self._slot.subject, self._slot.title = subject(result), f"Cell {result.number}"
            if self._ticker:
                self._ticker.update(self._still(result))
            elif result.done:
                self._end(result)
            else:
                self._progress(result)
            self._drawn, self._last = True, result if result.done else None

    def _progress(self, result: CellResult) -> None:
        age = time.monotonic() - self._born
        if not self._drawn or (age < QUICK and not self._live):
            self._slot.show(*_static(self._still(result)))
            return
        working = self._working(result)
        arranged = panes.arrange(working)
        if len(arranged) > panes.FEW and age < self._next_draw:
            return
        self._next_draw = age + len(arranged) / PANE_RATE
        root = self._tree().draw(working, arranged)
        if age < self._next_copy:
            return
        # The HTML beside the widget is what a save keeps, and all that some front ends show.
        text, html = _static(self._still(result))
        if self._slot.widget_apart:
            self._next_copy = age + max(COPY_INTERVAL, len(html) / COPY_RATE)
        elif self._slot.in_editor:  # it builds the widget's view anew each time
            self._next_copy = 2 * age
        self._slot.show(text, html, root)

    def _end(self, result: CellResult) -> None:
        slot = self._slot
        if result.traced:
            self._trace = draw(result)
        if slot.in_editor and any(outputs.widget_id(o) for r in result.ranks for o in r.outputs):
            self._widgets.follow(self._redraw_soon, self._models)
        html = self._show_final(result)
        if self._live and slot.in_editor:
            # The page that ran the cell has just dropped the widget, so only a later one sees this.
            self._live.collapse(html + page(_NOT_SAVED))
        if self._live:
            _kept.append(self._live)
            if len(_kept) > KEPT:
                _kept.popleft().close()
        if threading.current_thread() is not self._thread and not slot.in_editor:
            self._repeat_in_next_cell()

    def _show_final(self, result: CellResult) -> str:
        """Returns the whole result as HTML."""
        slot, drawing = self._slot, self._trace[1]
        text, html = _static(self._still(result), *self._trace)
        # Where the widgets' state is saved, bars stay widgets.
        working = self._working(result, bars=not slot.in_editor)
        if not any(outputs.needs_front_end(out) for r in working.ranks for out in r.outputs):
            # A widget would only repeat that the ranks are done.
            silent = result.ok and not (drawing or any(r.outputs for r in working.ranks))
            slot.show_final(text, html, widget=bool(self._live) or not silent)
        elif slot.in_editor:
            first, *more = self._stacked(working, drawing)
            assert isinstance(first, str)
            slot.show_final(text, first, more=more)
        else:
            slot.show_final(text, html, self._tree().draw(working, panes.arrange(working), drawing))
        return html

    def _stacked(self, result: CellResult, drawing: str) -> list[str | Display]:
        """The panes one below another, with each widget or script as an output of its own.

        Inside one widget they would take the whole result with them when the kernel ends.
        """
        arranged = panes.arrange(result)
        parts: list[str | Display] = []
        pending = ""
        for pane in arranged:
            head, body = panes.head_html(pane), ""
            for output in pane.first.outputs:
                if not outputs.needs_front_end(output):
                    body += outputs.as_html(output)
                    continue
                inside, data = head + panes.body_html(body), output["data"]
                pending += panes.frame(pane, inside) if inside else ""
                if stand_in := self._stand_in(output):
                    drawn = "".join(map(outputs.as_html, stand_in.outputs))
                    pending += f'<section class="nbd-stand-in">{drawn}</section>'
                    data = data | {"text/plain": ""}  # that was its state when it was displayed
                parts += [page(pending, "panel")] if pending else []
                parts.append(Display(data, output.get("metadata", {})))
                pending = head = body = ""
            if inside := head + panes.body_html(body) + panes.foot_html(pane):
                pending += panes.frame(pane, inside)
        pending += panes.verdict_html(result, arranged) + panes.notes_html(result) + drawing
        return [*parts, page(pending, "panel")] if pending else parts

    def _redraw_soon(self) -> None:
        """A widget has changed since the cell ended, as when a later cell moves its bar."""

        def redraw() -> None:
            with self._lock:
                self._redraw_due = False
                self._widgets.follow(self._redraw_soon, self._models)
                if self._last is not None:
                    self._show_final(self._last)

        if not self._redraw_due:
            self._redraw_due = True
            timer = threading.Timer(max(QUICK, self._slot.size / COPY_RATE), redraw)
            timer.daemon = True
            timer.start()

    def _repeat_in_next_cell(self) -> None:
        """nbclient misses what arrives between two cells, as a background cell's end may."""
        events = self._slot.shell.events

        def repeat() -> None:
            events.unregister("pre_execute", repeat)
            self._slot.repeat()

        events.register("pre_execute", repeat)

    def _tree(self) -> "LiveView":
        if self._live is None:
            from nbdist.views.cell.live import LiveView

            self._live = LiveView(self._slot.widget_class)
        return self._live

    def _still(self, result: CellResult) -> CellResult:
        """With each widget drawn as it is now."""
        return self._with_widgets(result, lambda stand_in: False)

    def _working(self, result: CellResult, bars: bool = True) -> CellResult:
        """With the widgets that still work as widgets, progress bars only if `bars`."""
        return self._with_widgets(result, lambda stand_in: bars or not stand_in.is_bar)

    def _with_widgets(self, result: CellResult, keep: Callable[[StandIn], bool]) -> CellResult:
        """Jupyter hides a widget when it closes, but shows an error if asked to draw it again."""
        comms = comm.get_comm_manager().comms

        def shown(output: Output) -> Iterable[Output]:
            if (model_id := outputs.widget_id(output)) is None:
                return [output]
            stand_in = self._stand_in(output)
            if model_id in comms and (stand_in is None or keep(stand_in)):
                return [output]
            return stand_in.outputs if stand_in else []

        ranks = (
            replace(rank, outputs=tuple(each for out in rank.outputs for each in shown(out)))
            for rank in result.ranks
        )
        return replace(result, ranks=tuple(ranks))

    def _stand_in(self, output: Output) -> StandIn | None:
        model_id = outputs.widget_id(output)
        return self._widgets.stand_in(model_id, self._models) if model_id else None


def _static(result: CellResult, trace_text: str = "", drawing: str = "") -> tuple[str, str]:
    arranged = panes.arrange(result)
    text = "\n\n".join(filter(None, [panes.as_text(result, arranged), trace_text]))
    return text, page(panes.as_html(result, arranged) + drawing, "panel")
