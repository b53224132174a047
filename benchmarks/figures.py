"""One measured comparison, and how the two sides take turns to produce it."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Sample = Callable[[], float]


@dataclass(frozen=True)
class Figure:
    work: str
    peer: str
    ours: Sequence[float]
    theirs: Sequence[float]
    """One value per turn. Less is better."""
    target: float | None = None
    unit: str = "s"

    @property
    def ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def row(self) -> str:
        spread = f" ({min(self.ratios):.2f} to {max(self.ratios):.2f})" * (len(self.ours) > 1)
        verdict = ""
        if self.target is not None:
            verdict = f"{self.target:g}, " + ("met" if self.ratio <= self.target else "**missed**")
        ours, theirs = (self._spell(statistics.median(v)) for v in (self.ours, self.theirs))
        cells = (self.work, ours, f"{self.peer}: {theirs}", f"{self.ratio:.2f}{spread}", verdict)
        return f"| {' | '.join(cells)} |"

    def _spell(self, value: float) -> str:
        if self.unit == "s" and value < 1:
            return f"{value * 1000:.3g} ms"
        return f"{value:.3g} {self.unit}"


HEAD = "| work | nbdist | against | ratio (range) | target |\n|---|---|---|---|---|"


def in_turns(
    ours: Sample, theirs: Sample, turns: int, warm: bool = True
) -> tuple[list[float], list[float]]:
    """Each side goes first in every other turn, so that a drift in the machine favours neither."""
    values: tuple[list[float], list[float]] = ([], [])
    if warm:
        ours(), theirs()
    for turn in range(turns):
        for side in (0, 1) if turn % 2 else (1, 0):
            values[side].append((ours, theirs)[side]())
    return values
