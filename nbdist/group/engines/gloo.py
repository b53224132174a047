"""The gloo engine, which uses torch's Gloo only for what Gloo gets right on every build.

Gloo sees contiguous host memory, as bytes unless it must add them up, and only after the
consistency check has passed. Reductions that it refuses or gets wrong go over the peer links
instead. So does data small enough to be sent with the call's header.
"""

import sys
import threading
from collections.abc import Callable, Generator, Sequence
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from nbdist.compat import torch_gloo
from nbdist.group import background
from nbdist.group.engines.zmq import Communicator, ZmqEngine, fold
from nbdist.group.tensors.reductions import Reduction
from nbdist.group.transport.streams import TENSOR_CHUNK, Steps
from nbdist.system.network import LOOPBACK

T = TypeVar("T")

_PIECE = 64 << 20
"""Gloo takes a large tensor in pieces, which bounds its copies and ours."""

_IN_PLACE = sys.platform == "linux"
"""Only the tcp transport can be cut off in the middle of a call. On the others Gloo gets a copy,
so that an abandoned call cannot write to the user's tensor later."""

EAGER_LIMIT = TENSOR_CHUNK
"""The most bytes that a rank sends with a call's header, to all of its peers together."""

_INLINE_WAIT = timedelta(milliseconds=25)

_OPS = {
    "add": dist.ReduceOp.SUM,
    "multiply": dist.ReduceOp.PRODUCT,
    "minimum": dist.ReduceOp.MIN,
    "maximum": dist.ReduceOp.MAX,
}
_INTEGERS = torch.int8, torch.uint8, torch.int32, torch.int64
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class GlooCommunicator(Communicator, Protocol):
    def wake(self) -> None:
        """Resume the running collective. Safe on any thread."""

    def in_thread(self, task: Callable[[], T]) -> Generator[None, None, T]:
        """Run something that blocks on a thread of its own."""


class GlooEngine(ZmqEngine):
    _comm: GlooCommunicator

    def __init__(
        self, comm: GlooCommunicator, store: dist.Store, address: str, checks: bool
    ) -> None:
        super().__init__(comm)
        self._store, self._address, self._checks = store, address, checks
        self._gloo: Any = None
        self._linux_loopback = _IN_PLACE and address == LOOPBACK
        self._busy = False

    def close(self) -> None:
        held, self._gloo = [self._gloo], None

        def dispose() -> None:
            if self._busy and _IN_PLACE:
                torch_gloo.cut_off(held[0], self._others)
            cut.set()
            held.clear()  # The destructor waits for a call that may never end.

        if held[0] is not None:
            cut = threading.Event()
            background.start(dispose)
            cut.wait(0.5)

    def all_reduce(self, data: memoryview, how: Reduction) -> Steps:
        if self._is_eager(len(data)) or not _reduces(how):
            yield from super().all_reduce(data, how)
            return
        options = dist.AllreduceOptions()
        options.reduceOp = _OPS[how.function]  # type: ignore[assignment]
        yield from self._update(data, how.dtype, lambda t: self._gloo.allreduce([t], options))

    def reduce(self, data: memoryview, root: int, how: Reduction) -> Steps:
        if self._is_eager(len(data)) or not _reduces(how):
            yield from super().reduce(data, root, how)
            return
        options = dist.ReduceOptions()
        options.reduceOp, options.rootRank = _OPS[how.function], root  # type: ignore[assignment]
        # Gloo leaves partial sums in the other ranks' tensors.
        yield from self._update(
            data, how.dtype, lambda t: self._gloo.reduce([t], options), keep=self.rank == root
        )

    def broadcast(self, data: memoryview, root: int) -> Steps:
        if self._is_eager(len(data)):
            return super().broadcast(data, root)
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self._update(data, torch.uint8, lambda t: self._gloo.broadcast([t], options))

    def all_gather(self, data: memoryview, pieces: Sequence[memoryview]) -> Steps:
        if self._is_eager(max(map(len, pieces))):
            yield from super().all_gather(data, pieces)
            return
        if any(len(piece) != len(data) for piece in pieces):
            yield from self.exchange([data] * self.size, pieces)
            return
        for span in _spans(len(data), _PIECE // self.size):
            lent = [_copy_unless_in_place(piece[span]) for piece in pieces]
            outputs = [[_tensor(piece) for piece in lent]]
            mine = [_tensor(_copy_unless_in_place(data[span]))]
            yield from self._run(partial(self._gather, outputs, mine))
            if not _IN_PLACE:
                for piece, copy in zip(pieces, lent, strict=True):
                    piece[span] = copy

    def reduce_scatter(
        self, pieces: Sequence[memoryview], out: memoryview, how: Reduction
    ) -> Steps:
        if self._is_eager(max(map(len, pieces))):
            yield from super().reduce_scatter(pieces, out, how)
            return
        for span in _spans(max(map(len, pieces)), _PIECE // self.size):
            sizes = [len(out[span])] * self.size
            parts = yield from self._swap([piece[span] for piece in pieces], sizes)
            if out[span]:
                fold(parts, out[span], how)

    def exchange(self, gives: Sequence[memoryview], takes: Sequence[memoryview]) -> Steps:
        parts = yield from self._swap(gives, [len(piece) for piece in takes])
        for piece, part in zip(takes, parts, strict=True):
            piece[:] = part

    def _is_eager(self, size: int) -> bool:
        """Not a group's first call: if Gloo cannot connect, that should show at once."""
        return self._checks and self._gloo is not None and size * (self.size - 1) <= EAGER_LIMIT

    def _gather(self, outputs: list[list[torch.Tensor]], mine: list[torch.Tensor]) -> Any:
        return self._gloo.allgather(outputs, mine)

    def _swap(
        self, gives: Sequence[memoryview], sizes: list[int]
    ) -> Generator[None, None, list[memoryview]]:
        # The spare byte keeps each buffer from being empty, which torch.frombuffer refuses.
        source = _tensor(memoryview(bytearray().join((*gives, b"\0"))))[:-1]
        taken = memoryview(bytearray(sum(sizes) + 1))
        target, given = _tensor(taken)[:-1], [len(piece) for piece in gives]
        options = dist.AllToAllOptions()
        yield from self._run(
            lambda: self._gloo.alltoall_base(target, source, sizes, given, options)
        )
        return [taken[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def _update(
        self,
        data: memoryview,
        dtype: torch.dtype,
        start: Callable[[torch.Tensor], Any],
        keep: bool = True,
    ) -> Steps:
        for span in _spans(len(data), _PIECE):
            lent = _copy_unless_in_place(data[span]) if keep else memoryview(bytearray(data[span]))
            yield from self._run(partial(start, _tensor(lent, dtype)))
            if keep and not _IN_PLACE:
                data[span] = lent

    def _run(self, start: Callable[[], Any]) -> Steps:
        comm = self._comm
        yield from comm.await_peers()
        if self._gloo is None:
            self._gloo = yield from comm.in_thread(
                lambda: torch_gloo.pinned_gloo(self._store, self.rank, self.size, self._address)
            )
        self._busy = True
        work = start()
        if not (self._linux_loopback and _ends_at_once(work)):
            future = work.get_future()
            future.add_done_callback(lambda _: comm.wake())
            while not future.done():
                yield
            work.wait()
        self._busy = False


def _ends_at_once(work: Any) -> bool:
    """Holding up the links for a moment is quicker than being called back on Gloo's thread."""
    try:
        return bool(work.wait(_INLINE_WAIT))
    except RuntimeError:
        return False


def _reduces(how: Reduction) -> bool:
    if how.dtype in _FLOATS:
        # Gloo's minimum and maximum keep or drop a NaN according to the rank that holds it.
        return how.function in ("add", "multiply")
    return how.dtype in _INTEGERS and how.function in _OPS


def _spans(length: int, most: int) -> list[slice]:
    most -= most % 8
    return [slice(start, start + most) for start in range(0, length, most)]


def _copy_unless_in_place(data: memoryview) -> memoryview:
    return data if _IN_PLACE else memoryview(bytearray(data))


def _tensor(data: memoryview, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype)
