"""Linux."""

from contextlib import AbstractContextManager
from typing import Final

from nbdist.system.posix import holding

NAME: Final = "Linux"


def stay_awake() -> AbstractContextManager[None]:
    return holding("systemd-inhibit", "--what=idle:sleep", "--who=nbdist", "--why=A cell runs")
