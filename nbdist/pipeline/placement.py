"""Decides which rank holds which blocks, from sizes and speeds alone, and shows the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from itertools import accumulate

from nbdist.errors import UsageError
from nbdist.transfer.stream import size_text

ROOM = 1.2
"""The memory that a rank needs for each byte of its weights, with activations and the cache."""
_SAME_SPEED = 1.5
"""Measured speeds within this ratio count as equal, so that noise does not move the blocks."""
_HEADINGS = "rank", "machine", "device", "holds", "weights", "memory"


@dataclass(frozen=True)
class Offer:
    """What a rank can give to the model."""

    rank: int
    machine: str
    device: str
    memory: int
    """In bytes."""
    speed: float
    """In any unit that all ranks share."""


@dataclass(frozen=True)
class Assignment:
    """What one rank holds of the model."""

    rank: int
    machine: str
    device: str
    memory: int
    blocks: range
    weights: int
    """In bytes."""


@dataclass(frozen=True, repr=False)
class Placement:
    """Which rank holds what."""

    parts: tuple[Assignment, ...]
    """One for each rank, in the order of the ranks."""
    stages: tuple[int, ...]
    """The ranks that hold something, in the order in which they compute."""

    @property
    def leader(self) -> int:
        """The rank that holds everything outside the blocks, such as embeddings and the head."""
        return self.stages[0]

    def blocks_of(self, rank: int) -> range:
        return next(part.blocks for part in self.parts if part.rank == rank)

    def __repr__(self) -> str:
        rows = [_HEADINGS, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str], last: str = "") -> str:
            shown = (*map(escape, cells), last)
            return "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in shown)

        bars = (
            f'<meter max="{part.memory}" value="{part.weights}"></meter>' for part in self.parts
        )
        rows = [row("th", _HEADINGS), *map(row, ["td"] * len(self.parts), self._rows(), bars)]
        return f"<table>{''.join(f'<tr>{each}</tr>' for each in rows)}</table>"

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (
                str(p.rank),
                p.machine,
                p.device,
                self._holds(p),
                size_text(p.weights),
                size_text(p.memory),
            )
            for p in self.parts
        ]

    def _holds(self, part: Assignment) -> str:
        blocks = part.blocks
        held = ["input and output layers"] * (part.rank == self.leader)
        if blocks:
            held.append(
                f"blocks {blocks[0]} to {blocks[-1]}" if blocks[1:] else f"block {blocks[0]}"
            )
        return ", ".join(held) or "nothing"


def place(blocks: Sequence[int], rest: int, offers: Sequence[Offer]) -> Placement:
    """Place blocks of these sizes in bytes, and the `rest` of the model, which stays together.

    Ranks are taken, fastest first, until the model fits. Their shares follow their speeds, as far
    as their memory allows.
    """
    ranked = _by_speed(offers)
    for count in range(1, len(ranked) + 1):
        for leader in ranked[:count]:
            stages = [leader, *(offer for offer in ranked[:count] if offer is not leader)]
            if shares := _shares(blocks, rest, stages):
                held = {o.rank: share for o, share in zip(stages, shares, strict=True) if share}
                parts = []
                for offer in offers:
                    share = held.get(offer.rank, range(0))
                    weights = sum(blocks[i] for i in share) + rest * (offer.rank == leader.rank)
                    where = offer.rank, offer.machine, offer.device, offer.memory
                    parts.append(Assignment(*where, share, weights))
                return Placement(tuple(parts), tuple(dict.fromkeys([leader.rank, *held])))
    raise UsageError(_refusal(blocks, rest, offers))


def _by_speed(offers: Sequence[Offer]) -> list[Offer]:
    """Fastest first, and of equally fast ranks, the one with the most memory."""
    levelled: list[Offer] = []
    for offer in sorted(offers, key=lambda offer: -offer.speed):
        same = levelled and offer.speed * _SAME_SPEED >= levelled[-1].speed
        levelled.append(replace(offer, speed=levelled[-1].speed) if same else offer)
    return sorted(levelled, key=lambda offer: (-offer.speed, -offer.memory, offer.rank))


def _shares(blocks: Sequence[int], rest: int, stages: Sequence[Offer]) -> list[range] | None:
    """The consecutive shares that fit and make the slowest stage fastest. The first has `rest`."""
    ends = [0, *accumulate(blocks)]
    # For each number of blocks that the stages so far can hold: the slowest's time, and the shares.
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}
    for stage in stages:
        room = stage.memory / ROOM - rest * (stage is stages[0])
        extended: dict[int, tuple[float, list[range]]] = {}
        for start, (slowest, shares) in sorted(best.items(), reverse=True):
            for stop in range(start, len(ends)):
                if (size := ends[stop] - ends[start]) > room:
                    break
                time = max(slowest, size / stage.speed)
                if stop not in extended or time < extended[stop][0]:
                    extended[stop] = time, [*shares, range(start, stop)]
        best = extended
    return best[len(blocks)][1] if len(blocks) in best else None


def _refusal(blocks: Sequence[int], rest: int, offers: Sequence[Offer]) -> str:
    weights, memory = sum(blocks) + rest, sum(offer.memory for offer in offers)
    needed = math.ceil(weights * ROOM)
    if needed > memory:
        why = (
            f"The ranks have {size_text(memory)}, which is {size_text(needed - memory)} too little:"
        )
    else:
        why = (
            f"The ranks have {size_text(memory)}, but not in large enough pieces, since a block "
            f"needs up to {size_text(max(blocks) * ROOM)} on one rank, and the input and output "
            f"layers {size_text(rest * ROOM)}:"
        )
    each = "".join(
        f"\n  rank {o.rank}  {o.machine}  {o.device}  {size_text(o.memory)}" for o in offers
    )
    return (
        f"The model does not fit. It needs {size_text(needed)}: {size_text(weights)} of "
        f"weights, and a fifth more for activations and the cache. {why}{each}\n"
        "Add a machine, raise max_memory, use a smaller dtype, or free memory, as with  del model"
    )
