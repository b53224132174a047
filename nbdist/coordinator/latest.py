"""Hands the newest value from the coordinator's thread to threads that can be interrupted."""

import time
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

_SLICE = 0.1  # on Windows, a wait cannot be interrupted


class Latest(Generic[T]):
    """No lock is held in Python, so a KeyboardInterrupt at any point leaves it usable."""

    def __init__(self) -> None:
        self.value: T | None = None
        self._bells: set[SimpleQueue[None]] = set()

    def publish(self, value: T) -> None:
        self.value = value
        for bell in tuple(self._bells):
            bell.put(None)

    def newer(self, seen: T | None = None, timeout: float = float("inf")) -> T | None:
        """The first value that is not `seen`; or `seen`, after the timeout."""
        deadline = time.monotonic() + timeout
        bell: SimpleQueue[None] = SimpleQueue()
        self._bells.add(bell)
        try:
            while self.value is seen and (left := deadline - time.monotonic()) > 0:
                try:
                    bell.get(timeout=min(left, _SLICE))
                except Empty:
                    continue
            return self.value
        finally:
            self._bells.discard(bell)

    def next(self, seen: T | None = None) -> T:
        value = self.newer(seen)
        assert value is not None
        return value
