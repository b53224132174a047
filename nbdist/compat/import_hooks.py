"""Wraps a library's functions when the library is imported, so that nobody imports it for that."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nbdist.system.streams import say

Wrappers = Mapping[str, Callable[..., Any]]
"""For "function" or "Class.method", what is called instead, with the original as first argument."""


def wrap_on_import(module: str, wrappers: Wrappers) -> None:
    """Wrap functions of a module that is yet to be imported. Later wrappers go outside."""
    finder = next((finder for finder in sys.meta_path if isinstance(finder, _Finder)), None)
    if finder is None:
        sys.meta_path.insert(0, finder := _Finder())
    finder.wrappers.setdefault(module, []).append(wrappers)


def wrap_now_or_on_import(module: str, wrappers: Wrappers) -> None:
    if module in sys.modules:
        _wrap_all(sys.modules[module], wrappers)
    else:
        wrap_on_import(module, wrappers)


class _Finder:
    def __init__(self) -> None:
        self.wrappers: dict[str, list[Wrappers]] = {}
        self._asking_the_others: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.wrappers or name in self._asking_the_others:
            return None
        self._asking_the_others.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking_the_others.remove(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.wrappers[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, wrappers: Sequence[Wrappers]) -> None:
        self._loader, self._wrappers = loader, wrappers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for wrappers in self._wrappers:
            _wrap_all(module, wrappers)


def _wrap_all(module: ModuleType, wrappers: Wrappers) -> None:
    for theirs, ours in wrappers.items():
        owner_name, _, name = theirs.rpartition(".")
        owner = getattr(module, owner_name, None) if owner_name else module
        if owner and (original := getattr(owner, name, None)):
            setattr(owner, name, _wrap(original, ours))
        else:
            missing, library = f"{module.__name__}.{theirs}", module.__name__.partition(".")[0]
            say(f"This {library} has no {missing}, so that repair is left out.")


def _wrap(original: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return ours(original, *args, **kwargs)

    return wrapper
