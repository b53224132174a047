"""The notebook's end of a mirror. Files pass through its memory, and never touch its disk."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import PurePosixPath

from nbdist.client.transfer.job import transfer_job
from nbdist.client.transfer.results import Mirrored, raise_if_changed
from nbdist.client.transfer.transfers import ByteCounter, Progress
from nbdist.coordinator.service import Service
from nbdist.errors import ProtocolError, TransferError, UsageError
from nbdist.flags import read_rank
from nbdist.transfer.files import mirror as m
from nbdist.transfer.files.messages import (
    FileEnd,
    FileOffer,
    FilePlan,
    FileStart,
    Held,
    Holdings,
    Receipt,
)
from nbdist.transfer.files.names import nfc
from nbdist.transfer.stream import Reader, framed, send
from nbdist.wire.messages.jobs import TransferJob
from nbdist.wire.transport.pipe import Pipes


def run(service: Service, path: str | PathLike[str], rank: object, progress: Progress) -> Mirrored:
    if not fspath(path) or "\0" in fspath(path):
        raise UsageError(f"{fspath(path)!r} names no folder. For the whole work folder, write .")
    chosen = None if rank is None else [read_rank(rank)]
    wins = chosen and service.call(lambda: service.fleet.targets(chosen)[0].machine)
    with transfer_job(service, TransferJob("mirror"), None, each_machine=True) as pipes:
        machines = {r: p.machine for r, p in zip(pipes.each, pipes.processes, strict=True)}
        winner = next((r for r, machine in machines.items() if machine is wins), None)
        names = {r: machine.name for r, machine in machines.items()}
        return mirror(pipes, fspath(path), machines=names, winner=winner, progress=progress)


def mirror(
    pipes: Pipes, path: str, *, machines: Mapping[int, str], winner: int | None, progress: Progress
) -> Mirrored:
    """`pipes` lead to one rank of each machine, and `machines` names them."""
    ends = _Ends(pipes)
    ends.tell(list(machines), path)
    listings = {rank: ends.readers[rank].record(m.Listing) for rank in machines}
    single_file = _is_single_file(path, listings, machines)
    found = m.by_name(listings)
    untouched = {rank: listing.untouched for rank, listing in listings.items()}
    plan = m.plan(found, ends.digests(found), untouched, winner)
    sizes = (
        found[name][source].size for (source, _), names in plan.moves.items() for name in names
    )
    counter, moved = ByteCounter(progress, sum(filter(None, sizes))), 0
    for (source, targets), names in plan.moves.items():
        receive = m.Command("receive", single_file=single_file, overwrite=source == winner)
        moved += ends.relay(source, targets, names, receive, counter) * len(targets)
    changed = {nfc(name) for receipt in ends.receipts for name in receipt.changed}
    conflicts = {nfc(name) for receipt in ends.receipts for name in receipt.conflicts}
    files = sorted(
        name
        for (source, _), names in plan.moves.items()
        for name in names
        if found[name][source].size is not None and name not in changed and name not in conflicts
    )
    ends.tell(list(machines), m.Command("agreed", (*files, *plan.unchanged)), m.Command("end"))
    counter.finish()
    raise_if_changed(changed)
    left = [listing.offer.left for listing in listings.values()]
    return Mirrored(
        copied=tuple(files),
        unchanged=tuple(plan.unchanged),
        bytes=moved,
        skipped=tuple(sorted({name for each in left for name in each.local + each.secrets})),
        secrets=tuple(sorted({name for each in left for name in each.secrets})),
        conflicts=tuple(sorted(conflicts)),
        growing=tuple(sorted({name for receipt in ends.receipts for name in receipt.growing})),
        replaced=tuple(plan.replaced),
        differing={n: tuple(machines[rank] for rank in on) for n, on in plan.differing.items()},
    )


def _is_single_file(
    path: str, listings: Mapping[int, m.Listing], machines: Mapping[int, str]
) -> bool:
    where = {listing.kind: machines[rank] for rank, listing in listings.items()}
    if where.keys() == {"missing"}:
        raise TransferError(f"No machine has {path!r}, as seen from its work folder.")
    if {"file", "folder"} <= where.keys():
        raise TransferError(
            f"{path!r} is a file on {where['file']} and a folder on {where['folder']}, so nothing "
            "was copied. Rename one of them."
        )
    own_name = nfc(PurePosixPath(path.replace("\\", "/")).name)
    listed = {nfc(entry.name) for listing in listings.values() for entry in listing.offer.entries}
    if "file" in where and listed != {own_name}:
        raise ProtocolError(f"A machine listed something other than {path!r}.")
    return "file" in where


class _Ends:
    def __init__(self, pipes: Pipes) -> None:
        self._pipes = pipes.each
        self.readers = {rank: Reader(pipe) for rank, pipe in pipes.each.items()}
        self.receipts: list[Receipt] = []

    def tell(self, ranks: Sequence[int], *records: object) -> None:
        pieces = [piece for record in records for piece in framed(record)]
        for rank in ranks:
            send(self._pipes[rank], pieces)

    def digests(self, found: Mapping[str, m.Copies]) -> dict[tuple[int, str], bytes]:
        """All are asked before any answer is read, so that they hash at the same time."""
        asked = {
            rank: tuple(n for n, each in found.items() if m.needs_hash(each, rank))
            for rank in self._pipes
        }
        for rank, names in asked.items():
            self.tell([rank], m.Command("hash", names))
        digests: dict[tuple[int, str], bytes] = {}
        for rank, names in asked.items():
            if len(answer := self.readers[rank].record(list[bytes])) != len(names):
                raise ProtocolError("A list of hashes has another length than its list of files.")
            digests |= {(rank, name): digest for name, digest in zip(names, answer, strict=True)}
        return digests

    def relay(
        self,
        source: int,
        targets: Sequence[int],
        names: list[str],
        receive: m.Command,
        counter: ByteCounter,
    ) -> int:
        """The source sends once, however many receive. Returns the size of what it sent."""
        reader = self.readers[source]
        self.tell([source], m.Command("send", tuple(names)))
        offer = reader.record(FileOffer)
        if [nfc(entry.name) for entry in offer.entries] != names:
            raise ProtocolError("A machine offered other files than it was asked for.")
        self.tell(targets, receive, offer)
        holdings = [self.readers[rank].record(Holdings).entries for rank in targets]
        # A cut file is resumed only if all have the same part of it.
        shared = (
            each[0] if len(set(each)) == 1 else Held() for each in zip(*holdings, strict=False)
        )
        self.tell([source], Holdings(tuple(shared)))
        plan = reader.record(FilePlan)
        if len(plan.starts) != len(names):
            raise ProtocolError("The plan for a transfer does not match its list of files.")
        self.tell(targets, plan)
        for _ in range(sum(start is not None for start in plan.starts)):
            head = reader.record(FileStart)
            self.tell(targets, head)
            for piece in reader.pieces(max(head.size - head.start, 0)):
                for rank in targets:
                    self._pipes[rank].send(piece)
                counter.add(len(piece))
            self.tell(targets, reader.record(FileEnd))
        self.receipts += [self.readers[rank].record(Receipt) for rank in targets]
        return plan.size(offer)
