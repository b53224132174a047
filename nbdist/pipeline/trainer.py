"""Fits Transformers' Trainer to a split model.

Every rank runs the loop of one machine, on the same batches. The first rank makes the reports and
writes the checkpoints, which are those of one machine, and hands out their parts on a resume.
"""

import copy
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open
from transformers import TrainerCallback

from nbdist.compat import transformers_trainer as private
from nbdist.compat.frameworks_alone import Role, acting
from nbdist.errors import UsageError
from nbdist.pipeline.gradients import parameters_of
from nbdist.pipeline.model import take_over_replaced_forward
from nbdist.pipeline.pipeline import pipeline_of
from nbdist.pipeline.ranks import Ranks
from nbdist.pipeline.saving import save_optimizer, write_whole

T = TypeVar("T")

_ENTRY_POINTS = "train", "evaluate", "predict", "save_model"
_FOR_EVERY_RANK = "trainer_state.json", "scheduler.pt", "scaler.pt", "rng_state.pth"
_ADAPTER_FILES = "adapter_*", "*/adapter_*"


def fit_trainer(trainer: T) -> T:
    """Make a Trainer whose model is split train as on one machine. Every rank must call it."""
    if not any(isinstance(each, _SplitCallback) for each in _callbacks(trainer)):
        _SplitCallback(trainer)
    return trainer


def _callbacks(trainer: Any) -> list[Any]:
    return list(trainer.callback_handler.callbacks)


class _SplitCallback(TrainerCallback):
    """Replaces a Trainer's saving and loading. Among its callbacks, it marks it as fitted."""

    def __init__(self, trainer: Any) -> None:
        pipeline = pipeline_of(trainer.model)
        assert pipeline
        if trainer.args.deepspeed or trainer.args.fsdp or trainer.args.torch_compile:
            raise UsageError("A split model cannot use deepspeed, fsdp or torch_compile. Drop it.")
        if trainer.model_init:
            raise UsageError("Give the Trainer the split model as  model=  and no model_init.")
        take_over_replaced_forward(trainer.model)
        self._trainer, self._ranks = trainer, pipeline.ranks
        self._writer = self._ranks.all[0]
        self._writes = self._ranks.me == self._writer
        self._wrap("train", self._train)
        for name in _ENTRY_POINTS:
            self._wrap(name, self._as_one_machine)
        self._wrap(private.SAVE, self._save_model)
        self._wrap(private.SAVE_OPTIMIZER, self._save_optimizer)
        self._wrap(private.SAVE_RANDOM_STATE, lambda plain, to: self._writes and plain(to))
        self._wrap(private.LOAD, lambda plain, folder, *_: self._load_weights(plain, folder))
        self._wrap(private.LOAD_BEST, self._load_best)
        self._wrap(private.LOAD_OPTIMIZER, self._load_optimizer)
        for callback in _callbacks(trainer) if not self._writes else ():
            if private.is_reporter(callback):
                trainer.remove_callback(callback)
        trainer.add_callback(self)

    def _wrap(self, name: str, ours: Callable[..., Any]) -> None:
        plain = getattr(self._trainer, name)
        setattr(self._trainer, name, wraps(plain)(partial(ours, plain)))

    def _as_one_machine(self, plain: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        with acting(Role(reports=self._writes, writes=self._writes)):
            return plain(*args, **kwargs)

    def _from_writer(self, action: str, work: Callable[[], T]) -> T:
        result: Any = self._ranks.together(action, work if self._writes else lambda: None)
        return result[self._writer]  # type: ignore[no-any-return]

    def _share_best(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The Trainer knows the best checkpoint only where it finds its folder."""
        best = self._from_writer("naming the best checkpoint", lambda: state.best_model_checkpoint)
        state.best_model_checkpoint = best

    on_train_begin = on_save = _share_best

    # Saving.

    def _save_model(
        self, plain: Callable[..., None], output_dir: str, state_dict: Any = None
    ) -> None:
        model = self._trainer.model
        if not hasattr(model, "save_pretrained"):
            state = model.state_dict(keep_vars=True)
            write_whole(self._ranks, state, Path(output_dir), partial(plain, output_dir))
        elif self._writes:
            plain(output_dir, state_dict)
        else:
            model.save_pretrained(output_dir, state_dict=state_dict)

    def _save_optimizer(self, plain: Callable[[str], None], folder: str) -> None:
        save_optimizer(self._ranks, self._trainer.optimizer, Path(folder, "optimizer.pt"))
        write = partial(torch.save, self._trainer.lr_scheduler.state_dict())
        self._from_writer("saving the schedule", partial(write, Path(folder, "scheduler.pt")))

    # Resuming.

    def _train(
        self, plain: Callable[..., T], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> T:
        if not resume_from_checkpoint:
            return plain(None, *args, **kwargs)
        find = partial(_find_checkpoint, resume_from_checkpoint, self._trainer.args.output_dir)
        folder = self._from_writer("finding a checkpoint", find)
        with self._copied(folder, _FOR_EVERY_RANK) as here:
            return plain(str(here), *args, **kwargs)

    @contextmanager
    def _copied(self, folder: str, patterns: Collection[str]) -> Iterator[Path]:
        """The writer's folder, or on another rank, a temporary one with some of its files."""

        def read() -> dict[str, bytes]:
            files = (file for pattern in patterns for file in Path(folder).glob(pattern))
            return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}

        files = self._from_writer("reading a checkpoint", read)
        if self._writes:
            yield Path(folder)
            return
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
            for name in list(files):
                Path(temporary, name).parent.mkdir(exist_ok=True)
                Path(temporary, name).write_bytes(files.pop(name))
            yield Path(temporary)

    def _load_best(self, _: Any) -> None:
        getattr(self._trainer, private.LOAD)(self._trainer.state.best_model_checkpoint)

    def _load_weights(self, plain: Callable[[str], None], folder: str) -> None:
        model = self._trainer.model
        if getattr(model, "peft_config", None):
            with self._copied(folder, _ADAPTER_FILES) as here:
                self._ranks.each("loading an adapter", partial(plain, str(here)))
            return
        state = model.state_dict(keep_vars=True)
        own = [name for name, tensor in state.items() if not tensor.is_meta]
        with ExitStack() as files, torch.no_grad():
            index = partial(_index_weights, files, Path(folder), state)
            for name, value in _scattered(self._ranks, index, own):
                state[name].copy_(value)

    def _load_optimizer(self, _: Any, folder: str) -> None:
        optimizer = self._trainer.optimizer
        saved: dict[str, Any] = {}

        def read() -> Any:
            if Path(folder, "optimizer.pt").exists():  # save_only_model leaves it out
                path = Path(folder, "optimizer.pt")
                saved.update(torch.load(path, "cpu", weights_only=True, mmap=True))
            return saved.get("param_groups")

        if (groups := self._from_writer("reading the optimizer", read)) is None:
            return
        own = [index for index, each in enumerate(parameters_of(optimizer)) if not each.is_meta]

        def readers() -> dict[int, Callable[[], Any]]:
            return {i: partial(copy.deepcopy, entries) for i, entries in saved["state"].items()}

        state = dict(_scattered(self._ranks, readers, own))
        optimizer.load_state_dict({"state": state, "param_groups": groups})
        schedule = torch.load(Path(folder, "scheduler.pt"), weights_only=True)
        self._trainer.lr_scheduler.load_state_dict(schedule)


def _find_checkpoint(asked: Any, output_dir: str) -> str:
    if (found := private.find_checkpoint(asked, output_dir)) is None:
        raise UsageError(
            f"There is no checkpoint in {output_dir if asked is True else asked} on the machine of "
            "the model's first rank. To train from the start, leave out resume_from_checkpoint."
        )
    return found


def _index_weights(
    files: ExitStack, folder: Path, state: Mapping[str, Any]
) -> dict[str, Callable[[], Any]]:
    """For each weight in a checkpoint, a function that reads it."""
    readers: dict[str, Callable[[], Any]] = {}
    for path in folder.glob("model*.safetensors"):
        file = files.enter_context(safe_open(path, framework="pt"))
        readers |= {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
    if not readers:
        raise UsageError(f"{folder} has no weights of a whole model. Resume it with its adapter.")
    if odd := readers.keys() - state.keys():
        raise UsageError(
            f"The weights in {folder} are not this model's: they differ in {min(odd)}. "
            "Load them with  load(folder)  and train on from there."
        )
    return readers


def _scattered(
    ranks: Ranks, index: Callable[[], Mapping[Any, Callable[[], Any]]], own: Collection[Any]
) -> Iterator[tuple[Any, Any]]:
    """This rank's entries of what the first rank can read, which it sends one at a time."""
    writer = ranks.all[0]
    readers = ranks.each("opening a checkpoint", index if ranks.me == writer else dict)
    heard = ranks.agree("handing out a checkpoint", (list(readers), set(own)))
    for name in heard[writer][0]:
        takers = [rank for rank, (_, theirs) in heard.items() if name in theirs]
        if ranks.me == writer:
            value = readers[name]()
            ranks.send(value, [rank for rank in takers if rank != writer])
            ranks.finish_sends()
        elif ranks.me in takers:
            value = ranks.recv(writer, on_cpu=True)
        if ranks.me in takers:
            yield name, value
