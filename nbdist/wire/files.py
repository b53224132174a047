"""Files as bytes: what the two ends say, and the sending end.

The sender offers a list. The receiver answers with hashes of what it holds, whole or in part. The
sender says where it will start in each file, then sends each one's rest and its SHA-256.
"""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, BinaryIO, TypeVar

import msgspec

from nbdist.errors import ProtocolError, TransferError
from nbdist.wire.files_names import MAX_FILES
from nbdist.wire.message import CHUNK, Bytes
from nbdist.wire.values_blocks import Count, Flat
from nbdist.wire.values_stream import framed

LOCK_PATIENCE = 5.0
"""Seconds to wait for a file that another program holds, as a virus scanner does for a moment."""

_T = TypeVar("_T")


class Request(Flat, frozen=True):
    """The notebook asks a rank for files."""

    paths: tuple[str, ...]
    keep_folders: bool


class Entry(Flat, frozen=True):
    name: str
    size: Count | None
    """None for an empty folder."""
    executable: bool
    identity: str
    """Equal at both ends when they are looking at the very same file."""


class Offer(Flat, frozen=True):
    to: str
    """The folder that the user named, in a put."""
    entries: Annotated[tuple[Entry, ...], msgspec.Meta(max_length=MAX_FILES)]


class Held(Flat, frozen=True):
    """What the receiver has of one entry."""

    same: bool = False
    digest: bytes = b""
    """Of the file under that name, if it has the offered size."""
    partial_size: Count = 0
    partial_digest: bytes = b""


class Holdings(Flat, frozen=True):
    entries: tuple[Held, ...]


class Plan(Flat, frozen=True):
    starts: tuple[Count | None, ...]
    """For each entry, the offset from which its bytes follow, or None if none do."""

    def size(self, offer: Offer) -> int:
        pairs = zip(offer.entries, self.starts, strict=True)
        return sum((entry.size or 0) - start for entry, start in pairs if start is not None)


class Sender:
    def __init__(self, files: Mapping[str, Path], to: str = "") -> None:
        self._paths = list(files.values())
        self._digests: dict[tuple[Path, int], bytes] = {}
        self.offer = Offer(to, tuple(_entry(name, path) for name, path in files.items()))

    def plan(self, holdings: Holdings) -> Plan:
        if len(holdings.entries) != len(self._paths):
            raise ProtocolError("The answer to a list of files has another length than the list.")
        return Plan(tuple(map(self._start, self.offer.entries, self._paths, holdings.entries)))

    def pieces(self, plan: Plan) -> Iterator[Bytes]:
        yield from framed(plan)
        for entry, path, start in zip(self.offer.entries, self._paths, plan.starts, strict=True):
            if start is None or entry.size is None:
                continue
            with explained("read", path), open_patiently(path) as file:
                before = os.fstat(file.fileno())
                hasher = hash_prefix(file, start)
                for piece in _read(file, entry.size - start):
                    hasher.update(piece)
                    yield piece
                after = os.fstat(file.fileno())
                whole = file.tell() == after.st_size == entry.size
            if not whole or before.st_mtime_ns != after.st_mtime_ns:
                raise TransferError(f"{path} changed while it was being sent. Send it again.")
            yield hasher.digest()

    def _start(self, entry: Entry, path: Path, held: Held) -> int | None:
        if entry.size is None or held.same:
            return None
        if held.digest and held.digest == self._digest(path, entry.size):
            return None
        resumable = 0 < held.partial_size <= entry.size
        if resumable and held.partial_digest == self._digest(path, held.partial_size):
            return held.partial_size
        return 0

    def _digest(self, path: Path, size: int) -> bytes:
        if (path, size) not in self._digests:
            self._digests[path, size] = digest(path, size)
        return self._digests[path, size]


def _entry(name: str, path: Path) -> Entry:
    status = path.stat()
    size = None if stat.S_ISDIR(status.st_mode) else status.st_size
    return Entry(name, size, bool(status.st_mode & stat.S_IXUSR), identity(status))


def identity(status: os.stat_result) -> str:
    fields = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return " ".join(map(str, fields)) if status.st_ino else ""


def digest(path: Path, size: int) -> bytes:
    with explained("read", path), open_patiently(path) as file:
        return hash_prefix(file, size).digest()


def hash_prefix(file: BinaryIO, size: int) -> "hashlib._Hash":
    hasher = hashlib.sha256()
    for piece in _read(file, size):
        hasher.update(piece)
    return hasher


def _read(file: BinaryIO, size: int) -> Iterator[bytes]:
    while size and (piece := file.read(min(size, CHUNK))):
        size -= len(piece)
        yield piece


def open_patiently(path: Path) -> BinaryIO:
    return patiently(lambda: path.open("rb"))


def patiently(action: Callable[[], _T]) -> _T:
    """Windows refuses to touch a file that is open elsewhere, and tells nobody when it is free."""
    deadline = time.monotonic() + LOCK_PATIENCE
    while True:
        try:
            return action()
        except PermissionError:
            if os.name != "nt" or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@contextlib.contextmanager
def explained(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        number = getattr(error, "winerror", None)
        reason = f"{error.strerror or error}".rstrip(".") + (
            f" (WinError {number})" if number else ""
        )
        message = f"Could not {verb} {error.filename2 or error.filename or path}: {reason}."
        if os.name == "nt" and isinstance(error, PermissionError):
            message += " If it is open in another program, close it there and try again."
        if verb == "write":
            message += " Any older file of that name is whole."
        raise TransferError(message) from None
