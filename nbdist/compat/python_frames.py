"""What CPython's frames tell of the running code: its variables, and how its loops are run."""

import ctypes
import dis
import gc
import inspect
import sys
from collections.abc import Collection, Iterator
from itertools import islice, takewhile
from traceback import walk_stack
from types import FrameType, GeneratorType
from typing import Any, cast

from nbdist.errors import UsageError

_FIXED_COUNT = (
    "This epoch goes on from a later batch, and on this Python enumerate cannot follow. Loop over "
    "the loader itself, and count with loader.batch."
)
_DROPS_THE_ITERATOR = {dis.opmap[name] for name in ("POP_TOP", "POP_ITER") if name in dis.opmap}


def left_by_break() -> bool:
    """For a generator that is being closed: whether a `break` or `return` has let go of it.

    An exception closes it in the same way, and only the instruction tells them apart. The answer
    may be a wrong no, as when a variable holds the iterator, so a no must be the safe answer.
    """
    return any(
        frame.f_code.co_code[frame.f_lasti] in _DROPS_THE_ITERATOR
        for frame, _ in walk_stack(sys._getframe())
    )


def shift_enumerates(by: int, unless_at: Collection[int] = ()) -> None:
    """For a generator: add to the count of each enumerate that is asking it for an item.

    A progress bar, a zip or an islice may be between them. enumerate reads its count only after
    the item has come.
    """
    frames = set(takewhile(_is_a_librarys_generator, (f for f, _ in walk_stack(sys._getframe(1)))))
    for counter in [each for each in gc.get_objects() if type(each) is enumerate]:
        inner, count = cast(Any, counter).__reduce__()[1]
        held = gc.get_referents(inner) if type(inner) in (zip, map, islice) else []
        held += [inner, *gc.get_referents(*(each for each in held if type(each) is tuple))]
        asks = any(type(each) is GeneratorType and each.gi_frame in frames for each in held)
        if asks and count not in unless_at:
            probe = enumerate("", 12345)
            if _count_of(probe).value != 12345:
                raise UsageError(_FIXED_COUNT)
            _count_of(counter).value += by


def _count_of(counter: "enumerate[Any]") -> ctypes.c_ssize_t:
    """The object's first field, since Python has no call that sets it. Run on 3.10 to 3.14."""
    return ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)


def _is_a_librarys_generator(frame: FrameType) -> bool:
    """A generator of the user's may yield once an epoch, and not once a batch."""
    library = frame.f_globals.get("__name__", "").startswith(
        ("nbdist.", "tqdm.", "rich.", "fastprogress.")
    )
    return library and bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def callers_variables() -> Iterator[tuple[str, Any]]:
    """The variables of the user's functions, out to the cell or script, as "function.name"."""
    for frame, _ in walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__", "").startswith(("nbdist.", "torch.")):
            continue
        variables, function = frame.f_locals, frame.f_code.co_name
        for name, value in list(variables.items()):
            yield f"{function}.{name}", value
            # Before Python 3.13 this is a copy that the frame keeps, and it would keep tensors.
            copied = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict
            if copied and type(value) not in (str, int, float, bool):
                del variables[name]
        if variables is frame.f_globals:
            return
