"""The leader's side of the blocks: it notes the calls that the model makes, and runs them later.

The model's own `forward` runs on the leader. A call to a block returns deferred tensors, so a
plain loop over the blocks only makes a list. When something else first uses a result, the list
goes around the stages, in micro-batches. Code between two blocks is thus right, but costs a trip.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from nbdist.compat.torch_autograd import inside_function
from nbdist.compat.torch_tensors import version
from nbdist.errors import UsageError
from nbdist.pipeline.caches import CacheNumber, Caches, cache_types
from nbdist.pipeline.deferred import Deferred, resolve
from nbdist.pipeline.ring import Ring
from nbdist.pipeline.stage import BlockCall, Blocks, Gradients, Key, MicroBatch, Stage
from nbdist.pipeline.tensors import Grads, attach, flatten, needing_grad, unflatten

Cutter = Callable[[Sequence[Tensor]], tuple[int, Sequence[bool]]]
"""Given the blocks' inputs: how many micro-batches to make, and which inputs have rows to cut."""


class Schedule:
    """The calls to blocks that the leader has noted and not yet run, in one call of the model."""

    def __init__(
        self,
        blocks: Blocks,
        stage: Stage,
        caches: Caches,
        ring: Ring,
        backward_ring: Ring,
        cut: Cutter,
        device: torch.device,
    ) -> None:
        self._blocks, self._stage, self._caches = blocks, stage, caches
        self._ring, self._backward_ring, self._cut, self._device = ring, backward_ring, cut, device
        self.undo = ExitStack()
        self._numbers = count()
        self._calls: list[BlockCall] = []
        self._values: dict[Key, Any] = {}
        self._versions: dict[Key, int] = {}
        self._results = WeakValueDictionary[Key, "_Result"]()
        """The outputs of the noted calls that the model still refers to."""

    def call_block(self, index: int, args: Any, kwargs: Any) -> Any:
        if inside_function():
            raise UsageError(
                "A split model cannot checkpoint a block from outside it. "
                "Call checkpoint inside the block's own forward."
            )
        if self._calls and index < self._calls[-1].block:
            self.flush()
        structure, leaves = flatten((args, kwargs), (Tensor, *cache_types()))
        kind = self._blocks.kinds[index], structure
        known = self._blocks.outputs.get(kind)
        output, tensors = known or (None, 0)
        device = self._device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if self._calls and structure == self._calls[-1].arguments:
            structure = self._calls[-1].arguments  # so that a message holds it once
        number, inputs = next(self._numbers), tuple(map(self._key_of, leaves))
        grad = torch.is_grad_enabled()
        self._calls.append(BlockCall(number, index, structure, inputs, output, grad, autocast))
        if output is None:  # the first such call is made at once, to see what it returns
            output, values = self._run()
            made = [value for key, value in values.items() if key[0] == number]
            self._blocks.outputs[kind] = output, len(made)
            return unflatten(output, made)
        results = [_Result(self, (number, place)) for place in range(tensors)]
        self._results.update((result.key, result) for result in results)
        return unflatten(output, list(map(Deferred.of, results)))

    def flush(self) -> None:
        if self._calls:
            self._run()

    def number_of(self, cache: Any) -> CacheNumber:
        return self._caches.number(cache, self._ring.announce, self.undo)

    def _key_of(self, leaf: Any) -> Key:
        if isinstance(leaf, Deferred):
            if isinstance(leaf.compute, _Result) and leaf.compute.schedule is self:
                return leaf.compute.key
            leaf = resolve(leaf)
        key = -1, id(leaf)
        if isinstance(leaf, Tensor):
            self._values[key] = leaf
            self._versions.setdefault(key, version(leaf))
        elif key not in self._values:
            self._values[key] = self.number_of(leaf)
        return key

    def _run(self) -> tuple[Any, dict[Key, Tensor]]:
        """Make the noted calls. Returns the last one's structure if it asked, and the outputs."""
        calls, values, versions = self._calls, self._values, self._versions
        results = dict(self._results)
        self._calls, self._values, self._versions = [], {}, {}
        self._results.clear()
        if any(version(values[key]) != before for key, before in versions.items()):
            raise UsageError(
                "The model changes a tensor in place after giving it to a block. In a split model "
                "the block may run later, so change a copy."
            )
        remote = [call for call in calls if call.block not in self._blocks.own]
        caches = {key: value for key, value in values.items() if isinstance(value, CacheNumber)}
        batches = self._micro_batches(values) if remote and not caches else [values]
        grad, numbers, done = any(call.grad for call in calls), [], []
        for batch in batches:
            numbers.append(next(self._numbers))
            work = self._stage.forward(
                MicroBatch(numbers[-1], calls, batch, frozenset(results), grad)
            )
            if remote:
                self._ring.submit(work)
            else:
                done.append(work)
        for call in remote:  # while the other ranks work
            for key in caches.keys() & call.inputs:
                self._caches.grow(caches[key], call.block, values[calls[0].inputs[0]].shape[1])
        done += [self._ring.collect() for _ in batches if remote]
        outputs = [value for work in done for value in work.values.values()]
        if grad:
            counts = [len(needing_grad(list(work.values.values()))) for work in done]
            ring = self._backward_ring if remote else None
            backward = partial(_backward, self._stage, ring, numbers, counts)
            inputs = needing_grad([value for batch in batches for value in batch.values()])
            outputs = attach(outputs, inputs, backward)
        keys = list(done[0].values)
        with torch.set_grad_enabled(grad):
            whole = {key: _join(outputs[i :: len(keys)]) for i, key in enumerate(keys)}
        for key, result in results.items():
            result.value, result.schedule = whole[key], None
        return done[0].output, whole

    def _micro_batches(self, values: dict[Key, Tensor]) -> list[dict[Key, Tensor]]:
        parts, has_rows = self._cut(list(values.values()))
        if parts == 1:
            return [values]
        with torch.enable_grad():
            pieces = [
                value.tensor_split(parts) if cut else [value] * parts
                for value, cut in zip(values.values(), has_rows, strict=True)
            ]
        return [dict(zip(values, batch, strict=True)) for batch in zip(*pieces, strict=True)]


class _Result:
    """One tensor of a noted call's output. Calling it gives the value."""

    def __init__(self, schedule: Schedule, key: Key) -> None:
        self.schedule: Schedule | None = schedule
        self.key = key
        self.value: Tensor | None = None

    def __call__(self) -> Tensor:
        if self.schedule:
            self.schedule.flush()
        if self.value is None:
            raise UsageError("This tensor was never computed, since its call of the model failed.")
        return self.value


def _join(pieces: Sequence[Tensor]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    if any(piece.ndim == 0 for piece in pieces):
        raise UsageError(
            "A block returns one number for its whole batch, so the batch cannot be cut into "
            "micro-batches. Pass  micro_batches=1"
        )
    return torch.cat(list(pieces))


def _backward(
    stage: Stage, ring: Ring | None, numbers: Sequence[int], counts: Sequence[int], grads: Grads
) -> Grads:
    """Send every micro-batch's gradients to the last stage, and finish each as it returns."""
    remaining = iter(grads)
    each = [
        Gradients(number, [next(remaining) for _ in range(size)])
        for number, size in zip(numbers, counts, strict=True)
    ]
    if ring:
        for gradients in each:
            ring.submit(gradients)
    returned = (ring.collect() if ring else gradients for gradients in each)
    return [grad for gradients in returned for grad in stage.backward(gradients).grads]
