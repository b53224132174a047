"""Loads this rank's rows of each batch, with the user's dataset, collate_fn and workers."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbdist.train.data.generators import derive_seed
from nbdist.train.data.order import Order
from nbdist.train.data.shares import Share, Shares


def with_sampler(
    loader: DataLoader[Any],
    batch_sampler: Iterable[list[Any]],
    generator: torch.Generator,
    persistent_workers: bool,
) -> DataLoader[Any]:
    """A loader like the user's, which loads other batches and draws from another generator."""
    return DataLoader(
        loader.dataset,
        batch_sampler=batch_sampler,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=generator,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=persistent_workers,
    )


class _Sampler:
    """This rank's rows of each batch from `start` on."""

    order: Order
    start = index = 0

    def __init__(self) -> None:
        self.changes = deque[tuple[int, Shares]]()
        self.given: dict[int, Share] = {}

    def __iter__(self) -> Iterator[list[Any]]:
        for number in range(self.start, self.order.end):
            while len(self.changes) > 1 and self.changes[1][0] <= number:
                self.changes.popleft()
            rows, shares = self.order.batch(number), self.changes[0][1]
            mine, self.given[number] = shares.part(rows, self.index)
            yield mine


class Batches:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.ahead = loader.num_workers * (loader.prefetch_factor or 0)
        """How many batches the workers may have been given beyond those that were yielded."""
        self._sampler, self._generator = _Sampler(), torch.Generator()
        self._loader = with_sampler(
            loader, self._sampler, self._generator, loader.persistent_workers
        )

    def load(
        self, order: Order, start: int, index: int, shares: Shares
    ) -> Iterator[tuple[Any, Share]]:
        """The batches of a block from `start` on."""
        sampler = self._sampler
        sampler.order, sampler.start, sampler.index, sampler.given = order, start, index, {}
        sampler.changes = deque([(start, shares)])
        self._generator.manual_seed(derive_seed(order.seed, start, index))
        for number, batch in enumerate(self._loader, start):
            yield batch, sampler.given.pop(number)

    def change_shares(self, shares: Shares, first: int) -> None:
        """Use these shares from the batch of this number on."""
        self._sampler.changes.append((first, shares))
