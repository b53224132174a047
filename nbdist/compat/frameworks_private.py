"""The private names of Lightning, Transformers and TRL that ranks use. Run on 2.6, 5.27 and 1.21.

They are optional, so the names are required when a cell first needs them.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from nbdist.compat.check import patch, require

TRANSFORMERS_LOAD_CHECKPOINT = "Trainer._load_from_checkpoint"
LIGHTNING_ENTER_BARRIER = "_InfiniteBarrier.__enter__"
_TRAINER_TOTALS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "current_flos",
    "_total_train_tokens",  # TRL's, as is the next
    "_metrics",
)
LIGHTNING_RESUME = "_CheckpointConnector.resume_start"


def allow_lightning_ddp(package: str) -> None:
    """Lightning refuses DDP in a kernel, since it has no script to start the other ranks with.

    It starts none when they are running already. Its progress bars still see a notebook.
    """
    inside = "connector" if "fabric" in package else "trainer.connectors.accelerator_connector"
    require(f"{package}.{inside}", "_IS_INTERACTIVE")
    require(f"{package}.strategies.launchers", "_MultiProcessingLauncher")
    vars(sys.modules[f"{package}.{inside}"])["_IS_INTERACTIVE"] = False


def lightning_starts_processes(strategy: Any) -> bool:
    """Whether it is ddp_spawn, ddp_notebook or another that would not use the running ranks."""
    return type(strategy.launcher).__name__ == "_MultiProcessingLauncher"


def let_transformers_save_here(undo: ExitStack, trainer: Any) -> None:
    """Transformers 5.27 writes a model's weights only on rank 0, whatever its Trainer asks.

    A version without this method has no such check. A sharded model is whole only on rank 0.
    """
    if trainer.is_fsdp_enabled or getattr(trainer, "is_distributed_loading_by_transformers", False):
        return
    for owner in sys.modules["transformers"].PreTrainedModel.__mro__:
        if "should_save_on_this_rank" in vars(owner):
            patch(undo, owner, "should_save_on_this_rank", lambda model, is_main: is_main)


def require_trainer() -> None:
    """Require the private methods that a prepared Trainer overrides."""
    require("transformers:Trainer", "_run_epoch _save_checkpoint _load_rng_state")


def load_trainer_random(trainer: Any, checkpoint: str | None) -> None:
    sys.modules["transformers"].Trainer._load_rng_state(trainer, checkpoint)


def run_trainer_epoch(
    trainer: Any, run_epoch: Callable[..., None], arguments: Mapping[str, Any], steps: int
) -> None:
    """Call `_run_epoch`, and have it begin after so many of the epoch's steps."""
    resumed = {
        "resume_from_checkpoint": "",
        "epochs_trained": arguments["epoch"],
        "steps_trained_in_current_epoch": steps * trainer.args.gradient_accumulation_steps,
    }
    with ExitStack() as undo:
        if steps:
            patch(undo, trainer.args, "ignore_data_skip", False)
        run_epoch(**{**arguments, **resumed})


def trainer_totals(trainer: Any) -> dict[str, Any]:
    """What a Trainer adds up between its logs, outside its `state`."""
    totals = {name: vars(trainer)[name] for name in _TRAINER_TOTALS if name in vars(trainer)}
    return totals | {"_tr_loss": trainer._tr_loss}


def set_trainer_totals(trainer: Any, totals: Mapping[str, Any]) -> None:
    vars(trainer).update(totals, _tr_loss=totals["_tr_loss"].to(trainer.args.device))


class TrlMetrics:
    """The means that a trainer of TRL's notes in each `compute_loss`, and its count of tokens."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @staticmethod
    def of(trainer: Any) -> "TrlMetrics | None":
        metrics = vars(trainer).get("_metrics")
        return TrlMetrics(trainer) if isinstance(metrics, dict) and "train" in metrics else None

    def begin(self) -> None:
        """Set aside what has been noted so far."""
        metrics = self._trainer._metrics
        self._before = metrics["train"], getattr(self._trainer, "_total_train_tokens", 0)
        metrics["train"] = metrics["train"].copy()
        metrics["train"].clear()

    def take(self) -> tuple[dict[str, float], int]:
        """Remove and return what was noted since `begin`."""
        trainer, (before, tokens) = self._trainer, self._before
        noted, trainer._metrics["train"] = trainer._metrics["train"], before
        seen = getattr(trainer, "_total_train_tokens", 0) - tokens
        if seen:
            trainer._total_train_tokens = tokens
        noted.pop("num_tokens", None)
        return {name: sum(values) / len(values) for name, values in noted.items() if values}, seen

    def give(self, means: Iterable[tuple[str, float]], tokens: int) -> None:
        trainer = self._trainer
        for name, mean in means:
            trainer._metrics["train"][name].append(mean)
        if tokens:
            trainer._total_train_tokens += tokens
            trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]
