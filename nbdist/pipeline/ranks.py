"""The ranks that share a model, and the messages between them.

Only sends and recvs on the default group are used, so any subset of a fleet can hold a model, and
nothing has to be made again after a fault.
"""

import socket
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.errors import UsageError
from nbdist.group.errors import GroupError
from nbdist.group.wording import name_ranks
from nbdist.pipeline.tensors import flatten, unflatten
from nbdist.rank.current import running_cell

T = TypeVar("T")

_ORDERED, _EXCHANGED = 0x6E620, 0x6E621
"""Tags that a user's own sends are unlikely to have."""
_ALIGNMENT = 16
_MAX_UNFINISHED = 256
"""Sends. Plain Gloo does not say that one is complete until it has been waited for."""
_LOAD_AGAIN = "Load or split the model again, in a cell that runs on all of its ranks."


class Ranks:
    """The running cell's ranks. In a script, those of the default group, or this process alone."""

    def __init__(self, script_device: torch.device) -> None:
        if dist.is_initialized() and dist.get_backend() == "nccl":
            raise UsageError("A split model needs the gloo or zmq engine. Leave out --backend nccl")
        self._processes: tuple[bytes, ...] = ()
        self._sends: list[dist.Work] = []
        if cell := running_cell():
            self.me, self.all = cell.rank, cell.ranks
            self.machine, self.device = cell.machine, cell.device
            self._processes = cell.member.processes
        else:
            grouped = dist.is_initialized()
            self.me = dist.get_rank() if grouped else 0
            self.all = tuple(range(dist.get_world_size() if grouped else 1))
            self.machine, self.device = socket.gethostname(), script_device
        self.others = tuple(rank for rank in self.all if rank != self.me)

    def agree(self, action: str, value: T) -> dict[int, T]:
        """Every rank's value, once all have come to the same action. Each action starts here."""
        self._check_present()
        self._sends = []  # any that are left belong to an action that was stopped
        self.send((action, value), self.others, _EXCHANGED)
        heard = {rank: self.recv(rank, _EXCHANGED) for rank in self.others}
        self.finish_sends()
        heard = dict(sorted({**heard, self.me: (action, value)}.items()))
        if any(theirs != action for theirs, _ in heard.values()):
            lines = "".join(f"\n  rank {rank}  {theirs}" for rank, (theirs, _) in heard.items())
            raise UsageError(
                f"The ranks use their split model in different ways:{lines}\n"
                "Every rank must make the same calls, in the same order."
            )
        return {rank: theirs for rank, (_, theirs) in heard.items()}

    def together(self, action: str, work: Callable[[], T]) -> dict[int, T]:
        """Every rank's result of `work`. If it fails on one rank, all raise."""
        try:
            result = work()
        except GroupError:
            raise
        except Exception as error:
            self.agree(action, RemoteError(self.me, error))
            raise
        results = self.agree(action, result)
        for each in results.values():
            if isinstance(each, RemoteError):
                raise each.error()
        return results

    def each(self, action: str, work: Callable[[], T]) -> T:
        """This rank's result of `work`, once every rank has one. If one fails, all raise."""
        results: list[T] = []
        self.together(action, lambda: results.append(work()))
        return results[0]

    def send(self, message: Any, to: Sequence[int], tag: int = _ORDERED) -> None:
        """Start to send a value with the tensors in it. It is copied before this returns."""
        if not to:
            return
        buffer = _encode(message, self.device)
        size = torch.tensor([len(buffer)])
        self._sends = [work for work in self._sends if not work.is_completed()]
        while len(self._sends) > _MAX_UNFINISHED:
            self._sends.pop(0).wait()
        for rank in to:
            self._sends += [dist.isend(part, rank, tag=tag) for part in (size, buffer)]  # type: ignore[misc]

    def recv(self, rank: int, tag: int = _ORDERED, on_cpu: bool = False) -> Any:
        size = torch.empty(1, dtype=torch.int64, device="cpu")
        dist.recv(size, rank, tag=tag)
        buffer = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        dist.recv(buffer, rank, tag=tag)
        return _decode(buffer, torch.device("cpu") if on_cpu else self.device)

    def finish_sends(self) -> None:
        while self._sends:
            self._sends.pop(0).wait()

    def _check_present(self) -> None:
        if not self._processes or not (cell := running_cell()):
            return
        now = dict(enumerate(cell.member.processes))
        if lost := [rank for rank in self.all if now.get(rank) != self._processes[rank]]:
            raise UsageError(
                f"This model has lost {name_ranks(lost)} since it was split, by a restart or a "
                f"change to the fleet. {_LOAD_AGAIN}"
            )
        if not set(self.all) <= set(cell.ranks):
            raise UsageError(
                f"This model is split over {name_ranks(self.all)}, and this cell runs on "
                f"{name_ranks(cell.ranks)}. Use it in a cell that runs on all of them."
            )


class RemoteError:
    """An exception in a form that can travel to the other ranks."""

    def __init__(self, rank: int, error: Exception) -> None:
        self.rank = rank
        try:
            self._pickled = flatten(error, ())[0]
        except Exception:  # an exception may hold anything
            self._pickled = b""
        self._text = f"{type(error).__name__}: {error}"

    def error(self) -> Exception:
        try:
            error: Exception = unflatten(self._pickled, ())
        except Exception:  # its class may be missing here, or take other arguments
            error = RuntimeError(self._text)
        note = f"This was raised on rank {self.rank}, in its part of the split model."
        error.__notes__ = [*getattr(error, "__notes__", ()), note]
        return error


def _encode(message: Any, device: torch.device) -> Tensor:
    """The length of a header, the header, and each tensor's bytes, all aligned."""
    structure, tensors = flatten(message)
    layouts = [
        (str(t.dtype), tuple(t.shape), t.requires_grad, t.device.type == device.type)
        for t in tensors
    ]
    header = flatten((structure, layouts), ())[0]
    header = len(header).to_bytes(_ALIGNMENT, "little") + header
    sizes = [len(header), *(tensor.nbytes for tensor in tensors)]
    buffer = torch.zeros(sum(map(_aligned, sizes)), dtype=torch.uint8, device="cpu")
    buffer.numpy().data[: len(header)] = header
    start = _aligned(len(header))
    for tensor in tensors:
        _view(buffer, start, tensor.dtype, tensor.shape).copy_(tensor.detach())
        start += _aligned(tensor.nbytes)
    return buffer


def _decode(buffer: Tensor, device: torch.device) -> Any:
    """A tensor that was on its sender's device arrives on `device`, and any other on the CPU."""
    data = buffer.numpy().data
    end = _ALIGNMENT + int.from_bytes(data[:_ALIGNMENT], "little")
    structure, layouts = unflatten(bytes(data[_ALIGNMENT:end]), ())
    tensors, start = [], _aligned(end)
    for dtype, shape, requires_grad, on_device in layouts:
        view = _view(buffer, start, getattr(torch, dtype.removeprefix("torch.")), torch.Size(shape))
        tensor = view.to(device if on_device else "cpu", copy=True)
        tensors.append(tensor.requires_grad_(requires_grad))
        start += _aligned(tensor.nbytes)
    return unflatten(structure, tensors)


def _view(buffer: Tensor, start: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return buffer[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
