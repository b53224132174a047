"""Finds a model's blocks, and frees those of its weights that other ranks hold.

Every rank keeps the whole tree of modules, so that names, adapters and an optimizer's numbering
are those of one machine. Another rank's weights are on the meta device, and have no values.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from nbdist.compat import torch_autograd
from nbdist.errors import UsageError
from nbdist.pipeline import offers
from nbdist.pipeline.foreign import make_foreign
from nbdist.pipeline.placement import Placement, place
from nbdist.pipeline.ranks import Ranks

_LISTS = nn.ModuleList, nn.Sequential


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the model's largest ModuleList or Sequential, and of such lists within it."""
    lists = [list(dict.fromkeys(_members(m))) for m in model.modules() if isinstance(m, _LISTS)]
    if not (lists := [blocks for blocks in lists if len(blocks) > 1]):
        raise UsageError(
            f"{type(model).__name__} has no nn.ModuleList or nn.Sequential of two or more blocks, "
            "so there is nowhere to split it. Put its layers in one."
        )
    return max(lists, key=lambda blocks: _bytes(*blocks))


def _members(module: nn.Module) -> Iterator[nn.Module]:
    runs_members = type(module).forward in (kind.forward for kind in _LISTS)
    if isinstance(module, _LISTS) and runs_members:
        for member in module.children():
            yield from _members(member)
    else:
        yield module


def _tensors(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    return chain(module.parameters(recurse), module.buffers(recurse))


def _bytes(*modules: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in {t for module in modules for t in _tensors(module)})


def plan(model: nn.Module, ranks: Ranks, max_memory: int | str | None) -> Placement:
    """Agree on a placement. The model may be on the meta device."""
    shapes = [(name, *each.shape, str(each.dtype)) for name, each in model.named_parameters()]
    heard = ranks.agree("splitting a model", shapes)
    first = ranks.all[0]
    for rank, theirs in heard.items():
        if theirs != heard[first]:
            odd = sorted({*theirs} ^ {*heard[first]}, key=str) or theirs
            raise UsageError(
                f"Ranks {first} and {rank} have different models: they disagree on {odd[0][0]}. "
                "Give every rank the same model, in the same dtype."
            )
    blocks = find_blocks(model)
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    here = sum(t.nbytes for t in _tensors(model) if t.device.type == ranks.device.type)
    offered = offers.collect(ranks, max_memory, dtype, here)
    placement = place([_bytes(b) for b in blocks], _bytes(model) - _bytes(*blocks), offered)
    holders(model, placement)
    return placement


def holders(model: nn.Module, placement: Placement) -> dict[str, int]:
    """The rank that holds each parameter and buffer, under every name that it has."""
    blocks = find_blocks(model)
    of_block = {blocks[index]: part.rank for part in placement.parts for index in part.blocks}
    named: dict[str, int] = {}
    first_names: dict[Tensor, str] = {}

    def visit(module: nn.Module, prefix: str, rank: int) -> None:
        rank = of_block.get(module, rank)
        for name, tensor in _own_tensors(module):
            named[prefix + name] = rank
            if named[first := first_names.setdefault(tensor, prefix + name)] != rank:
                raise UsageError(
                    f"{first} and {prefix + name} are one tensor, but would be on ranks "
                    f"{named[first]} and {rank}. Layers outside the list of blocks may share "
                    "weights with each other, so move both out of the list."
                )
        for name, child in module.named_children():
            visit(child, f"{prefix}{name}.", rank)

    visit(model, "", placement.leader)
    return named


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    options: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]


def keep_own_part(model: nn.Module, placement: Placement, ranks: Ranks) -> None:
    """Move this rank's weights to its device, and replace all others with meta tensors."""
    held, moved, blocks = holders(model, placement), {}, set(find_blocks(model))
    for prefix, module in model.named_modules():
        for name, tensor in _own_tensors(module):
            mine = held[f"{prefix}.{name}".lstrip(".")] == ranks.me
            if mine and tensor.is_meta:
                raise UsageError(
                    f"{prefix}.{name} is on the meta device, so it has no values. Build the model "
                    "on the CPU, and split will move this rank's part to its device."
                )
            if id(tensor) not in moved:
                moved[id(tensor)] = _moved(tensor, ranks.device if mine else torch.device("meta"))
            setattr(module, name, moved[id(tensor)])
            if not mine and (module in blocks or blocks.isdisjoint(module.modules())):
                module.register_forward_pre_hook(_refuse_without_weights)
        mark_foreign(module)


def mark_foreign(module: nn.Module) -> None:
    """Make the module's own meta tensors into stand-ins for another rank's."""
    for tensor in torch_autograd.own_tensors(module):
        if type(tensor) in (Tensor, nn.Parameter) and tensor.is_meta:
            make_foreign(tensor)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return tensor.to(device)
    if device.type == "meta":
        empty = nn.Parameter(tensor.detach().to(device), tensor.requires_grad)
        vars(empty).update(vars(tensor))  # such as Transformers' mark on a weight that it has read
        return empty
    tensor.data, tensor.grad = tensor.data.to(device), None
    return tensor


def _refuse_without_weights(module: nn.Module, _: Any) -> None:
    if any(tensor.is_meta for tensor in _tensors(module, recurse=False)):
        raise UsageError(
            f"This {type(module).__name__} is part of a split model, and another rank holds its "
            "weights. Call the whole model, and not one of its layers."
        )
