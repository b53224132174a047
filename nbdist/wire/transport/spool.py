"""A temporary file through which a pipe's large chunks pass between processes of one machine.

They then skip the link's cipher and the agent. An empty message takes each one's place on the link,
which therefore still keeps the order, the flow control and the failures.
"""

import os
import struct
import tempfile
from contextlib import suppress

from nbdist.wire.messages.base import CHUNK, Bytes

_LENGTH = struct.Struct("!I")
_DELETE_ON_CLOSE = getattr(os, "O_TEMPORARY", 0)  # Windows; elsewhere `join` deletes the name


class Spool:
    """One end of two ring buffers. The pipe's `window` keeps a writer off what is unread."""

    def __init__(self, path: str, window: int, side: int) -> None:
        self.path = path
        self._file = open(  # noqa: SIM115
            path, "r+b", 0, opener=lambda name, flags: os.open(name, flags | _DELETE_ON_CLOSE)
        )
        self._wrap = window + CHUNK + _LENGTH.size
        ring = self._wrap + CHUNK + _LENGTH.size
        self._outgoing, self._incoming = side * ring, (1 - side) * ring
        self._written = self._read = 0

    @classmethod
    def create(cls, window: int) -> "Spool":
        descriptor, path = tempfile.mkstemp(prefix="nbdist-")
        os.close(descriptor)
        return cls(path, window, 0)

    @classmethod
    def join(cls, path: str, window: int) -> "Spool":
        """Open the other end. With its name gone, the file outlives neither process."""
        spool = cls(path, window, 1)
        spool._unlink()
        return spool

    def write(self, data: Bytes) -> bool:
        """False if the disk has no room for it."""
        size = memoryview(data).nbytes
        try:
            self._file.seek(self._outgoing + self._written)
            if self._file.write(_LENGTH.pack(size)) + self._file.write(data) < _LENGTH.size + size:
                return False
        except OSError:
            return False
        self._written = self._after(self._written, size)
        return True

    def read(self) -> bytes:
        self._file.seek(self._incoming + self._read)
        (size,) = _LENGTH.unpack(self._file.read(_LENGTH.size))
        self._read = self._after(self._read, size)
        return self._file.read(size)

    def close(self) -> None:
        self._file.close()
        self._unlink()

    def _after(self, position: int, size: int) -> int:
        end = position + _LENGTH.size + size
        return end if end < self._wrap else 0

    def _unlink(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)
