"""The private parts of modules, autograd, clipping and loss scaling that a split model needs.

Run on torch 2.4 to 2.14.
"""

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import torch
from torch.amp import GradScaler

from nbdist.compat.check import require
from nbdist.compat.import_hooks import Wrappers, wrap_now_or_on_import

require("torch._C", "_is_fwd_grad_enabled")
require("torch.autograd", "_is_checkpoint_valid")
require("torch.amp:GradScaler", "_unscale_grads_")
require("torch.nn:Module", "_apply _load_from_state_dict")
require("torch.nn.init", "_no_grad_trunc_normal_")
require("torch.nn.utils:clip_grad_norm_", "__wrapped__")

MODULE_APPLY = "_apply"
"""The method through which `to`, `half` and the like convert a module's tensors."""
MODULE_LOAD = "_load_from_state_dict"
"""The method that `load_state_dict` calls on a module, before it goes on to the children."""
IS_PARAMETER = "_is_param"
"""The attribute with which a subclass of Tensor counts as an nn.Parameter."""


def own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """A module's own parameters and buffers. The public methods would call `named_modules`."""
    found = *module._parameters.values(), *module._buffers.values()
    return [each for each in found if each is not None]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook sees the module's inputs or outputs, or their gradients."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def inside_function() -> bool:
    """Whether this is the `forward` of a torch.autograd.Function."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_plain_backward() -> bool:
    """Whether the running backward pass accumulates into every leaf, as `grad` does not."""
    return bool(torch.autograd._is_checkpoint_valid())  # type: ignore[no-untyped-call]


def wrap_clipping(wrappers: Wrappers) -> None:
    """Wrap those of these functions that torch.nn.utils has, also where they were imported by name.

    Each is a thin decorator, so what that decorator calls is replaced.
    """
    for name, wrapper in wrappers.items():
        if function := getattr(torch.nn.utils, name, None):
            plain = function.__wrapped__
            (cell,) = (cell for cell in function.__closure__ if cell.cell_contents is plain)
            cell.cell_contents = partial(wrapper, plain)


def wrap_initializers_that_skip_meta(wrapper: Callable[..., Any]) -> None:
    """Wrap those that return a meta tensor at once, unseen by its `__torch_function__`."""
    names = "_no_grad_trunc_normal_", "orthogonal_", "sparse_"
    wrap_now_or_on_import("torch.nn.init", dict.fromkeys(names, wrapper))


def wrap_unscale(wrapper: Callable[..., Any]) -> None:
    """Wrap the step of a GradScaler that returns, for each device, whether it found an infinity."""
    plain = GradScaler._unscale_grads_
    GradScaler._unscale_grads_ = partialmethod(partial(wrapper, plain))  # type: ignore[assignment,method-assign]
