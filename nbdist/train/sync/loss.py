"""One backward's loss: what this rank tells the others of it, and how it becomes the batch's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nbdist.errors import UsageError
from nbdist.train.data.shares import Share
from nbdist.train.sync.terms import (
    Edge,
    Form,
    LossReader,
    is_scaling,
    over_rows,
    scalars_under,
    summed,
)
from nbdist.train.sync.weighting import Weighted, Weighting

_ROOT, _RECORDED = "<root>", "<recorded>"


@dataclass
class Loss:
    """What an adapter knows of a backward."""

    root: Tensor | None
    """The scalar that backward starts from, or None if it starts from anything else."""
    scalars: Mapping[str, Tensor] = field(default_factory=dict)
    """Other scalars in the root's graph that the user holds, by names that the ranks share."""
    counts: Sequence[tuple[Tensor, float]] = ()
    """Scalars that are means of so many things, whatever their graphs say."""
    count: float | None = None
    """How many things the whole loss is a mean of, whatever its graph says."""
    recorded: Tensor | float | None = None
    """The loss to report, if not the root. With it, a mean of the ranks' losses is accepted."""
    divisor: float | None = None
    """A count that is the whole step's already, and so a constant wherever it divides."""
    part: float | None = None
    """This rank's part of a loss that is the sum of the ranks' parts, whatever its graph says."""


class Contribution(NamedTuple):
    share: Share
    forms: dict[str, Form]
    lenient: bool
    scaled: bool
    """Whether a GradScaler guards this rank's step."""
    parameters: int
    pairs: Sequence[int] = ()
    """Where its graph may compare rows with each other, while that is checked."""

    @property
    def terms(self) -> int:
        return len(self.forms[_ROOT].terms)


class Outcome(NamedTuple):
    loss: float
    """The root's, without a GradScaler's factor."""
    reported: float
    unguarded: bool = False
    """Whether another rank's GradScaler may skip the step, while this rank has none."""


def own_outcome(loss: Loss, scale: float) -> Outcome:
    """For a rank that does not share its backward."""
    value = math.nan if loss.root is None else float(loss.root.detach()) / scale
    value = value if loss.part is None else loss.part
    return Outcome(value, value if loss.recorded is None else _number(loss.recorded))


class SharedLoss:
    def __init__(self, loss: Loss, scale: float) -> None:
        self._loss, self._edges = loss, list[Edge | None]()
        self._tensors, self._scales = dict(loss.scalars), dict[str, float]()
        self._values: dict[str, float] = {}
        self.in_doubt = False
        self.weights = [0.0]
        """What each of the root's terms counts for, once `weigh` has been called."""
        self.forms = {_ROOT: over_rows(math.nan, loss.count)}
        if loss.part is not None:
            self.forms, self._edges = {_ROOT: summed(loss.part)}, [None]
        elif loss.root is not None:
            self._read(loss.root, scale)
        if loss.recorded is not None and _RECORDED not in self.forms:
            self.forms[_RECORDED] = over_rows(_number(loss.recorded), loss.count)

    @property
    def has_several_terms(self) -> bool:
        """Whether the terms must be weighed before backward, and not the gradients after it."""
        return len(self._edges) > 1

    def weigh(
        self, weighting: Weighting, index: int, everyones: Sequence[Contribution], place: int
    ) -> Outcome:
        shares, lenient = [c.share for c in everyones], any(c.lenient for c in everyones)
        found: dict[str, Weighted] = {}
        names = set.intersection(*(set(each.forms) for each in everyones))
        for name in _ROOT, *sorted(names - {_ROOT}):
            forms = tuple(each.forms[name] for each in everyones)
            alias = next(
                (n for n in found if all(c.forms[n] is c.forms[name] for c in everyones)), None
            )
            # A scalar that cannot be given its whole value keeps its own. The root must have it.
            with suppress(*[UsageError] * (name != _ROOT)):
                found[name] = (
                    found[alias]
                    if alias
                    else weighting.weigh((index, name), forms, shares, lenient, self._loss.divisor)
                )
        self.weights, self.in_doubt = found[_ROOT].weights[place], found[_ROOT].in_doubt
        self._values = {name: weighted.value for name, weighted in found.items()}
        unguarded = not everyones[place].scaled and any(each.scaled for each in everyones)
        value = self._values[_ROOT]
        return Outcome(value, self._values.get(_RECORDED, value), unguarded)

    @contextmanager
    def terms_weighted(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for edge, weight in dict(zip(self._edges, self.weights, strict=False)).items():
                if edge is not None:
                    hooks.callback(
                        edge[0].register_hook(partial(_weighted, edge[1], weight)).remove
                    )
                elif (root := self._loss.root) is not None:
                    hooks.enter_context(root.register_hook(partial(torch.mul, other=weight)))  # type: ignore[no-untyped-call]
            yield

    def give_whole_values(self) -> None:
        """Write through `data`, so that a graph which was kept stays valid."""
        for name, tensor in self._tensors.items():
            if name in self._values:
                tensor.data.fill_(self._values[name] * self._scales[name])

    def _read(self, root: Tensor, scale: float) -> None:
        loss, nodes = self._loss, scalars_under(root.grad_fn)
        self._tensors[_ROOT] = root
        if isinstance(loss.recorded, Tensor) and loss.recorded.grad_fn in nodes:
            self._tensors[_RECORDED] = loss.recorded
        scalings, values = {node for node in nodes if is_scaling(node, scale)}, {}
        for name, tensor in self._tensors.items():
            scaled = scalings and scalings & scalars_under(tensor.grad_fn)
            self._scales[name] = scale if scaled else 1.0
            values[tensor.grad_fn] = float(tensor.detach()) / self._scales[name]
        reader = LossReader(values, {tensor.grad_fn: n for tensor, n in loss.counts}, scale)
        read = {
            node: reader.read(node)
            if loss.count is None
            else (over_rows(value, loss.count), [None])
            for node, value in values.items()
        }
        self.forms = {name: read[tensor.grad_fn][0] for name, tensor in self._tensors.items()}
        self._edges = list(read[root.grad_fn][1])


def _weighted(
    slot: int, weight: float, gradients: tuple[Tensor | None, ...], _: object
) -> tuple[Tensor | None, ...]:
    if (gradient := gradients[slot]) is not None:  # With nothing counted, it is infinite.
        gradient = gradient * weight if weight else torch.zeros_like(gradient)
    return (*gradients[:slot], gradient, *gradients[slot + 1 :])


def _number(value: Tensor | float) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)
