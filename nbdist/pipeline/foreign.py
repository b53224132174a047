"""Stands for a weight or a gradient that another rank holds, and for all that is computed from one.

Code that treats each weight by itself is then right, since the holder does the real work. Code that
combines them gets a result without values, which is refused where it would be read or stored.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nbdist.compat import torch_autograd
from nbdist.compat.torch_tensors import version
from nbdist.errors import UsageError
from nbdist.pipeline.tensors import map_tensors

_NO_VALUES = (
    "This needs a weight or a gradient that another rank holds, in its part of the split model.\n"
    '  The gradients\' norm:  torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))\n'
    "  A file:  model.save_pretrained(folder)  or  nbdist.pipeline.save(model, path)\n"
    "  A penalty, or anything else: take this rank's own, with  if not p.is_meta\n"
    "  A figure for the whole model is then the ranks' sum, by  dist.all_reduce"
)
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_DRAWING = {
    *("normal", "uniform", "kaiming_uniform", "bernoulli", "random", "exponential", "log_normal"),
    *("cauchy", "geometric", "rand_like", "randn_like", "randint_like", "dropout"),
}
"""The operations that draw random numbers for a tensor, without a final underscore."""


class Foreign(Tensor):
    """A meta tensor that has the shape and dtype of one on another rank."""

    own_device: ClassVar[torch.device]
    """Where this rank's weights are, and so whose generator draws for them."""
    grad: Tensor | None = None
    """A plain attribute, which is a `Foreign` while the holder has a gradient."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if set(types) - {Foreign, Tensor}:
            return NotImplemented
        name, copies = getattr(func, "__name__", ""), list[Tensor]()
        if func in _BACKWARD or (name == "__set__" and not args[0].is_meta):
            raise UsageError(_NO_VALUES)

        def without_values(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Foreign) or tensor.is_meta:
                return tensor
            with torch.inference_mode(False):
                copies.append(tensor.detach().to("meta"))
            return copies[-1]

        if name.rstrip("_") in _DRAWING:
            _draw(func, *args, **kwargs or {})
        args, kwargs = map_tensors(without_values, (args, kwargs))
        try:
            result = super().__torch_function__(func, (cls,), args, kwargs)  # type: ignore[no-untyped-call]
        except (RuntimeError, TypeError) as error:
            if "meta" in str(error).lower():
                raise UsageError(_NO_VALUES) from None
            raise
        if any(map(version, copies)):  # it was meant to change one of this rank's tensors
            raise UsageError(_NO_VALUES)
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<tensor of shape {list(self.shape)} that needs another rank's part of the model>"

    def __format__(self, spec: str) -> str:
        if spec:
            raise UsageError(_NO_VALUES)
        return repr(self)

    def __reduce_ex__(self, _: Any) -> Any:
        raise UsageError(_NO_VALUES)

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = self.detach().requires_grad_(self.requires_grad)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy


def make_foreign(tensor: Tensor) -> Tensor:
    """Change the tensor itself, since an optimizer or a second module may refer to it."""
    if isinstance(tensor, nn.Parameter):
        if not tensor.is_meta:
            torch.utils.swap_tensors(tensor, nn.Parameter(tensor.to("meta"), tensor.requires_grad))  # type: ignore[no-untyped-call]
        setattr(tensor, torch_autograd.IS_PARAMETER, True)
    tensor.__class__ = Foreign
    return tensor


def draw_on(device: torch.device) -> None:
    Foreign.own_device = device
    _watch_initializers()


@cache
def _watch_initializers() -> None:
    torch_autograd.wrap_initializers_that_skip_meta(_initialize)


def _initialize(plain: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(tensor, Foreign):
        return plain(tensor, *args, **kwargs)
    _draw(plain, tensor, *args, **kwargs)
    return tensor


def _draw(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Use up the numbers that the holder draws, so that the next weight gets one machine's."""

    def scratch(like: Tensor) -> Tensor:
        if not like.is_meta:
            return like.detach().clone()
        return torch.zeros(like.shape, dtype=like.dtype, device=Foreign.own_device)

    args, kwargs = map_tensors(scratch, (args, kwargs))
    function(*args, **kwargs)
