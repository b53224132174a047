"""A view's place under its cell. It can be redrawn later and from any thread.

Whatever is shown here is in the notebook's file as it is on screen, survives the HTML export, and
says so if it is unfinished. After a reload of the page, `missed_views` shows it again.
"""

import contextvars
import math
import threading
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

from IPython.core.getipython import get_ipython

from nbdist.system.interruptible import deferred_interrupt
from nbdist.views.display.export import exportable, pictures_output
from nbdist.views.display.pages import pages_of
from nbdist.views.markup import clock_time, page
from nbdist.views.outputs import WIDGET_MIME

AUTOSAVE = 120.0
"""JupyterLab's default, in seconds. For this long, the file may still hold an unfinished view."""

_BRIEF = 1.0
"""A view that is finished within this many seconds is never seen to say that it is unfinished."""


class Display(NamedTuple):
    data: dict[str, Any]
    metadata: Any = None


# An output cannot be taken back, so one that is no longer needed is emptied. base.css hides it.
_BLANK = Display({"text/plain": "", "text/html": '<span class="nbd-blank"></span>'})


class Slot:
    """Make it while its cell runs. In a terminal, where nothing can be redrawn, it prints.

    A slot sends only what has changed, so the stop button waits for the end of each drawing. One
    that was cut short would count as shown, and its output would be lost.
    """

    def __init__(self) -> None:
        self.shell = cast(Any, get_ipython())
        self.redraws = hasattr(self.shell, "kernel")
        request = self.shell.get_parent() if self.redraws else {}
        cell_id = request.get("metadata", {}).get("cellId")
        self.in_editor = cell_id is not None
        """Whether JupyterLab, Notebook 7 or the like runs the cell, and not nbclient.

        An editor saves no widget state. On reopening it shows "model not found" for an output
        that names a widget, even if HTML is there too. So a final view must name none.
        """
        self.widget_apart = self.in_editor and not str(cell_id).startswith("vscode")
        """Whether a live widget has an output of its own. While it works, it hides the HTML.

        The HTML can then be renewed without disturbing the widget. The hiding relies on how
        JupyterLab lays out its outputs, which VS Code does not share.
        """
        self._id = uuid.uuid4().hex
        self.subject: object = self._id
        """What it shows, if another slot may show the same. Set it before showing anything."""
        self.title = f"A view of cell {running_cell_number(self.shell)}" if self.in_editor else ""
        """What `missed_views` calls it. A view with no title is not shown again."""
        self.saved_by = math.inf
        self.size = 0
        self._lock = threading.RLock()
        self._born = time.monotonic()
        self._content: tuple[object, ...] = ()
        self._shown: list[Display] = []
        self._move_to_running_cell()

    def show(self, text: str, html: str, model_id: str | None = None) -> None:
        """Show a view that is unfinished. `model_id` is a widget that shows it more closely."""
        with deferred_interrupt(), self._lock:
            if not self._is_new(text, html, model_id):
                return
            apart = model_id if self.widget_apart else None
            if self.in_editor:
                text, html = self._marked_unfinished(text, html, bool(apart))
            data = {"text/plain": text, "text/html": exportable(html).html}
            displays = [Display(data | _widget_view(None if apart else model_id))]
            if apart:
                displays.append(Display({"text/plain": ""} | _widget_view(apart)))
            self.saved_by = math.inf
            self._publish(displays)

    def show_final(
        self,
        text: str,
        html: str,
        model_id: str | None = None,
        *,
        widget: bool = True,
        more: Sequence[str | Display] = (),
    ) -> None:
        """Show a final view, as a `widget` too where the widget's state is saved with it.

        `more` are further outputs: HTML that continues the view, or anything that Jupyter shows.
        """
        with deferred_interrupt(), self._lock:
            if not self._is_new(text, html, model_id, widget, more):
                return
            views = {part: exportable(part) for part in (html, *more) if isinstance(part, str)}
            if widget and not (model_id or self.in_editor):
                model_id = self._widget(views[html].html)
            data = {"text/plain": text, "text/html": views[html].html} | _widget_view(model_id)
            displays = [
                Display({"text/html": views[part].html}) if isinstance(part, str) else part
                for part in more
            ]
            if pictures := pictures_output(list(views.values())):
                displays.append(Display(pictures))
            slow = self._shown and time.monotonic() - self._born > _BRIEF
            self.saved_by = time.time() + AUTOSAVE * bool(slow)
            self._publish([Display(data), *displays])

    def repeat(self) -> None:
        """Send it again, for a front end that may have missed the last change."""
        with deferred_interrupt(), self._lock:
            data = self._shown[0].data
            if WIDGET_MIME in data:
                data = data | _widget_view(self._widget(data["text/html"]))
            self._send(0, Display(data), update=True)

    def show_again(self) -> None:
        """Move to the running cell. Later changes are shown there."""
        print(f"{self.title}, from before this page was loaded:")
        with deferred_interrupt(), self._lock:
            displays, self._shown = [each for each in self._shown if each is not _BLANK], []
            self._move_to_running_cell()
            self.saved_by = max(self.saved_by, time.time())
            self._publish(displays)

    def _move_to_running_cell(self) -> None:
        self.page = pages_of(self.shell).current if self.in_editor else ""
        self._context = contextvars.copy_context()
        # %%capture swaps the publisher for the length of a cell. Plain Python has no shell.
        self._publisher: Any = self.shell.display_pub if self.shell else None

    def _is_new(self, text: str, *rest: object) -> bool:
        """Whether there is anything to draw. A terminal's printing is done here."""
        before, self._content = self._content, (text, *rest)
        if not self.redraws and before[:1] != (text,):
            print(text, flush=True)
        return self.redraws and before != self._content

    def _marked_unfinished(self, text: str, html: str, has_widget: bool) -> tuple[str, str]:
        words = (
            f"Still running at {clock_time(time.time(), date=True)}. "
            "After a reload of the page, %dist_wait shows the rest."
        )
        early = " nbd-early" * (time.monotonic() - self._born < _BRIEF)
        copy = f" nbd-copy nbd-copy-{self._id}" * has_widget
        note = page(f'<div class="nbd-muted nbd-unfinished{early}{copy}">{words}</div>')
        if has_widget:
            # A widget whose kernel has ended stays on the page, and would say "running" for ever.
            output, live = ".jp-OutputArea-child", f".{self.widget_class}"
            dead = ".jupyter-widgets-disconnected"
            note += (
                f"<style>{output}:has(.nbd-copy-{self._id}):has(~{output} {live}:not({dead})),"
                f"{output}:has({live}{dead})"
                "{display:none}</style>"
            )
        return f"{text}\n{words}", html + note

    @property
    def widget_class(self) -> str:
        """The CSS class that a live widget must have."""
        return f"nbd-live-{self._id}"

    def _publish(self, displays: Sequence[Display]) -> None:
        first, shown = not self._shown, self._shown
        for index, display in enumerate([*displays, *[_BLANK] * (len(shown) - len(displays))]):
            if index == len(shown):
                shown.append(display)
                self._send(index, display, update=False)
            elif display != shown[index]:
                old, new = (each.data.get(WIDGET_MIME) for each in (shown[index], display))
                if self.in_editor and old and new and old != new:
                    # JupyterLab would reuse the renderer, and hide it when the old widget closes.
                    self._send(index, _BLANK, update=True)
                shown[index] = display
                self._send(index, display, update=True)
        values = (value for display in shown for value in display.data.values())
        self.size = sum(len(value) for value in values if isinstance(value, str))
        if self.in_editor and self.title:
            pages_of(self.shell).remember(self, first)

    def _send(self, index: int, display: Display, *, update: bool) -> None:
        # nbclient listens only to the cell that runs now, and the display id leads it to the right
        # output. In VS Code the latest request may be a hidden one, whose messages it drops.
        own = self.in_editor or not update
        context = self._context.copy() if own else contextvars.copy_context()
        transient = {"display_id": f"{self._id}-{index}"}
        context.run(self._publisher.publish, *display, transient=transient, update=update)

    def _widget(self, html: str) -> str:
        """Announce an HTML widget that never changes, so the kernel need keep nothing of it."""
        model_id = uuid.uuid4().hex
        kernel = self.shell.kernel
        state = {**model("HTML"), "value": html}
        kernel.session.send(
            kernel.iopub_socket,
            "comm_open",
            {
                "comm_id": model_id,
                "target_name": "jupyter.widget",
                "data": {"state": state, "buffer_paths": []},
            },
            metadata={"version": "2.1.0"},
            parent=self.shell.get_parent(),
        )
        return model_id


def missed_views(but: Collection[object] = ()) -> list[Callable[[], None]]:
    """For each view that an earlier load of the page may not have saved, what shows it again.

    `but` are the subjects to leave out.
    """
    here = Slot()
    missed = pages_of(here.shell).missed(but) if here.in_editor else []
    return [view.show_again for view in reversed(missed)]


def running_cell_number(shell: Any) -> int:
    """The number that the front end shows beside the cell that is running."""
    number = getattr(shell.displayhook.exec_result, "execution_count", None)
    return int(number or getattr(getattr(shell, "kernel", None), "execution_count", 0) or 1)


def _widget_view(model_id: str | None) -> dict[str, Any]:
    view = {"version_major": 2, "version_minor": 0, "model_id": model_id}
    return {WIDGET_MIME: view} if model_id else {}


def model(name: str) -> dict[str, str]:
    """The state that names one of ipywidgets 8's own front-end classes."""
    module, version = ("output", "1.0.0") if name == "Output" else ("controls", "2.0.0")
    return {
        f"_{part}_{key}": value
        for part in ("model", "view")
        for key, value in (
            ("name", name + part.title()),
            ("module", f"@jupyter-widgets/{module}"),
            ("module_version", version),
        )
    }
