"""The ranks that train together, and the calls that they make on their group."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.errors import UsageError
from nbdist.pipeline.tensors import flatten, unflatten
from nbdist.train.fleet import CellContext
from nbdist.train.tensors import Described, describe, host_bytes

T = TypeVar("T")

_SLOT = 1020
"""Bytes of a gathered value that travel in the first call. Longer values need a second one."""
_MESSAGE = 32 << 20
"""Bytes of small tensors that travel in one broadcast."""

_LONGEST_PICKLE = 1 << 15
"""Bytes. `share` treats a longer one as a tensor, which does not travel if all ranks have it."""


class Peers:
    """A rank's index is its place among `ranks`."""

    def __init__(self, cell: CellContext, some: tuple[int, ...] = ()) -> None:
        """All of the cell's ranks, or `some` of them."""
        self.ranks = some or cell.ranks
        self.size, self.index = len(self.ranks), self.ranks.index(cell.rank)
        self._group = cell.group(some) if self.size > 1 else None
        nccl = self.size > 1 and dist.get_backend(self._group) == "nccl"
        self.host = torch.device("cuda" if nccl else "cpu")

    def gather(self, mine: T, doing: str) -> list[T]:
        """Every rank's value. `doing` names the occasion, which must be the same on all."""
        return Gathering(self, mine, doing).wait()

    def start_sum(self, tensor: Tensor) -> dist.Work:
        work: dist.Work = dist.all_reduce(tensor, group=self._group, async_op=True)
        return work

    def start_gather(self, tensor: Tensor) -> tuple[dist.Work, list[Tensor]]:
        everyones = [torch.empty_like(tensor) for _ in self.ranks]
        return dist.all_gather(everyones, tensor, self._group, async_op=True), everyones

    def share(self, value: T, source: int, doing: str = "sharing its state") -> T:
        """The value of the rank with this index. Tensors that all ranks have do not travel.

        Nothing of `value` is changed, so a fault half way through leaves no mixture.
        """
        if self.size == 1:
            return value
        packed, tensors = flatten(value)
        if len(packed) > _LONGEST_PICKLE:
            tensors = [*tensors, torch.frombuffer(bytearray(packed), dtype=torch.uint8)]
            packed = b""
        mine = list(map(describe, tensors))
        everyones = self.gather((packed if self.index == source else b"", mine), doing)
        packed, wanted = everyones[source]
        missing = [
            place
            for place, each in enumerate(wanted)
            if any(theirs[place : place + 1] != [each] for _, theirs in everyones)
        ]
        held = dict(enumerate(tensors))
        for places in _messages(missing, wanted):
            sizes = [wanted[place].size for place in places]
            if self.index == source:
                data = torch.cat([host_bytes(tensors[place]) for place in places]).to(self.host)
            else:
                data = torch.empty(sum(sizes), dtype=torch.uint8, device=self.host)
            dist.broadcast(data, self.ranks[source], self._group)
            for place, piece in zip(places, torch.split(data, sizes), strict=True):
                if self.index != source:
                    held[place] = torch.empty(wanted[place].shape, dtype=wanted[place].dtype)
                    host_bytes(held[place]).copy_(piece)
        if self.index != source:
            tensors = [held[place] for place in range(len(wanted))]
            packed = packed or tensors.pop().cpu().numpy().tobytes()
            value = unflatten(packed, tensors)
        return value


class Gathering(Generic[T]):
    """An all-gather of small Python values that runs while its caller goes on."""

    def __init__(self, peers: Peers, mine: T, doing: str) -> None:
        self._peers, self._mine = peers, mine
        if peers.size > 1:
            self._packed = pickle.dumps((doing, mine), protocol=4)
            length = len(self._packed).to_bytes(4, "big")
            self._work, self._slots = self._start(length + self._packed[:_SLOT], 4 + _SLOT)

    @property
    def arrived(self) -> bool:
        return self._peers.size == 1 or self._work.is_completed()

    def wait(self) -> list[T]:
        """Call it once, and before any other call on the group."""
        if self._peers.size == 1:
            return [self._mine]
        self._work.wait()
        slots = [slot.cpu().numpy().tobytes() for slot in self._slots]
        if (rest := max(int.from_bytes(slot[:4], "big") for slot in slots) - _SLOT) > 0:
            work, tails = self._start(self._packed[_SLOT:], rest)
            work.wait()
            slots = [a + b.cpu().numpy().tobytes() for a, b in zip(slots, tails, strict=True)]
        everyones = [pickle.loads(slot[4:]) for slot in slots]
        for rank, (doing, _) in zip(self._peers.ranks, everyones, strict=True):
            if doing != everyones[0][0]:
                raise disagreement(self._peers.ranks[0], everyones[0][0], rank, doing)
        return [value for _, value in everyones]

    def _start(self, data: bytes, size: int) -> tuple[dist.Work, list[Tensor]]:
        padded = torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)
        return self._peers.start_gather(padded.to(self._peers.host))


def disagreement(rank: int, doing: str, other: int, other_doing: str) -> UsageError:
    return UsageError(
        f"Ranks disagree in their loops: rank {rank} is {doing}, and rank {other} is "
        f"{other_doing}. Let a break or a step depend only on what all ranks share, such as "
        'loader.step, loader.mean(name), or the loss after backward. Under sync="local" that loss '
        'is each rank\'s own, so write  if loader.history and loader.history[-1]["loss"] < ...'
    )


def _messages(places: Sequence[int], described: Sequence[Described]) -> Iterator[list[int]]:
    message: list[int] = []
    size = 0
    for place in places:
        message.append(place)
        size += described[place].size
        if size >= _MESSAGE or place == places[-1]:
            yield message
            message, size = [], 0
