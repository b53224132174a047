"""A flow-controlled stream of byte strings between the notebook and a transfer on a rank."""

from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Protocol, TypeVar

from nbdist.errors import TransferError
from nbdist.system.interruptible import take
from nbdist.wire.messages.base import CHUNK, SMALL, Bytes
from nbdist.wire.transport.spool import Spool
from nbdist.wire.transport.window import Window

T = TypeVar("T")


class Pipe(Protocol):
    """Both calls block, can be interrupted, and raise if the other end has failed."""

    def send(self, data: Bytes) -> None:
        """Send 1 to CHUNK bytes, waiting while the other end is a window behind.

        `data` is not copied, so its memory must not be reused for the next call.
        """

    def receive(self) -> memoryview:
        """The next byte string, as it was sent."""


class Pipes(Protocol):
    """The notebook's ends of one task that runs on several ranks."""

    @property
    def each(self) -> Mapping[int, Pipe]:
        """One pipe per rank, in rank order."""

    def send(self, data: Bytes) -> None:
        """Send the same bytes on every pipe. They cross the network once per machine."""


WINDOW = 8 * CHUNK
OVERHEAD = 1024  # so that many tiny strings fill the window too


class PipeEnd:
    """A Pipe for one thread, fed by another with what arrives from the other end."""

    def __init__(self, transmit: Callable[[Bytes], None], report: Callable[[int], None]) -> None:
        self._transmit, self._report = transmit, report
        self._arrived: SimpleQueue[Bytes | Exception] = SimpleQueue()
        self._credits: SimpleQueue[int | Exception] = SimpleQueue()
        self._window = Window(WINDOW, credit_after=CHUNK)
        self.spool: Spool | None = None
        """Shared with the other end, if that is on this machine."""

    def send(self, data: Bytes) -> None:
        self._transmit(self.reserve(data))

    def reserve(self, data: Bytes) -> Bytes:
        """Wait until `data` may be sent, and count it as sent. Returns the bytes to transmit."""
        size = memoryview(data).nbytes
        if not 0 < size <= CHUNK:
            raise ValueError(f"A pipe carries 1 to {CHUNK} bytes at a time, not {size}.")
        while not self._window.open or not self._credits.empty():
            self._window.credited(_next(self._credits))
        self._window.sent(size + OVERHEAD)
        return b"" if self.spool and size >= SMALL and self.spool.write(data) else data

    def receive(self) -> memoryview:
        data = memoryview(_next(self._arrived))
        if not data:
            if self.spool is None:
                raise TransferError("The notebook's temporary folder cannot be read from here.")
            data = memoryview(self.spool.read())
        if credit := self._window.used(data.nbytes + OVERHEAD):
            self._report(credit)
        return data

    def arrive(self, data: Bytes) -> None:
        self._arrived.put(data)

    def credit(self, size: int) -> None:
        self._credits.put(size)

    def fail(self, error: Exception) -> None:
        """Make each call raise `error`, once what arrived before has been received."""
        self._arrived.put(error)
        self._credits.put(error)

    def close(self) -> None:
        if self.spool:
            self.spool.close()


def _next(queue: "SimpleQueue[T | Exception]") -> T:
    item = take(queue)
    if isinstance(item, Exception):
        queue.put(item)
        raise item
    return item
