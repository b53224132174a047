"""The loader that `prepare` returns."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from nbdist.errors import UsageError
from nbdist.train.adapters.loop import PlainLoop
from nbdist.train.adapters.losses import one_number
from nbdist.train.planning.plan import Plan


class Loader:
    """Gives this rank its share of each batch. Other attributes are those of the DataLoader."""

    def __init__(self, loop: PlainLoop) -> None:
        self._loop = loop

    def __iter__(self) -> Iterator[Any]:
        return self._loop.batches()

    def __len__(self) -> int:
        return len(self._loop.run.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loop.run.loader, name)

    @property
    def original(self) -> DataLoader[Any]:
        """The DataLoader that was given, with its whole batches."""
        self._loop.steps.gave_original = True
        return self._loop.run.loader

    def epochs(self, n: int | None = None) -> Iterator[int]:
        """The epochs of `range(n)` that are still to do, or with no `n`, all that follow.

        An epoch is done, and is saved, when the loop's body for it has ended.
        """
        if n is not None and not (hasattr(n, "__index__") and n >= 0):
            raise UsageError(f"loader.epochs cannot take {n!r}. Give the number of epochs.")
        return self._loop.epochs(n)

    def log(self, **means: Tensor | float) -> None:
        """Within a batch, give means over this rank's rows. `history` gets the whole batch's."""
        steps, batch = self._loop.steps, self._loop.run.batch
        if not (batch or (steps.unshared and torch.is_grad_enabled())):
            raise UsageError(
                "loader.log belongs inside a training loop over that loader's batches. Keep other "
                "figures, such as a validation's, in a dict that you give to prepare as keep=[...]."
            )
        if taken := means.keys() & {"step", "epoch"}:
            raise UsageError(f"loader.history sets {min(taken)} itself. Log under another name.")
        values = {name: one_number(name, value) for name, value in means.items()}
        steps.logs |= {n: v.detach() if isinstance(v, Tensor) else v for n, v in values.items()}

    def record(self, loss: Tensor | float, weight: Tensor | float | None = None) -> None:
        """Before backward, say that `loss` is a mean of `weight` things, whatever its graph says.

        It may be the loss or one of its terms. The last that is recorded becomes `loader.loss`.
        """
        self._loop.steps.record(loss, weight)

    def mean(self, name: str) -> float:
        """The mean of "loss" or of a logged name, over the latest epoch's rows in `history`."""
        history = self._loop.run.history
        if history.entries and not any(name in entry for entry in reversed(history.entries)):
            raise UsageError(f"loader.history has no {name!r}. Give it to loader.log in the loop.")
        return history.mean(name)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A dict for each step, with `step`, `epoch`, `loss` and the logged names."""
        return self._loop.run.history.entries

    @property
    def loss(self) -> float:
        """After backward, the whole batch's loss. In "local", this rank's own."""
        return self._loop.run.counter.loss

    @property
    def step(self) -> int:
        """How many steps the run has made, on any machines."""
        return self._loop.run.counter.steps

    @property
    def batch(self) -> int:
        """This batch's index in its epoch, also after a resume."""
        return self._loop.batch

    @property
    def plan(self) -> Plan | None:
        """The latest shares and predictions. None until a batch has been measured."""
        return self._loop.run.syncer.planner.plan


def unprepared(loader: DataLoader[Any] | Loader) -> DataLoader[Any]:
    """Unlike `Loader.original`, it does not mean that the user may now train on whole batches."""
    return loader._loop.run.loader if isinstance(loader, Loader) else loader
