"""Writes a split model's weights, whole, on the machine of its first rank.

The other ranks send one tensor at a time, into a temporary file. The writer then hands the usual
libraries a state dict that is mapped from that file, so the model need not fit in its memory.
"""

import gc
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbdist.compat.import_hooks import wrap_now_or_on_import
from nbdist.errors import UsageError
from nbdist.pipeline.foreign import Foreign
from nbdist.pipeline.gradients import parameters_of, split_among
from nbdist.pipeline.pipeline import pipeline_of
from nbdist.pipeline.ranks import Ranks
from nbdist.pipeline.tensors import map_tensors

StateDict = dict[Any, Any]
StrPath = str | os.PathLike[str]

_MAX_SHARD = "4GB"
_ALIGNMENT = 64
_OTHER_RANKS = "other_ranks"


def save(model: nn.Module | Optimizer, path: StrPath) -> None:
    """`torch.save(model.state_dict(), path)` for a split model or its optimizer, on every rank."""
    if isinstance(model, Optimizer) and (models := split_among(parameters_of(model))):
        save_optimizer(models[0][0], model, Path(path))
    elif isinstance(model, nn.Module) and (pipeline := pipeline_of(model)):
        state = model.state_dict(keep_vars=True)
        write_whole(pipeline.ranks, state, Path(path).parent, lambda whole: torch.save(whole, path))
    else:
        raise UsageError("save takes a split model or its optimizer. For any other, use torch.save")


def save_optimizer(ranks: Ranks, optimizer: Optimizer, path: Path) -> None:
    saved, parameters = optimizer.state_dict(), parameters_of(optimizer)
    saved.pop(_OTHER_RANKS, None)
    own = {
        (index, key): value
        for index, entries in saved["state"].items()
        for key, value in entries.items()
        if not parameters[index].is_meta
    }
    every = ranks.agree("saving the optimizer", list(own)).values()
    state = {name: torch.empty(0, device="meta") for names in every for name in names} | own

    def write(whole: dict[tuple[int, str], Any]) -> None:
        nested: dict[int, dict[str, Any]] = {}
        for (index, key), value in sorted(whole.items()):
            nested.setdefault(index, {})[key] = value
        torch.save(saved | {"state": nested}, path)

    write_whole(ranks, state, path.parent, write)


@cache
def watch_optimizers() -> None:
    wrap_now_or_on_import("torch.optim", {"Optimizer.state_dict": _mark_if_partial})


def _mark_if_partial(plain: Callable[[Optimizer], StateDict], optimizer: Optimizer) -> StateDict:
    lacks_some = any(isinstance(each, Foreign) for each in parameters_of(optimizer))
    return plain(optimizer) | {_OTHER_RANKS: _Unwritable()} if lacks_some else plain(optimizer)


class _Unwritable:
    """An entry in an optimizer's state dict, which can be kept and loaded back but not written."""

    def __reduce_ex__(self, _: Any) -> Any:
        raise UsageError(
            "This rank has only its own part of the optimizer's state. Save all of it with  "
            "nbdist.pipeline.save(optimizer, path)"
        )

    def __deepcopy__(self, memo: Any) -> "_Unwritable":
        return self


def save_model(
    plain: Callable[..., Any],
    model: Any,
    save_directory: StrPath,
    is_main_process: bool = True,
    state_dict: StateDict | None = None,
    **kwargs: Any,
) -> None:
    """Transformers' `save_pretrained`, which writes only the adapter if it added one itself."""
    adapter = getattr(model, "peft_config", None) and hasattr(model, "get_adapter_state_dict")
    kwargs.setdefault("max_shard_size", _MAX_SHARD)
    write = partial(plain, model, save_directory, **kwargs)
    pick = (lambda state: _adapters_in(model, state, "auto")) if adapter else None
    _save_pretrained(model, state_dict, save_directory, write, pick)


@cache
def watch_peft() -> None:
    wrap_now_or_on_import("peft.peft_model", {"PeftModel.save_pretrained": _save_adapter})


def _save_adapter(
    plain: Callable[..., Any], model: Any, save_directory: StrPath, *args: Any, **kwargs: Any
) -> None:
    if not pipeline_of(model):
        plain(model, save_directory, *args, **kwargs)
        return
    state, _ = kwargs.pop("state_dict", None), kwargs.pop("is_main_process", None)
    embeddings = kwargs.get("save_embedding_layers", "auto")
    write = partial(plain, model, save_directory, *args, **kwargs)
    _save_pretrained(
        model, state, save_directory, write, lambda s: _adapters_in(model, s, embeddings)
    )


def _adapters_in(model: Any, state: StateDict, embeddings: Any) -> list[str]:
    """The names of the tensors that peft would write."""
    select = sys.modules["peft"].get_peft_model_state_dict
    chosen = [
        tensor
        for name in model.peft_config
        for tensor in select(model, state, name, save_embedding_layers=embeddings).values()
    ]
    ids = set(map(id, chosen))
    return [
        name
        for name, tensor in state.items()
        if id(tensor) in ids or not model.peft_config.keys().isdisjoint(name.split("."))
    ]


def _save_pretrained(
    model: Any,
    state: StateDict | None,
    folder: StrPath,
    write: Callable[..., Any],
    pick: Callable[[StateDict], Collection[str]] | None,
) -> None:
    pipeline = pipeline_of(model)
    assert pipeline
    state = model.state_dict(keep_vars=True) if state is None else state
    write_whole(pipeline.ranks, state, Path(folder), lambda whole: write(state_dict=whole), pick)


def write_whole(
    ranks: Ranks,
    state: Mapping[Any, Any],
    folder: Path,
    write: Callable[[StateDict], Any],
    pick: Callable[[StateDict], Collection[Any]] | None = None,
) -> None:
    """Call `write` on the first rank, with its meta tensors replaced by the other ranks' values.

    `pick` names the entries that are needed, if not all are. The temporary file goes in `folder`.
    """
    writer = ranks.all[0]

    def needed() -> list[Any]:
        """On the writer, one name for each tensor that it lacks. On the others, what they have."""
        if ranks.me != writer:
            return [name for name, value in state.items() if not _is_foreign(value)]
        folder.mkdir(parents=True, exist_ok=True)
        names = pick(dict(state)) if pick else state
        return list({id(state[n]): n for n in names if _is_foreign(state[n])}.values())

    names = {rank: dict.fromkeys(them) for rank, them in ranks.together("saving", needed).items()}
    wanted = names.pop(writer)
    sources = {name: next((r for r in names if name in names[r]), None) for name in wanted}
    if lost := [name for name, source in sources.items() if source is None]:
        raise UsageError(f"No rank has values for {lost[0]}, so the model cannot be saved.")

    def send() -> None:
        for name, source in sources.items():
            if source == ranks.me:
                ranks.send(map_tensors(Tensor.detach, state[name]), [writer])
                ranks.finish_sends()

    def receive_and_write() -> None:
        arriving = (
            ranks.recv(source, on_cpu=True) for source in sources.values() if source is not None
        )
        try:
            received = _spooled(arriving, folder)
        finally:
            for _ in arriving:  # after a full disk, the others must still finish their sends
                pass
        by_id = {id(state[name]): tensor for name, tensor in zip(sources, received, strict=True)}
        whole = {name: by_id.get(id(value), value) for name, value in state.items()}
        write({n: v.detach() if isinstance(v, nn.Parameter) else v for n, v in whole.items()})

    ranks.each("writing", receive_and_write if ranks.me == writer else send)
    if sources and ranks.me == writer:
        # torch.save leaves the tensors in a cycle, and Windows keeps a file while it is mapped.
        gc.collect()


def _is_foreign(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def _spooled(values: Iterable[Any], folder: Path) -> list[Any]:
    """The values, with their tensors mapped from a file that is deleted once they are freed."""
    starts: list[int] = []

    def store(tensor: Tensor) -> Tensor:
        starts.append(file.tell())
        file.write(tensor.flatten().view(torch.uint8).numpy().data)
        file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
        return tensor.to("meta")

    def mapped(like: Tensor) -> Tensor:
        start, count = starts.pop(0), like.numel()
        flat = torch.frombuffer(memory, dtype=like.dtype, count=count or 1, offset=start)
        return flat[:count].view(like.shape)

    with tempfile.TemporaryFile(dir=folder) as file:
        stored = [map_tensors(store, value) for value in values]
        file.flush()
        memory = mmap.mmap(file.fileno(), 0) if starts else b""
    return [map_tensors(mapped, value) for value in stored]
