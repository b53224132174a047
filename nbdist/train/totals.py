"""The totals that a loop adds up over a pass, in variables that are zero or empty as it begins.

A pass that resumes gets them back. Those that differ between ranks cover only a rank's own rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbdist.compat.python_frames import callers_variables, set_callers_variable
from nbdist.train.storable import plain

Values = dict[str, Any]
"""By "pass function.variable", which " key" follows for an entry or an attribute."""

_WIDEST, _LONGEST = 8, 1 << 14
"""The most entries of a dict or attributes of a meter, and the most values of a list."""


class Totals:
    """Those of the pass that is beginning, which `label` tells from other passes."""

    def __init__(self, label: str) -> None:
        self._label, self._variables, self._others = label, set[str](), set[str]()
        for variable, value in callers_variables():
            if ".__" not in variable and (_is_blank(value) or _members(value) is not None):
                self._variables.add(variable)
                self._others |= {n for n, each in _named(variable, value) if not _is_blank(each)}

    def read(self) -> Values:
        return {
            f"{self._label} {name}": _copy(each)
            for variable, value in callers_variables(self._variables)
            for name, each in _named(variable, value)
            if name not in self._others and _is_total(each)
        }

    def restore(self, values: Values, device: torch.device) -> None:
        holders = dict(callers_variables(self._variables))
        for path, value in storable(values).items():
            label, variable, *key = path.split(" ", 2)
            blank = variable in holders and path.partition(" ")[2] not in self._others
            if label != self._label or not blank:
                continue
            value, holder = value.to(device) if type(value) is Tensor else value, holders[variable]
            members = _members(holder) if key else None
            if isinstance(own := members.get(key[0]) if members else holder, list):
                own[:] = value if isinstance(value, list) else own
            elif members is not None:
                members[key[0]] = value
            elif not key and _is_blank(holder):
                set_callers_variable(variable, value)


def storable(values: Values) -> Values:
    """The numbers, and the whole lists of numbers."""
    return {
        path: plain(value)
        for path, value in values.items()
        if type(value) is not list or (len(value) < _LONGEST and all(map(_is_number, value)))
    }


def sums(values: Values) -> dict[str, float]:
    """One number for each total, by which ranks compare them."""
    return {path: _sum(value) for path, value in values.items()}


def differing(everyones: Sequence[Mapping[str, float]]) -> list[str]:
    """The variables that every rank has, with values that are not all the same."""
    first, *others = everyones
    paths = (
        path
        for path, value in first.items()
        if all(path in other for other in others)
        and any(abs(value - other[path]) > 1e-5 * abs(value) for other in others)
    )
    return list(dict.fromkeys(path.split()[1].rpartition(".")[2] for path in paths))


def _members(value: Any) -> dict[Any, Any] | None:
    """The entries of a small dict, or the attributes of a small object such as a meter."""
    kind = type(value)
    if not issubclass(kind, dict):
        if not kind.__dictoffset__ or callable(value) or issubclass(kind, Tensor):
            return None
        try:
            value = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return None
    return value if issubclass(type(value), dict) and dict.__len__(value) <= _WIDEST else None


def _named(variable: str, value: Any) -> Iterator[tuple[str, Any]]:
    if (members := _members(value)) is None:
        yield variable, value
    else:
        for key, each in dict.items(members):
            if type(key) is str and key[:1] != "_" and (members is value or _is_number(each)):
                yield f"{variable} {key}", each


def _is_number(value: Any) -> bool:
    if (kind := type(value)) is Tensor:
        return value.dim() == 0 and not value.is_meta
    return kind in (int, float) or issubclass(kind, np.integer | np.floating)


def _is_total(value: Any) -> bool:
    return type(value) is list or _is_number(value)


def _is_blank(value: Any) -> bool:
    return _is_total(value) and not value


def _copy(value: Any) -> Any:
    if type(value) is list:
        return value[:_LONGEST]
    return value.detach().clone() if type(value) is Tensor else value


def _sum(value: Any) -> float:
    if type(value) is list:
        return len(value) + sum(map(_sum, value))
    if type(value) is bool:
        return value
    if type(value) is Tensor or (type(value) is np.ndarray and value.dtype.kind in "biuf"):
        value = value.sum().item()
    return float(value) if _is_number(value) and abs(value) < 1e300 else 0.0
