"""Turns a collective's arguments into a plan: a signature to compare, and the data to move.

Invalid arguments are refused here, on the caller's thread.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from nbdist.compat import torch_tensors
from nbdist.compat.torch_tensors import may_share_memory
from nbdist.group.engines import deduplication
from nbdist.group.engines.zmq import NOTHING, ZmqEngine
from nbdist.group.messages import Shape, Signature
from nbdist.group.runtime.collectives import Move
from nbdist.group.tensors.reductions import Reduction, name_dtype, reduction
from nbdist.group.tensors.staging import Stage
from nbdist.group.transport.streams import Steps

ReduceOp = tuple[str, float | None]
"""A reduce op's name, and the factor of a PREMUL_SUM."""


class CallPlan(NamedTuple):
    signature: Signature
    stage: Stage
    move: Move


def real(tensor: Tensor) -> Tensor:
    """torch passes complex tensors as pairs of reals, but where it does depends on its version."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class CallPlanner:
    """For one rank of one group. Roots are ranks of the group."""

    def __init__(self, members: tuple[int, ...], rank: int, new_stage: Callable[[], Stage]) -> None:
        self._members, self._rank, self._size = members, rank, len(members)
        self._new_stage = new_stage

    def all_reduce(self, op: str, tensors: Sequence[Tensor], by: ReduceOp) -> CallPlan:
        how = _reduction(tensors[0], by)
        stage, tensors = self._new_stage(), [real(tensor) for tensor in tensors]
        if len(tensors) == 1:
            data = stage.view(tensors[0], read=True, write=True)
        else:
            data = stage.joined(tensors, read=True, write=True)

        def move(engine: ZmqEngine) -> Steps:
            total = how.operand(data, by[1])
            yield from engine.all_reduce(total, how)
            how.finish(total, data, self._size)

        return CallPlan(Signature(op, _dtype(op, tensors), _shapes(tensors), by[0]), stage, move)

    def reduce(self, tensor: Tensor, root: int, by: ReduceOp) -> CallPlan:
        how, fleet_root = _reduction(tensor, by), self.member(root, "reduce")
        stage, tensor, is_root = self._new_stage(), real(tensor), root == self._rank
        data = stage.view(tensor, read=True, write=is_root)

        def move(engine: ZmqEngine) -> Steps:
            total = how.operand(data, by[1])
            yield from engine.reduce(total, root, how)
            if is_root:
                how.finish(total, data, self._size)

        dtype = name_dtype(tensor.dtype)
        return CallPlan(
            Signature("reduce", dtype, _shapes([tensor]), by[0], fleet_root), stage, move
        )

    def broadcast(self, tensor: Tensor, root: int, *, between_machines: bool) -> CallPlan:
        stage, tensor, is_root = self._new_stage(), real(tensor), root == self._rank
        compares = between_machines and tensor.nbytes >= deduplication.SMALLEST
        data = stage.view(tensor, read=is_root or compares, write=not is_root)
        stage.inputs = stage.outputs = [tensor]
        stage.read = tensor.nbytes if is_root else 0  # It counts as sent.
        # Newer torch hands over 8-bit floats as bytes.
        dtype = torch.uint8 if tensor.is_floating_point() and tensor.itemsize == 1 else tensor.dtype
        signature = Signature(
            "broadcast", name_dtype(dtype), _shapes([tensor]), None, self.member(root, "broadcast")
        )
        if compares:
            return CallPlan(
                signature, stage, partial(deduplication.broadcast, data=data, root=root)
            )
        return CallPlan(signature, stage, lambda engine: engine.broadcast(data, root))

    def all_gather(
        self, op: str, lists: Sequence[Sequence[Tensor]], tensors: Sequence[Tensor]
    ) -> CallPlan:
        """Each of `tensors` is gathered into its list, whose entries may differ in size."""
        stage, parts, everything = self._new_stage(), [], []
        for outputs, tensor in zip(lists, tensors, strict=True):
            outputs, tensor = self._one_each(op, outputs), real(tensor)
            _dtype(op, [tensor, *outputs])
            _same_size(op, tensor, outputs[self._rank])
            # The input may be this rank's own entry, as it is in FSDP.
            mine = [] if _extent(tensor) == _extent(outputs[self._rank]) else [tensor]
            copy = _overlap([*outputs, *mine])
            pieces = [stage.view(output, write=True, copy=copy) for output in outputs]
            parts.append((stage.view(tensor, read=True), pieces))
            # Its own place stands for the input, whose shape the other ranks must expect.
            everything += [tensor if i == self._rank else t for i, t in enumerate(outputs)]
        signature = Signature(op, _dtypes(everything), _shapes(everything))
        return CallPlan(signature, stage, lambda engine: _all_gathers(engine, parts))

    def all_gather_single(
        self, op: str, outputs: Sequence[Tensor], tensors: Sequence[Tensor]
    ) -> CallPlan:
        stage, parts, tensors = self._new_stage(), [], [real(tensor) for tensor in tensors]
        for output, tensor in zip(map(real, outputs), tensors, strict=True):
            self._check_whole(op, "output", output, tensor)
            pieces = _cut(stage.view(output, write=True), [tensor.nbytes] * self._size)
            parts.append((stage.view(tensor, read=True), pieces))
        signature = Signature(op, _dtypes(tensors), _shapes(tensors))
        return CallPlan(signature, stage, lambda engine: _all_gathers(engine, parts))

    def reduce_scatter(self, output: Tensor, tensors: Sequence[Tensor], by: ReduceOp) -> CallPlan:
        op, stage, how = "reduce_scatter", self._new_stage(), _reduction(output, by)
        output, tensors = real(output), self._one_each(op, tensors)
        _same_size(op, output, tensors[self._rank])
        pieces = [stage.view(tensor, read=True) for tensor in tensors]
        parts = [(pieces, stage.view(output, write=True), how)]
        signature = Signature(op, _dtype(op, [output, *tensors]), _shapes(tensors), by[0])
        return CallPlan(signature, stage, lambda engine: _reduce_scatters(engine, parts, by[1]))

    def reduce_scatter_single(
        self, op: str, outputs: Sequence[Tensor], tensors: Sequence[Tensor], by: ReduceOp
    ) -> CallPlan:
        stage, parts = self._new_stage(), []
        for output, tensor in zip(outputs, tensors, strict=True):
            how, output, tensor = _reduction(tensor, by), real(output), real(tensor)
            self._check_whole(op, "input", tensor, output)
            pieces = _cut(stage.view(tensor, read=True), [output.nbytes] * self._size)
            parts.append((pieces, stage.view(output, write=True), how))
        signature = Signature(op, _dtypes(stage.inputs), _shapes(stage.inputs), by[0])
        return CallPlan(signature, stage, lambda engine: _reduce_scatters(engine, parts, by[1]))

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> CallPlan:
        fleet_root, nothing = self.member(root, "gather"), [None] * self._size
        takes = self._one_each("gather", outputs) if root == self._rank else nothing
        return self._exchange("gather", self._only(root, tensor), takes, fleet_root)

    def gather_single(self, output: Tensor, tensor: Tensor, root: int) -> CallPlan:
        """Only the root has an output."""
        op, stage, output, tensor = "gather_single", self._new_stage(), real(output), real(tensor)
        signature = Signature(op, _dtypes([tensor]), _shapes([tensor]), None, self.member(root, op))
        gives, takes = [NOTHING] * self._size, [NOTHING] * self._size
        gives[root] = stage.view(tensor, read=True, copy=may_share_memory(tensor, output))
        if root == self._rank:
            self._check_whole(op, "output", output, tensor)
            takes = _cut(stage.view(output, write=True), [tensor.nbytes] * self._size)
        return CallPlan(signature, stage, lambda engine: engine.exchange(gives, takes))

    def scatter(self, output: Tensor, tensors: Sequence[Tensor], root: int) -> CallPlan:
        fleet_root, nothing = self.member(root, "scatter"), [None] * self._size
        gives = self._one_each("scatter", tensors) if root == self._rank else nothing
        return self._exchange("scatter", gives, self._only(root, output), fleet_root)

    def all_to_all(self, outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> CallPlan:
        op = "all_to_all"
        return self._exchange(op, self._one_each(op, tensors), self._one_each(op, outputs), None)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: Sequence[int], rows: Sequence[int]
    ) -> CallPlan:
        op, stage, output, tensor = (
            "all_to_all_single",
            self._new_stage(),
            real(output),
            real(tensor),
        )
        given = self._split("input", tensor, rows)
        taken = self._split("output", output, output_rows)
        source = stage.view(tensor, read=True, copy=may_share_memory(tensor, output))
        gives = _cut(source, [n * tensor.itemsize for n in given])
        takes = _cut(stage.view(output, write=True), [n * output.itemsize for n in taken])
        signature = Signature(
            op,
            _dtype(op, [tensor, output]),
            gives=tuple((n,) for n in given),
            takes=tuple((n,) for n in taken),
        )
        return CallPlan(signature, stage, lambda engine: engine.exchange(gives, takes))

    def member(self, rank: int, op: str) -> int:
        """The fleet's number for a rank of the group."""
        if not 0 <= rank < self._size:
            raise ValueError(
                f"{op} names rank {rank}, but the group's ranks are 0 to {self._size - 1}."
            )
        return self._members[rank]

    def _exchange(
        self,
        op: str,
        gives: Sequence[Tensor | None],
        takes: Sequence[Tensor | None],
        root: int | None,
    ) -> CallPlan:
        stage, outputs = self._new_stage(), [tensor for tensor in takes if tensor is not None]
        # This rank's own piece is written last. The others' may land on an input not yet sent.
        early = [t for i, t in enumerate(takes) if t is not None and i != self._rank]
        sources = []
        for tensor in gives:
            copy = tensor is not None and any(may_share_memory(tensor, t) for t in early)
            sources.append(NOTHING if tensor is None else stage.view(tensor, read=True, copy=copy))
        copy = _overlap(outputs)
        targets = [NOTHING if t is None else stage.view(t, write=True, copy=copy) for t in takes]
        signature = Signature(
            op,
            _dtype(op, stage.inputs + outputs),
            root=root,
            gives=tuple(None if tensor is None else tuple(tensor.shape) for tensor in gives),
            takes=tuple(None if tensor is None else tuple(tensor.shape) for tensor in takes),
        )
        return CallPlan(signature, stage, lambda engine: engine.exchange(sources, targets))

    def _only(self, rank: int, tensor: Tensor) -> list[Tensor | None]:
        return [real(tensor) if other == rank else None for other in range(self._size)]

    def _one_each(self, op: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        if len(tensors) != self._size:
            raise ValueError(
                f"{op} needs a list of {self._size} tensors, one for each rank of the group, "
                f"but got {len(tensors)}."
            )
        return [real(tensor) for tensor in tensors]

    def _check_whole(self, op: str, role: str, whole: Tensor, part: Tensor) -> None:
        _dtype(op, [whole, part])
        if whole.numel() != part.numel() * self._size:
            raise ValueError(
                f"The {role} of {op} must have {self._size} x {part.numel()} elements, "
                f"but its shape is {list(whole.shape)}."
            )

    def _split(self, role: str, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """How many elements of an all_to_all_single's tensor belong to each rank."""
        length = tensor.shape[0] if tensor.dim() else 1
        split = list(rows) or [length // self._size] * self._size
        if len(split) != self._size or min(split) < 0 or sum(split) != length:
            raise ValueError(
                f"all_to_all_single cannot split its {role}'s {length} rows among {self._size} "
                f"ranks {f'as {split}' if len(rows) else 'evenly'}. Check {role}_split_sizes."
            )
        return [int(count) * (tensor.numel() // max(length, 1)) for count in split]


def _all_gathers(engine: ZmqEngine, parts: Sequence[tuple[memoryview, list[memoryview]]]) -> Steps:
    for data, pieces in parts:
        yield from engine.all_gather(data, pieces)


def _reduce_scatters(
    engine: ZmqEngine,
    parts: Sequence[tuple[list[memoryview], memoryview, Reduction]],
    factor: float | None,
) -> Steps:
    for pieces, out, how in parts:
        total = how.accumulator(out)
        yield from engine.reduce_scatter([how.operand(p, factor) for p in pieces], total, how)
        how.finish(total, out, engine.size)


def _reduction(tensor: Tensor, by: ReduceOp) -> Reduction:
    if not tensor.is_complex():
        return reduction(by[0], tensor.dtype)
    if by[0] not in ("SUM", "AVG", "PREMUL_SUM"):
        raise TypeError(f"ReduceOp.{by[0]} is not defined for complex tensors.")
    return reduction(by[0], tensor.dtype.to_real())


def _dtype(op: str, tensors: Sequence[Tensor]) -> str:
    if "," in (names := _dtypes(tensors)):
        raise TypeError(f"The tensors of one {op} must share a dtype, but they are {names}.")
    return names


def _dtypes(tensors: Sequence[Tensor]) -> str:
    names = [name_dtype(tensor.dtype) for tensor in tensors]
    return names[0] if len(set(names)) == 1 else ", ".join(names)


def _shapes(tensors: Sequence[Tensor]) -> tuple[Shape, ...]:
    return tuple([tuple(tensor.shape) for tensor in tensors])


def _same_size(op: str, tensor: Tensor, entry: Tensor) -> None:
    if tensor.numel() != entry.numel():
        raise ValueError(
            f"{op} got a tensor of shape {list(tensor.shape)}, "
            f"but this rank's entry in the list has shape {list(entry.shape)}."
        )


def _overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two share bytes, as in `[t] * 2`.

    Results for those go through copies, which are written in rank order. So the last rank's wins
    on every rank, as on Gloo, whichever arrived last.
    """
    extents = sorted(filter(None, map(_extent, tensors)))
    return any(start < end for (_, end), (start, _) in pairwise(extents))


def _extent(tensor: Tensor) -> tuple[int, int] | None:
    """The addresses at which an engine would use a tensor in place, if it might."""
    if tensor.is_cpu and tensor.layout is torch.strided and not torch_tensors.is_wrapper(tensor):
        start = tensor.data_ptr()
        return start, start + tensor.nbytes
    return None


def _cut(data: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    return [data[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]
