"""Makes the run of a plain loop, from one call of `prepare` or from one call for each model."""

from typing import Any
from weakref import ref

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nbdist.train import fleet
from nbdist.train.adapters.loader import Loader, unprepared
from nbdist.train.adapters.loop import PlainLoop, claim_cell
from nbdist.train.replica import Options
from nbdist.train.run import Run
from nbdist.train.state import RunState

_latest: list[ref[Loader]] = []
"""The loaders of the last call, and of the calls that it joined."""


def prepare_loop(
    models: list[nn.Module],
    optimizers: list[Optimizer],
    keep: list[Any],
    loader: DataLoader[Any] | Loader,
    options: Options,
) -> Loader:
    claim_cell(fleet.current())
    plain = unprepared(loader)
    earlier = [
        each
        for r in _latest
        if (each := r()) is not None and _joins(each._loop, models, plain, options)
    ]
    if earlier:
        run = earlier[-1]._loop.run
        models, optimizers = (
            [*run.state.models, *models],
            list(dict.fromkeys([*run.state.given, *optimizers])),
        )
        keep = [*run.state.kept.items, *keep]
        given = zip(run.options, options, Options(), strict=True)
        options = Options._make(old if new == default else new for old, new, default in given)

    def new_loop() -> PlainLoop:
        return PlainLoop(Run(RunState(models, optimizers, keep), plain, options))

    for each in earlier:  # The user's loop may go over any of them.
        each._loop = new_loop()
    prepared = loader if isinstance(loader, Loader) and loader in earlier else Loader(new_loop())
    _latest[:] = map(ref, dict.fromkeys([*earlier, prepared]))
    return prepared


def _joins(
    loop: PlainLoop, models: list[nn.Module], plain: DataLoader[Any], options: Options
) -> bool:
    """Whether a call adds models to a run that the same cell has just prepared on the same data."""
    run = loop.run
    folders = {run.options.checkpoint, options.checkpoint} - {None}
    new = all(p not in run.state.names for model in models for p in model.parameters())
    return (
        new
        and not loop.used
        and run.loader is plain
        and run.cell is fleet.current()
        and len(folders) < 2
    )
