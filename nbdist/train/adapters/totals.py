"""Finds the totals that a pass adds up, in variables that are zero or empty as it begins.

Those that differ between ranks afterwards cover only a rank's own rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nbdist.compat.python_frames import callers_variables

_WIDEST, _LATEST = 8, 32
"""The most entries of a dict or attributes of a meter, and the entries of a list that are read."""


def watch_totals() -> Callable[[], dict[str, float]]:
    """Call it as a pass begins. The function returned gives one number for each total."""
    others = {name for name, value in _totals() if value}
    known = {name for name, value in callers_variables() if _may_hold_totals(value)}
    return lambda: {
        name: _sum(value)
        for name, value in _totals()
        if name not in others and name.partition(" ")[0] in known
    }


def differing(everyones: Sequence[Mapping[str, float]]) -> list[str]:
    """The variables that every rank has, with values that are not all the same."""
    first, *others = everyones
    names = (
        name
        for name, value in first.items()
        if all(name in other for other in others)
        and any(abs(value - other[name]) > 1e-5 * abs(value) for other in others)
    )
    return list(dict.fromkeys(name.partition(" ")[0].rpartition(".")[2] for name in names))


def _totals() -> Iterator[tuple[str, Any]]:
    """The user's numbers and lists, as "function.variable", which " key" follows for a member."""
    for variable, value in callers_variables():
        if ".__" in variable:
            continue
        if _is_total(value):
            yield variable, value
        elif (members := _members(value)) is not None:
            for key, each in dict.items(members):
                wanted = _is_total(each) if members is value else _is_number(each)
                if wanted and type(key) is str and key[:1] != "_":
                    yield f"{variable} {key}", each


def _may_hold_totals(value: Any) -> bool:
    return _is_total(value) or _members(value) is not None


def _members(value: Any) -> dict[Any, Any] | None:
    """The entries of a small dict, or the attributes of a small object such as a meter."""
    kind = type(value)
    if not issubclass(kind, dict):
        if callable(value) or issubclass(kind, Tensor):
            return None
        try:
            value = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return None
    return value if issubclass(type(value), dict) and dict.__len__(value) <= _WIDEST else None


def _is_number(value: Any) -> bool:
    if (kind := type(value)) is Tensor:
        return value.dim() == 0 and not value.is_meta
    return kind in (int, float) or issubclass(kind, np.integer | np.floating)


def _is_total(value: Any) -> bool:
    return type(value) is list or _is_number(value)


def _sum(value: Any, depth: int = 2) -> float:
    if type(value) is list:
        return len(value) + sum(_sum(each, depth - 1) for each in value[-_LATEST:] if depth)
    if type(value) is Tensor or (type(value) is np.ndarray and value.dtype.kind in "biuf"):
        value = value.sum().item()
    number = type(value) is bool or _is_number(value)
    return float(value) if number and abs(value) < 1e300 else 0.0
