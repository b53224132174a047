"""Makes what a LightningModule logs and measures in `training_step` the whole batch's."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from nbdist.compat import lightning_private as private
from nbdist.compat.check import patch
from nbdist.compat.torch_dynamo import uncompiled
from nbdist.train.adapters.framework import FrameworkLoop

_LOG = signature(private.pl.LightningModule.log)


class _Logged(NamedTuple):
    value: float
    rows: int
    batch_size: int | None


class BatchLogs:
    """Holds back the calls of `self.log` until the ranks can compare their values."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._calls: dict[str, dict[str, Any]] = {}
        self._whole: set[str] = set()
        """The names whose tensors backward has given the whole batch's values."""

    @contextmanager
    def held_back(self) -> Iterator[None]:
        self._calls, self._whole = {}, set()
        self._module.log = uncompiled(self._note)
        try:
            yield
        finally:
            del self._module.log

    def tie_to(self, loss: Tensor) -> None:
        """Let `loss.item()` and `loss.detach()` stand for the loss."""
        for call in self._calls.values():
            value = call["value"]
            cut_off = isinstance(value, float) or (
                isinstance(value, Tensor) and value.numel() == 1 and not value.grad_fn
            )
            if cut_off and value == loss:
                call["value"] = loss

    def terms_among(self, nodes: set[Any]) -> dict[str, Tensor]:
        """The logged tensors that are parts of a loss's graph."""
        values = {name: call["value"] for name, call in self._calls.items()}
        terms = {n: v for n, v in values.items() if isinstance(v, Tensor) and v.grad_fn in nodes}
        self._whole |= terms.keys()
        return {f"<log {name}>": value for name, value in terms.items()}

    def release(self, loop: FrameworkLoop, rows: int, again: bool) -> None:
        """Log each value for the whole batch, unless the batch is being done `again`."""
        calls, self._calls = self._calls, {}
        mine = {
            name: _Logged(float(value), rows, call.get("batch_size"))
            for name, call in calls.items()
            if (value := _number(call["value"])) is not None
        }
        everyones = loop.run.syncer.lockstep and loop.gather(mine, "logging a batch")
        for name, call in () if again else calls.items():
            if parts := [e[name] for e in everyones or () if name in e and e[name].rows]:
                value = _combine(parts, "mean" if name in self._whole else call.get("reduce_fx"))
                if isinstance(call["value"], Metric):
                    private.set_batch_value(call["value"], torch.tensor(value))
                else:
                    call["value"] = value
                call["batch_size"] = sum(part.batch_size or part.rows for part in parts)
            with private.as_training_step(self._module):
                self._module.log(**call)

    def _note(self, *args: Any, **kwargs: Any) -> None:
        call = dict(_LOG.bind(None, *args, **kwargs).arguments)
        del call["self"]
        earlier = sum(each["name"] == call["name"] for each in self._calls.values())
        self._calls[f"{call['name']} {earlier}"] = call


def _number(value: Any) -> Any:
    """None for what is not one number, which Lightning will refuse."""
    value = private.batch_value(value) if isinstance(value, Metric) else value
    if isinstance(value, Tensor):
        return value.detach() if value.numel() == 1 else None
    return value if isinstance(value, int | float) else None


def _combine(parts: Sequence[_Logged], reduce: Any) -> float:
    name = str(getattr(reduce, "__name__", reduce)).lower()
    if function := {"sum": sum, "max": max, "min": min}.get(name):
        return float(function(part.value for part in parts))  # type: ignore[operator]
    weights = [part.batch_size or part.rows for part in parts]
    return sum(part.value * w for part, w in zip(parts, weights, strict=True)) / sum(weights)


class SharedMetrics:
    """A module's TorchMetrics. Those that training updates hold only this rank's rows.

    Such a metric adds up the ranks' states when it is computed. One of validation's never does.
    """

    def __init__(self, module: nn.Module, loop: FrameworkLoop, undo: ExitStack) -> None:
        self._loop, self._families = loop, list(_families(module))
        self._shared = [False] * len(self._families)
        for place, family in enumerate(self._families):
            for metric in family:
                self._connect(metric, place, undo)

    @contextmanager
    def updating(self, shared: bool) -> Iterator[None]:
        before = self._counts()
        yield
        for place, (old, new) in enumerate(zip(before, self._counts(), strict=True)):
            self._shared[place] = shared if old != new else self._shared[place]

    def states(self) -> list[tuple[Metric, str, Any]]:
        return [
            (metric, name, value.clone() if isinstance(value, Tensor) else copy(value))
            for family in self._families
            for metric in family
            for name, value in metric.metric_state.items()
        ]

    def restore(self, states: Sequence[tuple[Metric, str, Any]]) -> None:
        for metric, name, value in states:
            setattr(metric, name, value)

    def _counts(self) -> list[int]:
        return [sum(metric.update_count for metric in family) for family in self._families]

    def _connect(self, metric: Metric, place: int, undo: ExitStack) -> None:
        """With functions, which a deep copy of the module does not follow into the run."""

        def gather(state: Tensor, group: object = None) -> list[Tensor]:
            everyones = self._loop.gather(state.cpu(), "computing a metric") or [state]
            return [each.to(state.device) for each in everyones]

        patch(undo, metric, "distributed_available_fn", lambda: self._shared[place])
        patch(undo, metric, "dist_sync_fn", gather)


def _families(module: nn.Module) -> Iterator[list[Metric]]:
    """A collection updates one of its metrics for several, so it counts as one."""
    if isinstance(module, Metric | MetricCollection):
        yield [each for each in module.modules() if isinstance(each, Metric)]
    else:
        for child in module.children():
            yield from _families(child)
