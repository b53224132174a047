"""Draws a Status from the fleet's state."""

from collections.abc import Iterator

from nbdist.coordinator.fleet import Fleet
from nbdist.coordinator.lineup import Process
from nbdist.coordinator.records import (
    Invitation,
    LinkStatus,
    MachineStatus,
    Phase,
    RankState,
    RankStatus,
    Status,
)
from nbdist.coordinator.roster import Machine
from nbdist.coordinator.settings import Settings
from nbdist.group.choice import notes
from nbdist.system.network import EVERY_ADDRESS, LOOPBACK, addresses
from nbdist.wire.jobs import Ready
from nbdist.wire.machines import DEFAULT_PORT
from nbdist.wire.message import one_line


def status(fleet: Fleet) -> Status:
    choice, request = fleet.forming.choice, fleet.seats.request
    inviting = request is not None and not request.seated and request.settings.workers
    ranks = tuple(
        RankStatus(
            process.rank,
            process.machine.name,
            process.device,
            one_line(process.ready.device_name) if process.ready else "",
            _state(fleet, process),
            process.ready.pid if process.ready else None,
        )
        for process in fleet.lineup
    )
    return Status(
        _phase(fleet),
        tuple(_machines(fleet)),
        ranks,
        tuple(_links(fleet)) if fleet.forming.settled else (),
        choice.engine if choice else None,
        choice.why if choice else "",
        tuple(_notes(fleet)),
        _invitation(request.settings) if request and inviting else None,
    )


def _phase(fleet: Fleet) -> Phase:
    if fleet.seats.request is not None:
        waits_for_workers = fleet.seats.request.settings.workers and not fleet.seats.request.seated
        return "joining" if waits_for_workers else "starting"
    if not fleet.forming.settled:
        return "healing"
    return "ready" if fleet.forming.state == "formed" else "broken"


def _state(fleet: Fleet, process: Process) -> RankState:
    if process.gone:
        return "gone"
    if process.machine.silent:
        return "silent"
    if process.ready is None:
        return "starting"
    if fleet.schedule.idle(process):
        return "idle"
    return "waiting" if process.rank in fleet.schedule.waits else "running"


def _machines(fleet: Fleet) -> Iterator[MachineStatus]:
    readies: dict[Machine, list[Ready]] = {m: [] for m in (*fleet.lineup.machines, *fleet.roster)}
    for process in fleet.lineup:
        readies[process.machine] += [process.ready] if process.ready else []
    seated = set(fleet.lineup.machines)
    joining = fleet.seats.request is not None and not fleet.seats.request.seated
    settings = fleet.seats.request.settings if fleet.seats.request else fleet.seats.settings
    for machine, ready in readies.items():
        if machine not in fleet.roster or (machine.local and machine not in seated):
            continue
        own = settings.local.warnings if machine.local else machine.hello.warnings
        warnings = dict.fromkeys(
            one_line(text, 400) for text in (*own, *(r.warning for r in ready))
        )
        yield MachineStatus(
            machine.name,
            machine.local,
            machine.address,
            "silent" if machine.silent else "here" if joining or machine in seated else "spare",
            ready[0].build if ready else None,
            machine.round_trip,
            machine.usage,
            one_line(machine.hello.workdir, 400),
            tuple(filter(None, warnings)),
        )


def _links(fleet: Fleet) -> Iterator[LinkStatus]:
    for rank, routes in sorted(fleet.forming.routes.items()):
        for route in routes:
            if rank < route.peer:
                yield LinkStatus((rank, route.peer), route.direct, route.round_trip)


def _notes(fleet: Fleet) -> Iterator[str]:
    yield from fleet.seats.notes
    forming, lineup = fleet.forming, fleet.lineup
    if forming.trouble and fleet.seats.request is None:
        yield forming.trouble
    if forming.state == "formed":
        builds = [process.ready.build for process in lineup if process.ready]
        routes = [forming.routes[process.rank] for process in lineup]
        names = [process.machine.name for process in lineup]
        yield from notes(builds, names, routes, fleet.seats.settings.listen.span)


def _invitation(settings: Settings) -> Invitation:
    own = addresses() if settings.address == EVERY_ADDRESS else (settings.address,)
    address, *others = own or (LOOPBACK,)
    port = "" if settings.port == DEFAULT_PORT else f" --port {settings.port}"
    command = f"python -m nbdist.worker --host {address}{port}"
    return Invitation(
        address, tuple(others), settings.port, settings.code, command, settings.workers
    )
