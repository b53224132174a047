"""All that a rank has on its way between two faults. A fault ends the whole of it, for good."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nbdist.group import pairs
from nbdist.group.collectives import DESTROY, Collectives, Move
from nbdist.group.engines.gloo import GlooEngine
from nbdist.group.engines.zmq import ZmqEngine
from nbdist.group.errors import GroupError
from nbdist.group.meeting import Mismatch
from nbdist.group.messages import (
    Accept,
    Answer,
    AnyNote,
    Ask,
    Break,
    Chunk,
    Credit,
    Leave,
    Meet,
    Note,
    Offer,
    Signature,
    Verb,
    pack,
)
from nbdist.group.operation import WORLD, Operation, Steps, Team
from nbdist.group.store import LinkStore
from nbdist.group.table import Table
from nbdist.group.wording import name_place, name_ranks
from nbdist.wire.group import Form
from nbdist.wire.message import Bytes

_COUNTED = Offer, Accept, Ask, Answer


@dataclass(frozen=True)
class Surroundings:
    """What an epoch needs of the things that outlive it."""

    send: Callable[[int, Bytes, bytes], None]
    post: Callable[[Callable[[], object]], None]
    broken: Callable[[int, str], None]
    table: Table


class Request(Operation):
    """A call to a store."""

    value: bytes | None = None


class Epoch:
    """Used in the pump's turns only, except where a method says otherwise."""

    def __init__(
        self, form: Form, rank: int, machines: tuple[str, ...], around: Surroundings
    ) -> None:
        self.number, self.engine, self.addresses = form.epoch, form.engine, form.addresses
        self.checks = form.check or form.engine != "gloo"
        self.rank, self.machines = rank, machines
        self.world = Team(WORLD, tuple(range(len(machines))))
        self.failure: str | None = None
        self.pending: dict[Operation, None] = {}
        self.told, self.heard = Counter[int](), Counter[int]()
        self.left: set[int] = set()
        self.groups: dict[str, Collectives] = {}
        self.pairs = pairs.Pairs(self)
        self.post = around.post
        self._around = around
        self._table = Table()
        self._requests: dict[int, Request] = {}
        self._request_ids = itertools.count()

    def group(self, name: str) -> Collectives:
        if name not in self.groups:
            self.groups[name] = Collectives(self, name)
        return self.groups[name]

    def start(self, operation: Operation, begin: Callable[[], object]) -> None:
        if self.failure is None:
            self.pending[operation] = None
            begin()
            if self.left:
                self._miss_leavers([operation])
        else:
            operation.fail(self.failure)

    def issue(self, operation: Operation, move: Move | None) -> None:
        self.group(operation.team.name).issue(operation, move)

    def step(self, operation: Operation, steps: Steps) -> bool:
        """Take a call as far as it can go. True if that is its end."""
        try:
            next(steps)
        except StopIteration:
            return self.failure is None
        except Mismatch as mismatch:
            self.break_off(str(mismatch), operation.label)
        except Exception as error:
            what = operation.signature.op + name_place(operation.place)
            why = str(error).partition("\n")[0] or repr(error)
            self.break_off(f"{what} failed on {self.name_self()}: {why}")
        return False

    def finish(self, operation: Operation) -> None:
        del self.pending[operation]
        operation.end()

    def name_self(self) -> str:
        return f"rank {self.rank} ({self.machines[self.rank]})"

    def tell(self, peer: int, note: Note, data: Bytes) -> None:
        if isinstance(note, _COUNTED):
            self.told[peer] += 1
        if peer != self.rank:
            self._around.send(peer, data, pack(note))
        elif isinstance(note, _COUNTED):
            self.hear(peer, note, memoryview(data))

    def hear(self, peer: int, note: AnyNote, data: memoryview) -> None:
        if self.failure is not None:
            return
        if isinstance(note, _COUNTED):
            self.heard[peer] += 1
        match note:
            case Meet():
                self.group(note.group).heard(peer, note, data)
            case Chunk() | Credit():
                self._hear_stream(peer, note, data)
            case Offer():
                self.pairs.offered(peer, note, data)
            case Accept():
                self.pairs.accepted(peer, note)
            case Ask():
                table = self._around.table if note.lasting else self._table
                table.ask(note, lambda v: self.tell(peer, Answer(self.number, note.id, v), b""))
            case Answer():
                request = self._requests.pop(note.id)
                request.value = note.value
                self.finish(request)
            case Break():
                self.fail(note.reason, note.mismatch)
            case Leave():
                self.left.add(peer)
                self._miss_leavers(list(self.pending))

    def ask(
        self,
        request: Request,
        lasting: bool,
        verb: Verb,
        keys: tuple[str, ...],
        values: tuple[bytes, ...],
    ) -> None:
        assert request.peer is not None
        id_ = next(self._request_ids)
        self._requests[id_] = request
        self.tell(request.peer, Ask(self.number, id_, lasting, verb, keys, values), b"")

    def owed(self) -> list[Operation]:
        """The calls that other ranks cannot finish without more from this one."""
        return [
            operation
            for operation in self.pending
            if operation.signature != DESTROY
            and (operation.kind == "collective" or operation.met is not None)
        ] + self.pairs.withheld()

    def leave(self) -> None:
        """Let the others go on with whatever does not need this rank."""
        if owed := self.owed():
            what = owed[0].signature.op + name_place(owed[0].place)
            self.break_off(f"The group stopped because {self.name_self()} left during {what}.")
        elif self.failure is None:
            for peer in self.world.members:
                self.tell(peer, Leave(self.number), b"")

    def break_off(self, reason: str, mismatch: str | None = None) -> None:
        """End the epoch for a reason found here, and let everyone know."""
        if self.failure is None:
            self._around.broken(self.number, reason)
            for peer in self.world.members:
                self.tell(peer, Break(self.number, reason, mismatch), b"")
            self.fail(reason, mismatch)

    def fail(self, reason: str, mismatch: str | None = None) -> None:
        if self.failure is not None:
            return
        self.failure = reason
        # The engines stop first, so that nothing writes to a tensor once its caller goes on.
        for group in self.groups.values():
            group.close()
        self.pairs.close()
        self._around.table.forget_waiters()
        pending, self.pending = self.pending, {}
        for operation in pending:
            operation.fail(reason, mismatch)

    def make_engine(self, group: Collectives, team: Team) -> ZmqEngine:
        if self.engine != "gloo" or group.size == 1:
            return ZmqEngine(group)
        return GlooEngine(group, self.own_store(team), self.addresses[self.rank], self.checks)

    def own_store(self, team: Team) -> LinkStore:
        """Where an engine's ranks find each other, empty in each epoch. For any other thread."""

        def request(
            verb: Verb, keys: tuple[str, ...], values: tuple[bytes, ...], _: float | None
        ) -> bytes:
            call = Request("store", team, Signature(f"store.{verb}"), None)
            call.peer = team.members[0]
            keys = tuple(f"{team.name}/{key}" for key in keys)
            self.post(partial(self.start, call, partial(self.ask, call, False, verb, keys, values)))
            while not call.wait(0.1):
                pass
            if call.value is None:
                raise GroupError(call.error)
            return call.value

        return LinkStore(request)

    def _miss_leavers(self, operations: list[Operation]) -> None:
        for operation in operations:
            if operation.done or operation.met is not None or operation.signature == DESTROY:
                continue
            if operation.kind == "collective":
                gone = self.left.intersection(self.group(operation.team.name).absent(operation))
            else:
                peers = set(operation.team.members) if operation.peer is None else {operation.peer}
                gone = peers - {self.rank} if peers - {self.rank} <= self.left else set()
            if gone:
                what = operation.signature.op + name_place(operation.place)
                self.break_off(f"{what} needs {name_ranks(gone)}, which left the group.")

    def _hear_stream(self, peer: int, note: Chunk | Credit, data: memoryview) -> None:
        group = None if note.stream == pairs.STREAM else self.group(note.stream)
        streams = (group or self.pairs).streams
        if isinstance(note, Chunk):
            streams.arrived(peer, data)
        else:
            streams.credited(peer, note.size)
        if group:
            group.advance()
        else:
            self.pairs.advance(peer)
