"""Keeps the counters, batches and results of Lightning's `fit` in step with its run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from nbdist.compat import lightning_private as private
from nbdist.compat.lightning_private import pl
from nbdist.errors import UsageError
from nbdist.train.adapters import lightning_checkpoints as checkpoints
from nbdist.train.adapters.framework import FrameworkLoop, Length
from nbdist.train.adapters.lightning_logs import BatchLogs, SharedMetrics
from nbdist.train.adapters.losses import read_loss
from nbdist.train.planning.plan import Plan
from nbdist.train.sync.loss import Loss
from nbdist.train.sync.terms import scalars_under

_ONE_LOADER = (
    "FleetStrategy shares the batches of one DataLoader. Give fit one, over a "
    "dataset that joins the others, such as torch.utils.data.StackDataset."
)
_TOO_FEW = "The training loader has given fewer batches than its length says. Mend its __len__."
_TUNER = (
    "Lightning's Tuner cannot work with FleetStrategy. Tune a Trainer that has no strategy, in a "
    "cell for one rank such as  %%rank 0, and then give its result to all."
)
_SKIPPED = (
    "training_step returned None on some ranks and not on others, while gradients were being "
    "accumulated. Let a skipped batch depend only on what all ranks share, such as batch_idx."
)


class Fit(pl.Callback):  # type: ignore[misc]
    """One call of `fit`. It is the first of the Trainer's callbacks meanwhile."""

    loop: FrameworkLoop

    def __init__(self, strategy: Any, trainer: Any, missing: str | None) -> None:
        self._strategy, self._trainer, self._missing = strategy, trainer, missing
        self._module = strategy.lightning_module
        self._logs, self._undo = BatchLogs(self._module), ExitStack()
        self.metrics: SharedMetrics | None = None
        self._metric_states: Sequence[Any] = ()
        """From before the open batch, if that may not count."""
        self._index, self._more = 0, False
        self._loss: Tensor | None = None
        self._place: dict[str, Any] = {}
        """Lightning's counters as this step began."""
        self._own = [self, _AgreedStop(self)]
        trainer.callbacks[:] = [self._own[0], *trainer.callbacks, self._own[1]]

    @property
    def begun(self) -> bool:
        """Whether the first batch has been asked for, which makes `loop` and `metrics`."""
        return self.metrics is not None

    def close(self) -> Plan | None:
        callbacks = self._trainer.callbacks
        callbacks[:] = [each for each in callbacks if each not in self._own]
        self._undo.close()
        return self.loop.run.syncer.planner.plan if self.begun else None

    def next_batch(self, batches: Any) -> Any:
        trainer = self._trainer
        if not self.begun or self.loop.run.loader is not batches.original:
            self._begin(batches)
        loop, run = self.loop, self.loop.run
        if run.cell.elastic and not run.counter.accumulating:
            self._place = private.place(trainer)
        self._index = private.next_batch_index(trainer)
        if self._open(self._index) != self._index:
            self._catch_up()
            self._index = self._open(private.next_batch_index(trainer))
        return loop.rows

    def training_step(self, training_step: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if self not in self._trainer.callbacks:
            raise UsageError(_TUNER)
        self._training_step, self._takes_index = training_step, len(arguments) > 1
        output = self._forward(arguments[0], self._index)
        return output if self._module.automatic_optimization else self.redo_broken_step(output)

    def redo_broken_step(self, output: Any = None) -> Any:
        """If a lost rank has broken this step, do its batches again. Returns the last's output."""
        trainer, loop, automatic = self._trainer, self.loop, self._module.automatic_optimization
        while loop.broken:
            self._end_forward(counts=False)
            loop.discard_batch()
            private.forget_manual_steps(trainer, self._place)
            while (index := self._open(self._index)) <= self._index:
                output = self._forward(private.transfer(trainer, loop.rows), index)
                if automatic and self._loss is not None:
                    loss, optimizer = self._loss, trainer.optimizers[0]
                    backward = pl.strategies.Strategy.backward
                    backward(self._strategy, loss / trainer.accumulate_grad_batches, optimizer)
                if loop.broken or index == self._index:
                    break
                self._end_batch(again=True)
        return output

    def before_step(self) -> bool:
        """False if the other ranks have made this step already."""
        run = self.loop.run
        if run.batch and run.syncer.unsent:  # The step's last batch has had no backward.
            run.backward(Loss(None), lambda: None)
            self.redo_broken_step()
        return self.loop.together

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *args: Any) -> None:
        if self.loop.together:
            if module.automatic_optimization and outputs and self.loop.run.syncer.lockstep:
                outputs["loss"].fill_(self.loop.run.counter.loss)
            self._end_batch(again=False)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self.begun:
            self.loop.equalise()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._agree_on_results()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self.begun:
            self.loop.equalise()
        self._agree_on_results()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self.begun:
            self.loop.finish()
            checkpoints.spread_best_checkpoints(trainer, self.loop)

    def _begin(self, batches: Any) -> None:
        """At the first batch, and again if Lightning has loaded another DataLoader."""
        trainer, first = self._trainer, not self.begun
        if trainer.train_dataloader is not batches:
            raise UsageError(_ONE_LOADER)
        if not first:
            self.loop.finish()
            self._undo.close()
        self._place = private.place(trainer)
        self.loop = FrameworkLoop(
            self._module,
            trainer.optimizers,
            batches.original,
            self._strategy.options,
            trainer.global_step if trainer.ckpt_path or not first else None,
            Length(
                trainer.max_epochs if trainer.max_epochs > 0 else None,
                trainer.num_training_batches,
                trainer.estimated_stepping_batches if trainer.max_steps > 0 else None,
            ),
            self._dump,
            self._backward,
        )
        self._undo.callback(self.loop.close)
        self.metrics = SharedMetrics(self._module, self.loop, self._undo)
        self._catch_up()
        if self._missing and not (trainer.global_step or self.loop.run.cell.late):
            raise FileNotFoundError(f"No machine has a checkpoint at {self._missing}.")

    def _open(self, index: int) -> int:
        if (opened := self.loop.open_batch(self._trainer.current_epoch, index)) is None:
            raise UsageError(_TOO_FEW)
        return opened

    def _forward(self, batch: Any, index: int) -> Any:
        run, metrics = self.loop.run, self.metrics
        assert run.batch is not None and metrics is not None
        self._metric_states = (
            metrics.states() if run.cell.elastic or not run.batch.share.rows else ()
        )
        automatic, self._batch, self._loss = self._module.automatic_optimization, batch, None
        self._more = automatic and (index < self._index or private.accumulates(self._trainer))
        with self._logs.held_back(), metrics.updating(shared=True):
            output = self._training_step(*(batch, index)[: 1 + self._takes_index])
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor) and loss.numel() == 1:
            self._loss = loss
            self._logs.tie_to(loss)
        return output

    def _backward(self, root: Tensor, backward: Callable[[], None]) -> None:
        run = self.loop.run
        loss = read_loss(root, (), self._batch, run.state.models, run.syncer.lockstep)
        if loss.root is not None and run.syncer.lockstep:
            nodes = scalars_under(loss.root.grad_fn)
            loss.scalars = {**loss.scalars, **self._logs.terms_among(nodes)}
            if self._loss is not None and self._loss.grad_fn in nodes:  # The module may keep it.
                loss.scalars["<returned>"] = self._loss
        run.backward(loss, backward, self._more)

    def _end_forward(self, counts: bool) -> None:
        if self.metrics and not counts:
            self.metrics.restore(self._metric_states)
        self._batch, self._loss, self._metric_states = None, None, ()

    def _end_batch(self, again: bool) -> None:
        loop, run = self.loop, self.loop.run
        assert run.batch is not None
        if run.batch.void and not loop.broken and self._trainer.accumulate_grad_batches > 1:
            raise UsageError(_SKIPPED)
        rows = run.batch.share.rows
        self._end_forward(counts=bool(rows) and not again)
        loop.close_batch(accumulating=self._more or not self._module.automatic_optimization)
        self._logs.release(loop, rows, again)

    def _agree_on_results(self) -> None:
        """Devices round differently, and every rank must decide by the same figures."""
        if self.begun:
            mine = self.loop.run.cell.late, private.epoch_results(self._trainer)
            if everyones := self.loop.gather(mine, "ending an epoch or a validation"):
                private.set_epoch_results(self._trainer, min(everyones, key=lambda e: e[0])[1])

    def _dump(self) -> dict[str, Any]:
        configs = self._trainer.lr_scheduler_configs
        return {
            "place": self._place,
            "schedulers": [config.scheduler.state_dict() for config in configs],
            "callbacks": checkpoints.callback_states(self._trainer),
        }

    def _catch_up(self) -> None:
        """Take the place and the counts of the rank whose weights this one has taken."""
        trainer, run, theirs = self._trainer, self.loop.run, self.loop.state.received
        if theirs is None:
            return
        self._place = theirs["place"]
        private.go_to(trainer, self._place)
        for config, state in zip(trainer.lr_scheduler_configs, theirs["schedulers"], strict=True):
            config.scheduler.load_state_dict(state)
        checkpoints.load_callback_states(trainer, theirs["callbacks"])
        run.state.restore(run.mark.snapshot)


class _AgreedStop(pl.Callback):  # type: ignore[misc]
    """The last callback. With `max_time`, all ranks stop at the step where one's time is up."""

    def __init__(self, fit: Fit) -> None:
        self._fit, self._wanted = fit, False

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        if any(isinstance(each, pl.callbacks.Timer) for each in trainer.callbacks):
            self._wanted |= trainer.should_stop
            trainer.should_stop = not private.accumulates(trainer) and any(
                self._fit.loop.gather(self._wanted, "looking at its timer") or ()
            )
