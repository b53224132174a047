"""Helps with checkpoints where no disk is shared: frameworks write on rank 0 and read on all.

Only the short calls that save, find or load one are wrapped, because a cell's traceback ends at
the first frame of ours.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nbdist.compat import frameworks_private, torch_checkpoint
from nbdist.compat.frameworks_alone import role
from nbdist.errors import UsageError
from nbdist.flags import spell_path
from nbdist.transfer.files import disk
from nbdist.transfer.files.ledger import Ledger

_LIGHTNING = "Lightning saves only on rank 0's machine"
_TRANSFORMERS = (
    "Transformers saves only on rank 0's machine, "
    "unless TrainingArguments has  save_on_each_node=True"
)
_ACCELERATE = (
    "Accelerate saves only on rank 0's machine, "
    "unless its ProjectConfiguration has  save_on_each_node=True"
)
_SHARDED = "Each machine saves only its own ranks' part of a sharded checkpoint"


def load_lightning(load: Callable[..., Any], io: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return load(io, path, *args, **kwargs)
    except FileNotFoundError:
        if _beside_rank_0() or "://" in str(path):
            raise
        raise FileNotFoundError(_missing(path, _LIGHTNING)) from None


def resume_lightning(
    resume: Callable[..., Any],
    connector: Any,
    checkpoint_path: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    resume(connector, checkpoint_path, *args, **kwargs)
    if connector.trainer.world_size > 1:
        _require_rank_0s(checkpoint_path, _LIGHTNING)


def load_fabric(load: Callable[..., Any], fabric: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    remainder = load(fabric, path, *args, **kwargs)
    if fabric.world_size > 1:
        _require_rank_0s(path, _LIGHTNING)
    return remainder


def save_transformers(save: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as undo:
        if trainer.args.save_on_each_node:
            frameworks_private.let_transformers_save_here(undo, trainer)
        return save(trainer, *args, **kwargs)


def find_transformers(find: Callable[[str], str | None], folder: str) -> str | None:
    if _beside_rank_0():
        return find(folder)
    if os.path.isdir(folder) and (last := find(folder)):
        return last
    raise UsageError(_missing(folder, _TRANSFORMERS))


def load_transformers(
    load: Callable[..., Any], trainer: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any
) -> Any:
    # The folder proves nothing: every rank makes it, for the state of its random numbers.
    if not (_beside_rank_0() or Path(resume_from_checkpoint, "trainer_state.json").exists()):
        raise UsageError(_missing(resume_from_checkpoint, _TRANSFORMERS))
    if trainer.args.world_size > 1:
        copies = () if trainer.args.save_on_each_node else ("trainer_state.json",)
        _require_rank_0s(resume_from_checkpoint, _TRANSFORMERS, copies)
    return load(trainer, resume_from_checkpoint, *args, **kwargs)


def load_accelerate(
    load: Callable[..., Any], accelerator: Any, input_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    try:
        loaded = load(accelerator, input_dir, *args, **kwargs)
    except FileNotFoundError:
        if _beside_rank_0():
            raise
        folder = input_dir or accelerator.project_dir
        raise FileNotFoundError(_missing(folder, _ACCELERATE)) from None
    if accelerator.num_processes > 1 and not accelerator.project_configuration.save_on_each_node:
        _require_rank_0s(input_dir, _ACCELERATE, ("model*.safetensors", "pytorch_model*.bin"))
    return loaded


def load_sharded(
    load: Callable[..., None],
    state_dict: Any,
    storage_reader: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    *args: Any,
    **kwargs: Any,
) -> None:
    if isinstance(folder := getattr(storage_reader, "path", None), Path):
        if (folder / torch_checkpoint.METADATA).is_file():
            _require_one_save(folder, torch_checkpoint.files_of(storage_reader))
        if not no_dist and process_group in (None, dist.group.WORLD):
            _require_rank_0s(folder, _SHARDED, (torch_checkpoint.METADATA,))
    load(state_dict, storage_reader, process_group, coordinator_rank, no_dist, *args, **kwargs)


def _require_one_save(folder: Path, files: Iterable[Path]) -> None:
    """Raise UsageError if some mirrored files have been written again since, and others not."""
    with closing(Ledger("mirror")) as ledger:
        mirrored = {file: ledger.get(file).modified for file in files if file.exists()}
    if len({file.stat().st_mtime_ns == then for file, then in mirrored.items() if then}) > 1:
        raise UsageError(
            f"On this machine, {folder} has parts of two saves. {_SHARDED}.\n"
            f"Give every machine the later one with  %dist_mirror {_portable(folder)}"
        )


def _require_rank_0s(path: Any, why: str, copies: Sequence[str] = ()) -> None:
    """Raise UsageError unless this rank loads what rank 0 does. Every rank must call it.

    `path` is a file, a folder, or None for no checkpoint. In a folder, `copies` are the patterns
    of the files that only rank 0 writes. Files with other names may be each rank's own.
    """
    place = Path(path or "")
    files = [place] if place.is_file() else [f for each in copies if path for f in place.glob(each)]
    mine = place.name, [disk.digest(file) for file in sorted(files)]
    shared: list[Any] = [(*mine, path and _portable(path))]
    dist.broadcast_object_list(shared, 0)
    name, digests, theirs = shared[0]
    # Transformers numbers its folders by step, so another name there means another checkpoint.
    own_file = name != place.name and bool(name) and bool(path) and why != _TRANSFORMERS
    if (name, digests) == mine or own_file:
        return
    if not name:
        raise UsageError(f"This machine has a checkpoint at {path}, and rank 0's has none to load.")
    what = f"another checkpoint at {path}" if path and (files or not copies) else "no checkpoint"
    whose = "" if copies else " --rank 0"  # in such a folder, each rank has files of its own too
    raise UsageError(
        f"Rank 0 loads {theirs}, and this machine has {what}. {why}.\n"
        f"Load it by that name, once you have copied it with  %dist_mirror {theirs}{whose}"
    )


def _beside_rank_0() -> bool:
    """Whether this rank shares rank 0's machine, or is alone and has its own checkpoints."""
    return os.environ["GROUP_RANK"] == "0" or role() is not None


def _missing(path: str | Path, why: str) -> str:
    return (
        f"This machine has no checkpoint at {path}. {why}.\n"
        f"If that machine has it, copy it to the others with  %dist_mirror {_portable(path)}"
    )


def _portable(path: str | Path) -> str:
    """The path as every machine can resolve it, whatever its work folder and its user."""
    whole = Path(path).absolute()
    if whole.is_relative_to(Path.cwd()):
        whole = whole.relative_to(Path.cwd())
    elif whole.is_relative_to(home := os.path.expanduser("~")):
        whole = "~" / whole.relative_to(home)
    return spell_path(whole)
