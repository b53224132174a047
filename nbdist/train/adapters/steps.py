"""Passes a plain loop's backwards and steps to the run, and refuses any that part the ranks."""

import threading
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from nbdist.compat.torch_ddp import in_backward
from nbdist.errors import UsageError
from nbdist.pipeline.gradients import parameters_of
from nbdist.train import fleet
from nbdist.train.adapters.hooks import Claim, observers
from nbdist.train.adapters.losses import Record, one_number, read_loss
from nbdist.train.run import Run
from nbdist.train.sync.loss import own_outcome

_NOT_GIVEN = (
    "This {} steps parameters that were not given to prepare, so each rank would train its own. "
    "Give prepare every model and optimizer, as in  [G, D], [oG, oD], loader = prepare([G, D], "
    "[oG, oD], loader)."
)
_OUTSIDE = (
    "This step's backward ran outside the loop over the prepared loader, so its gradients were not "
    "shared. Train on each batch within  for batch in loader:  and not through list(loader), "
    "itertools.cycle(loader) or next(iter(loader)). To train on one fixed batch, take all of it "
    "with  next(iter(loader.original))."
)
_NOT_ONE_NUMBER = (
    "This backward does not start from one number, so prepare cannot tell how the ranks' parts add "
    "up. Add them up first, as in  (losses * gradient).sum().backward().  If they stand for a mean "
    "over rows, call  loader.record(loss)  before backward."
)
_NO_BACKWARD = (
    "This step's gradients did not come from backward, so they are of this rank's rows alone. "
    "Call  loss.backward(inputs=parameters)  in place of torch.autograd.grad, and then edit .grad."
)
_CLOSURE = (
    "prepare does not support optimizer.step(closure). Call the closure, and then optimizer.step()."
)
_IN_BACKWARD = (
    "An optimizer cannot step inside backward, before its gradients are shared. Step after it."
)
_TWO_LOADERS = (
    "This loop takes batches from two prepared loaders at once, but a run shares and resumes only "
    "one. Prepare one loader that gives both, as in  DataLoader(torch.utils.data.StackDataset("
    "first, second), ...),  with a Subset of the longer dataset. For the whole batches of a loader "
    "that does not train, use its  .original."
)

_clock = count()


class LoopSteps:
    """The `Observer` of one plain loop."""

    def __init__(self, run: Run) -> None:
        self._run, self.thread = run, threading.get_ident()
        self.rows: Any = None
        """The open batch, as the user has it."""
        self.logs: dict[str, Tensor | float] = {}
        self.unshared: Callable[[], None] | None = None
        """Set while a pass gives whole batches. A step calls it, to make that a training pass."""
        self.unshared_loss = 0.0
        self.shared_in: fleet.CellContext | None = None
        """The cell of the last shared pass, in which a step may also come between passes."""
        self.only_looked = False
        """Whether that pass trained nothing. A later cell may then hold shares that it gave."""
        self.gave_original = False
        """Whether the user has taken the original loader since the last batch."""
        self._asked = self._opened = 0
        """When the user made the shared pass's iterator, and when its last batch began."""
        self._records: list[Record] = []
        self._stepping: list[Optimizer] = []
        """An optimizer's step may call another, as its superclass's."""
        self._outside = False
        self._used: set[object] = set()
        """The graph nodes of the losses whose backward has run in this batch."""
        self._strangers: Any = WeakTensorKeyDictionary()
        """Tensors that were stepped though they were not given, with the batch of that step."""

    @property
    def claim(self) -> Claim:
        run = self._run
        if run.batch or self.unshared:
            return Claim.SHARED_BATCH if run.batch else Claim.WHOLE_BATCH
        if (began := self.shared_in) is None:
            return Claim.NONE
        cell = fleet.current()
        holds_shares = began is cell or (self.only_looked and cell.ranks == began.ranks)
        return Claim.BETWEEN_PASSES if holds_shares else Claim.NONE

    def note_iterator(self) -> None:
        self._asked = next(_clock)

    def begin_batch(self, rows: Any) -> None:
        self._opened = next(_clock)
        self.rows, self.logs, self._records, self._outside = rows, {}, [], False
        self.gave_original &= rows is None
        self._stepping.clear()
        self._used.clear()

    def end_batch(self) -> None:
        """Hand the batch's logs to the run, and let go of its rows and its graph."""
        if self._run.batch:
            self._run.batch.logs = self.logs
        self.begin_batch(None)

    def record(self, loss: Tensor | float, weight: Tensor | float | None) -> None:
        if not (self._run.batch or self.unshared):
            raise UsageError("loader.record belongs inside the loop over that loader's batches.")
        node = getattr(one_number("The loss", loss), "grad_fn", None)
        if node in self._used or (self._used and node is None):
            raise UsageError("Call loader.record before backward, with which its values travel.")
        things = None if weight is None else float(one_number("The weight", weight))
        if things is not None and not things >= 0:
            raise UsageError(f"loader.record was given a weight of {things}.")
        self._records.append((loss, things))

    def backward(self, roots: Sequence[Tensor], backward: Callable[[], None]) -> None:
        run, records, self._records = self._run, self._records, []
        shared = bool(run.batch) and run.syncer.lockstep
        one = len(roots) == 1 and isinstance(roots[0], Tensor) and roots[0].numel() == 1
        if shared and not (one or records):
            raise UsageError(_NOT_ONE_NUMBER)
        loss = read_loss(roots[0] if one else None, records, self.rows, run.state.models, shared)
        if run.batch:
            self._check_one_loader()
            if sum(len(parameters_of(each)) for each in run.state.given) != run.state.optimized:
                run.state.refresh()
            run.backward(loss, backward)
            self._used = {t.grad_fn for t in (loss.root, *loss.scalars.values()) if t is not None}
            return
        backward()
        self._outside = not self.unshared
        if self._outside and self.gave_original:  # Whole batches are no part of the run.
            self.shared_in = None
        if self.unshared:
            with run.cell.loss_scale() as scale:
                self.unshared_loss += own_outcome(loss, scale).loss
                run.state.gradient_scale = scale

    def before_step(self, optimizer: Optimizer, closure: object) -> None:
        run = self._run
        if self._stepping:
            self._stepping.append(optimizer)
            if self._is_ours(optimizer):
                run.state.track(optimizer)
            return
        if not self._is_ours(optimizer):
            self._check_stranger(optimizer)
            return
        if closure is not None and (run.batch or self.unshared):
            raise UsageError(_CLOSURE)
        if self.unshared and not run.batch:
            self.unshared()
        elif len(run.cell.ranks) > 1:
            self._check_gradients(optimizer)
        self._stepping.append(optimizer)
        run.begin_step(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        if self._stepping and self._stepping.pop() and not self._stepping:
            self._run.end_step(optimizer)

    def _is_ours(self, optimizer: Optimizer) -> bool:
        return any(parameter in self._run.state.names for parameter in parameters_of(optimizer))

    def _check_one_loader(self) -> None:
        """Another loader's batch may be open from before this loop, but not taken along with it."""
        for other in observers():
            if not isinstance(other, LoopSteps) or other is self:
                continue
            if other._run.batch and other._opened > self._asked:
                raise UsageError(_TWO_LOADERS)

    def _check_gradients(self, optimizer: Optimizer) -> None:
        run = self._run
        stepped = [p for p in parameters_of(optimizer) if p.grad is not None]
        if in_backward():
            raise UsageError(_IN_BACKWARD)
        if self._outside:
            raise UsageError(_OUTSIDE)
        if any(parameter not in run.state.names for parameter in stepped):
            raise UsageError(_NOT_GIVEN.format(type(optimizer).__name__))
        if run.batch and run.syncer.lockstep and not run.batch.void and not run.members.fault:
            pending = run.batch.backwards or run.counter.accumulating
            carried = {run.state.parameters.get(name) for name in run.mark.snapshot.gradients}
            reached = run.syncer.reached | carried if pending else set()
            # After zero_grad(set_to_none=False), there are gradients that no backward has made.
            if any(p not in reached and p.grad.any() for p in stepped):  # type: ignore[union-attr]
                raise UsageError(_NO_BACKWARD)

    def _check_stranger(self, optimizer: Optimizer) -> None:
        """A tensor that is made and optimised within one batch, as for an attack, is the rank's."""
        run = self._run
        if run.batch is None or (
            len(run.cell.ranks) == 1 and not run.saver and not run.cell.elastic
        ):
            return
        for tensor in parameters_of(optimizer):
            first = self._strangers.setdefault(tensor, run.position.batches)
            if tensor.grad is not None and (
                isinstance(tensor, nn.Parameter) or first != run.position.batches
            ):
                raise UsageError(_NOT_GIVEN.format(type(optimizer).__name__))
