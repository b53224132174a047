"""Where Ctrl+C lands: in a wait, and not in the middle of a step that must be done whole.

On Windows it does not wake a lock, a queue or a socket, so waits are made in slices.
"""

import _signal  # type: ignore[import-not-found]  # signal's wrappers cost 10 µs a call.
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_SLICE = 0.05


def slices(timeout: float = math.inf) -> Iterator[float]:
    """Short timeouts to wait with, one after another, until `timeout` seconds have passed."""
    deadline = time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, _SLICE)


def take(queue: "SimpleQueue[T]", timeout: float = math.inf) -> T:
    """As `queue.get`, and so raises Empty when the time is up."""
    for seconds in slices(timeout):
        with suppress(Empty):
            return queue.get(timeout=seconds)
    raise Empty


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Hold back a Ctrl+C until the block has ended. The block must not wait for long."""
    on_main = threading.current_thread() is threading.main_thread()
    handler = _signal.getsignal(_signal.SIGINT) if on_main else None
    if not callable(handler):
        yield
        return
    held: list[tuple[object, ...]] = []
    _signal.signal(_signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if held:
            handler(*held[0])
