"""Chooses the shares and the sync mode of one group of ranks, from their measurements."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from nbdist.train.data.shares import Shares
from nbdist.train.planning.absence import best_ranks
from nbdist.train.planning.plan import (
    MODES,
    ROUND,
    Forecast,
    LinkSpeed,
    Measured,
    Mode,
    Plan,
    RankPlan,
    Rounds,
    Sync,
    Workload,
)

_REVIEW_EVERY = 1.0
"""Seconds between two exchanges of measurements, once the shares have settled."""
_TIMED = 3
"""The batches before each review that are timed."""
_PATIENCE = 1.0
"""Seconds that slow ranks must have cost before they are left out. Noise costs less."""
_CHOOSING = 16
"""The batches of a group in which "auto" may move on to a later mode. Slow first batches can only
delay that. It never goes back, since the ranks' optimizers may have parted."""


class RankSpec(NamedTuple):
    """What a rank tells the others of itself when they meet."""

    rank: int
    machine: str
    device: str
    build: str
    """Its torch and its processor, which decide how it rounds."""
    free_memory: int | None
    cap: float
    max_rows: float
    prefetched: int


class Planner:
    """Every decision is made from gathered values alone, so all ranks make the same ones."""

    def __init__(self, specs: Sequence[RankSpec], sync: Sync, mode: Mode, least: int) -> None:
        self.specs, self.mode, self._sync = specs, mode, sync
        self.plan: Plan | None = None
        caps, limits = [spec.cap for spec in specs], [spec.max_rows for spec in specs]
        self.shares = Shares(_first_speeds(specs), caps, least, limits)
        self.rounds = Rounds(ROUND, 0)
        self.link: LinkSpeed | None = None
        self.work = Workload(1, math.inf, 0, 1)
        self.left_out: tuple[RankPlan, ...] = ()
        self.too_slow: tuple[tuple[RankPlan, ...], int] | None = None
        """Ranks that have slowed the run for long enough, and the batches to leave them out for."""
        self._suspects: tuple[int, ...] = ()
        self._wasted, self._reviewed = 0.0, 0
        """What the suspects have cost since they were first found slow, up to that batch."""
        self.batches = self._next_review = 0
        """The batches that this group has been through."""

    @property
    def rows(self) -> list[int]:
        """Each rank's rows of a usual batch."""
        return self.shares.split(self.work.rows)

    @property
    def review_due(self) -> bool:
        return self.batches >= self._next_review

    @property
    def times_this_batch(self) -> bool:
        return self.batches + _TIMED >= self._next_review

    @property
    def recent_syncs(self) -> int:
        """The batches over which the time spent sending is averaged."""
        return 2 * self.rounds.length if self.mode == "local" else ROUND

    def among(self, indices: Sequence[int]) -> "Planner":
        """A planner for some of the ranks, or for all again, that starts from what is known."""
        specs = [self.specs[index] for index in indices]
        planner = Planner(specs, self._sync, self.mode, self.shares.least)
        planner.shares, planner.link, planner.plan = (
            self.shares.among(indices),
            self.link,
            self.plan,
        )
        return planner

    def review(self, everyones: Sequence[Measured | None]) -> None:
        self._next_review = self.batches + max(self.batches // 2, 1)
        measured = [each for each in everyones if each is not None]
        if len(measured) < len(everyones):
            return
        link = self.link or LinkSpeed(0.0, math.inf, 0.0, 0.0)
        forecast = Forecast(measured, link, self.work, self.shares)
        self.shares, self.rounds = forecast.shares, forecast.rounds
        step = fmean(each.computing + each.syncing for each in measured)
        sending = min(each.syncing for each in measured)
        choosing = self._sync == "auto" and self.batches <= _CHOOSING
        if choosing and MODES.index(mode := forecast.first_that_pays()) > MODES.index(self.mode):
            self.mode, step = mode, forecast.seconds(mode)
            sending = step - forecast.computing
        self._next_review = min(self._next_review, self.batches + math.ceil(_REVIEW_EVERY / step))
        ranks = tuple(
            RankPlan(spec.rank, spec.machine, spec.device, speed, rows, rows == cap)
            for spec, speed, rows, cap in zip(
                self.specs, self.shares.speeds, forecast.counts, self.shares.caps, strict=True
            )
        )
        fastest, gain = self.specs[forecast.fastest].rank, forecast.alone / step
        times = link.rate, step - sending, sending
        best = best_ranks(measured, link, self.work, self.shares, self.mode)
        wasted = self._wasted + best.saving * (self.batches - self._reviewed)
        self._wasted = wasted if best.slow == self._suspects else 0.0
        self._suspects, self._reviewed = best.slow, self.batches
        confirmed = best.slow and self._wasted >= _PATIENCE
        self.too_slow = (tuple(ranks[i] for i in best.slow), best.batches) if confirmed else None
        advice = tuple(self.specs[index].rank for index in best.indices), self.left_out
        gains = gain, forecast.gains()
        self.plan = Plan(self._sync, self.mode, ranks, fastest, *times, *gains, *advice)


def _first_speeds(specs: Sequence[RankSpec]) -> list[float]:
    """Before anything is measured, the split that is likeliest to fit every card."""
    cards = [spec.free_memory for spec in specs if spec.free_memory]
    return [spec.free_memory or fmean(cards or [1]) for spec in specs]
