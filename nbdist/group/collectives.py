"""One group's collectives in one epoch: they meet, then move, in the order they were issued."""

import time
from collections import deque
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from nbdist.group import meeting
from nbdist.group.background import aside, copying
from nbdist.group.engines.zmq import ZmqEngine
from nbdist.group.messages import Meet, Signature
from nbdist.group.operation import Operation, Steps
from nbdist.group.streams import CHUNK, Streams

if TYPE_CHECKING:
    from nbdist.group.epoch import Epoch

T = TypeVar("T")
Move = Callable[[ZmqEngine], Steps]

DESTROY = Signature("destroy_process_group")
"""A meeting that nobody waits for. After it, no member can still be reading from the engine."""


class _Turn(NamedTuple):
    operation: Operation
    move: Move | None
    """None for a collective that is nothing but its meeting."""
    meet: Meet | None
    """None if the meeting is skipped."""
    untold: set[int]


class Collectives:
    """Also the engine's lane. It may hear from peers before this rank has made the group."""

    rank = size = 0

    def __init__(self, epoch: "Epoch", name: str) -> None:
        self.streams = Streams(epoch.number, name, epoch.tell)
        self.issued = 0
        self._epoch, self._name = epoch, name
        self._members: tuple[int, ...] = ()
        self._engine: ZmqEngine | None = None
        self._queue = deque[_Turn]()
        self._steps: Steps | None = None
        self._meets: dict[int, dict[int, Meet]] = {}

    def issue(self, operation: Operation, move: Move | None) -> None:
        epoch = self._epoch
        if not self._members:
            self._members = operation.team.members
            self.rank, self.size = self._members.index(epoch.rank), len(self._members)
        operation.number = number = self.issued
        operation.label = f"{self._name}#{number}"
        self.issued += 1
        # Gloo connects during the first collective, which it must not start alone.
        if epoch.checks or move is None or number == 0:
            meet = Meet(epoch.number, self._name, number, operation.signature, operation.place)
            turn = _Turn(operation, move, meet, set(self._members) - {epoch.rank})
        else:
            turn = _Turn(operation, move, None, set())
        self._queue.append(turn)
        if len(self._queue) == 1:
            self.advance()
        elif move and (epoch.engine == "gloo" or operation.sent > CHUNK):
            # Meet while earlier calls move. A small call waits, to ride with its data.
            self._announce(turn)

    def heard(self, peer: int, meet: Meet, data: memoryview) -> None:
        self._meets.setdefault(meet.number, {})[peer] = meet
        if data:
            self.streams.arrived(peer, data)
        self.advance()

    def absent(self, operation: Operation) -> list[int]:
        """The members that have not been heard to come to a collective."""
        present = {self._epoch.rank, *self._meets.get(operation.number, ())}
        return [rank for rank in self._members if rank not in present]

    def advance(self) -> None:
        while self._queue:
            turn = self._queue[0]
            self._steps = self._steps or self._run(turn)
            if not self._epoch.step(turn.operation, self._steps):
                if self._queue:
                    self._announce(turn)
                return
            self._queue.popleft()
            self._steps = None
            self._epoch.finish(turn.operation)

    def close(self) -> None:
        self._queue.clear()
        self._steps = None
        if self._engine:
            self._engine.close()

    def meet(self) -> Steps:
        turn = self._queue[0]
        operation, mine = turn.operation, turn.meet
        if operation.met is not None:
            return
        if mine is not None:
            self._announce(turn)
            meets = self._meets.setdefault(mine.number, {})
            while len(meets) < self.size - 1:
                yield
            del self._meets[mine.number]
            meets[self._epoch.rank] = mine
            if not meeting.agree([meets[rank].signature for rank in self._members]):
                sides = [meeting.Side(r, meets[r].signature, meets[r].place) for r in sorted(meets)]
                text = meeting.disagreement(sides, self._epoch.machines)
                raise meeting.Mismatch(text)
        operation.met = time.time()

    def send(self, to: int, data: memoryview) -> Steps:
        peer, turn = self._members[to], self._queue[0]
        while not self.streams.has_room(peer):
            yield
        self.streams.put(peer, data, turn.meet if peer in turn.untold else None)
        turn.untold.discard(peer)

    def receive(self, source: int, size: int) -> Generator[None, None, memoryview]:
        if self._queue[0].operation.met is None:
            yield from self.meet()
        return (yield from self.streams.take(self._members[source], size))

    def wake(self) -> None:
        self._epoch.post(self.advance)

    def aside(self, task: Callable[[], T]) -> Generator[None, None, T]:
        return aside(task, self.wake)

    def _announce(self, turn: _Turn) -> None:
        while turn.meet and turn.untold:
            self._epoch.tell(turn.untold.pop(), turn.meet, b"")

    def _run(self, turn: _Turn) -> Steps:
        stage = turn.operation.stage
        if turn.move is None or stage is None:
            yield from self.meet()
            if turn.operation.signature == DESTROY and self._engine:
                self._engine.close()
            return
        self._engine = self._engine or self._epoch.make_engine(self, turn.operation.team)
        yield from copying(stage, stage.load, self.wake)
        yield from turn.move(self._engine)
        yield from self.meet()
        yield from copying(stage, stage.unload, self.wake)
