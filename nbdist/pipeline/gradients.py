"""Makes what looks at all of a model's gradients look at every rank's.

These are `clip_grad_norm_`, of torch and of Accelerate, and a GradScaler's search for infinities.
Other code meets a `Foreign` for each gradient that another rank has, except in the usual
optimizers' steps. LBFGS is refused. All are left as they are for parameters of no split model.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist.compat import torch_autograd
from nbdist.compat.import_hooks import wrap_now_or_on_import
from nbdist.compat.torch_dynamo import uncompiled
from nbdist.errors import UsageError
from nbdist.pipeline.foreign import Foreign, make_foreign
from nbdist.pipeline.ranks import Ranks

_WEIGHT_BY_WEIGHT = "torch", "transformers", "bitsandbytes", "torchao"
"""The packages whose optimizers update each weight by itself, some in compiled kernels."""

_models = WeakKeyDictionary[nn.Module, Ranks]()
_hidden = WeakKeyDictionary[Optimizer, dict[Tensor, Tensor]]()


def watch(model: nn.Module, ranks: Ranks) -> None:
    _models[model] = ranks
    _install()


@cache
def _install() -> None:
    torch_autograd.wrap_clipping({"clip_grad_norm_": _clip})
    wrap_now_or_on_import(
        "accelerate.accelerator", {"Accelerator.clip_grad_norm_": _accelerate_clip}
    )
    torch_autograd.wrap_unscale(_unscale)
    wrap_now_or_on_import("torch.optim", {"LBFGS.__init__": _start_lbfgs})
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_show_foreign)


def stand_in(model: nn.Module, ranks: Ranks) -> None:
    """After a backward, give a `Foreign` gradient to each parameter that has one elsewhere."""
    named = dict(model.named_parameters())
    own = [name for name, each in named.items() if _has_own_gradient(each)]
    anywhere = set[str]().union(*ranks.agree("ending a backward", own).values())
    for name, each in named.items():
        if name in anywhere and each.grad is None:
            # A layer that was added after the split has had values on every rank until now.
            each.grad = make_foreign(each).detach()


def _has_own_gradient(parameter: Tensor) -> bool:
    return not isinstance(parameter, Foreign) and parameter.grad is not None


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


@uncompiled
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    """Any other optimizer may sum over all weights, as Prodigy does, so it must meet them all."""
    if type(optimizer).__module__.partition(".")[0] in _WEIGHT_BY_WEIGHT:
        _hide_foreign(optimizer)


def _hide_foreign(optimizer: Optimizer) -> None:
    for each in parameters_of(optimizer):
        if isinstance(each, Foreign) and each.grad is not None:
            _hidden.setdefault(optimizer, {})[each], each.grad = each.grad, None


@uncompiled
def _show_foreign(optimizer: Optimizer, *_: Any) -> None:
    for each, grad in _hidden.pop(optimizer, {}).items():
        each.grad = grad


def split_among(parameters: Iterable[Tensor]) -> list[tuple[Ranks, set[Tensor]]]:
    """For each split model that has some of these parameters, its ranks and those parameters."""
    given = set(parameters)
    found = [(ranks, given.intersection(m.parameters())) for m, ranks in _models.items()]
    return [(ranks, own) for ranks, own in found if own]


def _clip(
    plain: Callable[..., Tensor],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not (models := split_among(given)):
        return plain(given, max_norm, norm_type, error_if_nonfinite, foreach)

    given = list(filter(_has_own_gradient, given))

    def norms(some: Callable[[Tensor], bool]) -> Tensor:
        grads = (each.grad for each in given if some(each))
        found = [torch.linalg.vector_norm(grad, float(norm_type)).float() for grad in grads]
        return torch.stack([n.to(found[0].device) for n in found]) if found else torch.empty(0)

    # Parameters outside a split model are the same on every rank, and count once.
    parts = [norms(lambda each: not any(each in own for _, own in models))]
    for ranks, own in models:
        parts += ranks.agree("clip_grad_norm_", norms(own.__contains__)).values()
    every = torch.cat([part.cpu() for part in parts])
    total: Tensor = torch.linalg.vector_norm(every, float(norm_type)) if len(every) else every.sum()
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            "The total norm of the gradients is non-finite, so it cannot be clipped."
        )
    factor = float((float(max_norm) / (total + 1e-6)).clamp(max=1.0))
    for each in given:
        if each.grad is not None and max_norm != torch.inf:
            each.grad.mul_(factor)
    return total.to(models[0][0].device)


def _accelerate_clip(
    plain: Callable[..., Any],
    accelerator: Any,
    parameters: Iterable[Tensor],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not split_among(given := list(parameters)):
        return plain(accelerator, given, *args, **kwargs)
    accelerator.unscale_gradients()
    return nn.utils.clip_grad_norm_(given, *args, **kwargs)


def _start_lbfgs(plain: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    plain(optimizer, *args, **kwargs)
    if any(ranks.others for ranks, _ in split_among(optimizer.param_groups[0]["params"])):
        raise UsageError(
            "LBFGS needs all gradients in one vector, and each rank has only its own part of the "
            "split model. Use an optimizer that updates each weight by itself, such as AdamW."
        )


def _unscale(
    plain: Callable[..., dict[torch.device, Tensor]],
    scaler: Any,
    optimizer: Optimizer,
    inverse_scale: Tensor,
    *args: Any,
    **kwargs: Any,
) -> dict[torch.device, Tensor]:
    _hide_foreign(optimizer)
    found = plain(scaler, optimizer, inverse_scale, *args, **kwargs)
    _show_foreign(optimizer)
    for ranks, _ in split_among(parameters_of(optimizer)):
        anywhere = any(ranks.agree("a GradScaler's step", any(map(bool, found.values()))).values())
        found = {inverse_scale.device: torch.full_like(inverse_scale, anywhere)}
    return found
