"""Where Ctrl+C may land on a rank: inside the job that it was meant for, and nowhere else."""

import asyncio
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupts:
    def __init__(self) -> None:
        self.job: int | None = None
        """The job that an interrupt would land in now."""
        self._task: asyncio.Future[Any] | None = None

    def arm(self, job: int) -> None:
        signal.signal(signal.SIGINT, self._landed)  # each time, as a cell may have set its own
        self.job = job

    def interrupt(self, job: int) -> None:
        """From any thread. Unlike a signal from outside, this wakes a sleep on Windows too."""
        if job != self.job:
            return
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            signal.raise_signal(signal.SIGINT)

    @contextmanager
    def awaiting(self, task: "asyncio.Future[Any]") -> Iterator[None]:
        """While a cell with a top-level await runs as this task."""
        self._task = task
        try:
            yield
        finally:
            self._task = None

    def _landed(self, *_: object) -> None:
        if self.job is None:
            return
        task = self._task
        if task is None or asyncio.current_task(task.get_loop()) is task:
            raise KeyboardInterrupt
        task.get_loop().call_soon_threadsafe(task.cancel)  # raising would end the event loop
