"""Makes what looks at all of a model's gradients look at every rank's.

These are `clip_grad_norm_`, of torch and of Accelerate, and a GradScaler's search for infinities.
`get_total_norm` and LBFGS are refused. All are left as they are for parameters of no split model.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nbdist.compat import torch_autograd
from nbdist.compat.import_hooks import wrap_now_or_on_import
from nbdist.errors import UsageError
from nbdist.pipeline.ranks import Ranks

_models = WeakKeyDictionary[nn.Module, Ranks]()


def watch(model: nn.Module, ranks: Ranks) -> None:
    _models[model] = ranks
    _install()


@cache
def _install() -> None:
    torch_autograd.wrap_clipping({"clip_grad_norm_": _clip, "get_total_norm": _refuse_total_norm})
    wrap_now_or_on_import(
        "accelerate.accelerator", {"Accelerator.clip_grad_norm_": _accelerate_clip}
    )
    torch_autograd.wrap_unscale(_unscale)
    wrap_now_or_on_import("torch.optim", {"LBFGS.__init__": _start_lbfgs})


def _split_among(parameters: Iterable[Tensor]) -> list[tuple[Ranks, set[Tensor]]]:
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
    if not (models := _split_among(given)):
        return plain(given, max_norm, norm_type, error_if_nonfinite, foreach)

    def norms(some: Callable[[Tensor], bool]) -> Tensor:
        grads = (each.grad for each in given if each.grad is not None and some(each))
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
    if not _split_among(given := list(parameters)):
        return plain(accelerator, given, *args, **kwargs)
    accelerator.unscale_gradients()
    return nn.utils.clip_grad_norm_(given, *args, **kwargs)


def _refuse_total_norm(
    plain: Callable[..., Tensor], tensors: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """A rank with no gradients would pass an empty list, and so could not take part."""
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if set(given) & {each.grad for model in _models for each in model.parameters()}:
        raise UsageError(
            "get_total_norm would see only this rank's gradients of the split model. "
            'Their whole norm is  clip_grad_norm_(model.parameters(), float("inf"))'
        )
    return plain(given, *args, **kwargs)


def _start_lbfgs(plain: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    plain(optimizer, *args, **kwargs)
    if any(ranks.others for ranks, _ in _split_among(optimizer.param_groups[0]["params"])):
        raise UsageError(
            "LBFGS needs all gradients in one vector, and each rank has only its own part of the "
            "split model. Use an optimizer that updates each weight by itself, such as AdamW."
        )


def _unscale(
    plain: Callable[..., dict[torch.device, Tensor]],
    scaler: Any,
    optimizer: torch.optim.Optimizer,
    inverse_scale: Tensor,
    *args: Any,
    **kwargs: Any,
) -> dict[torch.device, Tensor]:
    found = plain(scaler, optimizer, inverse_scale, *args, **kwargs)
    for ranks, _ in _split_among(p for group in optimizer.param_groups for p in group["params"]):
        anywhere = any(ranks.agree("a GradScaler's step", any(map(bool, found.values()))).values())
        found = {inverse_scale.device: torch.full_like(inverse_scale, anywhere)}
    return found
