"""The link loop, which runs the peer links and every pending operation, one step at a time.

It normally runs on its own thread. A caller that is about to block runs it for a few milliseconds
instead, which saves a small collective two switches between threads.
"""

import math
import queue
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Container
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

from nbdist.group.transport.mesh import Mesh
from nbdist.system.interruptible import deferred_interrupt

_DRIVE = 0.01
_PAUSE = 0.004

T = TypeVar("T")


class Awaited(Protocol):
    done: bool


def run_into_future(outcome: Future[T], task: Callable[[], T]) -> None:
    try:
        outcome.set_result(task())
    except Exception as error:
        outcome.set_exception(error)


class LinkLoop:
    def __init__(self, mesh: Mesh, failed: Callable[[Exception], None]) -> None:
        self._mesh, self._failed = mesh, failed
        self._lock = threading.Lock()
        self._posted = deque[Callable[[], object]]()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._selector = selectors.DefaultSelector()
        for descriptor in mesh.descriptors:
            self._selector.register(descriptor, selectors.EVENT_READ, False)
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ, True)
        self._end_pause = queue.SimpleQueue[None]()
        self._asleep = self._driving = self._driven = self._closed = False
        self._thread = threading.Thread(target=self._run, name="nbdist-links", daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        """Whether all that was posted has been started."""
        return not self._posted

    def post(self, task: Callable[[], object], *, wake_loop: bool = True) -> None:
        """Have `task` run in the loop, after those posted before it. Safe on any thread.

        Without `wake_loop`, it may be left some milliseconds for a caller of `drive` to pick up.
        """
        self._posted.append(task)
        if wake_loop or self._asleep:
            self._wake()

    def call(self, task: Callable[[], T]) -> T:
        """Post `task`, and wait for its result."""
        outcome = Future[T]()
        self.post(partial(run_into_future, outcome, task))
        return outcome.result()

    def drive(self, awaited: Awaited) -> None:
        """Run the links on this thread until `awaited` is done, but only for a moment."""
        self._driven = True
        with deferred_interrupt():  # in the middle of a step, it would leave a link in pieces
            if self._lock.acquire(timeout=_PAUSE):
                try:
                    self._driving = True
                    self._drive(awaited)
                finally:
                    self._driving = False
                    self._lock.release()
            if self._asleep or not awaited.done:
                self._driven = awaited.done
                self._wake()

    def close(self, timeout: float, gone: Container[int]) -> None:
        """End the links, once all was delivered or nothing has been for `timeout` seconds.

        `gone` holds the ranks not to wait for, and may grow meanwhile.
        """
        self._closed = True
        self._wake()
        self._thread.join()
        with self._lock:
            self._mesh.request_acks()
            least, deadline = math.inf, math.inf
            while (left := self._mesh.undelivered(gone)) and time.perf_counter() < deadline:
                if left < least:
                    least, deadline = left, time.perf_counter() + timeout
                if not self._step():
                    self._sleep(0.05)
            for resource in self._selector, self._wakeup_reader, self._wakeup_writer, self._mesh:
                resource.close()

    def _drive(self, awaited: Awaited) -> None:
        deadline = time.perf_counter() + _DRIVE
        while (
            not awaited.done and not self._closed and (left := deadline - time.perf_counter()) > 0
        ):
            if not self._step() and not awaited.done:
                self._sleep(left)

    def _run(self) -> None:
        while not self._closed:
            if self._driven:
                # While callers run the loop, watching the socket would only wake this thread
                # to compete with them.
                self._driven = False
                try:
                    self._end_pause.get(timeout=_PAUSE)
                except queue.Empty:
                    if self._driven:
                        continue
            with self._lock:
                self._clear_wakeup()
                while self._step() and not self._closed:
                    pass
                due = self._mesh.due
                self._asleep = not self._driven
            if self._asleep and not self._posted and not self._closed:
                self._selector.select(None if due is None else due - time.perf_counter())
            self._asleep = False

    def _step(self) -> bool:
        """Do one thing. False if there was nothing to do."""
        try:
            if self._posted:
                self._posted.popleft()()
                return True
            due = self._mesh.due
            if due is not None and (now := time.perf_counter()) >= due:
                self._mesh.tick(now)
            return self._mesh.receive()
        except Exception as error:
            self._failed(error)
            return True

    def _sleep(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if key.data:
                self._clear_wakeup()

    def _wake(self) -> None:
        paused = not (self._asleep or self._driving)
        if (paused or self._closed) and self._end_pause.empty():
            self._end_pause.put(None)
        with suppress(OSError):  # Full, so a wake-up is pending; or closed.
            self._wakeup_writer.send(b"\0")

    def _clear_wakeup(self) -> None:
        with suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)
