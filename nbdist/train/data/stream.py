"""Serves an IterableDataset. Every rank reads the whole stream, and collates only its own rows."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from nbdist.errors import UsageError
from nbdist.train.data.generators import Generators, States, derive_seed, packed
from nbdist.train.data.order import Order
from nbdist.train.data.shares import Share, Shares
from nbdist.train.data.summary import differing_fields, summarise
from nbdist.train.peers import Peers

_CHECK_EVERY = 256
"""Batches between two comparisons of the ranks' rows. Before the first, powers of two are used."""


class BatchedStream(IterableDataset[Any]):
    """A stream that says itself where its batches end."""

    def __init__(self, batches: Callable[[], Iterator[list[Any]]]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.batches())


class StreamFeed:
    """The stream draws from the generators' states at the pass's start, alike on every rank."""

    ahead = 0

    def __init__(self, loader: DataLoader[Any], generators: Generators) -> None:
        self._loader, self._generators = loader, generators
        self._uncollated = DataLoader(
            loader.dataset,
            loader.batch_size,
            num_workers=loader.num_workers,
            collate_fn=list,
            drop_last=loader.drop_last,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            generator=loader.generator,
            prefetch_factor=loader.prefetch_factor,
        )
        self._order: Order | None = None
        self._stream: Iterator[list[Any]] | None = None
        self._random: States = {}
        self._read: dict[int, list[Any]] = {}
        self._next = 0

    @property
    def batches(self) -> int | None:
        try:
            return len(self._loader)
        except (TypeError, NotImplementedError):
            return None

    def begin(self, epoch: int) -> Order:
        before, self._order = packed(self._generators.capture()), None
        seed = derive_seed(epoch, *before["torch"][:64].tolist())
        return Order(0, [], torch.zeros(1, dtype=torch.int64, device="cpu"), False, seed, before)

    def seek(self, order: Order, number: int, keep_from: int, epoch: int, peers: Peers) -> Order:
        self._read = {kept: rows for kept, rows in self._read.items() if kept >= keep_from}
        exists = self.has(order, number)
        if peers.size > 1 and (
            number % _CHECK_EVERY == 0 or (number < _CHECK_EVERY and number.bit_count() == 1)
        ):
            self._compare(peers, number, self._read[number] if exists else [])
        return order

    def has(self, order: Order, number: int) -> bool:
        same = self._order is not None and self._order.seed == order.seed
        if not same or (number < self._next and number not in self._read):
            self._order, self._stream, self._random = order, None, order.random
            self._read, self._next = {}, 0
        if number not in self._read:
            with self._generators.preserved():
                self._generators.restore(self._random)
                self._read_up_to(number)
                self._random = self._generators.capture()
        return number in self._read

    def rows(self, order: Order, number: int) -> int:
        return len(self._read[number])

    def take(
        self, order: Order, number: int, index: int, shares: Shares, ahead: int
    ) -> tuple[Any, Share]:
        rows, share = shares.part(self._read[number], index)
        return self._loader.collate_fn(rows), share

    def restart(self) -> None:
        """Each batch is split as it is taken."""

    def end(self) -> None:
        """Leave each generator that the stream has drawn from as one machine would."""
        if self._order:
            before, after = self._order.random, packed(self._random)
            drawn = {
                name: after[name]
                for name in before
                if name in after and _differ(before[name], after[name])
            }
            self._generators.restore(self._generators.capture() | drawn)
        self._order, self._stream, self._read = None, None, {}

    def _read_up_to(self, number: int) -> None:
        if self._stream is None:
            data = self._loader.dataset
            batched = isinstance(data, BatchedStream) and data.batches()
            self._stream = batched or iter(self._uncollated)
        for rows in self._stream:
            self._next += 1
            if self._next > number:
                self._read[number] = rows
                return

    def _compare(self, peers: Peers, number: int, rows: list[Any]) -> None:
        mine = len(rows), dict(enumerate(map(summarise, rows[:2] + rows[-2:])))
        (count, first), *others = peers.gather(mine, "comparing its stream")
        for rank, (their_count, theirs) in zip(peers.ranks[1:], others, strict=True):
            if their_count != count or any(differing_fields(first, theirs)):
                raise UsageError(
                    f"The ranks' streams differ in batch {number}, between rank {peers.ranks[0]} "
                    f"and rank {rank}. Every rank must read the same, whole stream with the same "
                    "num_workers. Do not split it by rank, and seed its shuffle and any generator "
                    "of its own."
                )


def _differ(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple):
        return any(map(_differ, a, b))
    return not a.equal(b) if isinstance(a, torch.Tensor) else bool(a != b)
