"""The coordinator's decisions, joined up: events in, messages out, no sockets and no threads."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from nbdist.coordinator.jobs import Job, Later
from nbdist.coordinator.lineup import Process, tell
from nbdist.coordinator.records import CellResult
from nbdist.coordinator.roster import Machine
from nbdist.coordinator.schedule import REBUILT
from nbdist.coordinator.seats import Seats
from nbdist.coordinator.stopping import Stopping
from nbdist.errors import FleetError, UsageError
from nbdist.flags import spell_ranks
from nbdist.wire import group as g
from nbdist.wire import jobs as j
from nbdist.wire import machines as m
from nbdist.wire.message import Bytes


class Fleet:
    def __init__(self, now: Callable[[], float], later: Later) -> None:
        self.seats = seats = Seats(now, later)
        self.roster, self.lineup = seats.roster, seats.lineup
        self.forming, self.schedule = seats.forming, seats.schedule
        self.stopping = Stopping(self.schedule, self.forming, later, seats.restart_stuck)
        self.on_comm: Callable[[int, j.Comm], None] | None = None
        self._later = later
        self._questions: dict[int, Callable[[bytes], None]] = {}
        self._question_ids = count()

    # What the caller asks.

    def submit(
        self,
        run: j.Run,
        ranks: Sequence[int] | None,
        each_machine: bool,
        publish: Callable[[CellResult], None],
        timeout: float | None = None,
    ) -> Job:
        job = self.schedule.submit(run, self.targets(ranks, each_machine), publish)
        if run.number:  # not a task, nor %sync's barrier, which show no notes
            job.notes = self.seats.take_news()
        if timeout is not None:
            self._later(timeout, partial(self.stopping.time_out, job.run.job, timeout))
        self.schedule.dispatch(part.process for part in job.parts.values())
        self.schedule.pictures.publish(job)
        return job

    def targets(self, ranks: Sequence[int] | None, each_machine: bool = False) -> list[Process]:
        size = len(self.lineup)
        for rank in ranks or ():
            if not 0 <= rank < size:
                there = spell_ranks(range(size))
                raise UsageError(f"There is no rank {rank}: the fleet has {there}.")
        chosen = [self.lineup[rank] for rank in sorted(set(ranks or range(size)))]
        if each_machine:
            chosen = list({p.machine: p for p in reversed(chosen)}.values())[::-1]
        for process in chosen:
            if process.gone:
                raise FleetError(process.gone)
        return chosen

    def ask(self, process: Process, question: j.Question, answer: Callable[[bytes], None]) -> None:
        number = next(self._question_ids)
        self._questions[number] = answer
        self._later(30, lambda: self._questions.pop(number, None) and None)
        tell([process], j.Question(number, question.kind, question.content))

    def abandon(self, reason: str) -> None:
        """Fail everything that anyone waits for."""
        for job in list(self.schedule.jobs.values()):
            for part in job.parts.values():
                self.schedule.end(part, "lost", reason)
        self.seats.answer(FleetError(reason))

    # What the clock and the machines say.

    def beat(self) -> None:
        for machine in self.roster:
            machine.quiet += 1
            machine.age += 1
        self.stopping.beat(self.seats.settings.grace)
        self.schedule.waits.beat()
        for job in self.schedule.jobs.values():
            self.schedule.pictures.changed(job)
        self.seats.beat()

    def heard(self, machine: Machine) -> None:
        was_silent, machine.quiet = machine.silent, 0
        if was_silent:
            self.schedule.waits.reconsider()
            self.schedule.dispatch(p for p in self.lineup if p.machine is machine)

    def handle(self, machine: Machine, message: m.Up, blob: Bytes) -> None:
        if isinstance(message, m.Usage):
            machine.usage = message
            self.seats.changed()
        elif isinstance(message, g.CanaryReady | g.CanaryResult):
            self.forming.canary(machine, message)
        elif process := self.lineup.find(machine, message.process):
            if isinstance(message, m.Exited):
                self.seats.exited(process, message)
            else:
                self._from_rank(process, message.message, blob)

    def _from_rank(self, process: Process, message: j.FromRank, blob: Bytes) -> None:
        schedule = self.schedule
        match message:
            case g.Relay() if 0 <= message.target < len(self.lineup):
                tell([self.lineup[message.target]], message, blob)
            case g.Waiting():
                current = message.snapshot and message.snapshot.epoch == self.forming.epoch
                schedule.waits.report(process.rank, message.snapshot if current else None)
                if part := schedule.desk(process).current:
                    schedule.pictures.changed(part.job)
            case g.Surveyed():
                schedule.waits.surveyed(process.rank, message)
            case j.Ready():
                process.ready = message
                self.forming.ready(process)
                schedule.dispatch([process])
            case g.Linked():
                self.forming.linked(process, message)
                self.seats.changed()
            case g.Formed():
                self.forming.formed(process, message)
            case g.Broken():
                if self.forming.broken(process, message):
                    schedule.heal(message.reason, REBUILT)
            case j.Printed() | j.Displayed() if process.captures and self.on_comm:
                self.on_comm(process.id, process.captures.catch(message))
            case j.Comm() if self.on_comm:
                process.captures.watch(message)
                self.on_comm(process.id, message)
            case j.Reply() if message.id in self._questions:
                self._questions.pop(message.id)(message.content)
            case _:
                schedule.heard(process, message, blob)
