"""Fits Lightning's Trainer to a run, as a strategy for one device that shares its batches."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nbdist.compat import lightning_private as private
from nbdist.compat.frameworks_alone import acting, role
from nbdist.compat.lightning_private import pl
from nbdist.errors import UsageError
from nbdist.train import fleet, support
from nbdist.train.adapters.framework import own_role
from nbdist.train.adapters.lightning_fit import Fit
from nbdist.train.planning.plan import Plan, Sync
from nbdist.train.replica import Options

_NO_LENGTH = (
    "Lightning reads ahead in a stream that has no length, and FleetStrategy cannot share that. "
    "Give the dataset a __len__, which returns the rows of an epoch."
)
_CLOSURE = (
    "This optimizer calls its closure more than once in a step, which FleetStrategy cannot share. "
    "Set automatic_optimization = False, and call manual_backward for each pass."
)


class FleetStrategy(pl.strategies.SingleDeviceStrategy):  # type: ignore[misc]
    """Shares one machine's `fit` among the ranks that run this cell, each on its own device.

    The loader's batch size is the whole batch, and each rank takes a share that fits its speed.
    `sync` and `max_rows` are those of `prepare`. Checkpoints are written on every machine.
    """

    strategy_name = "fleet"

    def __init__(self, sync: Sync = "exact", max_rows: int | None = None) -> None:
        support.check_options(sync, None, 0, max_rows)
        super().__init__(fleet.own_device())
        self.options = Options(sync, max_rows=max_rows)
        self.plan: Plan | None = None
        """The shares and predictions at the end of the last `fit`."""
        self._fit: Fit | None = None
        self._undo: ExitStack | None = None
        self._missing: str | None = None

    @property
    def root_device(self) -> torch.device:
        """The rank's, unless the Trainer was given another kind of accelerator."""
        device: torch.device = self._root_device
        kinds = {"cpu": "CPUAccelerator", "cuda": "CUDAAccelerator", "mps": "MPSAccelerator"}
        for kind, name in kinds.items():
            if isinstance(self.accelerator, getattr(pl.accelerators, name)) and kind != device.type:
                return (
                    torch.device(kind) if kind == "cpu" else torch.device(kind, _local_card(kind))
                )
        return device

    @property
    def is_global_zero(self) -> bool:
        return (role() or own_role()).reports

    def setup_environment(self) -> None:
        self._undo = self._undo or ExitStack()
        self._undo.enter_context(acting(own_role()))
        self.local_rank, self._missing = int(not own_role().writes), None
        warnings.filterwarnings("ignore", "It is recommended to use `self.log")
        super().setup_environment()

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if trainer.state.fn == "fit":
            self._fit = Fit(self, trainer, self._missing)

    def teardown(self) -> None:
        fit, undo, self._fit, self._undo = self._fit, self._undo, None, None
        reports = self.is_global_zero
        if fit:
            self.plan = fit.close()
        if undo:
            undo.close()
        pl.utilities.rank_zero_only.rank = int(not reports)  # Its loggers are closed after this.
        super().teardown()

    def process_dataloader(self, dataloader: Any) -> Any:
        if not self.lightning_module.trainer.training:
            return dataloader
        dataloader = dataloader.original if isinstance(dataloader, _Batches) else dataloader
        support.check_loader(dataloader)
        if not hasattr(dataloader.dataset, "__len__"):
            raise UsageError(_NO_LENGTH)
        return _Batches(self, dataloader)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._fitting.training_step(super().training_step, args)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self._fit and self._fit.metrics:
                stack.enter_context(self._fit.metrics.updating(shared=False))
            return super().validation_step(*args, **kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        loss = super().backward(closure_loss, optimizer, *args, **kwargs)
        if self.lightning_module.automatic_optimization:
            self._fitting.redo_broken_step()
        return loss

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The closure runs first, so that a broken batch is done again before the step begins."""
        results = [closure()]
        if not self._fitting.before_step():
            results = [None]

        def result() -> Any:
            if not results:
                raise UsageError(_CLOSURE)
            return results.pop()

        return super().optimizer_step(optimizer, result, *args, **kwargs)

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        if own_role().writes:
            self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)
        if self._fit and self._fit.metrics:
            self._fit.loop.note_checkpoint(os.path.dirname(filepath) or filepath)

    def remove_checkpoint(self, filepath: Any) -> None:
        if own_role().writes:
            self.checkpoint_io.remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """A machine that lacks the file begins anew, and takes the state of one that has it."""
        trainer = self.lightning_module.trainer
        try:
            return super().load_checkpoint(checkpoint_path, *args, **kwargs)
        except FileNotFoundError:
            if trainer.state.fn != "fit":
                raise
        self._missing = str(checkpoint_path)
        return private.own_checkpoint(trainer)

    @property
    def _fitting(self) -> Fit:
        assert self._fit is not None
        return self._fit


def _local_card(kind: str) -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count() if kind == "cuda" else 0


class _Batches:
    """Stands for the training loader. Other attributes are those of the DataLoader."""

    def __init__(self, strategy: FleetStrategy, original: DataLoader[Any]) -> None:
        self._strategy, self.original, self._unused = strategy, original, False

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Any]:
        if self._unused:  # One machine would have drawn seeds for the dropped iterator.
            iter(self.original)
        self._unused = True
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        fit, self._unused = self._strategy._fit, False
        if fit is None or private.in_a_hook(self._strategy.lightning_module):
            yield from self.original  # The user's code is having a look.
        else:
            while True:
                yield fit.next_batch(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("original", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.original, name)
