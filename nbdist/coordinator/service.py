"""The coordinator's thread, which owns the fleet's state and carries out its start and end."""

import logging
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from nbdist.coordinator.endpoints import Endpoints
from nbdist.coordinator.fleet import Fleet
from nbdist.coordinator.keeper import Keeper, check_keep
from nbdist.coordinator.kept_cells import read_cells
from nbdist.coordinator.membership import Done
from nbdist.coordinator.net.forwarder import Forwarder
from nbdist.coordinator.net.pairing_server import PairingCode
from nbdist.coordinator.settings import Settings
from nbdist.coordinator.watch import Watch
from nbdist.errors import FleetError, NbdistError, UsageError
from nbdist.system import kept_fleets
from nbdist.system.event_loop import close_loop, new_loop
from nbdist.system.log import start_logging
from nbdist.system.network import machine_name
from nbdist.wire.messages.machines import HEARTBEAT, Goodbye, Keep

log = logging.getLogger(__name__)

T = TypeVar("T")

CLOSED = "The fleet was shut down."
DETACHED = "The cell goes on in the kept fleet. To see it, attach again with --keep."


class Service:
    def __init__(self) -> None:
        start_logging()
        self._loop = new_loop()
        self._loop.set_exception_handler(self._bug)
        self.fleet = Fleet(self._loop)
        self.closed = False
        self.attached = False
        """Whether it has taken over a fleet that an earlier kernel kept."""
        self._endpoints = Endpoints(self.fleet, self.post)
        self.forwarder = Forwarder(self.fleet, self._endpoints.tunnels_to)
        self._keeper: Keeper | None = None
        self._save_due, self._waits_for_agent = False, True
        self._loop.call_soon(self._heartbeat)
        self._thread = threading.Thread(target=self._run, name="nbdist-coordinator", daemon=True)
        self._thread.start()

    @property
    def kept_folder(self) -> Path | None:
        keeper = self._keeper
        return keeper.folder if keeper else None

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call it on the coordinator's thread, if that still runs."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *arguments)

    def call(self, function: Callable[[], T]) -> T:
        """Call it on the coordinator's thread, and wait for what it returns or raises."""
        outcome: Watch[tuple[T] | Exception] = Watch()

        def attempt() -> None:
            try:
                outcome.publish((function(),))
            except Exception as error:
                outcome.publish(error)

        if not self.closed:
            self.post(attempt)
        while (result := outcome.newer(timeout=0 if self.closed else HEARTBEAT)) is None:
            if self.closed:
                raise UsageError(f"{CLOSED} Start a new one with %dist_init or Cluster().")
        if isinstance(result, Exception):
            raise result
        return result[0]

    def read(self, function: Callable[[], T]) -> T:
        """As `call`, but it also works once the fleet is shut down, when nothing else runs."""
        once = cache(function)  # A shutdown can end the wait for a call that is still made.
        try:
            return self.call(once)
        except UsageError:
            if not self.closed:
                raise
        self._thread.join()
        return once()

    def configure(self, settings: Settings, done: Done) -> None:
        """From any thread. `done` is called on the coordinator's."""
        self.post(self._configure, settings, done)

    def withdraw(self) -> None:
        """Nobody waits for the request any longer, so its code is no longer good."""
        self.fleet.membership.withdraw()
        if server := self._endpoints.server:
            server.pairing.code = None

    def close(self, *, for_good: bool = True) -> None:
        """If not for good, a kept fleet goes on, and another's running cells may clean up."""
        if not self.closed:
            self.closed = True
            self.post(self._shut, for_good)
        self._thread.join()

    def attach(self, port: int, address: str | None = None) -> None:
        """Claim the kept fleet of this port, which is new unless an earlier kernel has left one."""
        fleet = self.fleet
        keeper = Keeper(fleet, self._endpoints, port)
        kept, machines = keeper.kept, {}
        try:
            if keeper.found:
                keeper.open_set_up()
                machines = self._endpoints.expect(kept, address or kept.address)
        except BaseException:
            keeper.release()
            raise
        self._keeper, fleet.keep = keeper, Keep(kept.id, port, machine_name())
        fleet.membership.save, fleet.on_cell_done = self._save_soon, keeper.save_result
        for machine in fleet.registry:
            machine.tell(fleet.keep)
        if keeper.found:
            self.attached, fleet.adoption.ended = True, read_cells(keeper.folder)
            fleet.adoption.restore(kept, machines)
        self._save_soon()

    def _configure(self, settings: Settings, done: Done) -> None:
        def answer(error: NbdistError | None) -> None:
            if error is None and not settings.workers:
                self.post(endpoints.close_server, "The notebook no longer wants workers.")
            log.info("The fleet is ready." if error is None else "The fleet could not start.")
            if self._keeper is not None:
                self._keeper.save()
            done(error)

        log.info("Asked for %s", settings)
        fleet, endpoints, unsent = self.fleet, self._endpoints, tuple[int, ...]()
        try:
            check_keep(settings, fleet)
            fleet.membership.check(settings)
            if settings.keep and self._keeper is None:
                self.attach(settings.port, settings.address if settings.workers else None)
                unsent = self._keeper.kept.queued_cells if self._keeper else ()
            if settings.workers:
                server = endpoints.open_server(settings.address, settings.port)
                server.pairing.code = PairingCode(settings.code)
                for machine in fleet.registry:
                    machine.answered = machine.local
                server.heartbeat()
            if settings.local.each:
                fleet.registry.reserved = machine_name()
                endpoints.open_local().start(settings.keep)
        except (NbdistError, OSError) as error:
            answer(error if isinstance(error, NbdistError) else FleetError(str(error)))
        else:
            fleet.membership.configure(settings, answer)
            for number in unsent:
                fleet.news.note(f"Cell {number} never ran: it was queued when its kernel ended.")

    def _save_soon(self) -> None:
        def save() -> None:
            self._save_due = False
            if self._keeper is not None:
                self._keeper.save()

        if not self._save_due:
            self._save_due = True
            self._loop.call_soon(save)

    def _heartbeat(self) -> None:
        self._loop.call_later(HEARTBEAT, self._heartbeat)
        self.fleet.heartbeat()
        self._endpoints.heartbeat()
        self.fleet.membership.save()

    def _bug(self, _: object, context: dict[str, Any]) -> None:
        """A fault of our own must fail the cells that it might otherwise leave hanging."""
        error = context.get("exception")
        log.error("%s", context["message"], exc_info=error)
        if isinstance(error, Exception) and not isinstance(error, OSError):
            trace = "".join(traceback.format_exception(error))
            self.fleet.abandon(f"nbdist met a fault of its own. Please report it:\n{trace}")

    def _shut(self, for_good: bool) -> None:
        fleet, keeper, self._keeper = self.fleet, self._keeper, None
        fleet.on_cell_done = lambda job: None  # the cells that are given up here may go on
        stays = keeper is not None and not for_good
        log.info(DETACHED if stays else CLOSED)
        lingers = not for_good and bool(fleet.scheduler.jobs)
        self._waits_for_agent = not (stays or lingers)
        try:
            self.forwarder.close()
            if keeper is not None and stays:
                keeper.save()
                self._endpoints.close(None)
                keeper.release()
            fleet.abandon(DETACHED if stays else CLOSED)
            self._endpoints.close(Goodbye("The notebook said goodbye.", linger=not for_good))
            fleet.membership.replayer.steps.close()
            if keeper is not None and not stays:
                kept_fleets.delete_fleet(keeper.folder)
        finally:
            self._loop.stop()

    def _run(self) -> None:
        self._loop.run_forever()
        close_loop(self._loop)
        if self._endpoints.local and self._waits_for_agent:
            self._endpoints.local.join()
