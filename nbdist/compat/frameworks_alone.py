"""Makes a rank look like the only process to Accelerate, Transformers and Lightning.

They ask torch's default group who they are, and remember the answer for the life of the process.
That is wrong in a cell for one rank, and under `prepare`, which shares the work by itself.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

_IN_THE_GROUP = "_nbdist_in_the_group"
"""The key under which Accelerate's state holds its place in the group meanwhile."""


class Role(NamedTuple):
    reports: bool = True
    """Whether this process is the one that logs, as global rank 0 would."""
    writes: bool = True
    """Whether it is the one that writes its machine's files, as local rank 0 would."""
    beside_others: bool = False
    """Whether other ranks run the same code, with nothing to share the work among them."""

    @staticmethod
    def among(ranks: Sequence[int], rank: int) -> "Role":
        first_here = rank - int(os.environ.get("LOCAL_RANK", 0))
        return Role(
            rank == min(ranks, default=rank), not any(first_here <= other < rank for other in ranks)
        )


_role: Role | None = None


def role() -> Role | None:
    """This process's role, or None while the frameworks see the whole group."""
    return _role


@contextmanager
def acting(role: Role | None) -> Iterator[None]:
    before = _role
    set_role(role)
    try:
        yield
    finally:
        set_role(before)


def set_role(role: Role | None) -> None:
    """Tell the imported frameworks this role. Repeat it once a framework has made its state."""
    global _role
    _role = role
    if accelerate := sys.modules.get("accelerate.state"):
        _tell_accelerate(accelerate, role)
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):
        lightning.rank_zero_only.rank = int(not role.reports if role else os.getenv("RANK", "0"))


def _tell_accelerate(module: object, role: Role | None) -> None:
    names = vars(module)
    for state in names["PartialState"]._shared_state, names["AcceleratorState"]._shared_state:
        state.update(state.pop(_IN_THE_GROUP, {}))
        if role and state:
            alone = {
                "backend": None,
                "distributed_type": names["DistributedType"].NO,
                "num_processes": 1,
                "process_index": int(not role.reports),
                "local_process_index": int(not role.writes),
            }
            state.update(alone, **{_IN_THE_GROUP: {name: state[name] for name in alone}})
