"""An ordered stream of byte strings between the notebook and a task on a rank."""

from collections.abc import Mapping
from typing import Protocol

from nbdist.wire.message import Bytes


class Pipe(Protocol):
    """Both calls block, can be interrupted, and raise if the other end has failed."""

    def send(self, data: Bytes) -> None:
        """Send at most CHUNK bytes, waiting while the other end is a window behind.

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
