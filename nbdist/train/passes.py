"""Takes a rank through a pass over the loader, batch by batch, with the ranks that take part."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from nbdist.train.data.feed import Feed, IndexedFeed
from nbdist.train.data.generators import States, derive_seed, packed
from nbdist.train.data.order import Order
from nbdist.train.data.stream import StreamFeed
from nbdist.train.mark import Position
from nbdist.train.meetings import Phase
from nbdist.train.members import Absence
from nbdist.train.planning.plan import Plan
from nbdist.train.replica import Options, Replica
from nbdist.train.state import RunState
from nbdist.train.step import OpenBatch


class StepEvent(NamedTuple):
    position: Position
    plan: Plan | None
    last: bool
    """Whether it ends a pass, in which case it may repeat the last step."""
    epochs: int | None
    batches: int | None
    """The run's epochs and an epoch's batches, where they are known."""
    history: list[dict[str, Any]]
    saved: str
    """When and where the last checkpoint was written, as a sentence."""
    stopped: bool = False
    last_step: int | None = None
    """The step at which the run ends, if its length is given in steps."""


class Passes(Replica):
    def __init__(
        self, state: RunState, loader: DataLoader[Any], options: Options, steps: int
    ) -> None:
        super().__init__(state, loader, options, steps)
        self.listeners: list[Callable[[StepEvent], None]] = []
        """Called after each batch that has made a step."""
        self.epochs: int | None = None
        """How many the loop will run, if its adapter knows."""
        self.leaves_out = False
        """An adapter sets it if a rank can miss batches of its loop with no harm."""
        self.trained = self.was_left_out = False
        """Whether the open pass has run a backward, and whether it went on without this rank."""
        self.totals: Callable[[], dict[str, float]] = dict
        """An adapter sets it to have some numbers gathered when the ranks end or leave a pass."""
        self.everyones_totals: Sequence[dict[str, float]] = ()
        self.streams = isinstance(loader.dataset, IterableDataset)
        self._feed: Feed = (StreamFeed if self.streams else IndexedFeed)(loader, self.generators)
        self.members.prefetched = self._feed.ahead
        self._repeating = False
        """Whether the loop gets its last batch again, so that it can break where it has before."""
        self._most_backwards, self._most_calls = 1, 0
        """The most that a batch has made so far. One with fewer may be skipped, or cut short."""
        self._event: StepEvent | None = None
        self._random_when_void: States | None = None
        """The generators' states at the backward where this rank learned of a skip."""

    def begin_pass(self, epoch: int, index: int = 0, batch: int = 0) -> None:
        """Begin an epoch's pass of this index at `batch`, or go on with it from the mark."""
        self.syncer.meetings.raise_disagreement()
        self.state.refresh()
        if self.saver or self.cell.elastic or not self.members.trained_in_cell:
            self.state.find_schedulers()
        at, self._before_pass, self.history.epoch = self.mark.position, self.mark, epoch
        place, self._pass = (at.epoch, at.passes), (epoch, index)
        if place > self._pass or (place == self._pass and (self.mark.order or self._resumed)):
            self._rewind()
        else:
            self._commit(
                replace(self.position, epoch=epoch, done=False, passes=index, batch=batch), None
            )
        self.trained = self._arrived = self._resumed = self._repeating = False

    def next_batch(self) -> tuple[Any] | None:
        """This rank's rows of the pass's next batch, or None once the pass is over."""
        members = self.members
        while True:
            # A broken step runs to its end, so that the user's count of batches stays aligned.
            if members.changed and not (self.counter.accumulating and self._has_batch()):
                self._meet()
            if (self.position.epoch, self.position.passes) != self._pass:
                self._pass = None
                return None
            if not members.changed:
                with members.surviving():
                    self._prepare_batch()
            if self._repeating or (self.mark.after_break and self._has_batch()):
                return self._repeat_last_batch()
            if self._has_batch() and (self.counter.accumulating or not members.fault):
                return self._load_batch()
            if self._pass is None:
                return None

    def end_batch(self) -> None:
        """Commit the batch, or take the state of a rank that has skipped it."""
        batch, members, meetings = self._open, self.members, self.syncer.meetings
        if self._repeating:
            self._end_repeat()
            if self.mark.after_break:  # The loop has not broken again, so the pass goes on.
                self.mark = replace(self.mark, after_break=False)
            else:
                self.stop(failed=False)
            return
        self._note_logs(batch)
        skips = self.syncer.lockstep and (batch.void or batch.backwards < self._most_backwards)
        if not members.fault and (skips or (self.history.has_unsent and not self.syncer.local)):
            with members.surviving():
                with self._meter.waiting(self.syncer.lockstep):
                    voided = meetings.hold(Phase.BATCH_END, batch.void)
                if voided and any(voided):
                    self._adopt_skip(voided.index(False))
                    batch.void, batch.backwards = False, 0
        self._close_batch()
        if self.saver:
            alone = self.syncer.peers.size == 1 or not self.options.checkpoint_every
            if self.mark.position == self.position and (
                meetings.save_agreed or (alone and self.saver.due)
            ):
                self.save(wait=False)
            meetings.wants_save = self.saver.due
        self.cell.release_interrupts()

    def leave_pass(self, by_break: bool = False) -> None:
        """The loop has been left early, by a break or by an error."""
        whole = self.counter.calls >= max(self._most_calls, len(self.state.given))
        if self._repeating:
            self._end_repeat()
            self._arrived = False  # The other ranks have left too, and hold no meeting.
        elif self.batch and whole:
            self._note_logs(self.batch)
            self._close_batch()
        by_break &= self.batch is None and self.mark.position == self.position
        void, self.batch = bool(self.batch and self.batch.void), None
        self.cell.hold_interrupts(0)
        self._feed.end()
        try:
            if self._arrived and not (self.cell.interrupted or self._stepping):
                if not self.members.fault:
                    with self.members.surviving():
                        self.trained |= bool(self.members.whole)
                        if self._settle(Phase.LEAVE, void) and self.members.whole:
                            self._call_back(leaving=True)
                if self.members.fault:
                    self._meet()
        finally:
            if by_break and self.mark.order:
                self.mark = replace(self.mark, after_break=True)
            self.stop(failed=False)

    def pause(self) -> None:
        """The epochs' loop has been left too, so a resume takes up the pass where it is."""
        self.mark = replace(self.mark, after_break=False)
        self.stop()

    def equalise(self) -> None:
        """Leave the ranks with the same weights in the middle of a pass. All must call it."""
        if self.trained and self._arrived and not self.members.fault:
            with self.members.surviving(), self._meter.waiting():
                self._settle(Phase.PASS_END)

    def end_epoch(self, epoch: int, wait: bool = False) -> None:
        """All of an epoch's code has run."""
        at = self.position
        self._commit(replace(at, epoch=epoch, done=True, passes=0, batch=0), None)
        self.save(wait)
        if self.saver and self._event:
            self._tell(self._event._replace(saved=self.saver.describe_last()))

    def report_stop(self, saved: str = "") -> None:
        """After the stop button: say where the run is and what was saved, and not at which line.

        `saved` describes the checkpoints of a framework, which writes its own.
        """
        self.cell.stop_explained = True
        saved = self.saver.describe_last() if self.saver else saved
        if self._event:
            self._tell(
                self._event._replace(position=self.mark.position, last=True, saved="", stopped=True)
            )
        if self.members.leads:
            unsaved = "Nothing was saved, as prepare had no checkpoint. The weights are in memory."
            print(f"Stopped after step {self.mark.position.steps:,}. {saved or unsaved}")

    @property
    def _open(self) -> OpenBatch:
        assert self.batch is not None
        return self.batch

    def _has_batch(self) -> bool:
        order = self.mark.order
        return self._arrived and order is not None and self._feed.has(order, self.position.batch)

    def _prepare_batch(self) -> None:
        """Meet the other ranks as needed, so that there is a batch or the pass is over."""
        syncer, members, at = self.syncer, self.members, self.position
        order = self.mark.order or self._draw_order()
        order = self._feed.seek(order, at.batch, self.mark.position.batch, at.epoch, syncer.peers)
        if order is not self.mark.order:
            self.mark = replace(self.mark, order=order)
        if not self._arrived:
            self._arrive(order)
        at_mark, planner = self.mark.position == at, syncer.planner
        if members.absence and at_mark and at.batches >= members.absence.until:
            members.absence = None
        if members.whole and not (members.absence and self._has_batch()):
            self._call_back(leaving=False)
        elif not self._has_batch():
            self._end_pass()
        elif not members.whole and members.absence and at_mark:
            self._leave_out()
        else:
            reviewed = syncer.between_batches()
            if reviewed and self.leaves_out and planner.too_slow and at_mark and not members.whole:
                members.absence = Absence(planner.too_slow[0], at.batches + planner.too_slow[1])
                self._leave_out()

    def _draw_order(self) -> Order:
        drawn = self._feed.begin(self.position.epoch)
        order, random = self.syncer.peers.share(
            (drawn._asdict(), packed(self.generators.capture())), 0, "beginning a pass"
        )
        self.generators.restore(random)
        self.mark = replace(self.mark, order=(shared := Order(**order)), random=random)
        return shared

    def _arrive(self, order: Order) -> None:
        """Begin to train with this group of ranks, at the pass's start or in its middle."""
        if self.saver:
            self.saver.check_all_given()
        for tracked in self.state.optimizers.values():
            tracked.check_schedulers_claimed()
        whole = self.loader.batch_size or int(order.edges[-1]) / max(len(order.edges) - 1, 1)
        self.syncer.begin_pass(max(round(whole), 1), self._feed.batches)
        self._feed.restart()
        self._arrived = True
        self.cell.caught_up()

    def _load_batch(self) -> tuple[Any]:
        syncer, order, number = self.syncer, self.mark.order, self.position.batch
        assert order is not None
        self._meter.begin_batch(syncer.planner.times_this_batch)
        if syncer.peers.index:
            self.generators.seed(derive_seed(order.seed, number, syncer.peers.index))
        ahead = max(spec.prefetched for spec in syncer.planner.specs)
        rows, share = self._feed.take(order, number, syncer.peers.index, syncer.shares, ahead)
        self.batch = OpenBatch(share, self._feed.rows(order, number))
        self._meter.batch.rows = share.loaded
        syncer.meetings.batch += 1
        self._random_when_void = None
        self.counter.begin_batch()
        return (rows,)

    def _close_batch(self) -> None:
        batch, counter, at = self._open, self.counter, self.position
        self.batch, stepped = None, counter.stepped
        self.syncer.end_batch()
        if batch.backwards and not batch.void:
            self.history.rows[counter.steps + (not stepped)] += batch.rows
            if batch.timed:
                self._meter.end_batch()
            self._most_backwards = max(self._most_backwards, batch.backwards)
            self._most_calls = max(self._most_calls, counter.calls)
        self.position = replace(at, batch=at.batch + 1, batches=at.batches + 1)
        if not batch.void and (stepped or not counter.accumulating):
            self._commit(self.position, self.mark.order)
        if stepped:
            self._before_pass = self.mark  # which frees the older one's copies
            self._emit(last=False)

    def _note_logs(self, batch: OpenBatch) -> None:
        if batch.logs and batch.backwards and not batch.void:
            means = {name: float(value) for name, value in batch.logs.items()}
            self.history.note(
                self.counter.steps + (not self.counter.stepped), means, batch.share.rows
            )

    def _adopt_skip(self, source: int) -> None:
        """Take the state of a rank that has skipped this batch, as one machine would have."""
        state, counter, peers = self.state, self.counter, self.syncer.peers
        mine = state.dump(state.snapshot(gradients=True)), vars(counter), self.history.entries[-1:]
        content, counts, last = peers.share(mine, source)
        if peers.index != source:
            state.load(content)
            vars(counter).update(counts)
            for entry in last:
                self.history.set_loss(entry["step"], entry["loss"])
        self.syncer.meetings.steps = counter.steps
        if random := self._random_when_void:  # One machine would not have run the code since.
            self.generators.restore(random)

    def _settle(self, phase: Phase, void: bool = False) -> bool:
        """Leave the ranks with the same weights and generators, if all have come to this place."""
        syncer = self.syncer
        if (everyones := syncer.meetings.hold(phase, (self.trained, void, self.totals()))) is None:
            return False
        trained, voided, self.everyones_totals = zip(*everyones, strict=True)
        if any(voided):
            self._adopt_skip(voided.index(False))
        self.trained, self.counter.steps = any(trained), syncer.meetings.steps
        if self.trained:
            syncer.equalise()
        elif not self._before_pass.order:  # A look at the batches is no part of the run.
            self._begun, self.mark = self.mark if phase == Phase.LEAVE else None, self._before_pass
            self.position = replace(self.mark.position, applied=0)
        if syncer.peers.size > 1:
            if syncer.peers.index:  # so that only what the first rank has drawn from travels
                self.generators.restore(self.mark.random)
            self.generators.restore(syncer.peers.share(packed(self.generators.capture()), 0))
        self._emit(last=True)
        return True

    def _end_pass(self) -> None:
        self._feed.end()
        self._settle(Phase.PASS_END)
        if self.mark.order:
            self._commit(replace(self.position, passes=self.position.passes + 1, batch=0), None)
            self._keep_objects()
        self._pass = None
        self._count_trained()

    def _emit(self, last: bool) -> None:
        at, plan = replace(self.position, steps=self.counter.steps), self.syncer.planner.plan
        saved = self.saver.describe_last() if self.saver else ""
        event = StepEvent(
            at, plan, last, self.epochs, self._feed.batches, self.history.entries, saved
        )
        self._tell(event)

    def _tell(self, event: StepEvent) -> None:
        self._event = event
        for listener in self.listeners:
            listener(event)

    # Ranks that would slow the run.

    def _leave_out(self) -> None:
        """Go on without the ranks that are too slow, or on those, wait to be called back."""
        self._join_local_steps()
        self._arrived = False
        if self.members.leave_out():
            self.syncer.meetings.steps = self.counter.steps
            self.generators.restore(self.mark.random)  # This may now be the first rank.
            return
        self._feed.end()
        self.was_left_out = self.trained = True
        leaving = self.members.call_back()
        self._meet()
        self._repeating = leaving

    def _call_back(self, leaving: bool) -> None:
        self._join_local_steps()
        if not leaving:
            self._commit(self.position, self.mark.order)
        self.members.call_back(leaving)
        self._meet()

    def _join_local_steps(self) -> None:
        if self.syncer.local and self.syncer.meetings.hold(Phase.PASS_END) is not None:
            self.counter.steps = self.syncer.meetings.steps
            self.syncer.equalise()
            self._commit(self.position, self.mark.order)

    def _repeat_last_batch(self) -> tuple[Any]:
        """The last batch again, with no effect, for a resume or a rank that was left out."""
        assert self.mark.order is not None
        number = max(self.position.batch - 1, self.mark.order.first)
        self.position, self._repeating = replace(self.position, batch=number), True
        self._feed.restart()
        self._feed.has(self.mark.order, number)  # which makes a stream read it
        loaded = self._load_batch()
        self._open.void = True
        self._keep_objects()
        return loaded

    def _end_repeat(self) -> None:
        self.batch, self._repeating = None, False
        self._rewind()
        self._feed.restart()
