"""Tells the loop that is training of each backward and each optimizer's step in the process."""

import threading
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache, wraps
from typing import Any, Protocol
from weakref import ref

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist.compat.torch_ddp import in_backward
from nbdist.compat.torch_dynamo import uncompiled


class Claim(IntEnum):
    """How sure an observer is that its loop is the one that trains now."""

    NONE = 0
    BETWEEN_PASSES = 1
    WHOLE_BATCH = 2
    SHARED_BATCH = 3
    FRAMEWORK = 4


class Observer(Protocol):
    thread: int

    @property
    def claim(self) -> Claim:
        """The observer with the highest is told. With NONE, it never is."""

    def backward(self, roots: Sequence[Tensor], run: Callable[[], None]) -> None: ...
    def before_step(self, optimizer: Optimizer, closure: object) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...


_observers: list[ref[Observer]] = []


def observe(observer: Observer) -> None:
    """Among equal claims, the observer that called this last is chosen. None is kept alive."""
    _install()
    _observers[:] = [each for each in _observers if each() not in (None, observer)] + [
        ref(observer)
    ]


def observers() -> list[Observer]:
    """This thread's, the latest first."""
    here = threading.get_ident()
    return [each for r in reversed(_observers) if (each := r()) and each.thread == here]


def _chosen() -> Observer | None:
    claiming = (each for each in observers() if each.claim)
    return max(claiming, key=lambda each: each.claim, default=None)


@cache
def _install() -> None:
    plain_backward = torch.autograd.backward

    @uncompiled
    @wraps(plain_backward)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        # Activation checkpointing runs one backward inside another.
        if in_backward() or (observer := _chosen()) is None:
            plain_backward(tensors, *args, **kwargs)
        else:
            roots = tuple(tensors) if isinstance(tensors, Sequence) else (tensors,)
            observer.backward(roots, lambda: plain_backward(tensors, *args, **kwargs))

    @uncompiled
    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if observer := _chosen():
            observer.before_step(optimizer, kwargs.get("closure", args[1] if args[1:] else None))

    @uncompiled
    def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if observer := _chosen():
            observer.after_step(optimizer)

    torch.autograd.backward = backward
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
