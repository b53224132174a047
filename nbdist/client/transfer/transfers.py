"""The notebook's end of push, pull, put and get. The other end is in nbdist.rank.transfers."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO

from nbdist.client.transfer.results import Transferred, raise_if_changed
from nbdist.errors import TransferError
from nbdist.transfer.files import disk, messages, names, receiver, selection
from nbdist.transfer.files.ledger import Ledger
from nbdist.transfer.files.sender import Sender
from nbdist.transfer.stream import Reader, chunks, framed, send
from nbdist.transfer.tracebacks import clears_locals
from nbdist.transfer.values import codec as wire_values
from nbdist.transfer.values.captures import Captures
from nbdist.transfer.values.codec import EncodedValues, Manifest
from nbdist.transfer.values.shares import shares
from nbdist.wire.messages.base import CHUNK, Bytes
from nbdist.wire.transport.pipe import Pipes

Progress = Callable[[int, int], None]
"""Told how many bytes are done, and how many there are."""


class ByteCounter:
    def __init__(self, progress: Progress, total: int = 0) -> None:
        self._progress = progress
        self._done = 0
        self.total = total

    def add(self, count: int) -> None:
        if self.total:
            self._done = min(self._done + count, self.total)
            self._progress(self._done, self.total)

    def finish(self) -> None:
        self.add(self.total)


@clears_locals
def push(
    pipes: Pipes,
    values: Mapping[str, object],
    *,
    split: bool,
    progress: Progress,
    captures: Captures | None = None,
) -> None:
    if not split:
        parcel = EncodedValues(values, pickle=True, captures=captures)
        counter = ByteCounter(progress, parcel.size)
        for chunk in chunks(parcel.pieces()):
            pipes.send(chunk)
            counter.add(len(chunk))
        return
    parcels = [
        EncodedValues(share, pickle=True, captures=captures)
        for share in shares(values, len(pipes.each))
    ]
    counter = ByteCounter(progress, sum(parcel.size for parcel in parcels))
    _send_in_turns(pipes, [parcel.pieces() for parcel in parcels], counter)


@clears_locals
def store(values: Mapping[str, object], file: IO[bytes], folder: Path) -> None:
    """Write what a push would send, to be sent now and to later ranks."""
    pieces = EncodedValues(values, pickle=True).pieces()
    with disk.explained("write", folder):
        file.writelines(pieces)
        file.flush()


def push_stored(pipes: Pipes, file: IO[bytes], *, progress: Progress) -> None:
    counter = ByteCounter(progress, file.tell())
    file.seek(0)
    while chunk := file.read(CHUNK):
        pipes.send(chunk)
        counter.add(len(chunk))


@clears_locals
def pull(pipes: Pipes, expression: str, *, pickle: bool, progress: Progress) -> list[object]:
    for chunk in chunks(framed((expression, pickle))):
        pipes.send(chunk)
    counter = ByteCounter(progress)
    readers = [Reader(pipe, counter.add) for pipe in pipes.each.values()]
    manifests = [reader.record(Manifest) for reader in readers]
    counter.total = sum(manifest.size for manifest in manifests)
    wire_values.check_room(counter.total)
    namespace = vars(sys.modules["__main__"])
    pulled: list[object] = []
    for rank, reader, manifest in zip(pipes.each, readers, manifests, strict=True):
        if manifest.names != (expression,):
            raise TransferError(f"Rank {rank} sent something other than {expression}.")
        got = wire_values.receive(
            reader, manifest, pickle=pickle, namespace=namespace, device="cpu"
        )
        pulled.append(got[expression])
    counter.finish()
    return pulled


def put(
    pipes: Pipes,
    paths: Sequence[str | os.PathLike[str]],
    *,
    to: str | None,
    progress: Progress,
    watch: str = "",
) -> Transferred:
    """Without `to`, a path under the notebook's folder keeps its place under the work folder.

    `watch` is the id of the watch that this put begins, if it begins one.
    """
    with disk.explained("read", Path.cwd()), closing(Ledger()) as ledger:
        found = selection.collect(
            [os.fspath(path) for path in paths], Path.cwd(), keep_folders=not to
        )
        replaces = found.replaces_if_watched if watch else found.replaces
        watched = messages.Watched(watch, tuple(found.files)) if watch else None
        folder = os.fspath(to or "")
        sender = Sender(found.files, ledger, replaces, to=folder, left=found.left, watched=watched)
    return put_files(pipes, sender, progress)


def put_files(
    pipes: Pipes,
    sender: Sender,
    progress: Progress = lambda done, total: None,
    planned: Callable[[messages.FilePlan], None] = lambda plan: None,
    received: Callable[[int, messages.Receipt], None] = lambda index, receipt: None,
) -> Transferred:
    """`planned` is called for each machine, while its rank still waits for the files, and
    `received` once they have arrived."""
    for chunk in chunks(framed(sender.offer)):
        pipes.send(chunk)
    readers = [Reader(pipe) for pipe in pipes.each.values()]
    plans = [sender.plan(reader.record(messages.Holdings)) for reader in readers]
    for plan in plans:
        planned(plan)
    counter = ByteCounter(progress, sum(plan.size(sender.offer) for plan in plans))
    _send_in_turns(pipes, [sender.pieces(plan) for plan in plans], counter)
    receipts = [reader.record(messages.Receipt) for reader in readers]
    for index, receipt in enumerate(receipts):
        received(index, receipt)
    return _summary(sender.offer, plans, receipts)


def get(pipes: Pipes, paths: Sequence[str], *, to: Path | None, progress: Progress) -> Transferred:
    """Without `to`, a path under the work folder keeps its place under the notebook's folder."""
    (pipe,) = pipes.each.values()
    send(pipe, framed(messages.FileRequest(tuple(paths), keep_folders=to is None)))
    counter = ByteCounter(progress)
    reader = Reader(pipe, counter.add)
    offer = reader.record(messages.FileOffer)
    names.refuse(
        {
            entry.name: "it was not asked for"
            for entry in offer.entries
            if not selection.asked_for(entry.name, paths, keep_folders=to is None)
        }
    )

    def planned(plan: messages.FilePlan) -> None:
        counter.total = plan.size(offer)

    root = names.target_folder(os.fspath(to or ""), Path.cwd())
    with closing(Ledger()) as ledger:
        plan, receipt = receiver.receive(pipe, reader, offer, root, ledger, planned)
    counter.finish()
    return _summary(offer, [plan], [receipt])


def _send_in_turns(pipes: Pipes, streams: Sequence[Iterable[Bytes]], counter: ByteCounter) -> None:
    """A chunk to each rank in turn, so that all the machines receive at once."""
    turns: Iterator[tuple[Bytes | None, ...]] = itertools.zip_longest(*map(chunks, streams))
    for turn in turns:
        for pipe, chunk in zip(pipes.each.values(), turn, strict=True):
            if chunk is not None:
                pipe.send(chunk)
                counter.add(len(chunk))


def _summary(
    offer: messages.FileOffer,
    plans: Sequence[messages.FilePlan],
    receipts: Sequence[messages.Receipt],
) -> Transferred:
    raise_if_changed(name for receipt in receipts for name in receipt.changed)
    copied, conflicts = set[str](), set[str]()
    for plan, receipt in zip(plans, receipts, strict=True):
        starts = zip(offer.entries, plan.starts, strict=True)
        copied |= {e.name for e, start in starts if start is not None} - set(receipt.conflicts)
        conflicts |= {*plan.conflicts, *receipt.conflicts}
    files = [entry.name for entry in offer.entries if entry.size is not None]
    return Transferred(
        copied=tuple(name for name in files if name in copied),
        unchanged=tuple(name for name in files if name not in copied and name not in conflicts),
        bytes=sum(plan.size(offer) for plan in plans),
        skipped=tuple(sorted(offer.left.local + offer.left.secrets)),
        secrets=offer.left.secrets,
        conflicts=tuple(name for name in files if name in conflicts),
        growing=tuple(sorted({name for receipt in receipts for name in receipt.growing})),
    )
