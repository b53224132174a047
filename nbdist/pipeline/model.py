"""Turns a module into a split one, which is used as it was before.

The model and its blocks get subclasses of their own classes, under the same names, as torch's
`fully_shard` does. So `isinstance`, parameter names and libraries that edit the model still work.
"""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nbdist.compat.torch_autograd import MODULE_APPLY, MODULE_LOAD
from nbdist.errors import UsageError
from nbdist.pipeline import gradients, pretrained, refusals, saving
from nbdist.pipeline.blocks import find_blocks, holders, keep_own_part, mark_foreign, plan
from nbdist.pipeline.deferred import resolve
from nbdist.pipeline.foreign import draw_on, make_foreign
from nbdist.pipeline.micro_batches import by_rows, by_sequences, check_count
from nbdist.pipeline.pipeline import PIPELINE, Pipeline, pipeline_of
from nbdist.pipeline.placement import Placement
from nbdist.pipeline.ranks import Ranks
from nbdist.pipeline.stage import Blocks
from nbdist.pipeline.tensors import map_tensors
from nbdist.rank.current import running_cell

M = TypeVar("M", bound=nn.Module)


def split(model: M, max_memory: int | str | None = None, *, micro_batches: int | None = None) -> M:
    """Spread a module's list of blocks over the cell's ranks, and return the module.

    Every rank passes the same model, and keeps only its own part. `max_memory` is what this rank
    may use, as "6GB" or in bytes, and by default what is free. Give `micro_batches` if the blocks
    treat each row of their input's first axis by itself, and the ranks will work at the same time.
    """
    check_count(micro_batches)
    if not isinstance(model, nn.Module):
        raise UsageError(f"split takes an nn.Module, and not a {type(model).__name__}.")
    if pipeline_of(model):
        raise UsageError("This model is already split. To place it anew, build or load it again.")
    weights = (each.device for each in model.parameters() if not each.is_meta)
    ranks = Ranks(next(weights, torch.device("cpu")))
    pretrained.check_supported(model)
    return install(model, ranks, plan(model, ranks, max_memory), micro_batches)


def install(model: M, ranks: Ranks, placement: Placement, asked: int | None) -> M:
    """Make a model whose placement is agreed into a split one. `asked` counts micro-batches."""
    ranks.each("keeping its part", partial(keep_own_part, model, placement, ranks))
    modules = find_blocks(model)
    inner = pretrained.find(model, modules[0])
    stages = len(placement.stages)
    cut = partial(by_sequences, asked, stages) if inner else partial(by_rows, asked)
    own = placement.blocks_of(ranks.me)
    blocks = Blocks(modules, [*map(type, modules)], own)
    pipeline = Pipeline(ranks, placement, blocks, cut, partial(gradients.stand_in, model, ranks))
    _resolve_inputs_outside(model, set(modules))
    for index, block in enumerate(modules):
        _extend(block, {"__call__": _block_call(pipeline, index)})
    for each in dict.fromkeys([model, inner or model]):
        if each is inner:
            pretrained.watch_backbone(each, modules[0])
            _extend(each, _members(pipeline, type(each)) | pretrained.members(pipeline, type(each)))
        else:
            _extend(each, _members(pipeline, type(each)))
    gradients.watch(model, ranks)
    draw_on(ranks.device)
    refusals.install()
    saving.watch_optimizers()
    pipeline.share_random_state()
    if (cell := running_cell()) and ranks.me == ranks.all[0]:
        cell.new_display()(repr(placement), placement._repr_html_())
    return model


def take_over_replaced_forward(model: nn.Module) -> None:
    """Run on the leader a `forward` that a library has set on a split model, as TRL does."""
    for each in model.modules():
        if hasattr(type(each), PIPELINE) and (theirs := vars(each).get("forward")):
            each.forward = wraps(theirs)(partial(_call_replaced, each, theirs))


def _call_replaced(model: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(model, PIPELINE).call("forward", forward, args, kwargs, model.training)


def _extend(module: nn.Module, members: dict[str, Any]) -> None:
    kind = type(module)
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    module.__class__ = type(kind.__name__, (kind,), members | names)


def _block_call(pipeline: Pipeline, index: int) -> Callable[..., Any]:
    def call(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (schedule := pipeline.schedule):
            raise UsageError(
                "A block of a split model runs only within a call of the whole model, as in  "
                "model(x)  or  model.generate(x)"
            )
        return schedule.call_block(index, args, kwargs)

    return call


def _resolve_inputs_outside(module: nn.Module, blocks: set[nn.Module]) -> None:
    """Give real tensors to the layers around the blocks, which may call compiled kernels."""
    if module in blocks:
        return
    if blocks.isdisjoint(module.modules()):
        module.register_forward_pre_hook(_resolve_inputs, with_kwargs=True)
        return
    for child in module.children():
        _resolve_inputs_outside(child, blocks)


def _resolve_inputs(_: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors(resolve, (args, kwargs))


def _members(pipeline: Pipeline, kind: Any) -> dict[str, Any]:
    """What a split model has in place of its class's members."""

    @wraps(kind.forward)
    def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return pipeline.call("forward", partial(kind.forward, model), args, kwargs, model.training)

    def convert(
        model: nn.Module, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        """Other ranks' tensors take a new dtype, and stay where they are."""
        device = pipeline.ranks.device

        def own_only(tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return function(tensor)
            return tensor.to(function(torch.empty(0, dtype=tensor.dtype, device=device)).dtype)

        result = getattr(kind, MODULE_APPLY)(model, own_only, *args, **kwargs)
        pipeline.ranks.device = function(torch.empty(0, device=device)).device
        draw_on(pipeline.ranks.device)
        return result

    def named_modules(model: nn.Module, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Each walk over the parameters comes here, and so finds an adapter's new ones marked."""
        for name, module in kind.named_modules(model, *args, **kwargs):
            mark_foreign(module)
            yield name, module

    def state_dict(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        held = holders(model, pipeline.placement)
        state = kind.state_dict(model, *args, **kwargs)
        # A layer that was added after the split has values on every rank, but only one trains it.
        for name, rank in held.items():
            value = state.get(name := kwargs.get("prefix", "") + name)
            if rank != pipeline.ranks.me and isinstance(value, Tensor) and not value.is_meta:
                state[name] = make_foreign(value.detach().to("meta"))
        return state

    def load_own(model: nn.Module, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Pass over other ranks' tensors, without torch's warning for each."""
        for name, ours in kind.state_dict(model, prefix=prefix, keep_vars=True).items():
            if isinstance(ours, Tensor) and ours.is_meta and name in state:
                state[name] = state[name].to("meta")
        getattr(kind, MODULE_LOAD)(model, state, prefix, *args)

    return {
        PIPELINE: pipeline,
        "placement": pipeline.placement,
        "forward": forward,
        "named_modules": named_modules,
        "state_dict": state_dict,
        "__reduce_ex__": _refuse_copy,
        MODULE_APPLY: convert,
        MODULE_LOAD: load_own,
    }


def _refuse_copy(*_: Any) -> Any:
    raise UsageError(
        "No rank has all of a split model's weights, so it cannot be copied, pickled or pulled. "
        "Save it with  model.save_pretrained(folder)  or  nbdist.pipeline.save(model, path)"
    )
