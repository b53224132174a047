"""Keeps the dashboards that are on screen current, by answering the browser when it asks.

The widget is never displayed, so a dashboard stays plain HTML that a saved notebook can show.
While no dashboard is in sight the browser asks nothing, and the kernel does nothing.
"""

import functools
import threading
from collections.abc import Callable

import anywidget
import traitlets

from nbdist.errors import NbdistError
from nbdist.views.markup import asset, escape


class _Watcher(anywidget.AnyWidget):
    _esm = asset("watcher.js")
    mark = traitlets.Unicode().tag(sync=True)
    draw: Callable[[], str]

    def asked(self, *_: object) -> None:
        # Sampling takes up to a second, for which no cell should wait.
        threading.Thread(target=self._answer, name="nbdist-dashboard", daemon=True).start()

    def _answer(self) -> None:
        try:
            self.send(self.draw())
        except NbdistError as error:
            self.send(escape(str(error)))


@functools.cache
def _watcher() -> _Watcher:
    watcher = _Watcher()
    watcher.mark = watcher.model_id
    watcher.on_msg(watcher.asked)
    return watcher


def watch(draw: Callable[[], str]) -> str:
    """Return the value of data-nbdist-watch under which an element is refilled from `draw`."""
    watcher = _watcher()
    watcher.draw = draw
    return watcher.mark
