"""macOS."""

from contextlib import AbstractContextManager
from typing import Final

from nbdist.system.posix import holding

NAME: Final = "macOS"


def stay_awake() -> AbstractContextManager[None]:
    return holding("caffeinate", "-i")
