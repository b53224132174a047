"""Keeps a Transformers Trainer's counters, reports and evaluations in step with its run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from nbdist.compat import frameworks_private as private
from nbdist.compat.frameworks_alone import role
from nbdist.compat.transformers_trainer import is_checkpoint, is_reporter
from nbdist.errors import UsageError
from nbdist.train import support
from nbdist.train.adapters.framework import FrameworkLoop, Length
from nbdist.train.adapters.micro_batches import Grid, load_steps
from nbdist.train.adapters.trainer_step import TrainerStep
from nbdist.train.data.generators import packed

_OTHER_BATCH = (
    "The ranks differ: this one has {}, and another has {}. Give every rank one machine's values, "
    "since prepare shares each step by itself. To spare a small card, give prepare max_rows."
)


class _Overtaken(Exception):
    """The ranks have regrouped at a later step than this one."""


class Training(TrainerCallback):
    """One call of `train`. It is the first of the Trainer's callbacks meanwhile."""

    loop: FrameworkLoop

    def __init__(self, trainer: Any, training_step: Any, asked: Any, found: str | None) -> None:
        self._trainer, self._training_step = trainer, training_step
        self._asked, self._found = asked, found
        self._epoch = self._index = 0
        """The next step, and its index in that epoch."""
        self._last: object = None
        self._silenced: list[Any] = []
        trainer.callback_handler.callbacks.insert(0, self)

    def close(self) -> None:
        callbacks = self._trainer.callback_handler.callbacks
        callbacks[:] = [each for each in callbacks if each is not self] + self._silenced
        if hasattr(self, "loop"):
            self.loop.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer, loader = self._trainer, given["train_dataloader"]
        options, accumulation = trainer.fleet_options, args.gradient_accumulation_steps
        support.check_loader(plain := getattr(loader, "base_dataloader", loader))
        whole = accumulation >= args.train_batch_size and not options.max_rows
        whole |= hasattr(args, "desirable_weight")  # KTO's loss uses a mean over the micro-batch.
        _, per_epoch, *_, self._batches, _ = trainer.set_initial_training_values(args, loader)
        set_epoch = getattr(loader, "set_epoch", lambda epoch: None)
        self._step = TrainerStep(trainer, self._training_step, whole)
        self._epoch, index = divmod(state.global_step, per_epoch)
        self._index = 0 if args.ignore_data_skip else index
        private.load_trainer_random(trainer, self._found)
        optimizer = trainer.optimizer
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        steps = state.global_step if self._asked else None
        epoch_steps = per_epoch if has_length(loader) else None
        epochs = state.num_train_epochs if epoch_steps else None
        self.loop = FrameworkLoop(
            trainer.model,
            [optimizer],
            load_steps(plain, Grid(accumulation, whole), lambda: set_epoch(self._epoch)),
            options._replace(rows_in_turn=whole),
            steps,
            Length(epochs, epoch_steps, state.max_steps),
            self._dump,
            self._step.backward,
        )
        self._catch_up()
        if self._asked and not (state.global_step or self.loop.run.cell.late):
            where = args.output_dir if self._asked is True else self._asked
            raise UsageError(
                f"No machine has a checkpoint in {where}. To start anew, call  trainer.train()"
            )
        self._follow_role()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """A machine that joined late may lack the best checkpoint, so one that has it sends it."""
        loop = self.loop
        loop.finish()
        if args.load_best_model_at_end:
            mine = state.best_model_checkpoint is not None, not loop.run.cell.late
            everyones = loop.gather(mine, "loading the best model") or [mine]
            weights = loop.share(loop.run.state.tensors(), everyones.index(max(everyones)))
            loop.run.state.load_tensors(weights or {})
            self._find_best()

    def run_epoch(self, run_epoch: Any, arguments: dict[str, Any]) -> None:
        trainer, epoch = self._trainer, arguments["epoch"]
        while self._epoch == epoch and not self._done:
            try:
                private.run_trainer_epoch(trainer, run_epoch, arguments, self._index)
            except _Overtaken:
                self._catch_up()
            else:
                self._epoch, self._index = epoch + 1, 0
                self.loop.end_epoch()

    def placeholders(self, count: int) -> list[dict[str, Any]]:
        """The next step's micro-batches, of which there are none if a stream has ended."""
        if not self._open():
            return []
        batches: list[dict[str, Any]] = [{} for _ in range(count)]
        self._last, self._given = batches[-1], count
        for batch in batches[:-1]:
            batch[self._input_name] = torch.empty(0, device="meta")
            batch["attention_mask"] = torch.zeros(0, device="cpu")
        return batches

    def step(self, model: nn.Module, placeholder: dict[str, Any]) -> Tensor:
        loop, loss = self.loop, 0.0
        while placeholder is self._last:
            self._open()
            loss, counts = self._step.compute(loop, model)
            if not loop.broken:
                placeholder.update(counts.as_inputs(self._input_name))
                break
            loop.discard_batch()
        return torch.tensor(loss, device=self._trainer.args.device)

    def _open(self) -> bool:
        index = self.loop.open_batch(self._epoch, self._index)
        if index is not None and index > self._index:
            raise _Overtaken
        self._follow_role()
        return index is not None

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._index += 1
        self.loop.close_batch()
        if self.loop.run.syncer.lockstep:
            # A stream's last step may have had fewer micro-batches than the Trainer was given.
            unused = self._given - self._trainer.current_gradient_accumulation_steps
            state.epoch -= unused / self._batches
            self._step.merge_logs(self.loop)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.loop.note_checkpoint(args.output_dir)

    def complete_logs(self, logs: dict[str, float]) -> None:
        """In "local", each rank has had losses of its own since the last log."""
        loop, syncer = self.loop, self.loop.run.syncer
        if not (loop.run.batch or syncer.lockstep):
            self._step.merge_logs(loop)
            if losses := loop.gather(logs["loss"], "logging"):
                rows = syncer.planner.rows
                logs["loss"] = sum(a * b for a, b in zip(losses, rows, strict=True)) / sum(rows)

    def evaluate(self, evaluate: Any) -> Any:
        """The fastest rank evaluates, so that all decide by the same figures, and none is late."""
        trainer, loop, run = self._trainer, self.loop, self.loop.run
        if not loop.together or run.batch:
            return evaluate()
        loop.equalise()
        speeds = list(run.syncer.planner.shares.speeds)
        fastest, metrics = speeds.index(max(speeds)), None
        if run.syncer.peers.index == fastest:
            with self._apart():
                metrics = evaluate()
        shared = loop.share((metrics, packed(run.generators.capture())), fastest)
        with self._apart():
            if metrics is None and shared is None:
                metrics = evaluate()
            elif metrics is None and shared:
                metrics = shared[0]
                run.generators.restore(shared[1])
                trainer.model.eval()
                trainer.log(metrics)
                handler, args = trainer.callback_handler, trainer.args
                trainer.control = handler.on_evaluate(args, trainer.state, trainer.control, metrics)
        return metrics

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """A callback may evaluate in its turn, and each rank then does that by itself."""
        self.loop.together = False
        yield
        self.loop.together = True

    @property
    def _done(self) -> bool:
        state = self._trainer.state
        return bool(
            self._trainer.control.should_training_stop or state.global_step >= state.max_steps
        )

    @property
    def _input_name(self) -> str:
        return getattr(self._trainer.model, "main_input_name", "input_ids")

    def _stateful(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def _dump(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "batch": _batch(trainer.args),
            "place": (self._epoch, self._index),
            "state": vars(trainer.state),
            "stop": trainer.control.should_training_stop,
            "scheduler": trainer.lr_scheduler.state_dict(),
            "callbacks": [each.state().get("attributes", {}) for each in self._stateful()],
            "totals": private.trainer_totals(trainer),
        }

    def _catch_up(self) -> None:
        """Take the place and the counts of the rank whose weights this one has taken."""
        trainer, theirs = self._trainer, self.loop.state.received
        if theirs is None:
            return
        if theirs["batch"] != _batch(trainer.args):
            raise UsageError(_OTHER_BATCH.format(_batch(trainer.args), theirs["batch"]))
        self._epoch, self._index = theirs["place"]
        vars(trainer.state).update(theirs["state"])
        trainer.control.should_training_stop = theirs["stop"]
        trainer.lr_scheduler.load_state_dict(theirs["scheduler"])
        for callback, attributes in zip(self._stateful(), theirs["callbacks"], strict=True):
            vars(callback).update(attributes)
        private.set_trainer_totals(trainer, theirs["totals"])
        if (run := self.loop.run).batch:  # The Trainer has not stepped this scheduler since.
            run.state.restore(run.mark.snapshot)
        self._find_best()
        tell_state(trainer)

    def _find_best(self) -> None:
        state = self._trainer.state
        best = Path(self._trainer.args.output_dir, f"checkpoint-{state.best_global_step}")
        state.best_model_checkpoint = str(best) if is_checkpoint(best) else None

    def _follow_role(self) -> None:
        """Only one rank has progress bars and integrations. If it is lost, another takes over."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        tell_state(trainer)
        if not self.loop.role.reports:
            self._silenced += filter(is_reporter, handler.callbacks)
            handler.callbacks[:] = [each for each in handler.callbacks if not is_reporter(each)]
        elif self._silenced:
            others, handler.callbacks, self._silenced = handler.callbacks, self._silenced, []
            handler.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)
            handler.callbacks = others + handler.callbacks


def _batch(args: Any) -> str:
    return f"{args.gradient_accumulation_steps} batches of {args.train_batch_size} in a step"


def tell_state(trainer: Any) -> None:
    """Callbacks print where these are true, so both mean the rank that reports."""
    mine = role()
    reports = bool(mine and mine.reports)
    trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = reports
