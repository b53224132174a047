"""Keeps one group of ranks together through passes, batches and backwards, in its planned mode."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from nbdist.errors import UsageError
from nbdist.train.data.shares import Share, Shares
from nbdist.train.meetings import Meetings, Phase
from nbdist.train.planning.meter import Meter
from nbdist.train.planning.planner import Planner
from nbdist.train.state import RunState
from nbdist.train.sync.drift import DriftCheck
from nbdist.train.sync.gradients import GradientExchange, group_into_buckets
from nbdist.train.sync.local import LocalSteps
from nbdist.train.sync.loss import Contribution, Loss, Outcome, SharedLoss, own_outcome
from nbdist.train.sync.pairs import PairCheck, candidates
from nbdist.train.sync.strategy import Strategy
from nbdist.train.sync.weighting import AMBIGUOUS, Weighting

_UNEQUAL = 3
"""The batches whose losses a group must have read on unequal shares, before it allows equal."""


class Syncer:
    def __init__(self, meetings: Meetings, planner: Planner, meter: Meter, state: RunState) -> None:
        self.meetings, self.planner, self.peers = meetings, planner, meetings.peers
        self._meter, self._state = meter, state
        self._drift = DriftCheck(self.peers, len({spec.build for spec in planner.specs}) == 1)
        self._weighting, self._strategy, self._in_doubt = Weighting(), Strategy(), False
        self._pairs, self._unequal_batches = PairCheck(), 0
        self._losses: set[tuple[int, int]] = set()
        """Each loss so far, as its backward's index in the batch and its number of terms."""
        self._mode, self.unsent = planner.mode, False
        """Whether the gradients are this rank's own weighted part, which has yet to be sent."""
        self._trained: dict[Tensor, None] = {}
        """The parameters that have needed gradients in this pass. A loop may freeze and thaw."""

    @property
    def lockstep(self) -> bool:
        return self._strategy.lockstep

    @property
    def local(self) -> bool:
        return self.peers.size > 1 and not self.lockstep

    @property
    def shares(self) -> Shares:
        """The plan's, which are kept unequal for as long as the loss has yet to be read."""
        unread = self._unequal_batches < _UNEQUAL or self._weighting.has_guesses
        return self.planner.shares._replace(unequal=self.lockstep and unread)

    @property
    def reached(self) -> set[Tensor]:
        """The parameters that have been given a gradient of the whole batch."""
        return self._strategy.reached

    def begin_pass(self, rows: int, batches: int | None) -> None:
        """Begin a pass or the rest of one, by first checking the ranks' weights."""
        planner, state = self.planner, self._state
        planner.work = planner.work._replace(rows=rows, batches=batches or math.inf)
        if self.peers.size > 1:
            self._drift.begin(state.parameters)
            self._review(plan=False, weights=True)
        stepped = {p for each in state.optimizers.values() for p in each.optimizer.state}
        self._train(
            [p for p in state.names if p.requires_grad or (p in stepped and p in self._trained)]
        )
        self._strategy.begin_pass()

    def between_batches(self) -> bool:
        """Returns whether the ranks have reviewed their shares."""
        planner, strategy = self.planner, self._strategy
        due = strategy.due(planner.rounds)
        reviews = (planner.review_due or due) and not strategy.busy
        if not (reviews or due or (self.lockstep and self._drift.has_moving_buffers)):
            return False
        with self._meter.waiting(self.peers.size > 1):
            if reviews:
                self._review(plan=True, weights=self.lockstep)
            if self._drift.has_moving_buffers and not strategy.busy:
                self._drift.share_moving_buffers(self._state.buffers())
            if due:
                strategy.between_batches(planner.rounds, planner.rows, self.meetings.steps)
            if planner.mode != self._mode:
                self._enter_mode()
        return reviews

    def backward(
        self,
        loss: Loss,
        run: Callable[[], None],
        index: int,
        share: Share,
        scale: float,
        more: bool,
    ) -> Outcome | None:
        """Run a backward. None means that another rank has skipped the batch."""
        if not self.lockstep:
            self.unsent = False
            with self._meter.timing_backward():
                run()
            self._include_thawed()
            return own_outcome(loss, scale)
        self._include_thawed()
        shared = SharedLoss(loss, scale)
        mine = Contribution(
            share, shared.forms, loss.recorded is not None, scale != 1, len(self._trained)
        )
        if loss.root is not None and not mine.lenient and self.shares.unequal:
            mine = mine._replace(pairs=candidates(loss.root, share.loaded))
        meeting, outcomes = self.meetings.start(Phase.BACKWARD, mine, index), list[Outcome | None]()

        unsent, is_part = self.unsent, loss.part is not None and share.rows > 0
        # Gradients that are added to others on this rank must have their weight already.
        early = shared.has_several_terms or ((more or unsent) and not is_part)

        def weight(wait: bool) -> float | None:
            if not outcomes and (wait or meeting.arrived):
                outcomes.append(self._weigh(shared, index, meeting.wait()))
            if not outcomes or outcomes[0] is None:
                return None
            return float(unsent or share.rows > 0) if early else shared.weights[0]

        if early:
            with self._meter.waiting():
                if weight(True) is None:
                    return None
        with shared.terms_weighted() if early else nullcontext():
            if more:
                with self._meter.timing_backward():
                    run()
                with self._meter.waiting():
                    weight(True)
            else:
                self._strategy.backward(run, index, weight, scale, unsent)
        self.unsent = more
        shared.give_whole_values()
        return outcomes[0]

    def check_divisors(self, accumulating: bool) -> None:
        """Call it at a batch's first backward, which shows whether the last batch has stepped."""
        in_doubt, self._in_doubt = self._in_doubt, False
        if in_doubt and accumulating:
            raise UsageError(AMBIGUOUS)

    def end_batch(self) -> None:
        self.planner.batches += 1
        self._strategy.count_batch()

    def equalise(self) -> None:
        """Leave every rank with the same weights and buffers. The ranks have just met."""
        if self.peers.size > 1:
            self._close()
            state = self._state
            trained = {state.names[p]: p for p in self._trained if p in state.names}
            self._drift.equalise(trained, state.parameters, state.buffers(), self.planner.rows)

    def _weigh(
        self, shared: SharedLoss, index: int, everyones: Sequence[Contribution] | None
    ) -> Outcome | None:
        if everyones is None:
            return None
        if len({each.parameters for each in everyones}) > 1:
            raise UsageError("The ranks train different parameters. Freeze the same ones on each.")
        self._pairs.check(index, [(each.share.loaded, each.pairs) for each in everyones])
        outcome = shared.weigh(self._weighting, index, everyones, self.peers.index)
        self._in_doubt |= shared.in_doubt
        if (loss := (index, max(each.terms for each in everyones))) not in self._losses:
            self._losses.add(loss)  # A term may begin late, as after a warm-up.
            self._unequal_batches = 0
        self._unequal_batches += not index and len({each.share.loaded for each in everyones}) > 1
        return outcome

    def _review(self, plan: bool, weights: bool) -> None:
        state, sample = self._state, None
        if self.peers.size > 1:
            buffers = state.buffers()
            sample = self._drift.sample(state.parameters if weights else {}, buffers)
        measured = self._meter.measured(self.planner.recent_syncs) if plan else None
        everyones = self.meetings.hold(Phase.REVIEW, (measured, sample))
        assert everyones is not None
        if sample:
            self._drift.check([each for _, each in everyones], state.parameters, buffers)
        if plan:
            self.planner.review([each for each, _ in everyones])

    def _include_thawed(self) -> None:
        if any(p.requires_grad and p not in self._trained for p in self._state.names):
            if self.local:
                self.meetings.hold(Phase.BACKWARD)
            self._train([p for p in self._state.names if p.requires_grad or p in self._trained])

    def _train(self, parameters: Sequence[Tensor]) -> None:
        if list(map(id, parameters)) == list(map(id, self._trained)):
            return
        self._close()
        self._trained, planner = dict.fromkeys(parameters), self.planner
        values, buckets = sum(p.numel() for p in parameters), len(group_into_buckets(parameters))
        planner.work = planner.work._replace(values=values, buckets=buckets)
        if planner.link is None and self.peers.size > 1:
            planner.link = self._meter.try_link(self.peers, values)
        self._enter_mode()

    def _enter_mode(self) -> None:
        self._mode, parameters, reached = self.planner.mode, list(self._trained), self.reached
        self._strategy = Strategy()
        self._meter.forget_syncs()
        if self.peers.size > 1 and parameters and self._mode == "local":
            self._strategy = LocalSteps(parameters, self.peers, self.meetings.steps)
        elif self.peers.size > 1 and parameters:
            models, compressed = self._state.by_model(parameters), self._mode == "compressed"
            self._strategy = GradientExchange(models, self.peers, self._meter, compressed)
        self._strategy.reached |= reached
        self.meetings.lockstep = not self.local

    @torch.no_grad()
    def _close(self) -> None:
        self._strategy.close(self.planner.rounds, self.planner.rows, self.meetings.steps)
