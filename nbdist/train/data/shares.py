"""Splits the rows of a batch among ranks, by their speeds and within what their devices hold."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from nbdist.errors import UsageError

T = TypeVar("T")


class Share(NamedTuple):
    rows: int
    """The rows that count. A rank with none is given a stand-in, so that its loop can run."""
    loaded: int


class Shares(NamedTuple):
    speeds: Sequence[float]
    """Rows a second, or any numbers in the same proportions."""
    caps: Sequence[float]
    """The most rows that each rank is estimated to hold. A batch that fits nowhere exceeds them."""
    least: int = 1
    """The fewest rows that the model can take. BatchNorm needs two."""
    limits: Sequence[float] = ()
    """Each rank's `max_rows`, which is never exceeded."""
    unequal: bool = False
    """Whether `part` avoids equal counts, if the caps allow it. Only unequal counts show which
    divisors in a loss are counts of rows, and which are constants."""

    def split(self, rows: int) -> list[int]:
        """Each rank's count. All get some if there are enough, so that all stay measured."""
        fastest_first = sorted(range(len(self.speeds)), key=lambda rank: -self.speeds[rank])
        ranks = fastest_first[: max(rows // self.least, 1)]
        limits = self.limits or [math.inf] * len(self.speeds)
        check_room([limits[rank] for rank in ranks], rows)
        caps = {rank: min(max(self.caps[rank], self.least), limits[rank]) for rank in ranks}
        while (room := sum(caps.values())) < rows:  # every row must go somewhere
            caps = {r: min(math.ceil(cap * rows / room), limits[r]) for r, cap in caps.items()}

        # Start a little short of the ideal, and give each last row to whoever finishes it first.
        counts = [0] * len(self.speeds)
        spare, free = rows - self.least * len(ranks), list(ranks)
        while free:
            seconds = max(spare, 0) / sum(self.speeds[rank] for rank in free)
            full = [rank for rank in free if seconds * self.speeds[rank] >= caps[rank]]
            for rank in full or free:
                ideal = int(min(seconds * self.speeds[rank], caps[rank]))
                counts[rank] = max(ideal, min(self.least, rows))
            spare -= sum(counts[rank] for rank in full)
            free = [rank for rank in free if full and rank not in full]
        for _ in range(rows - sum(counts)):
            open_ = (rank for rank in ranks if counts[rank] + 1 <= caps[rank])
            counts[min(open_, key=lambda rank: (counts[rank] + 1) / self.speeds[rank])] += 1
        return counts

    def part(self, rows: list[T], index: int) -> tuple[list[T], Share]:
        """The rows of the rank with this index."""
        counts, limits = self.split(len(rows)), self.limits or self.caps
        busy, most = [rank for rank, count in enumerate(counts) if count], max(counts)
        moved = 1 if most > self.least else most
        roomy = [rank for rank in busy if most + moved <= min(self.caps[rank], limits[rank])]
        if self.unequal and roomy and len(busy) > 1 and sum(counts) == most * len(busy):
            counts[roomy[0]] += moved
            counts[busy[busy.index(roomy[0]) - 1]] -= moved
        start = sum(counts[:index])
        mine = rows[start : start + counts[index]] or rows[: self.least]
        return mine, Share(counts[index], len(mine))

    def among(self, indices: Sequence[int]) -> "Shares":
        """The shares of some of the ranks."""
        speeds, caps, limits = (
            [each[i] for i in indices if each] for each in (self.speeds, self.caps, self.limits)
        )
        return Shares(speeds, caps, self.least, limits)


def check_room(limits: Sequence[float], rows: int) -> None:
    """Refuse a batch that is larger than the ranks' `max_rows` together."""
    if (room := sum(limits)) < rows:
        parts = next(
            parts for parts in range(2, rows + 1) if rows % parts == 0 and rows <= parts * room
        )
        raise UsageError(
            f"A batch has {rows} rows, and max_rows allows {room:.0f} on these ranks together. Use "
            f"batch_size={rows // parts}, call (loss / {parts}).backward(), and step only "
            f"if (loader.batch + 1) % {parts} == 0."
        )
