"""The "exact" and "compressed" modes: a weighted sum of the new gradients, in each backward.

Gradients from earlier backwards are set aside meanwhile, so accumulation stays exact, and a
backward that fails leaves no trace. Buckets leave while backward works on the earlier layers.

DDP's reducer cannot do this: it is tied to one group, its constructor sends the whole model, and it
needs a further collective in each step to allow unused parameters.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.compat.torch_dynamo import uncompiled
from nbdist.errors import UsageError
from nbdist.group.errors import GroupError
from nbdist.train.peers import Peers
from nbdist.train.planning.meter import Meter
from nbdist.train.quantise import padded, quantise, restore
from nbdist.train.sync.strategy import Strategy, Weight

_SMALLEST, _LARGEST = 1 << 18, 6 << 20
"""Values in a bucket. Between these, a model gets about four."""


def group_into_buckets(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """The last parameters first, as backward reaches them."""
    most = min(max(sum(p.numel() for p in parameters) // 4, _SMALLEST), _LARGEST)
    buckets: list[list[Tensor]] = [[]]
    size = 0
    for parameter in reversed(parameters):
        if size >= most:
            buckets, size = [*buckets, []], 0
        buckets[-1].append(parameter)
        size += parameter.numel()
    return buckets


class _Bucket:
    """Some parameters' gradients, end to end, with room after them for a report."""

    def __init__(
        self, parameters: list[Tensor], device: torch.device, report: int, compressed: bool
    ) -> None:
        self.parameters, self.compressed = parameters, compressed
        self.filled: set[Tensor] = set()
        self._values = sum(parameter.numel() for parameter in parameters)
        self._device, self._report = device, report
        self._work: dist.Work | None = None
        self._packed: list[Tensor] = []

    @cached_property
    def _flat(self) -> Tensor:
        wide = not self.compressed and any(p.dtype == torch.float64 for p in self.parameters)
        length = padded(self._values) if self.compressed else self._values + self._report
        return torch.zeros(
            length, dtype=torch.float64 if wide else torch.float32, device=self._device
        )

    @cached_property
    def _residual(self) -> Tensor:
        return torch.zeros_like(self._flat)

    @cached_property
    def views(self) -> dict[Tensor, Tensor]:
        pieces = torch.split(self._flat[: self._values], [p.numel() for p in self.parameters])
        return {p: piece.view(p.shape) for p, piece in zip(self.parameters, pieces, strict=True)}

    @property
    def report(self) -> Tensor:
        return self._flat[self._values :]

    def take(self, parameter: Tensor) -> None:
        """Move a parameter's gradient here, which frees its memory."""
        view, gradient = self.views[parameter], parameter.grad
        assert gradient is not None
        if parameter in self.filled:
            view.add_(gradient.to(view.device))
        else:
            view.copy_(gradient)
        self.filled.add(parameter)
        parameter.grad = None

    def start(self, peers: Peers, weight: float, report: list[bool] | None = None) -> None:
        for parameter, view in self.views.items():
            if not weight or parameter not in self.filled:  # with no weight, it may well be NaN
                view.zero_()
        values = self._flat[: self._values].mul_(weight)
        if self.compressed:
            mine = quantise(self._flat.add_(self._residual))
            self._work, self._packed = peers.start_gather(mine)
            torch.sub(self._flat, restore(mine), out=self._residual).nan_to_num_(0.0, 0.0, 0.0)
            return
        if report is not None:
            self.report.copy_(torch.tensor(report, dtype=self._flat.dtype, device="cpu"))
        self._work = peers.start_sum(values if report is None else self._flat)

    def wait(self) -> None:
        assert self._work is not None
        self._work.wait()
        if self.compressed:
            self._flat.zero_()
            for packed in self._packed:
                self._flat.add_(restore(packed))


class GradientExchange(Strategy):
    """`models` are the trained parameters of each model, since a backward may reach only some."""

    lockstep = True

    def __init__(
        self,
        models: Sequence[Sequence[Tensor]],
        peers: Peers,
        meter: Meter,
        compressed: bool,
    ) -> None:
        super().__init__()
        self._parameters = [parameter for model in models for parameter in model]
        self._peers, self._meter, self._scale = peers, meter, 1.0
        device, report = self._parameters[0].device, 2 * len(self._parameters)
        groups = [group for model in reversed(models) for group in group_into_buckets(model)]
        self._buckets = [_Bucket(group, device, report, compressed) for group in groups]
        self._report_alone = _Bucket([], device, report, False)
        self._bucket_of = {p: bucket for bucket in self._buckets for p in bucket.parameters}
        self._expected: dict[int, set[Tensor]] = {}
        """For each backward of a batch, the parameters that it has reached in this pass."""
        self._awaited: dict[_Bucket, set[Tensor]] = {}
        self._started: list[_Bucket] = []
        self._weight: Weight = lambda wait: None
        self._error: Exception | None = None

    def begin_pass(self) -> None:
        self._expected.clear()

    def backward(
        self, run: Callable[[], None], index: int, weight: Weight, scale: float, unsent: bool
    ) -> None:
        trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        earlier = {parameter: None if unsent else parameter.grad for parameter in self._parameters}
        hook = uncompiled(self._gradient_ready)
        hooks = [p.register_post_accumulate_grad_hook(hook) for p in trained]  # type: ignore[no-untyped-call]
        try:
            for parameter in () if unsent else self._parameters:
                parameter.grad = None
            self._weight, self._scale, self._error = weight, scale, None
            with torch.no_grad():
                self._expect(self._expected.get(index, set(trained)))
            with self._meter.timing_backward():
                run()
            if self._error:
                raise self._error
            with torch.no_grad(), self._meter.waiting():
                while weight(True) is not None and (late := self._finish(index, earlier)):
                    self._expect(late)
        finally:
            self._weight, self._error = lambda wait: None, None
            for handle in hooks:
                handle.remove()
            for parameter, gradient in earlier.items():
                parameter.grad = gradient

    def _expect(self, parameters: Collection[Tensor]) -> None:
        """Begin a round that sends the buckets of these parameters."""
        self._started = []
        wanted = {b: {p for p in b.parameters if p in parameters} for b in self._buckets}
        self._awaited = {bucket: awaited for bucket, awaited in wanted.items() if awaited}
        for bucket in self._awaited:
            bucket.filled.clear()
            for parameter in bucket.parameters:
                if parameter.grad is not None:
                    bucket.take(parameter)

    def _gradient_ready(self, parameter: Tensor) -> None:
        """A gradient whose bucket has left, or was not expected, stays for a later round."""
        if parameter.grad is None:
            return
        if parameter.grad.is_sparse:
            raise UsageError("prepare cannot send sparse gradients. Use sparse=False.")
        if (bucket := self._bucket_of[parameter]) not in self._awaited:
            return
        with torch.no_grad():
            bucket.take(parameter)
            self._awaited[bucket].discard(parameter)
            try:
                # All ranks start them in one order. The last waits, to carry the report.
                while len(self._awaited) > 1 and not next(iter(self._awaited.values())):
                    if self._error or (weight := self._weight(False)) is None:
                        break
                    self._start_next(weight)
            except (GroupError, UsageError) as error:  # Let backward end first.
                self._error = error

    def _start_next(self, weight: float, report: list[bool] | None = None) -> None:
        bucket = next(iter(self._awaited))
        del self._awaited[bucket]
        self._started.append(bucket)
        bucket.start(self._peers, weight / self._scale, report)

    def _finish(self, index: int, totals: dict[Tensor, Tensor | None]) -> set[Tensor]:
        """End a round, and add its sums to `totals`. Returns the parameters that need another."""
        weight, sent = self._weight(True) or 0.0, {*self._started, *self._awaited}
        report = [
            (bucket := self._bucket_of[p]) in sent and p in bucket.filled for p in self._parameters
        ]
        report += [parameter.grad is not None for parameter in self._parameters]
        if not self._awaited or self._buckets[0].compressed:  # The report must not be rounded.
            self._awaited[self._report_alone] = set()
        while self._awaited:
            self._start_next(weight, report if len(self._awaited) == 1 else None)
        for bucket in self._started:
            bucket.wait()
        flags, count, scale = self._started[-1].report.tolist(), len(self._parameters), self._scale
        used = [p for p, flag in zip(self._parameters, flags[:count], strict=True) if flag]
        self._expected.setdefault(index, set()).update(used)
        self.reached.update(used)
        for parameter in used:
            summed = self._bucket_of[parameter].views[parameter]
            summed = summed if scale == 1 else summed.mul_(scale)
            if (total := totals[parameter]) is None:
                totals[parameter] = torch.empty_like(parameter).copy_(summed)
            else:
                total.add_(summed.to(total.device))
        return {p for p, flag in zip(self._parameters, flags[count:], strict=True) if flag}
