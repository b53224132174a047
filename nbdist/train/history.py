"""The loss and the logged values of each step, which are the same on every rank."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

import msgspec
import torch
from torch import Tensor

Sums = dict[int, dict[str, tuple[float, float]]]
"""For each step and name, a sum of values times their rows, and the sum of those rows."""


class History:
    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []
        self.epoch = self.steps = 0
        """The epoch that new entries belong to, and the number of the last entry's step."""
        self.rows = Counter[int]()
        """The rows of each step's whole batches."""
        self._unsent: Sums = {}
        self._sums: Sums = {}

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def mean(self, name: str) -> float:
        """Over the rows of the last entry's epoch. NaN if none of them has that name."""
        epoch = takewhile(lambda e: e["epoch"] == self.entries[-1]["epoch"], reversed(self.entries))
        pairs = [(entry[name], self.rows[entry["step"]]) for entry in epoch if name in entry]
        total = sum(rows for _, rows in pairs)
        return sum(value * rows for value, rows in pairs if rows) / total if total else math.nan

    def set_loss(self, step: int, loss: float) -> None:
        """Give a step the whole batch's loss."""
        self._extend(step)
        if "loss" not in self._sums.get(step, ()):
            self.entries[-1]["loss"] = loss

    def note(self, step: int, means: Mapping[str, float], rows: int) -> None:
        """Keep means over this rank's rows, until the ranks next meet."""
        sums = {name: (mean * rows if rows else 0.0, float(rows)) for name, mean in means.items()}
        _add(self._unsent, {step: sums})

    def note_loss(self, step: int, loss: float, rows: int) -> None:
        """Keep this rank's own loss of a step until the ranks meet. A later call replaces it."""
        self._unsent.setdefault(step, {})["loss"] = loss * rows if rows else 0.0, rows

    def take_unsent(self) -> Sums:
        unsent, self._unsent = self._unsent, {}
        return unsent

    def merge(self, everyones: Iterable[Sums], steps: int) -> None:
        """Add what the ranks have noted, and make entries up to this step."""
        before = self.steps
        for sums in everyones:
            _add(self._sums, sums)
        self._extend(steps)
        for step in list(self._sums):
            self._fill(step)
            if step < before:
                del self._sums[step]

    def truncate(self, steps: int) -> None:
        del self.entries[max(len(self.entries) - max(self.steps - steps, 0), 0) :]
        self.steps, self._unsent, self._sums = min(steps, self.steps), {}, {}
        self.rows = Counter({step: rows for step, rows in self.rows.items() if step <= steps})

    def dump(self, steps: int) -> Tensor:
        """The entries up to this step as MessagePack, which loads far faster than a pickle."""
        entries = self.entries[: len(self.entries) - max(self.steps - steps, 0)]
        return torch.frombuffer(bytearray(msgspec.msgpack.encode(entries)), dtype=torch.uint8)

    def dump_rows(self, steps: int) -> Tensor:
        return torch.tensor([self.rows[step] for step in range(1, steps + 1)], device="cpu")

    def load(self, packed: Tensor | None, steps: int, rows: Tensor | None = None) -> None:
        self.rows = Counter(dict(enumerate([] if rows is None else rows.tolist(), 1)))
        self.entries[:] = [] if packed is None else msgspec.msgpack.decode(packed.numpy().data)
        self.steps = self.entries[-1]["step"] if self.entries else steps
        self._unsent, self._sums = {}, {}

    def _extend(self, steps: int) -> None:
        while self.steps < steps:
            self.steps += 1
            self.entries.append({"step": self.steps, "epoch": self.epoch, "loss": math.nan})
            self._fill(self.steps)

    def _fill(self, step: int) -> None:
        if 0 <= self.steps - step < len(self.entries):
            means = self._sums.get(step, {}).items()
            entry = self.entries[step - self.steps - 1]
            entry.update({name: total / rows for name, (total, rows) in means if rows})


def _add(target: Sums, source: Sums) -> None:
    for step, sums in source.items():
        own = target.setdefault(step, {})
        for name, (total, rows) in sums.items():
            before = own.get(name, (0.0, 0.0))
            own[name] = before[0] + total, before[1] + rows
