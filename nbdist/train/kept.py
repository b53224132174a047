"""The objects and dicts that `keep=` adds to a run's state."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from copy import copy
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nbdist.errors import UsageError
from nbdist.train.storable import plain

Copies = list[Any]
"""The state of each kept item. None stands for an object whose live state is still that one."""


class ChangesOnlyInSteps:
    """A base for a kept object that need not be copied at every step."""


class Kept:
    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items
        self.names = ["dict" if isinstance(item, dict) else type(item).__name__ for item in items]
        self._of_the_models: set[int] = set()
        self._lengths: dict[Hashable, int] = {}
        """The first length of each list, by its path."""
        self.complete([None] * len(items), copy_tensors=False)

    def leave_alone(self, tensors: Iterable[Tensor]) -> None:
        """Name the models' own tensors, which an item may hold too. The run looks after those."""
        self._of_the_models = set(map(_address, tensors))

    def snapshot(self) -> Copies:
        """Copies on the tensors' own devices, since a batch may change anything in place."""
        return [
            None
            if isinstance(item, Optimizer | ChangesOnlyInSteps)
            else self._copy(_state(item), place)
            for place, item in enumerate(self.items)
        ]

    def complete(self, copies: Copies, copy_tensors: bool = True) -> Copies:
        """The snapshot with each object's state, as plain data."""
        return [
            plain(_state(item) if state is None else state, f"keep[{place}]", copy_tensors)
            for place, (item, state) in enumerate(zip(self.items, copies, strict=True))
        ]

    def match(self, names: Sequence[str], copies: Copies) -> Copies:
        """Saved states, for these items. An item that was not saved keeps its own."""
        for place, (mine, theirs) in enumerate(zip(self.names, names, strict=False)):
            if mine != theirs:
                raise UsageError(
                    f"keep[{place}] was a {theirs} in the run so far, and is a {mine} here. Give "
                    "keep the same things in the same order, with any new ones last."
                )
        return [*copies[: len(self.items)], *self.snapshot()[len(copies) :]]

    def restore(self, copies: Copies) -> None:
        holders = Counter([*self._of_the_models, *map(_address, _tensors(self.items))])
        for item, state in zip(self.items, copies, strict=True):
            if isinstance(item, dict):
                _restored(item, state, holders)
            elif state:  # A disabled GradScaler's is empty, and an enabled one refuses that.
                item.load_state_dict(plain(state))

    def _copy(self, value: Any, path: Hashable) -> Any:
        if isinstance(value, Tensor):
            return value if _address(value) in self._of_the_models else value.detach().clone()
        if isinstance(value, tuple):
            return tuple(self._copy(list(value), path))
        keys: Iterable[Any] = value
        if isinstance(value, list) and value:
            # A list that grows is a log, which may be long. Only its last entry still changes.
            grows = len(value) > self._lengths.setdefault(path, len(value))
            keys = [-1] if grows else range(len(value))
        elif not isinstance(value, dict | list):
            return value
        copied = copy(value)
        for key in keys:
            if not isinstance(each := value[key], int | float | str):
                copied[key] = self._copy(each, (path, key))
        return copied


def _state(item: Any) -> Any:
    return item if isinstance(item, dict) else item.state_dict()


def _address(tensor: Tensor) -> int:
    has_memory = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse
    return tensor.data_ptr() if has_memory else id(tensor)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def _restored(own: Any, saved: Any, holders: Counter[int]) -> Any:
    """`own` with the saved content where it can be, since the user's code may hold it too."""
    if own is saved:
        return own
    if isinstance(saved, dict):
        own = own if isinstance(own, dict) else {}
        for key in own.keys() - saved.keys():
            del own[key]
        for key, each in saved.items():
            own[key] = _restored(own.get(key), each, holders)
        return own
    if isinstance(saved, list | tuple):
        mine = dict(enumerate(own if isinstance(own, list | tuple) else ()))
        entries = [_restored(mine.get(place), each, holders) for place, each in enumerate(saved)]
        if isinstance(own, list) and isinstance(saved, list):
            own[:] = entries
            return own
        return type(saved)(entries)
    if not isinstance(saved, Tensor):
        return saved
    if not isinstance(own, Tensor):
        return saved.clone()
    is_view = own.is_sparse or own.untyped_storage().nbytes() > own.nbytes  # as of a dataset's row
    alone = holders[_address(own)] == 1 and not is_view
    if alone and (own.shape, own.dtype) == (saved.shape, saved.dtype):
        own.data.copy_(saved)
        return own
    return saved.to(own.device, copy=True)
