"""What the adapters of all frameworks share: a run that follows a loop with counters of its own.

The framework sees one process, and names each batch that it wants. Its own state travels with the
run's, so a rank that joins, or that lacks the checkpoint, takes its place from the others.
"""

import io
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nbdist.compat.frameworks_alone import Role, set_role
from nbdist.errors import UsageError
from nbdist.train import fleet, support
from nbdist.train.adapters import hooks
from nbdist.train.adapters.loop import claim_cell
from nbdist.train.kept import ChangesOnlyInSteps
from nbdist.train.members import FellBehind
from nbdist.train.passes import StepEvent
from nbdist.train.replica import Options
from nbdist.train.run import Run
from nbdist.train.state import RunState, Trained
from nbdist.train.view.live import RunView

T = TypeVar("T")

Backward = Callable[[Tensor, Callable[[], None]], None]
"""Takes the loss of a backward that the framework has asked for, and the call that runs it."""


_NOT_ONE_NUMBER = (
    "This backward starts from several numbers, so the ranks' parts cannot be weighed. Start it "
    "from one loss, such as their sum or their mean."
)
_UNSAVED = "No checkpoint was written. The weights are in memory."


class Length(NamedTuple):
    """How long the framework's loop is, as far as it knows. The fields are those of `StepEvent`."""

    epochs: int | None
    batches: int | None
    last_step: int | None


def own_role() -> Role:
    cell = fleet.current()
    return Role.among(cell.ranks, cell.rank)


class FrameworkState(ChangesOnlyInSteps):
    """A kept object for what `dump` returns. Another rank's waits in `received` to be applied."""

    def __init__(self, dump: Callable[[], Any]) -> None:
        self._dump, self._packed = dump, torch.empty(0)
        self.reporter = min(fleet.current().ranks)
        """The rank that logs. It stays the same for as long as it takes part."""

    @property
    def received(self) -> Any:
        """None if this rank has never taken another's state."""
        if not len(self._packed):
            return None
        data = io.BytesIO(self._packed.numpy().tobytes())
        return torch.load(data, map_location="cpu", weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        torch.save(self._dump(), file := io.BytesIO())
        packed = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        return {"packed": packed, "reporter": self.reporter}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._packed, self.reporter = state["packed"], state["reporter"]


class FrameworkLoop:
    """`steps` are those that the framework's checkpoint holds, or None if it was given none."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        loader: DataLoader[Any],
        options: Options,
        steps: int | None,
        length: Length,
        dump: Callable[[], Any],
        backward: Backward,
    ) -> None:
        support.check_given([model], optimizers, [])
        support.check_loader(loader)
        claim_cell(fleet.current())
        self.state, self._backward = FrameworkState(dump), backward
        self.thread, self._stepping = threading.get_ident(), 0
        self.together = False
        """Whether all ranks are known to be at this line of the framework's loop."""
        self._epoch: int | None = None
        self.rows: Any = None
        """This rank's part of the open batch."""
        registered = RunState([model], optimizers, [self.state])
        if steps is not None:  # The checkpoint counts, and not what a rank has trained since.
            registered.set_trained(dict.fromkeys(registered.trained(), Trained()))
        self.run = run = Run(registered, loader, options, steps or 0)
        run.resume()
        self._view, self._length, self._saved = RunView(run.cell.new_display()), length, ""
        run.listeners.append(self._show)
        hooks.observe(self)
        self._take_role()

    @property
    def broken(self) -> bool:
        """Whether the open batch must be done again, because the cell's members have changed."""
        return self.run.members.fault is not None

    def open_batch(self, epoch: int, index: int) -> int | None:
        """Load a batch into `rows`, and return its index, or None if the loader has no more.

        That is not `index` if the ranks have regrouped at another place: at the start of a step
        that was broken, or further on. The batch stays open until `close_batch`.
        """
        run = self.run
        if self._epoch != epoch:
            self.end_epoch()
            run.begin_pass(epoch, 0, index)
            self._epoch = epoch
        if run.batch is None:
            if run.cell.elastic and not self.broken:
                run.note_settings()
            try:
                loaded = run.next_batch()
            except FellBehind:
                run.cell.restart()
            if loaded is None:
                self.together = True
                return None
            self.rows = loaded[0]
            self._take_role()
        self.together = run.position.batch <= index
        return run.position.batch

    def close_batch(self, accumulating: bool = False) -> None:
        if not accumulating:  # A GradScaler may have skipped the step.
            self.run.counter.drop_gradients()
        self.rows = None
        self.run.end_batch()

    def discard_batch(self) -> None:
        """Give up a broken batch, with the rest of its step."""
        assert self.run.batch is not None
        self.run.batch.void = True
        self.close_batch()

    def end_epoch(self) -> None:
        epoch, self._epoch, self.together = self._epoch, None, False
        if epoch is not None:
            try:
                self.run.leave_pass()
            except FellBehind:
                self.run.cell.restart()
            self.run.syncer.meetings.raise_disagreement()
            self.run.end_epoch(epoch)

    def finish(self) -> None:
        """The framework's loop has ended. The ranks may still gather."""
        self.end_epoch()
        self.together = True

    def close(self) -> None:
        """However the loop has ended."""
        run, self.together = self.run, False
        run.cell.hold_interrupts(0)
        run.stop()
        if run.cell.interrupted and run.members.trained_in_cell:
            run.cell.at_end.append(self._report_stop)
        else:
            run.listeners.clear()

    def note_checkpoint(self, where: object) -> None:
        step, at = self.run.counter.steps, time.strftime("%H:%M:%S")
        self._saved = f"Step {step:,} was saved at {at}, in {where} on each machine."

    def gather(self, mine: T, doing: str) -> list[T] | None:
        """Every rank's value, or None if the ranks cannot meet here."""
        return self.run.gather(mine, doing) if self.together else None

    def share(self, value: T, source: int) -> T | None:
        """The value of the rank with this index, or None if the ranks cannot meet here."""
        if self.together and not self.broken:
            with self.run.members.surviving():
                return self.run.syncer.peers.share(value, source)
        return None

    def equalise(self) -> None:
        """Give all ranks the same weights, as an evaluation or a checkpoint needs."""
        if self.together:
            self.run.equalise()

    # The rest of `hooks.Observer`.

    @property
    def claim(self) -> hooks.Claim:
        return hooks.Claim.FRAMEWORK if self.run.batch and self.together else hooks.Claim.NONE

    def backward(self, roots: Sequence[Tensor], run: Callable[[], None]) -> None:
        if len(roots) != 1 or not isinstance(roots[0], Tensor) or roots[0].numel() != 1:
            raise UsageError(_NOT_ONE_NUMBER)
        self._backward(roots[0], run)

    def before_step(self, optimizer: Optimizer, closure: object) -> None:
        self._stepping += 1  # An optimizer's step may call another's.
        if self._stepping == 1:
            self.run.begin_step(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self._stepping -= 1
        if not self._stepping:
            self.run.end_step(optimizer)

    def _take_role(self) -> None:
        cell, state = self.run.cell, self.state
        if state.reporter not in cell.ranks:
            state.reporter = min(cell.ranks)
        self.role = own_role()._replace(reports=state.reporter == cell.rank)
        set_role(self.role)

    def _show(self, event: StepEvent) -> None:
        if self.role.reports:
            saved = "" if event.stopped else self._saved
            self._view.update(event._replace(saved=saved, **self._length._asdict()))

    def _report_stop(self, error: BaseException | None) -> None:
        if isinstance(
            error, KeyboardInterrupt | SystemExit
        ):  # Lightning answers a stop by exiting.
            self.run.report_stop(self._saved or _UNSAVED)
        self.run.listeners.clear()
