"""Holds a running cell still for a moment, so that another thread can copy its tensors.

A tensor that is read during an update arrives half old and half new, and MPS aborts the process if
two threads use it at once. Python's pending calls run on the main thread between two operations, so
one that waits there pauses the cell. It first lets an update of the weights come to its end.
"""

import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from torch import is_grad_enabled

from nbdist.compat.torch_dynamo import uncompiled

PATIENCE = 30.0
"""Seconds to wait for a moment at which the cell can pause."""
LONGEST = 10.0
"""Seconds for which a cell waits for the user's own code, which may need a lock that it holds."""

_BRIEF = 1.0
"""Seconds. A call that takes longer is a wait, and a longer no_grad block updates no weights."""
_POLL = 0.01
_NOT_WITHIN = (
    os.path.join("torch", "optim", "optimizer.py"),  # which wraps every optimizer's step
    os.path.join("nbdist", "group", "transport"),  # where a pause would stop the links too
)


class Pause:
    """The public members are for the thread that has asked for it."""

    def __init__(self) -> None:
        self._began, self._longest = time.monotonic(), LONGEST
        self._reached, self._over = threading.Event(), threading.Event()

    @property
    def reached(self) -> bool:
        """Whether the cell has paused. Until then it is in one long call, such as a sleep."""
        return self._reached.is_set()

    def keep(self) -> bool:
        """Lift the limit of LONGEST. Returns False if the cell has gone on, or never stopped."""
        self._longest = math.inf
        return not self._over.is_set()

    def _await_cell(self, in_a_long_call: bool) -> None:
        while not self.reached:
            unanswered = _main_thread.ask(self)
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            if in_a_long_call and unanswered > _BRIEF and not _within_update(frame):
                return
            if time.monotonic() > self._began + PATIENCE:
                self._over.set()
                return
            self._reached.wait(_POLL)

    # On the main thread.

    @uncompiled  # within a compiled model, torch.compile would try to compile this too
    def _offer(self, frame: FrameType | None) -> None:
        """Pause now, or else follow the cell's calls, since its next operation may be no better."""
        if not self._try(frame) and sys.getprofile() is None:
            sys.setprofile(self._follow)

    @uncompiled
    def _follow(self, frame: FrameType, event: str, _: object) -> None:
        if self._try(frame.f_back if event == "return" else frame):
            sys.setprofile(None)

    def _try(self, frame: FrameType | None) -> bool:
        """Returns whether nothing more is asked of this thread."""
        if self.reached or self._over.is_set():
            return True
        by_hand = not is_grad_enabled() and time.monotonic() < self._began + _BRIEF
        if by_hand or _within_update(frame):
            return False
        paused = time.monotonic()
        try:
            self._reached.set()
            while not self._over.wait(_POLL) and time.monotonic() < paused + self._longest:
                pass
        finally:
            self._over.set()
        return True


@contextmanager
def paused(*, or_in_a_long_call: bool) -> Iterator[Pause]:
    """On a thread beside a cell. With the flag, a cell that is in one long call counts as still."""
    with _one_at_a_time:
        pause = Pause()
        try:
            pause._await_cell(or_in_a_long_call)
            yield pause
        finally:
            pause._over.set()


class _MainThread:
    """Has the main thread call `__bool__`, which unlike a ctypes callback can raise Ctrl+C."""

    def __init__(self) -> None:
        self._offer: Callable[[FrameType | None], None] = lambda frame: None
        self._asked: float | None = None

    def ask(self, pause: Pause) -> float:
        """Returns the seconds for which the main thread has run no Python."""
        self._offer, now = pause._offer, time.monotonic()
        if (asked := self._asked) is not None:
            return now - asked
        self._asked, python = now, ctypes.pythonapi
        if python.Py_AddPendingCall(python.PyObject_IsTrue, ctypes.py_object(self)):
            self._asked = None  # the queue is full
        return 0.0

    def __bool__(self) -> bool:
        self._asked = None
        self._offer(sys._getframe())
        return False


_main_thread, _one_at_a_time = _MainThread(), threading.Lock()


def _within_update(frame: FrameType | None) -> bool:
    while frame and not any(part in frame.f_code.co_filename for part in _NOT_WITHIN):
        frame = frame.f_back
    return frame is not None
