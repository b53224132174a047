"""Data-parallel training for unequal machines, slow links and lost workers.

    model, optimizer, loader = prepare(model, optimizer, loader)

docs/training.md is the manual.
"""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, overload

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nbdist.errors import UsageError
from nbdist.train import support
from nbdist.train.adapters.loader import Loader, unprepared
from nbdist.train.adapters.preparing import prepare_loop
from nbdist.train.mapping import BatchMap
from nbdist.train.planning.plan import Plan, Sync
from nbdist.train.replica import Options

__all__ = ["Loader", "Plan", "map_batches", "prepare"]

T = TypeVar("T")
Models = TypeVar("Models", bound=nn.Module | Sequence[nn.Module])
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer])
Trainer = TypeVar("Trainer")


@overload
def prepare(
    model: Models,
    optimizer: Optimizers,
    loader: "DataLoader[Any] | Loader",
    *,
    sync: Sync = ...,
    checkpoint: str | os.PathLike[str] | None = ...,
    checkpoint_every: float = ...,
    max_rows: int | None = ...,
    keep: Sequence[Any] = ...,
) -> tuple[Models, Optimizers, Loader]: ...
@overload
def prepare(model: Trainer, /, *, sync: Sync = ..., max_rows: int | None = ...) -> Trainer: ...
def prepare(
    model: Any,
    optimizer: Any = None,
    loader: Any = None,
    *,
    sync: Sync = "exact",
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 60.0,
    max_rows: int | None = None,
    keep: Sequence[Any] = (),
) -> Any:
    """Share a one-machine training loop among the ranks that run this cell.

    The model and the optimizer, or lists of them, come back as they are, and are trained in place.
    The loader's batch size is the whole batch, and the new loader gives this rank a share that fits
    its speed.

    `sync` is "exact", "compressed", "local" or "auto". `checkpoint` is a folder on each machine,
    written every `checkpoint_every` seconds, from which a later run resumes. `max_rows` is the most
    rows of a batch that this rank can hold. `keep` lists what else to save and to hand to a rank
    that joins: objects with `state_dict`, and dicts of plain data, which are updated in place.

    Given a Trainer of Transformers' alone, it returns that Trainer, whose `train` then shares the
    work. Its arguments mean what they mean on one machine.
    """
    support.check_options(sync, checkpoint, checkpoint_every, max_rows)
    folder = None if checkpoint is None else Path(checkpoint).expanduser()
    options = Options(sync, folder, checkpoint_every, max_rows)
    trainers = sys.modules.get("transformers.trainer")
    if trainers and isinstance(model, trainers.Trainer) and optimizer is loader is None:
        from nbdist.train.adapters.transformers import prepare_trainer

        return prepare_trainer(model, options, keep)
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    optimizers: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    support.check_given(models, optimizers, keep)
    support.check_loader(unprepared(loader))
    return model, optimizer, prepare_loop(models, optimizers, list(keep), loader, options)


def map_batches(function: Callable[[Any], T], loader: "DataLoader[Any] | Loader") -> list[T]:
    """On every rank, the list `[function(batch) for batch in loader]`.

    Each whole batch is computed on one rank, and faster ranks take more of them.
    """
    plain = unprepared(loader)
    if not (callable(function) and isinstance(plain, DataLoader)):
        raise UsageError(
            f"map_batches was given a {type(function).__name__} and a {type(plain).__name__}. It "
            "takes a function and a torch.utils.data.DataLoader, in that order."
        )
    return BatchMap(function, plain).run()
