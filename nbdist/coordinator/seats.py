"""Gives machines their seats, and keeps the seats filled as machines and ranks come and go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbdist.coordinator.forming import Forming
from nbdist.coordinator.jobs import Later
from nbdist.coordinator.lineup import Lineup, Process
from nbdist.coordinator.roster import Machine, Roster
from nbdist.coordinator.schedule import Schedule
from nbdist.coordinator.settings import Settings
from nbdist.errors import FleetError, NbdistError
from nbdist.flags import spell_ranks
from nbdist.system.devices import Devices
from nbdist.wire import jobs as j
from nbdist.wire import machines as m
from nbdist.wire.message import one_line

Done = Callable[[NbdistError | None], None]

_MAX_NEWS = 50


@dataclass
class Request:
    """A start, a resize or a reset that someone is waiting for."""

    settings: Settings
    done: Done
    seated: bool = False


class _News(NamedTuple):
    text: str
    emptied: Sequence[Process] = ()
    """The ranks that lost their variables, which still matters after another %dist_init."""


class Seats:
    def __init__(self, now: Callable[[], float], later: Later) -> None:
        self.roster, self.lineup = Roster(), Lineup()
        self.forming = Forming(self.lineup, self._progress)
        self.schedule = Schedule(self.lineup, self.forming, now, later)
        self.settings = Settings(Devices(()))
        self.request: Request | None = None
        self.notes: list[str] = []
        """What happened since the last request, for the status."""
        self.changed: Callable[[], None] = lambda: None
        self._untold: list[_News] = []
        self._spares: set[Machine] = set()

    def configure(self, settings: Settings, done: Done) -> None:
        """Nothing that runs is touched until all the workers wanted are here."""
        self.request, self.notes = Request(settings, done), []
        if settings.backend == "gloo":
            self.forming.forget_failed_proofs()
        self._seat_if_complete()

    def reset(self, done: Done) -> None:
        for process in self.lineup:
            if process.machine not in self.roster:
                raise FleetError(process.gone)
        self.request, self.notes, self._untold = Request(self.settings, done, seated=True), [], []
        for process in list(self.lineup):
            self.schedule.lose(process, f"Rank {process.rank} was restarted by %dist_reset.")
            self.lineup.replace(process, process.machine)
        self._form("The ranks were reset.")

    def withdraw(self) -> None:
        self.request = None
        self._tell_spares()

    def answer(self, error: NbdistError | None) -> None:
        request, self.request = self.request, None
        if request is not None:
            request.done(error)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes = [*self.notes[-_MAX_NEWS:], text]
            self.changed()

    def drop_notes(self, about: str) -> None:
        self.notes = [note for note in self.notes if about not in note]
        self.changed()

    def take_news(self) -> list[str]:
        """What happened to ranks while no cell was there to say so."""
        news, self._untold = self._untold, []
        return [item.text for item in news]

    # What happens to machines and ranks.

    def joined(self, machine: Machine) -> None:
        self.roster.add(machine)
        self._take_vacant_seats()
        self._seat_if_complete()
        self._tell_spares()

    def left(self, machine: Machine, why: str) -> None:
        if machine not in self.roster:
            return
        self.roster.remove(machine)
        self._spares.discard(machine)
        news = f"{machine.name} left: {why}."
        self.note(news)
        there = [process for process in self.lineup if process.machine is machine]
        again = "Run %dist_init again." if machine.local else _WITHOUT_IT
        for process in there:
            process.gone = f"{news} {again}"
        if there:
            self._halt(there[0].gone)
        told = [self.schedule.lose(process, process.gone) for process in there]
        if there and not any(told):
            self._untold.append(_News(news))
        if machine.local:
            self.answer(FleetError(news))
        self._take_vacant_seats()

    def beat(self) -> None:
        if self.request is not None and self.request.seated:
            for machine in self.lineup.machines:
                if machine.silent and machine.quiet * m.BEAT > self.settings.grace:
                    self.answer(FleetError(f"{machine.name} fell silent while its ranks started."))
        self._take_vacant_seats()
        self._seat_if_complete()

    def exited(self, process: Process, exit_: m.Exited) -> None:
        what = f"{_capital(process)} {one_line(exit_.how, 200)}"
        said = f"\nIts last stderr:\n{exit_.stderr}" if exit_.stderr else ""
        if process.ready is not None:
            self._replace(process, f"{what}.", j.Failure("RankDied", f"{what}.{said}", ()))
            return
        process.gone = f"{what} while starting. Mend the cause, then run %dist_reset.{said}"
        self._halt(process.gone)
        self.schedule.lose(process, process.gone)
        self.answer(FleetError(process.gone))

    def restart_stuck(self, process: Process) -> None:
        self._replace(process, f"{_capital(process)} was stuck, and was restarted.", None)

    def _replace(self, process: Process, what: str, failure: j.Failure | None) -> None:
        news = (
            f"Rank {process.rank} is replaced by a new, empty one. The others keep their variables."
        )
        self.note(f"{what} {news}")
        for job in self.schedule.jobs.values():
            if job.run.task is None:
                job.note(news)
        self.lineup.replace(process, process.machine)
        self._form(what)
        if not self.schedule.lose(process, what, failure):
            cause = failure.message if failure else what
            self._untold.append(_News(f"{cause}\n{news}", [process]))
            del self._untold[:-_MAX_NEWS]

    def _seat_if_complete(self) -> None:
        request = self.request
        self.changed()
        if request is None or request.seated:
            return
        settings, local = request.settings, self.roster.local
        if settings.local.each and local is None:
            return
        offers = [(local, settings.local.each)] if local and settings.local.each else []
        workers = self.roster.workers(settings.workers, self.lineup.machines)
        if len(workers) < settings.workers:
            if not self.lineup:
                self.lineup.arrange(offers, settings.listen)  # torch loads while we wait
            return

        request.seated = True
        before, old, first = list(self.lineup), self.settings, self.forming.epoch == 0
        offers += [(worker, worker.hello.devices) for worker in workers]
        for process in self.lineup.arrange(offers, settings.listen):
            self.schedule.lose(process, f"Rank {process.rank} was stopped by %dist_init.")
        self.settings = settings
        self._tell_spares()
        if not first:
            self._untold = [news for news in self._untold if news.emptied]
            emptied = {process.rank for news in self._untold for process in news.emptied}
            self.note(_changes(before, self.lineup, emptied))
        same = (old.backend, old.check, old.listen) == (
            settings.backend,
            settings.check,
            settings.listen,
        )
        if same and before == list(self.lineup) and self.forming.state != "halted":
            self._progress()
        else:
            self._form("The fleet was changed by %dist_init.")

    def _take_vacant_seats(self) -> None:
        """A worker that was started again takes the seat of its own earlier self."""
        seated = self.lineup.machines
        for old in seated:
            if old in self.roster and not old.silent:
                continue
            spares = (new for new in self.roster if new not in seated and not new.silent)
            alive = old in self.roster  # for all we know; then only a later run can displace it
            new = next((new for new in spares if new.is_restart_of(old, alive)), None)
            if new is None:
                continue
            for machine in (old, new):
                self.roster.remove(machine)
            self.roster.add(new)
            self._spares.discard(new)
            there = [process for process in self.lineup if process.machine is old]
            ranks = spell_ranks(process.rank for process in there)
            news = f"{new.name} was started again, and is back with {ranks} empty."
            for process in there:
                self.lineup.replace(process, new)
            self._form(news)
            for process in there:
                self.schedule.lose(process, news)
            self.note(news)
            self._untold.append(_News(news, there))
            seated = self.lineup.machines

    def _tell_spares(self) -> None:
        if self.request is not None and not self.request.seated:
            return
        seated = set(self.lineup.machines)
        spares = {machine for machine in self.roster if machine not in seated}
        for machine in spares - self._spares:
            machine.tell(m.Notice(_SPARE))
        self._spares = spares

    def _form(self, reason: str) -> None:
        gone = next((process.gone for process in self.lineup if process.gone), None)
        self.schedule.waits.clear()
        if gone is None:
            self.forming.start(self.settings, reason)
        else:
            self.forming.halt(gone)

    def _halt(self, reason: str) -> None:
        self.schedule.waits.clear()
        self.forming.halt(reason)

    def _progress(self) -> None:
        self.changed()
        if self.forming.settled:
            self.schedule.dispatch(process for process in self.lineup if not process.gone)
            if self.request is not None and self.request.seated:
                self.answer(FleetError(self.forming.trouble) if self.forming.trouble else None)


_WITHOUT_IT = "Start the worker again, or run %dist_init with other flags to go on without it."
_SPARE = "The notebook has all the workers that it asked for. This one waits its turn."


def _capital(process: Process) -> str:
    return f"R{str(process)[1:]}"


def _changes(before: Sequence[Process], after: Sequence[Process], emptied: set[int]) -> str:
    old = {process for process in before if process.rank not in emptied}
    kinds = {
        "Kept {}, variables and all.": [p.rank for p in after if p in old],
        "Restarted {}, empty.": [p.rank for p in after if p not in old and p.rank < len(before)],
        "Added {}.": list(range(len(before), len(after))),
        "Stopped {}.": list(range(len(after), len(before))),
    }
    return " ".join(text.format(spell_ranks(ranks)) for text, ranks in kinds.items() if ranks)
