"""How messages about the group name ranks and lines."""

from collections.abc import Iterable
from itertools import groupby

from nbdist.wire.group import Place

_MOST_PARTS = 16


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 1", "ranks 0, 2" or "ranks 0-7, 9"."""
    ordered = sorted(ranks)
    parts: list[str] = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    if len(parts) > _MOST_PARTS:
        parts[_MOST_PARTS - 1 : -1] = ["..."]
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)


def name_place(place: Place | None) -> str:
    """What follows the name of a call: " (cell 7, line 3)", or nothing outside a cell."""
    return f" (cell {place.cell}, line {place.line})" if place else ""
