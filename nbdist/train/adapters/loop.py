"""Follows a plain loop's epochs and passes, which reach nbdist only as iterations of the loader."""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakMethod, WeakSet

import torch
import torch.distributed as dist

from nbdist.compat.python_frames import left_by_break, shift_enumerates
from nbdist.errors import UsageError
from nbdist.group.errors import GroupError
from nbdist.train import fleet
from nbdist.train.adapters import hooks
from nbdist.train.adapters.steps import LoopSteps
from nbdist.train.adapters.totals import differing, watch_totals
from nbdist.train.members import FellBehind
from nbdist.train.peers import Peers
from nbdist.train.run import Run
from nbdist.train.view.live import show

_USE_EPOCHS = "for epoch in loader.epochs(n):"
_WOULD_REPEAT = (
    "This run is {} epoch {}, but this loop starts at epoch {}, so it would run the code of "
    f"finished epochs again on later weights. Write its outer loop as  {_USE_EPOCHS}"
)
_NO_REJOIN = (
    "A machine cannot rejoin this cell after its first epoch, since it would run the code of "
    f"finished epochs again. To let it, write the outer loop as  {_USE_EPOCHS}"
)
_ONE_RUN = (
    "An --elastic cell can have one prepare, since a machine that joins runs the cell from its "
    "top. Give it several models and optimizers in lists, and put each run in a cell of its own."
)
_PARTIAL = (
    "Epoch {} goes on {}, and so does enumerate's count. Totals that the loop adds up cover only "
    'the rest of it, or nothing.  loader.mean("loss")  covers it all, as do names in loader.log.'
)
_UNTRAINED = (
    "No backward ran in this pass, and each rank saw only its share of each batch. To see whole "
    "batches, loop under torch.no_grad(), or over loader.original. To skip a short last batch, "
    "give the DataLoader drop_last=True, since len(x) is this rank's share."
)
_OWN_TOTALS = (
    "The ranks have different values of {}, because each sees only its own rows, and len(x) counts "
    "only those. For the whole batch's figures, read the loss after backward, and call  "
    "loader.log(accuracy=...)  in each batch with a mean over its rows. An epoch's are then  "
    'loader.mean("loss")  and  loader.mean("accuracy").'
)
_FIXED_SIZE = (
    "This rank gets only its share of each batch of {} rows, and shares change. Where the code has "
    "that number for a batch's rows, write len(x)."
)
_CLOSED = (
    "This iterator's pass over the prepared loader has ended, as every pass does with its cell. "
    "Make a new one with  iter(loader),  or keep the whole loop in one cell."
)
_GOES_ON = "This run has done {} of its {} epochs, so the loop goes on with epoch {}."
_LEFT_OUT = (
    "This rank was left out of some batches, since it would have slowed the run. It has the run's "
    "weights, loader.history and all in keep=. Its own totals lack those batches."
)
_SUPERSEDED = (
    "Another training pass over this loader began inside this one. To look at batches, loop under "
    "torch.no_grad(), or over loader.original."
)

_elastic_cells = WeakSet[fleet.CellContext]()


def claim_cell(cell: fleet.CellContext) -> None:
    if cell.elastic:
        if cell in _elastic_cells:
            raise UsageError(_ONE_RUN)
        _elastic_cells.add(cell)
        cell.at_end.append(lambda _: _elastic_cells.discard(cell))


class PlainLoop:
    def __init__(self, run: Run) -> None:
        self.run, self.steps = run, LoopSteps(run)
        self.used = self._has_trained = False
        self._epoch: int | None = None
        """The epoch whose body `epochs` has open."""
        self._passes = self._next_epoch = 0
        """The open epoch's passes so far. Without `epochs`, each pass is an epoch, from 0."""
        self._whole_batch = 0
        self._plain_epoch: int | None = None
        """The last epoch that was begun without `epochs`. The end of its cell ends it."""
        self._open: object | None = None
        self._error: Exception | None = None
        """An error from the closing of a generator, which Python would only have printed."""
        self._said: set[str] = set()
        self._failed_cell: str | None = None
        self._entered()

    @property
    def batch(self) -> int:
        unshared = self.steps.unshared and not self.run.batch
        return self._whole_batch if unshared else self.run.position.batch

    def epochs(self, count: int | None) -> Iterator[int]:
        self._finish_pass()
        self._end_plain_epoch()
        self._enter(resume=True)
        run, epoch, ran = self.run, None, False
        run.epochs = count
        try:
            while True:
                run.resume()
                at = run.mark.position
                if count is not None and at.epoch + at.done >= count:
                    break
                epoch = at.epoch + at.done
                if not ran and at.done and epoch and count and run.started:
                    self.say(_GOES_ON.format(epoch, count, epoch), sys.stdout)
                ran = True
                if not at.done and (at.batch or at.passes):
                    where = f"from batch {at.batch}" if at.batch else "after its last batch"
                    self.say(_PARTIAL.format(epoch, where), sys.stdout)
                self._epoch, self._passes = epoch, 0
                yield epoch
                self._finish_pass()
                self._end_epoch(epoch)
        except GeneratorExit:
            # A break after whole passes ends the epoch. An error leaves it to be resumed.
            if not left_by_break() or epoch is None:
                run.stop()
            elif self._open or run.mark.order:
                run.pause()
            else:
                self._end_epoch(epoch)
                self._finished()
            raise
        finally:
            self._epoch = run.epochs = None
        if not ran:
            self._say_nothing_to_do(count)
        self._finished()

    def batches(self) -> Iterator[Any]:
        """One pass. It is shared unless it begins with gradients off or the models in eval mode."""
        self.used, run = True, self.run
        resuming = self._epoch is not None and (
            run.mark.order or run.mark.position.passes > self._passes
        )
        training = any(model.training for model in run.state.models) or (resuming and not run.batch)
        # Before a restored run goes on, a look at a batch is harmless. Its first step is refused.
        restored = self._epoch is None and not (run.started or run.cell.late) and self._would_repeat
        shared = torch.is_grad_enabled() and training and not restored
        if not shared:
            return self._whole_pass()
        self.steps.note_iterator()
        return self._shared_pass()

    def say(self, text: str, stream: Any = None) -> None:
        """Once, and on one rank."""
        if text not in self._said and self.run.members.leads:
            print(text, file=stream or sys.stderr)
        self._said.add(text)

    # Passes.

    def _whole_pass(self) -> Iterator[Any]:
        """Whole batches, with no word to other ranks, unless a step shows that the loop trains."""
        run, steps = self.run, self.steps
        if run.batch:  # inside a training pass
            yield from run.loader
            return
        hooks.observe(steps)
        before, token = run.generators.capture(), object()

        def train() -> None:
            steps.unshared, now = None, run.generators.capture()
            run.generators.restore(before)
            self._begin_pass(token, self._whole_batch)
            run.take_whole_batch(steps.unshared_loss, now)

        steps.unshared_loss = 0.0
        try:
            for number, rows in enumerate(run.loader):
                steps.unshared, self._whole_batch = train, number
                steps.begin_batch(rows)
                yield rows
                if self._open is token:
                    break
            else:
                return
        except GeneratorExit:
            self._left(token)
            raise
        finally:
            steps.unshared = None
        yield from self._rest_of_pass(token)

    def _shared_pass(self) -> Iterator[Any]:
        self._begin_pass(token := object(), 0)
        yield from self._rest_of_pass(token)

    def _begin_pass(self, token: object, batch: int) -> None:
        run, plain = self.run, self._epoch is None
        self._finish_pass()
        hooks.observe(self.steps)
        self.steps.thread = threading.get_ident()
        if plain:
            rerun = fleet.current().source == self._failed_cell and run.saver is not None
            self._enter(resume=rerun or not run.started)
            self._check_plain_epoch()
            self._plain_epoch = self._next_epoch
        epoch = self._next_epoch if self._epoch is None else self._epoch
        run.begin_pass(epoch, self._passes, batch)
        run.leaves_out = not (plain or run.streams)
        self._open, self.steps.shared_in = token, run.cell
        if len(run.cell.ranks) > 1 and not self._has_trained:
            run.totals = watch_totals()

    def _rest_of_pass(self, token: object) -> Iterator[Any]:
        run, steps, cell, count = self.run, self.steps, self.run.cell, 0
        index = run.position.batch + 1 if run.batch else 0
        try:
            while True:
                if run.batch:
                    steps.end_batch()
                    run.end_batch()
                if (loaded := run.next_batch()) is None:
                    break
                steps.begin_batch(loaded[0])
                if (at := run.position).batch != index:  # It resumes, skips ahead or goes back.
                    own_starts = {at.batch, at.batch + 1, at.steps, at.steps + 1} - {0, 1}
                    shift_enumerates(at.batch - index, () if count else own_starts)
                count, index = count + 1, at.batch + 1
                yield loaded[0]
                if self._open is not token:
                    here = run.cell is cell and self._in_cell and fleet.current() is cell
                    raise UsageError(_SUPERSEDED if here else _CLOSED)
        except GeneratorExit:
            self._left(token)
            raise
        except BaseException as error:
            if self._open is token:
                self._open = None
                run.stop()
            if not isinstance(error, FellBehind):
                raise
            if self._epoch is None:
                raise UsageError(_NO_REJOIN) from None
            cell.restart()
        self._count_pass()
        if count > 1 and not run.trained and len(cell.ranks) > 1:
            self.say(_UNTRAINED)
        elif self._epoch is None and run.trained:
            run.save(wait=True)
            self._finished()

    def _count_pass(self) -> None:
        self._compare_totals()
        self.steps.only_looked = not self.run.trained
        if self.run.was_left_out and _LEFT_OUT not in self._said:
            self._said.add(_LEFT_OUT)
            print(_LEFT_OUT, file=sys.stderr)
        self.run.was_left_out = False
        self._open, at = None, self.run.mark.position
        if self._epoch is None:
            self._next_epoch = at.epoch + 1 if self.run.trained or at.passes else self._next_epoch
        elif self.run.trained or at.passes > self._passes:
            self._passes += 1

    def _compare_totals(self) -> None:
        """After a cell's first training pass. Later, a batch's own variable may be zero too."""
        run, cell = self.run, self.run.cell
        everyones, run.totals, run.everyones_totals = run.everyones_totals, dict, ()
        own = differing(everyones) if run.trained and everyones and not run.members.absence else []
        self._has_trained |= run.trained
        if own:
            self.say(_OWN_TOTALS.format(" and ".join(own)))
        may_part = own or run.syncer.planner.mode == "local"
        if may_part and cell.source and not cell.elastic and _end_together not in cell.at_end:
            cell.at_end.insert(0, _end_together)

    def _left(self, token: object | None) -> None:
        if self._open is token is not None:
            self.steps.end_batch()
            try:
                self.run.leave_pass(by_break=self._epoch is not None and left_by_break())
            except Exception as error:
                self._error = error.with_traceback(None)
            finally:
                self._count_pass()

    def _finish_pass(self) -> None:
        """Close a pass whose iterator is still held, and raise what its closing could not."""
        self._left(self._open)
        error, self._error = self._error, None
        if error is not None:
            raise error

    @property
    def _would_repeat(self) -> bool:
        at = self.run.mark.position
        return at.epoch + at.done > self._next_epoch

    def _check_plain_epoch(self) -> None:
        run, at = self.run, self.run.mark.position
        if run.cell.elastic and not run.cell.late:
            self.say(_NO_REJOIN)
        if self._would_repeat:
            where = "past" if at.done else "in"
            raise UsageError(_WOULD_REPEAT.format(where, at.epoch, self._next_epoch))
        if self._plain_epoch is None:
            run.resume()

    # Epochs and cells.

    def _end_epoch(self, epoch: int) -> None:
        self.run.end_epoch(epoch)
        self._next_epoch, self._passes = epoch + 1, 0

    def _end_plain_epoch(self) -> None:
        at = self.run.mark.position
        if self._plain_epoch == at.epoch and at.passes and not at.done:
            self.run.end_epoch(at.epoch, wait=True)

    def _finished(self) -> None:
        if saver := self.run.saver:
            saver.folder.wait()
            saver.note_finished(self.run.cell)

    def _say_nothing_to_do(self, count: int | None) -> None:
        run, done = self.run, self.run.mark.position.epoch + 1
        if run.saver and run.saver.follows_another_run:
            raise run.saver.used_twice()
        if count != 0:
            anew = "give another checkpoint folder" if run.saver else "call prepare again"
            self.say(
                f"Nothing was trained, since this run has done {done} epoch{'s' * (done != 1)}. "
                f"For more, loop over loader.epochs({done + (count or 1)}). For a new run, {anew}."
            )

    def _enter(self, resume: bool) -> None:
        self.used, run = True, self.run
        if self._in_cell and fleet.current() is run.cell:
            return
        claim_cell(fleet.current())
        if not (resume and self._failed_cell is not None):
            run.members.first_epoch = (
                max(self._next_epoch, run.position.epoch + 1) if run.started else 0
            )
        try:
            run.enter_cell(resume)
        finally:
            self._entered()

    def _entered(self) -> None:
        run = self.run
        self._in_cell, self._failed_cell, self._said = True, None, set()
        self._has_trained = False
        self._next_epoch, self._passes = run.members.first_epoch, 0
        show(run)
        run.cell.at_end.append(_weakly(self._cell_ended))

    def _explain_size(self, error: BaseException) -> None:
        run, rows = self.run, self.run.loader.batch_size
        in_pass = self.steps.shared_in is run.cell and run.mark.order and len(run.cell.ranks) > 1
        of_torch = type(error) in (RuntimeError, ValueError)
        if in_pass and of_torch and str(rows) in re.findall(r"\d+", str(error)):
            print(_FIXED_SIZE.format(rows), file=sys.stderr)

    def _cell_ended(self, error: BaseException | None) -> None:
        run = self.run
        try:
            if error is None:
                self._finish_pass()
                run.syncer.meetings.raise_disagreement()
                resumed = self._plain_epoch is not None and run.mark.position.passes
                if resumed and not run.members.trained_in_cell:
                    self._say_nothing_to_do(None)
                self._end_plain_epoch()
            else:
                self._failed_cell, self._error = run.cell.source, None
                if self._open or self._plain_epoch is not None:
                    self._open = None
                    run.stop()
                if isinstance(error, KeyboardInterrupt) and run.members.trained_in_cell:
                    run.report_stop()
                self._explain_size(error)
        finally:
            self._in_cell, self._epoch, self._plain_epoch = False, None, None
            if run.saver:
                run.saver.folder.wait()
                run.saver.folder.release()


def _end_together(error: BaseException | None) -> None:
    """Ranks may stop at different epochs, on figures of their own. This tells those that go on."""
    if error is None and dist.is_initialized():
        with suppress(GroupError):  # Another rank has failed after its loop, and says why.
            Peers(fleet.current()).gather(None, "past its last pass")


def _weakly(
    method: Callable[[BaseException | None], None],
) -> Callable[[BaseException | None], None]:
    """A callback that keeps nothing alive, so that a deleted model's memory is free at once."""
    reference = WeakMethod(method)
    return lambda error: alive(error) if (alive := reference()) else None
