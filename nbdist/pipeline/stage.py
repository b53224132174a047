"""Runs one rank's blocks, forward and backward. It neither sends nor receives."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbdist.compat.torch_autograd import has_hooks
from nbdist.compat.torch_tensors import version
from nbdist.errors import UsageError
from nbdist.pipeline.caches import CacheNumber, Caches, cache_types
from nbdist.pipeline.tensors import (
    Grads,
    backpropagate,
    detached,
    flatten,
    needing_grad,
    unflatten,
)

Key = tuple[int, int]
"""Names a value in a run: a block call's number, or -1 for an argument, and a place among those."""


class BlockCall(NamedTuple):
    """One call that the model's `forward` made to a block."""

    number: int
    block: int
    arguments: bytes
    """The structure of `(args, kwargs)`, whose leaves are `inputs`."""
    inputs: tuple[Key, ...]
    output: bytes | None
    """The structure that the output must have. None asks for it, and for all of its tensors."""
    grad: bool
    autocast: torch.dtype | None


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch on its way around the stages: the calls still to make, and what they need."""

    number: int
    calls: Sequence[BlockCall]
    values: dict[Key, Any]
    wanted: frozenset[Key]
    """What must come back to the leader."""
    grad: bool
    output: bytes | None = None
    """The structure of the last call's output, if that call asked for it."""


class Gradients(NamedTuple):
    """The gradients of a `MicroBatch`'s tensors, on their way back through the stages."""

    number: int
    grads: Grads


@dataclass
class Blocks:
    """A model's blocks, and what has been learned about them."""

    modules: Sequence[nn.Module]
    kinds: Sequence[Any]
    """Each block's class before the split, whose `__call__` really runs it."""
    own: range
    checked: set[tuple[int, bytes, bool]] = field(default_factory=set)
    outputs: dict[tuple[type, bytes], tuple[bytes, int]] = field(default_factory=dict)
    """For a class of block and a structure of arguments, the output's structure and tensors."""

    def hooked(self) -> bool:
        """Whether there is a hook on one of this rank's blocks, or on a layer within one."""
        return any(has_hooks(each) for i in self.own for each in self.modules[i].modules())


class Stage:
    """One rank's blocks in one call of the model. It keeps their graphs until `backward`."""

    def __init__(self, blocks: Blocks, caches: Caches, device: torch.device) -> None:
        self._blocks, self._caches, self._device = blocks, caches, device
        self._graphs: dict[int, tuple[list[Tensor], list[Tensor]]] = {}

    def forward(self, batch: MicroBatch) -> MicroBatch:
        values, calls, output = dict(batch.values), list(batch.calls), batch.output
        inputs = []
        with torch.set_grad_enabled(batch.grad):
            for key, value in values.items():
                if isinstance(value, Tensor) and value.requires_grad and batch.grad:
                    inputs.append(detached(value))
                    values[key] = inputs[-1].clone()  # a block may change its input in place
        wanted = set(batch.wanted)
        while calls and calls[0].block in self._blocks.own:
            call = calls.pop(0)
            structure, tensors = self._call(call, [values[key] for key in call.inputs])
            made = {(call.number, place): tensor for place, tensor in enumerate(tensors)}
            if call.output is None:
                output, wanted = structure, wanted | made.keys()
            needed = wanted.union(*(later.inputs for later in calls))
            values = {key: value for key, value in (values | made).items() if key in needed}
        if batch.grad:
            self._graphs[batch.number] = inputs, needing_grad(list(values.values()))
        return replace(batch, calls=calls, values=values, wanted=frozenset(wanted), output=output)

    def backward(self, gradients: Gradients) -> Gradients:
        inputs, outputs = self._graphs.pop(gradients.number)
        return Gradients(gradients.number, backpropagate(outputs, gradients.grads, inputs))

    def _call(self, call: BlockCall, leaves: list[Any]) -> tuple[bytes, list[Tensor]]:
        block = self._blocks.modules[call.block]
        leaves = [self._caches[x] if isinstance(x, CacheNumber) else x for x in leaves]
        args, kwargs = arguments = unflatten(call.arguments, leaves)
        novel = (kind := (call.block, call.arguments, call.grad)) not in self._blocks.checked
        before = _state_of(arguments) if novel else None
        # A rank's own autocast comes first, since its device may lack the leader's dtype.
        cast = call.autocast and not torch.is_autocast_enabled(self._device.type)
        with (
            torch.set_grad_enabled(call.grad),
            torch.autocast(self._device.type, call.autocast) if cast else nullcontext(),
        ):
            structure, tensors = flatten(
                self._blocks.kinds[call.block].__call__(block, *args, **kwargs)
            )
        if novel:
            _check_no_side_effects(block, changed_arguments=before != _state_of(arguments))
            self._blocks.checked.add(kind)
        if call.output not in (None, structure):
            raise UsageError(
                f"Block {call.block} returned something other than the last {type(block).__name__} "
                "did. In a split model, the blocks' results may differ only in their tensors."
            )
        return structure, tensors


def _state_of(arguments: Any) -> Any:
    """A value that changes with the arguments, but for the first tensor's values and a cache."""
    structure, leaves = flatten(arguments, (Tensor, *cache_types()))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    return structure, list(map(id, leaves)), list(map(version, tensors[1:]))


def _check_no_side_effects(block: nn.Module, changed_arguments: bool) -> None:
    """Refuse a block that passes results on in a way that would not reach the other ranks."""
    name = type(block).__name__
    if changed_arguments:
        raise UsageError(
            f"{name} changes one of its arguments, and the other ranks would not see the change. "
            "Only a model whose blocks return all their results can be split."
        )
    for module in block.modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Tensor) and value.ndim == 0 and value.grad_fn:
                raise UsageError(
                    f"{name} keeps a loss in {type(module).__name__}.{attribute}, where the other "
                    "ranks cannot read it. Return it from the block's forward."
                )
