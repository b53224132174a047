"""Shows, waits for and stops the cells that run while the notebook is free."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from nbdist.client.cells.handle import Cell, OnInput
from nbdist.coordinator.snapshots import CellError, CellResult
from nbdist.system.interruptible import deferred_interrupt
from nbdist.wire.messages.machines import STUCK

Show = Callable[[CellResult], None]

INTERRUPT_WAIT = STUCK + 2
"""Seconds for which %dist_interrupt waits: long enough to hear that a rank is stuck."""

_MOST_ENDED = 16
"""Cells that have succeeded, and that the next %dist_wait will show."""


class _Followed(NamedTuple):
    thread: threading.Thread
    """Keeps the cell's first panel up to date."""
    title: str
    cell_id: str
    """The editor's id for the cell that started it."""


class Background:
    """`new_panel` makes a panel in the notebook's running cell."""

    def __init__(self, new_panel: Callable[[], Show]) -> None:
        self._new_panel = new_panel
        self._cells: dict[Cell, _Followed] = {}
        """The cells that have not been waited for."""
        self._last_wait: tuple[str, list[Callable[[], None]]] = "", []
        """The id of the cell that last showed results, and what shows each of them again."""

    def add(self, cell: Cell, title: str, cell_id: str = "") -> None:
        with deferred_interrupt():  # the cell runs already, and only here can it be stopped
            show = self._new_panel()
            show(cell.result)
            for old in [each for each in self._cells if each.result.ok][:-_MOST_ENDED]:
                del self._cells[old]
            self._cells[cell] = _Followed(_follow(cell, show), title, cell_id)

    def forget_runs_of(self, cell_id: str) -> None:
        """The cell has been run again, so how its ended runs went no longer counts."""
        for cell, followed in list(self._cells.items()):
            if cell_id and followed.cell_id == cell_id and cell.done:
                del self._cells[cell]

    def clear(self) -> None:
        self._cells.clear()

    def wait(self, on_input: OnInput, earlier: Sequence[CellResult], cell_id: str) -> bool:
        """Show each cell until it ends. Then raise one error for all those that failed.

        Below the first stand the cells of `earlier` kernels, and the views that a reload of the
        page has cut off. Returns whether there was anything to show.
        """
        from nbdist.views.cell.panel import subject
        from nbdist.views.display.slot import missed_views

        others: list[Callable[[], None]] = [
            partial(self.show_ended, f"Cell {result.number} of an earlier kernel", result)
            for result in reversed(earlier)
        ]
        others += missed_views(but=[subject(cell.result) for cell in self._cells])
        # To run a cell again clears its output, which may have been the only saved copy.
        if not (self._cells or others) and cell_id and cell_id == self._last_wait[0]:
            others = self._last_wait[1]
        if not (self._cells or others):
            return False
        self._last_wait = cell_id, (shown := list(others))
        errors = []
        for place, (cell, followed) in enumerate(self._cells.items()):
            show = self._new_panel()
            try:
                with deferred_interrupt():  # `others` are not offered a second time
                    print(f"{followed.title}:")
                    show(cell.result)
                    _call_each(others if place == 0 else ())
                cell.wait(on_update=show, on_input=on_input, harmless=True)
            except CellError as error:
                errors.append(error)
            except KeyboardInterrupt:
                _follow(cell, show)  # otherwise this panel would say "running" for ever
                print("Stopped waiting. The cells go on, until %dist_interrupt stops them.")
                raise
            shown.insert(place, partial(self.show_ended, followed.title, cell.result))
        with deferred_interrupt():
            _call_each(() if self._cells else others)
        while self._cells:
            self._cells.popitem()[1].thread.join()
        if errors:
            lines = [f"Cell {e.result.number} failed: {str(e).splitlines()[0]}" for e in errors]
            raise CellError("\n".join(line.rstrip(":") for line in lines), errors[0].result)
        return True

    def show_ended(self, title: str, result: CellResult) -> None:
        print(f"{title}:")
        self._new_panel()(result)

    def interrupt(self) -> bool:
        """Returns whether any was running."""
        running = [cell for cell in self._cells if not cell.done]
        for cell in reversed(running):  # the queued ones first, or they would start
            cell.interrupt()
        deadline = time.monotonic() + INTERRUPT_WAIT
        for cell in running:
            self._cells[cell].thread.join(max(deadline - time.monotonic(), 0))
            result = cell.result
            if result.done:
                del self._cells[cell]
            print(f"Cell {result.number} {'was interrupted' if result.done else 'still runs'}.")
            for rank in result.ranks if not result.done else ():
                if rank.state in ("running", "silent") and rank.detail:
                    print(rank.detail)
        return bool(running)


def _call_each(functions: Sequence[Callable[[], None]]) -> None:
    for function in functions:
        function()


def _follow(cell: Cell, show: Show) -> threading.Thread:
    def follow() -> None:
        for result in cell.updates():
            show(result)

    thread = threading.Thread(target=follow, name="nbdist-panel", daemon=True)
    thread.start()
    return thread
