"""One rank's copy of a run: its position, its mark, and going back to that mark or saving it."""

import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from nbdist.train import fleet
from nbdist.train.checkpoints.saver import Saver
from nbdist.train.data.compare import DataCheck
from nbdist.train.data.generators import Generators
from nbdist.train.data.order import Order
from nbdist.train.history import History
from nbdist.train.mark import Mark, Position
from nbdist.train.members import LoopProgress, Members
from nbdist.train.planning.meter import Meter
from nbdist.train.planning.plan import Sync
from nbdist.train.state import RunState, Trained
from nbdist.train.step import OpenBatch, StepCounter
from nbdist.train.sync.syncer import Syncer

_LONGEST_WRITE = 600.0
"""Seconds for which a stop waits for a checkpoint."""


class Options(NamedTuple):
    sync: Sync = "exact"
    checkpoint: Path | None = None
    checkpoint_every: float = 60.0
    max_rows: int | None = None
    rows_in_turn: bool = False
    """Whether a rank computes its rows one after another, so that more need no more memory."""


class Replica:
    """`steps` are those that the state has made already, by a framework's own checkpoint."""

    def __init__(
        self, state: RunState, loader: DataLoader[Any], options: Options, steps: int
    ) -> None:
        self.state, self.loader, self.options = state, loader, options
        self.history, self.counter = History(), StepCounter()
        self.generators = Generators(loader, state.device)
        self.history.load(None, steps)
        self.position = Position(steps=steps)
        """It is ahead of the mark's while gradients accumulate."""
        self.mark = Mark(
            uuid.uuid4().hex, self.position, state.snapshot(), self.generators.capture()
        )
        self.batch: OpenBatch | None = None
        self.started = False
        """Whether a backward has run since `prepare`."""
        self._meter = Meter(state.device, options.max_rows, options.rows_in_turn)
        data, path = DataCheck(loader, self.generators), options.checkpoint
        self.saver = Saver(path, options.checkpoint_every, state, data) if path else None
        self.members = Members(state, data, self._meter, options.sync, self.saver, self.history)
        self._pass: tuple[int, int] | None = None
        """The epoch and the index of the open pass."""
        self._before_pass = self.mark
        """The mark to go back to if that pass trains nothing."""
        self._begun: Mark | None = None
        """The mark of a pass that was left before it had trained, which an error makes count."""
        self._arrived = False
        """Whether the present group of ranks has begun to train in the open pass."""
        self._resumed = False
        """Whether the running epoch is one that was cut short before."""
        self._stale_random = False
        """Whether the mark's generator states came from elsewhere, and are not yet in use."""
        self._stepping = False
        self._uncounted = 0
        """Steps that `RunState.trained` does not yet show."""
        self._rates_when_left = state.rates()

    @property
    def cell(self) -> fleet.CellContext:
        return self.members.cell

    @property
    def syncer(self) -> Syncer:
        return self.members.syncer

    def enter_cell(self, resume: bool) -> None:
        """Meet the ranks of a later cell. Without `resume`, an unfinished epoch is given up."""
        self.members.enter_cell()
        if resume and not self.mark.position.done:
            self._keep_edits()
        else:
            random = self.mark.random
            self.state.find_schedulers()
            self._commit(replace(self.position, done=True, passes=0, batch=0), None)
            self.mark = replace(self.mark, random=random) if self._stale_random else self.mark
        self._meet()

    def resume(self) -> None:
        """Before an epoch's code runs: catch up with the other ranks, and return to the mark."""
        self.syncer.meetings.raise_disagreement()
        if self.members.changed:
            self._meet()
        if not self.mark.position.done:
            self._keep_edits()
            self._rewind()
        elif self._stale_random:
            self.state.find_schedulers()
            self.generators.restore(self.mark.random)
        self._resumed, self._stale_random = not self.mark.position.done, False

    def note_settings(self) -> None:
        """Let the mark hold what a scheduler has changed since the last batch was committed."""
        if self.mark.position == self.position:
            self._keep_settings()

    def stop(self, failed: bool = True) -> None:
        """Save the mark, after an error or a break. The live objects stay as they are."""
        if failed and self._begun:
            self.mark, self.position, self._begun = self._begun, self._begun.position, None
        self.batch, self._pass, self._rates_when_left = None, None, self.state.rates()
        if not self._stepping:  # otherwise the weights are half way through a step
            self.cell.hold_interrupts(_LONGEST_WRITE)
            self.save(wait=True)
            self.cell.hold_interrupts(0)

    def save(self, wait: bool) -> None:
        self._count_trained()
        if self.saver and self.started:
            if self.members.writes:
                self.saver.save(self.mark, self.history, wait)
            self.saver.saved(self.mark)
            self.syncer.meetings.save_agreed = False

    def _meet(self) -> None:
        self._count_trained()
        in_epoch = self._pass[0] if self._pass else None
        mark = self.members.meet(self.mark, LoopProgress(self.started, in_epoch))
        if mark is not self.mark:
            self.mark, self._stale_random = mark, True
        self._arrived, self._rates_when_left = False, self.state.rates()
        self._take_position()
        if self._pass:
            self._before_pass = self.mark
            self._rewind()

    def _take_position(self) -> None:
        mark = self.mark
        self.position = replace(mark.position, applied=0)
        self.counter.reset(
            mark.position.steps, mark.position.applied, mark.loss, bool(mark.snapshot.gradients)
        )
        self.history.truncate(mark.position.steps)
        self.syncer.meetings.steps = mark.position.steps

    def _rewind(self) -> None:
        self.state.restore(self.mark.snapshot)
        self._amend(unstepped={})
        self.generators.restore(self.mark.random)
        self._rates_when_left, self._stale_random = self.state.rates(), False
        self._take_position()

    def _keep_edits(self) -> None:
        """A learning rate that the user has set since the loop was left outlasts the rewind."""
        if not self.state.find_schedulers() and self.state.rates() != self._rates_when_left:
            self._keep_settings()

    def _keep_settings(self) -> None:
        self._amend(settings=self.state.settings())

    def _amend(self, **fields: Any) -> None:
        self.mark = replace(self.mark, snapshot=self.mark.snapshot._replace(**fields))

    def _commit(self, position: Position, order: Order | None) -> None:
        counter = self.counter
        self.position = replace(position, steps=counter.steps)
        own_stream = order and self.syncer.peers.index  # Only the first rank's is one machine's.
        random = self.mark.random if own_stream else self.generators.capture()
        snapshot = self.state.snapshot(gradients=counter.accumulating)
        self.mark = Mark(self.mark.run, self.position, snapshot, random, order, counter.loss)
        counter.calls, counter.applied, self._begun = 0, 0, None
        counter.begin_batch()

    def _keep_objects(self) -> None:
        """Copy the kept objects into the mark, before code runs that may have to be undone."""
        self._amend(kept=self.state.kept.complete(self.mark.snapshot.kept))

    def _count_trained(self) -> None:
        if steps := self._uncounted:
            trained = self.state.trained().items()
            self.state.set_trained(
                {name: Trained(t.steps + steps, self.mark.run) for name, t in trained}
            )
        self._uncounted = 0
