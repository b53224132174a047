"""Turns a loader of micro-batches into one of whole steps, whose slices the ranks can share.

A step is a grid, with a line of rows for each micro-batch. It is cut along its longer side, so
that a batch size of 1 with accumulation is shared as finely as one large batch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, IterableDataset

from nbdist.train.data.stream import BatchedStream

Slice = list[tuple[int, Any]]
"""What the run shares as one row: rows, or their keys, each with the number of its micro-batch."""


class Piece(NamedTuple):
    """The rows of one micro-batch that one rank has."""

    inputs: Any
    rows: int


class Grid(NamedTuple):
    accumulation: int
    whole: bool
    """Whether a slice is a micro-batch. Otherwise it is one row of each micro-batch."""

    def cut(self, micro_batches: Iterable[Sequence[Any]]) -> Iterator[list[Slice]]:
        """The slices of each step."""
        batches = iter(micro_batches)
        while step := list(islice(batches, self.accumulation)):
            lines = [[(number, row) for row in rows] for number, rows in enumerate(step)]
            places = range(max(map(len, lines)))
            yield lines if self.whole else [[e[p] for e in lines if p < len(e)] for p in places]


class _StepSampler:
    def __init__(self, batches: Any, grid: Grid, begin: Callable[[], object]) -> None:
        self._batches, self._grid, self._begin = batches, grid, begin

    def __len__(self) -> int:
        return -(-len(self._batches) // self._grid.accumulation)

    def __iter__(self) -> Iterator[list[Slice]]:
        self._begin()
        return self._grid.cut(self._batches)


class _Slices(Dataset[Any]):
    """Batches are asked for by slices. A single key gives its row, by which ranks compare data."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: Any) -> Any:
        return self.dataset[key]

    def __getitems__(self, slices: Sequence[Slice]) -> list[Slice]:
        numbers, keys = zip(*(each for slice_ in slices for each in slice_), strict=True)
        several = getattr(self.dataset, "__getitems__", None)
        rows = several(list(keys)) if several else [self.dataset[key] for key in keys]
        return [list(zip(numbers, rows, strict=True))]


def _collate(collate: Callable[[list[Any]], Any], slices: Sequence[Slice]) -> dict[int, Piece]:
    grouped: dict[int, list[Any]] = {}
    for number, row in (each for slice_ in slices for each in slice_):
        grouped.setdefault(number, []).append(row)
    return {number: Piece(collate(rows), len(rows)) for number, rows in grouped.items()}


def _workers_of(loader: DataLoader[Any]) -> dict[str, Any]:
    names = "num_workers worker_init_fn multiprocessing_context prefetch_factor persistent_workers"
    return {name: getattr(loader, name) for name in names.split()}


def load_steps(loader: DataLoader[Any], grid: Grid, begin: Callable[[], object]) -> DataLoader[Any]:
    """Each of its batches is a dict of pieces, by the numbers of their micro-batches.

    `begin` is called before each pass over a sampler, which may have to be told its epoch again.
    """
    collate = partial(_collate, loader.collate_fn)
    if isinstance(loader.dataset, IterableDataset):
        slices = grid.accumulation if grid.whole else loader.batch_size
        batches = DataLoader(
            loader.dataset,
            loader.batch_size,
            collate_fn=list,
            drop_last=loader.drop_last,
            **_workers_of(loader),
        )
        return DataLoader(BatchedStream(partial(grid.cut, batches)), slices, collate_fn=collate)
    return DataLoader(
        _Slices(loader.dataset),
        batch_sampler=_StepSampler(loader.batch_sampler, grid, begin),
        collate_fn=collate,
        pin_memory=loader.pin_memory,
        **_workers_of(loader),
    )
