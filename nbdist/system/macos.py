"""macOS."""

from contextlib import AbstractContextManager
from typing import Literal

from nbdist.system.posix import holding

NAME: Literal["Windows", "macOS", "Linux"] = "macOS"


def stay_awake() -> AbstractContextManager[None]:
    return holding("caffeinate", "-i")
