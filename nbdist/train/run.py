"""The core of training on one rank: it owns the position, and commits or voids each step.

An adapter drives it:

    run.enter_cell(...)             in each later cell
    run.resume()                    before an epoch's code
    run.begin_pass(epoch, index)
    while loaded := run.next_batch():
        run.backward(loss, backward)
        if run.begin_step(optimizer): ...
        run.end_step(optimizer)
        run.end_batch()
    run.end_epoch(epoch)            or run.leave_pass(), and run.stop() after an error

Each committed step leaves a mark. A fault, a joining rank and a checkpoint all go on from one.
`replica.py` keeps the mark, `passes.py` moves between batches, and this file works within one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nbdist.errors import UsageError
from nbdist.train.data.generators import States, packed
from nbdist.train.meetings import Phase
from nbdist.train.passes import Passes
from nbdist.train.replica import Options
from nbdist.train.state import RunState
from nbdist.train.step import OpenBatch
from nbdist.train.sync.loss import Loss

T = TypeVar("T")

_LONGEST_STEP, _AFTER_STEP = 60.0, 0.5
"""Seconds for which a stop waits for the optimizer, and for the code that follows a backward or a
step. A checkpoint that is written on a stop therefore holds no half of a step."""
_FIRST_BATCHES = 16
"""The batches in which an optimizer that has not yet stepped after another is expected to."""


class Run(Passes):
    def __init__(
        self, state: RunState, loader: DataLoader[Any], options: Options, steps: int = 0
    ) -> None:
        super().__init__(state, loader, options, steps)
        self._void_step, self._step_began = False, 0.0
        self._meet()

    def gather(self, mine: T, doing: str) -> list[T] | None:
        """Every rank's value, or None if a rank has been lost."""
        if not self.members.fault:
            with self.members.surviving(), self._meter.waiting():
                return self.syncer.peers.gather(mine, doing)
        return None

    def backward(self, loss: Loss, backward: Callable[[], None], more: bool = False) -> None:
        """Run `backward`, and leave the whole batch's gradients and loss on every rank.

        With `more`, another backward comes before the step, and these gradients travel with its.
        The step must have begun with no gradients.
        """
        batch, counter, ran = self._open, self.counter, list[bool]()

        def run() -> None:
            ran.append(True)
            backward()

        if not batch.backwards:
            self.syncer.check_divisors(counter.accumulating)
        outcome, self.syncer.meetings.steps = None, counter.steps
        with self.cell.loss_scale() as scale:
            self._rescale_gradients(scale)
            if not (batch.void or self.members.fault):
                with self.members.surviving():
                    outcome = self.syncer.backward(
                        loss, run, batch.backwards, batch.share, scale, more
                    )
        batch.backwards += 1
        self.started = self.trained = self.members.trained_in_cell = True
        counter.count_backward(outcome)
        if outcome is None:
            if not ran:
                backward()
            self._void(batch, loss)
        self.cell.hold_interrupts(_AFTER_STEP)

    def backward_alone(self, backward: Callable[[], None]) -> None:
        """Run a backward on rows that no other rank has. Its gradients travel with the next's."""
        backward()
        self.syncer.unsent = self.syncer.lockstep

    def begin_step(self, optimizer: Optimizer) -> bool:
        """Whether this step takes effect. If not, the optimizer's gradients have been removed."""
        key, unstepped = self.state.track(optimizer), self.mark.snapshot.unstepped
        void = bool(self.batch and self.batch.void) or self.counter.overflowed(optimizer)
        if void or self.counter.calls < self.counter.applied:
            optimizer.zero_grad(set_to_none=True)  # which makes optimizers skip each parameter
        elif self._more_backwards and key not in unstepped and not self.mark.position.applied:
            self._amend(unstepped={**unstepped, key: self.state.before_step(key)})
        self.cell.hold_interrupts(_LONGEST_STEP)
        self._stepping, self._void_step, self._step_began = True, void, self._meter.now()
        return not void

    def end_step(self, optimizer: Optimizer) -> None:
        counter, syncer, before = self.counter, self.syncer, self.counter.steps
        self._meter.batch.stepping += self._meter.now() - self._step_began
        self._stepping = False
        if self._void_step:
            counter.drop_gradients()
        else:
            self._report_loss(counter.count_step(key := self.state.track(optimizer)))
            self._uncounted += counter.steps - before
            if key not in self.mark.snapshot.unstepped:  # so the steps so far must stand
                at = replace(self.mark.position, applied=max(counter.calls, counter.applied))
                self.mark = replace(self.mark, position=at)
                self._amend(unstepped={})
        syncer.meetings.steps = counter.steps
        self.cell.hold_interrupts(_AFTER_STEP if self.batch else 0)
        if not self.batch and syncer.local and not self.members.fault:
            with self.members.surviving():  # Each rank has applied gradients of its own.
                self._settle(Phase.PASS_END)

    def take_whole_batch(self, loss: float, random: States) -> None:
        """Open the pass's next batch, whose backward every rank has already run on all its rows.

        The first rank's gradients, loss and generators' states stand for the batch.
        """
        snapshot = self.state.snapshot(gradients=True)
        if self.next_batch() is None:
            raise UsageError("This pass was finished before. Call model.train() before its loop.")
        batch, peers = self._open, self.syncer.peers
        with self.members.surviving():
            snapshot, loss, random = peers.share((snapshot, loss, packed(random)), 0)
            self.state.restore(snapshot)
            self.generators.restore(random)
        batch.backwards, batch.void, batch.timed = (
            self._most_backwards,
            bool(self.members.fault),
            False,
        )
        self.counter.count_loss(loss)
        self.syncer.reached.update(self.state.parameters[name] for name in snapshot.gradients)
        self.started = self.trained = self.members.trained_in_cell = True

    @property
    def _more_backwards(self) -> bool:
        """Whether a backward may follow this step. The batch may then break, and be done again."""
        given = len(self.state.given)
        early = self.syncer.planner.batches < _FIRST_BATCHES
        unseen = early and self._most_calls < given and self.counter.calls + 1 < given
        return self.batch is not None and (unseen or self.batch.backwards < self._most_backwards)

    def _void(self, batch: OpenBatch, loss: Loss) -> None:
        """Let the rest of a batch's code run harmlessly: a zero loss, and finite gradients."""
        if not batch.void:  # That code may still update a kept object.
            self._keep_objects()
            self._random_when_void = self.generators.capture()
        batch.void = True
        for tensor in [loss.root, *loss.scalars.values()]:
            if tensor is not None:
                tensor.data.fill_(self.mark.loss if self._repeating else 0)
        for parameter in self.state.names:
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None

    def _report_loss(self, loss: float) -> None:
        if not self.syncer.local:
            self.history.set_loss(self.counter.steps, loss)
        else:
            self.history.note_loss(
                self.counter.steps, loss, self.batch.share.rows if self.batch else 1
            )

    def _rescale_gradients(self, scale: float) -> None:
        """Gradients that came from a mark or another rank lack this rank's GradScaler's factor."""
        if self.counter.accumulating and scale != self.state.gradient_scale:
            for parameter in self.state.names:
                if parameter.grad is not None:
                    parameter.grad.mul_(scale / self.state.gradient_scale)
        self.state.gradient_scale = scale
