"""A run's position, and the last place from which it can go on."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from nbdist.train.data.generators import States, packed
from nbdist.train.data.order import Order
from nbdist.train.history import History
from nbdist.train.state import RunState, Snapshot


@dataclass(frozen=True, order=True)
class Position:
    epoch: int = -1
    done: bool = True
    """Whether all of that epoch's code has run, and not only its batches."""
    passes: int = 0
    """The passes over the loader that the epoch has finished. Most epochs make one."""
    batch: int = 0
    """The next batch of the open pass."""
    applied: int = 0
    """Calls of an optimizer's step that the weights are ahead of this place. A loop that goes on
    from here makes those calls again, and they do nothing."""
    batches: int = 0
    steps: int = 0
    """The batches and the steps since the run began."""


@dataclass(frozen=True)
class Mark:
    """With the live weights and moments, all that is needed to go on from a position.

    The same mark serves a checkpoint, a rank that joins, and a step that a lost rank has broken.
    """

    run: str
    """An id that a run keeps through all its resumes."""
    position: Position
    snapshot: Snapshot
    random: States
    order: Order | None = None
    """The open pass's order, once it is drawn."""
    loss: float = math.nan
    after_break: bool = False
    """Whether a break followed the last batch, which may have ended the pass or paused the run.
    Only the loop can tell, so a resume gives it that batch again, with no effect."""

    def dump(self, state: RunState, history: History, moments: bool = True) -> dict[str, Any]:
        return state.dump(self.snapshot, moments) | {
            "order": self.order and self.order._asdict(),
            "random": packed(self.random),
            "history": history.dump(self.position.steps),
            "rows": history.dump_rows(self.position.steps),
            "position": asdict(self.position),
            "loss": self.loss,
            "after_break": self.after_break,
            "run": self.run,
        }

    @staticmethod
    def load(content: dict[str, Any], state: RunState, history: History) -> "Mark":
        """Put the content of `dump` into the live objects."""
        position, snapshot = Position(**content["position"]), state.load(content)
        history.load(content["history"], position.steps, content.get("rows"))
        order = content["order"] and Order(**content["order"])
        last_batch = content["loss"], content.get("after_break", False)
        return Mark(content["run"], position, snapshot, content["random"], order, *last_batch)
