"""Refuses, before the first step, what `prepare` cannot train correctly."""

import os
import sys
from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, DistributedSampler

from nbdist.errors import UsageError
from nbdist.flags import nearest
from nbdist.pipeline.gradients import parameters_of
from nbdist.pipeline.refusals import check_not_split
from nbdist.train.planning.plan import Sync

_PLAIN_MODEL = "prepare shares the work by itself. Give it the plain model"
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule"}


def check_options(sync: object, checkpoint: object, every: object, max_rows: object) -> None:
    modes = get_args(Sync)
    if sync not in modes:
        hint = nearest(str(sync), modes) or f"Give one of {', '.join(map(repr, modes))}."
        raise UsageError(f"sync cannot be {sync!r}. {hint}")
    if checkpoint is not None and not (isinstance(checkpoint, str | os.PathLike) and checkpoint):
        raise UsageError(f'checkpoint cannot be {checkpoint!r}. Give a folder, such as "runs/a".')
    if not isinstance(every, int | float) or not every >= 0:
        raise UsageError(f"checkpoint_every cannot be {every!r}. Give a number of seconds.")
    if max_rows is not None and not (isinstance(max_rows, int) and max_rows > 0):
        raise UsageError(f"max_rows cannot be {max_rows!r}. Give a whole number above 0.")


def check_given(models: Sequence[Any], optimizers: Sequence[Any], keep: object) -> None:
    for given, kind in (models, nn.Module), (optimizers, torch.optim.Optimizer):
        if not given or not all(isinstance(each, kind) for each in given):
            kinds = (
                " and ".join(f"a {type(each).__name__}" for each in things) or "nothing"
                for things in (models, optimizers)
            )
            raise UsageError(
                "prepare was given {}, and then {}. It takes a torch.nn.Module, a ".format(*kinds)
                + "torch.optim.Optimizer and a DataLoader, in that order. Either may be a list."
            )
    if not isinstance(keep, list | tuple):
        raise UsageError(f"keep cannot be a {type(keep).__name__}. Give a list, as in keep=[ema].")
    for place, item in enumerate(keep):
        if not (isinstance(item, dict) or hasattr(item, "load_state_dict")):
            raise UsageError(
                f"keep[{place}] is a {type(item).__name__}, which cannot be restored in place. Put "
                "it in a dict, or give something with state_dict and load_state_dict."
            )
    for model in models:
        _check_model(model)
    for optimizer in optimizers:
        _check_optimizer(optimizer)
    stepped = {p for each in optimizers for p in parameters_of(each)}
    if all(stepped.isdisjoint(model.parameters()) for model in models):
        raise UsageError(
            "The optimizer holds none of this model's parameters. Make it again, from "
            "model.parameters()."
        )


def _check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError(
            "LBFGS steps by each rank's own loss, so the ranks would part. Use another optimizer."
        )
    if type(optimizer).__module__.startswith("torch.distributed"):
        raise UsageError(f"{type(optimizer).__name__} shares the work too. Use a plain optimizer.")


def _check_model(model: nn.Module) -> None:
    check_not_split(model, "prepare(model, optimizer, loader)")
    for name, module in model.named_modules():
        where = f"The model's {name}" if name else "The model"
        if wrappers := _WRAPPERS.intersection(kind.__name__ for kind in type(module).__mro__):
            raise UsageError(f"{where} is a {min(wrappers)}, but {_PLAIN_MODEL}.")
        if isinstance(module, nn.SyncBatchNorm):
            raise UsageError(
                f"{where} is a SyncBatchNorm, which needs the default group in every step. Use "
                "BatchNorm, or GroupNorm for a result that equals one machine's."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise UsageError(f"{where} has sparse gradients. Make it with sparse=False.")
    tensors = sys.modules.get("torch.distributed.tensor")
    for name, parameter in model.named_parameters():
        if is_lazy(parameter) or parameter.is_meta:
            raise UsageError(
                f"The model's {name} has no values yet. Run one batch through it, or load its "
                "weights, and then make the optimizer."
            )
        if tensors and isinstance(parameter, getattr(tensors, "DTensor", ())):
            raise UsageError(f"The model's {name} is sharded, but {_PLAIN_MODEL}.")
        if parameter.is_complex():
            raise UsageError(f"The model's {name} is complex. Keep it as torch.view_as_real does.")


def check_loader(loader: Any) -> None:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise UsageError(
            f"The loader is a {type(loader).__name__}, whose rows prepare cannot choose. Give it a "
            "plain torch.utils.data.DataLoader."
        )
    if loader.batch_sampler is None:
        raise UsageError(
            "With batch_size=None, the loader has no rows to share. Give it a batch_size or a "
            "batch_sampler."
        )
    if isinstance(getattr(loader.batch_sampler, "sampler", None), DistributedSampler):
        raise UsageError(
            "prepare shares each batch by itself, so a DistributedSampler would leave rows out. "
            "Use shuffle=True instead, with the whole batch's size as batch_size."
        )
