"""Fits Transformers' Trainer, and its subclasses, to a run.

The Trainer keeps its own loop, and believes that it is alone. It is handed empty micro-batches,
and the last `training_step` of each step computes the whole step on the fleet.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import filterfalse
from typing import Any

from torch import nn
from transformers import Trainer

from nbdist.compat import frameworks_private as private
from nbdist.compat.check import patch
from nbdist.compat.frameworks_alone import acting
from nbdist.compat.transformers_trainer import find_checkpoint, is_reporter
from nbdist.errors import UsageError
from nbdist.pipeline.pipeline import pipeline_of
from nbdist.pipeline.trainer import fit_trainer
from nbdist.train.adapters.framework import own_role
from nbdist.train.adapters.trainer_run import Training, tell_state
from nbdist.train.replica import Options

_OWN_CHECKPOINTS = (
    "A Trainer writes its own checkpoints, on every machine. Leave out checkpoint= and keep=, give "
    "TrainingArguments a save_strategy, and call  trainer.train(resume_from_checkpoint=True)."
)
_UNSUPPORTED = {
    "deepspeed": "DeepSpeed shares the work too",
    "fsdp": "FSDP shares the work too",
    "auto_find_batch_size": "it would give the ranks different batch sizes",
    "num_generations": "a trainer that generates compares the rows of a whole batch",
}


def prepare_trainer(trainer: Any, options: Options, keep: Any) -> Any:
    if options.checkpoint or keep:
        raise UsageError(_OWN_CHECKPOINTS)
    if pipeline_of(trainer.model):
        if options.sync != "exact" or options.max_rows:
            raise UsageError(
                "Every rank of a split model takes the whole batch, and no gradients are shared. "
                "Leave out sync= and max_rows=."
            )
        return fit_trainer(trainer)
    for name, reason in _UNSUPPORTED.items():
        if getattr(trainer.args, name, None):
            raise UsageError(
                f"prepare cannot take a Trainer with {name}, since {reason}. Train it without "
                "prepare."
            )
    if not isinstance(trainer, FleetTrainer):
        if type(trainer).get_batch_samples is not Trainer.get_batch_samples:
            raise UsageError(
                f"{type(trainer).__name__} has a get_batch_samples of its own, but prepare must "
                "choose each rank's rows. Train it without prepare."
            )
        private.require_trainer()
        kind: type = type(trainer)
        trainer.__class__ = _on_a_fleet(kind)
    trainer.model_wrapped = trainer.model  # An earlier `train` may have left it inside DDP.
    trainer.args.save_on_each_node, trainer.fleet_options = True, options
    return trainer


@cache
def _on_a_fleet(kind: type) -> type:
    """Model cards name the trainer's class, so the name is kept."""
    return type(kind.__name__, (FleetTrainer, kind), {})


class FleetTrainer(Trainer):
    """Comes before the user's class among the bases of a prepared trainer."""

    fleet_options: Options
    _training: Training | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        found = find_checkpoint(resume_from_checkpoint, str(self.args.output_dir))
        with self._alone():
            training = Training(self, super().training_step, resume_from_checkpoint, found)
            self._training = training
            try:
                return super().train(found, *args, **kwargs)
            finally:
                self._training = None
                training.close()

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        assert self._training is not None
        return self._training.placeholders(num_batches), None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._training is None:
            return super().training_step(model, inputs, num_items_in_batch)
        return self._training.step(model, inputs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        evaluate = super().evaluate
        several = isinstance(self.eval_dataset if eval_dataset is None else eval_dataset, dict)
        with self._alone(), self._reporting_once():
            if self._training is None or several:  # which comes back here for each dataset
                return evaluate(eval_dataset, *args, **kwargs)
            return self._training.evaluate(lambda: evaluate(eval_dataset, *args, **kwargs))

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._alone(), self._reporting_once():
            return super().predict(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._training and "loss" in logs:
            self._training.complete_logs(logs)
        super().log(logs, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._alone(), ExitStack() as undo:
            private.let_transformers_save_here(undo, self)
            super().save_model(*args, **kwargs)

    def _run_epoch(self, **arguments: Any) -> None:  # type: ignore[override]
        assert self._training is not None
        self._training.run_epoch(super()._run_epoch, arguments)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._training:
            self._training.loop.equalise()
        if self.args.should_save:
            super()._save_checkpoint(*args, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """It was loaded before the ranks met."""

    @contextmanager
    def _reporting_once(self) -> Iterator[None]:
        handler = self.callback_handler
        with ExitStack() as undo:
            if not (self._training or self.state.is_world_process_zero):
                patch(
                    undo,
                    handler,
                    "callbacks",
                    list(filterfalse(is_reporter, handler.callbacks)),
                )
            yield

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if self._training:
            yield
            return
        with acting(own_role()):
            tell_state(self)
            yield
