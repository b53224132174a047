"""A job's life: queued on each rank, sent when the rank is free, and ended one way or another."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from nbdist.coordinator.forming import Forming
from nbdist.coordinator.jobs import FAULTS, Job, Later, Part
from nbdist.coordinator.lineup import Lineup, Process, tell
from nbdist.coordinator.outputs import Outputs
from nbdist.coordinator.pictures import Pictures
from nbdist.coordinator.records import CellResult, RunState
from nbdist.coordinator.verdict import Verdict
from nbdist.coordinator.waits import Waits
from nbdist.errors import TransferError
from nbdist.wire import jobs as j
from nbdist.wire.group import HALF_MOVED, Call
from nbdist.wire.message import Bytes

REBUILT = "The group was rebuilt and your variables are kept."


@dataclass
class Desk:
    """What one process is doing and has yet to do."""

    queue: deque[Part] = field(default_factory=deque)
    current: Part | None = None
    """Until the rank says that it has finished, even if the job has given it up."""
    last: Part | None = None
    stray: Outputs = field(default_factory=lambda: Outputs("between-cells"))
    """What it printed between cells, shown with the next."""


class Schedule:
    def __init__(
        self, lineup: Lineup, forming: Forming, now: Callable[[], float], later: Later
    ) -> None:
        self.jobs: dict[int, Job] = {}
        self.waits = Waits(lineup, self, later, self._rule)
        self.pictures = Pictures(lambda p: self.desk(p).current, self.waits, forming, now, later)
        self._lineup, self._forming, self._now = lineup, forming, now
        self._desks: dict[Process, Desk] = {}
        self._ids = count(1)

    def desk(self, process: Process) -> Desk:
        if process not in self._desks:
            self._desks[process] = Desk()
        return self._desks[process]

    def runs(self, part: Part) -> bool:
        return part.process in self._desks and self._desks[part.process].current is part

    # What the caller does.

    def submit(
        self, run: j.Run, targets: Sequence[Process], publish: Callable[[CellResult], None]
    ) -> Job:
        """Queue it. Nothing is sent before the next `dispatch`."""
        job = Job(replace(run, job=next(self._ids)), publish, open_parts=len(targets))
        self.jobs[job.run.job] = job
        for process in targets:
            part = Part(job, process, Outputs(f"cell{run.number}-rank{process.rank}"))
            job.parts[process.rank] = part
            desk = self.desk(process)
            if run.task is not None and desk.current is not None:
                self._send(part, aside=True)
                tell([process], replace(job.run, aside=True))
            else:
                desk.queue.append(part)
        return job

    def dispatch(self, processes: Iterable[Process]) -> None:
        sending: dict[Job, list[Process]] = {}
        for process in processes:
            desk = self.desk(process)
            if desk.current is not None or not desk.queue or process.ready is None:
                continue
            if process.machine.silent:
                continue  # or a cell that is given up meanwhile would run when the machine returns
            part = desk.queue[0]
            if part.job.run.task is None and not self._forming.settled:
                continue
            if (last := self._live_fault(desk)) and part.job.run.task is None:
                # Its peers may still issue the failed cell's calls, which must not meet this one's.
                self.heal(f"{process} {_EXCUSES[last.state]}, and went on to a later cell.")
            desk.current = desk.queue.popleft()
            self._send(part, aside=False)
            self.waits.report(process.rank, None)
            sending.setdefault(part.job, []).append(process)
        for job, there in sending.items():
            # A task needs no group, so it waits for no epoch.
            tell(there, replace(job.run, epoch=job.epoch or 0))

    def heal(self, reason: str, note: str = "") -> None:
        self._forming.heal(reason)
        self.waits.clear()
        for job in self.jobs.values():
            if note and job.epoch is not None:
                job.note(note)

    def end(self, part: Part, state: RunState, detail: str = "") -> None:
        """End a part, whether or not its rank has."""
        if part.ended:
            return
        job, desk = part.job, self.desk(part.process)
        if part.sent is None:
            desk.queue.remove(part)
        elif not part.seconds:
            part.seconds = self._now() - part.sent
        part.state, part.detail, part.prompt = state, detail, None
        part.outputs.close()
        if part.pipe is not None:
            part.pipe.fail(transfer_error(part))
        job.open_parts -= 1
        if not job.done:
            self.pictures.changed(job)
            return
        del self.jobs[job.run.job]
        parts = job.parts.values()
        faulty = any(p.state in FAULTS for p in parts) and any(p.used_group for p in parts)
        if faulty and job.epoch == self._forming.epoch:
            self.heal(f"Cell {job.run.number} failed, so the group was rebuilt.")
        self.pictures.publish(job)

    def lose(self, process: Process, detail: str, failure: j.Failure | None = None) -> bool:
        """The process is no more. Returns whether any job was told."""
        parts = [part for job in self.jobs.values() if (part := job.parts.get(process.rank))]
        parts = [part for part in parts if part.process is process and not part.ended]
        for part in parts:
            part.job.explained, part.job.verdict = True, ""
            part.failure = failure if part.sent is not None else None
            self.end(part, "lost", detail)
        self._desks.pop(process, Desk()).stray.close()
        return bool(parts)

    # What the ranks say.

    def heard(self, process: Process, message: j.FromRank, blob: Bytes) -> None:
        desk = self.desk(process)
        if isinstance(message, j.Printed | j.Displayed):
            self._output(desk, message)
            return
        if not isinstance(message, j.Started | j.Finished | j.Prompt | j.Piped | j.Taken):
            return
        job = self.jobs.get(message.job)
        part = job.parts.get(process.rank) if job else None
        if isinstance(message, j.Finished):
            self._finished(process, part, message)
        elif part is None or part.ended or part.sent is None:
            return
        elif isinstance(message, j.Started):
            part.started = message.time - process.machine.clock_offset
            if part.pipe is not None and all(p.started for p in part.job.parts.values()):
                self.pictures.publish(part.job)
        elif isinstance(message, j.Prompt):
            part.prompt, part.stuck = message, False
            self.pictures.changed(part.job)  # not at once: its last output is on its way
        elif part.pipe is not None and isinstance(message, j.Taken):
            part.pipe.credit(message.size)
        elif part.pipe is not None:
            part.pipe.arrive(blob)

    def _output(self, desk: Desk, message: j.Printed | j.Displayed) -> None:
        part = desk.current
        if part is None or part.ended or not part.job.run.number:
            desk.stray.add(message)
            return
        part.outputs.add(message)
        if part.job.shown_output:
            self.pictures.changed(part.job)
        else:
            part.job.shown_output = True
            self.pictures.publish(part.job)

    def echo(self, part: Part, text: str) -> None:
        part.outputs.add(j.Printed("stdout", text))
        self.pictures.changed(part.job)

    def _finished(self, process: Process, part: Part | None, message: j.Finished) -> None:
        desk = self.desk(process)
        if message.names is not None:
            process.names = frozenset(message.names)
        if desk.current is not None and desk.current.job.run.job == message.job:
            if desk.current.job.run.task is None:
                desk.last = desk.current
            desk.current = None
            self.waits.report(process.rank, None)
        if part is not None and not part.ended and part.sent is not None:
            job, offset = part.job, process.machine.clock_offset
            if message.started is not None:
                part.started = message.started - offset
            part.seconds = max(message.time - offset - (part.started or 0.0), 1e-9)
            part.calls = tuple(_shifted(call, offset) for call in message.calls)
            part.calls_dropped, part.used_group = message.calls_dropped, message.used_group
            state: RunState = message.outcome
            detail = ""
            if job.interrupted:  # even if its code swallowed that, or C++ made another error of it
                state = "interrupted"
            if message.outcome != "stopped":
                part.failure = message.failure
            elif message.failure is not None:
                detail = self._why_stopped(part, message.failure.message)
            self.end(part, state, detail)
        self.dispatch([process])

    def _why_stopped(self, part: Part, reason: str) -> str:
        job = part.job
        if job.explained or job.interrupted:
            first, *rest = reason.splitlines() or [""]
            for line in rest:
                if line.endswith(HALF_MOVED):
                    job.note(line)
            return part.detail or first
        job.verdict = max(job.verdict, reason, key=len)  # one rank may know of moved data too
        return part.detail

    def _rule(self, verdict: Verdict, explained: bool) -> None:
        for rank in verdict.stuck:
            part = self.desk(self._lineup[rank]).current
            if part is not None and not part.ended:
                part.detail = verdict.lines[rank]
                part.job.explained = explained and any(p.ended for p in part.job.parts.values())
        self.heal(verdict.text, REBUILT)

    def _send(self, part: Part, aside: bool) -> None:
        job, desk = part.job, self.desk(part.process)
        part.state, part.sent = "running", self._now()
        if job.epoch is None and not aside and self._forming.settled:
            job.epoch = self._forming.epoch
        if job.run.number and desk.stray:
            desk.stray.label = part.outputs.label
            part.outputs, desk.stray = desk.stray, Outputs("between-cells")
        self.pictures.changed(job)

    # What Waits asks.

    def idle(self, process: Process) -> bool:
        desk = self.desk(process)
        return desk.current is None and not desk.queue

    def excuse(self, process: Process) -> tuple[str, bool]:
        desk = self.desk(process)
        if desk.last is None or desk.last.job.done:
            return "is not running this cell", False
        return _EXCUSES[desk.last.state], self._live_fault(desk) is not None

    def blocking(self) -> set[int]:
        return {
            rank
            for job in self.jobs.values()
            if job.waiters and (job.run.task is None or job.epoch is not None)
            for rank, part in job.parts.items()
            if not part.ended
        }

    def _live_fault(self, desk: Desk) -> Part | None:
        """Its last part, if that went wrong in a cell that other ranks still run in this epoch."""
        last = desk.last
        live = last and not last.job.done and last.job.epoch == self._forming.epoch
        return last if last and live and last.state in FAULTS else None


_EXCUSES = {
    "done": "finished the cell",
    "failed": "failed",
    "stopped": "was stopped",
    "interrupted": "was interrupted",
    "lost": "was given up",
}


def transfer_error(part: Part) -> TransferError:
    failure = part.failure
    if failure is None:
        why = part.detail or _EXCUSES[part.state]
    elif failure.name in ("TransferError", "UsageError"):
        why = failure.message
    else:
        why = f"{failure.name}: {failure.message}"
    return TransferError(f"On {part.process}: {why}")


def _shifted(call: Call, offset: float) -> Call:
    met = call.met and call.met - offset
    return replace(call, issued=call.issued - offset, met=met, ended=call.ended - offset)
