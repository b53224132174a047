"""Counts a rank's backwards and optimizer steps, and decides which steps take effect."""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbdist.pipeline.gradients import parameters_of
from nbdist.train.data.shares import Share
from nbdist.train.sync.loss import Outcome


@dataclass
class OpenBatch:
    share: Share
    rows: int
    """The whole batch's."""
    backwards: int = 0
    void: bool = False
    """Whether its steps do nothing, because a rank was lost or has skipped the batch."""
    timed: bool = True
    logs: dict[str, Tensor | float] = field(default_factory=dict)


class StepCounter:
    """Optimizers that each step once in a batch, as a GAN's do, make one step together."""

    def __init__(self) -> None:
        self.steps = 0
        self.loss = math.nan
        """The latest backward's, as it is reported."""
        self.accumulating = False
        """Whether there are gradients that no step has used."""
        self.calls = 0
        """Calls of an optimizer's step since the last mark."""
        self.applied = 0
        """How many of the first such calls the weights already hold."""
        self._by_optimizer = Counter[str]()
        self._unstepped = self._step_loss = 0.0
        self._unguarded = False

    @property
    def stepped(self) -> bool:
        """Whether the open batch has made a step."""
        return bool(self._by_optimizer)

    def begin_batch(self) -> None:
        """Begin to count a batch's steps, or those of the code between two batches."""
        self._by_optimizer.clear()

    def reset(self, steps: int, applied: int, loss: float, accumulating: bool) -> None:
        self.steps, self.applied, self.loss, self.accumulating = steps, applied, loss, accumulating
        self.calls, self._unstepped = 0, 0.0
        self._by_optimizer.clear()

    def count_backward(self, outcome: Outcome | None) -> None:
        self.accumulating = True
        if outcome is not None:
            self.loss, self._unguarded = outcome.reported, outcome.unguarded
            self._unstepped += outcome.loss

    def count_loss(self, loss: float) -> None:
        self.count_backward(Outcome(loss, loss))

    def overflowed(self, optimizer: Optimizer) -> bool:
        """Whether a GradScaler skips this step: inside a fused optimizer, or on another rank."""
        if (found := getattr(optimizer, "found_inf", None)) is not None and found:
            return True
        gradients = (p.grad for p in parameters_of(optimizer) if p.grad is not None)
        return self._unguarded and not all(torch.isfinite(each).all() for each in gradients)

    def count_step(self, optimizer: str) -> float:
        """Returns the step's loss: the sum of those whose gradients it has applied."""
        self._by_optimizer[optimizer] += 1
        counts = self._by_optimizer.most_common(2)
        if counts[0][0] == optimizer and (len(counts) == 1 or counts[0][1] > counts[1][1]):
            self.steps, self._step_loss = self.steps + 1, 0.0
        self._step_loss += self._unstepped
        self.calls += 1
        self.drop_gradients()
        return self._step_loss

    def drop_gradients(self) -> None:
        self.accumulating, self._unstepped = False, 0.0
