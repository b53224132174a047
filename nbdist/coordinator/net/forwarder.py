"""Listens on this machine's loopback, and carries each caller to one port of another machine."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from nbdist.coordinator.fleet import Fleet
from nbdist.coordinator.net.cookies import FilteredSocket
from nbdist.coordinator.state.workers import Machine
from nbdist.errors import FleetError
from nbdist.system.network import LOOPBACK, close_listener
from nbdist.wire.transport.tunnels import NotebookEnd, Tunnel

MAX_CONNECTIONS = 400
"""Over all forwards; further callers wait. On Windows, an event loop watches 512 sockets."""

_RETRY = 0.5


@dataclass(frozen=True)
class Forward:
    """A machine's port, and the port of this machine's loopback that leads to it."""

    machine: str
    port: int
    to: int
    listening: bool | None = None
    """Whether anything listened there when it was asked for. None if that is not known."""

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.to}/"


@dataclass(eq=False)
class _Open:
    forward: Forward
    key: bytes
    """The machine's. A worker that is started again keeps its key and its name."""
    listener: socket.socket
    tunnels: set[Tunnel] = field(default_factory=set)


class Forwarder:
    """On the coordinator's thread. `end_of` gives None for a machine that has left."""

    def __init__(self, fleet: Fleet, end_of: Callable[[Machine], NotebookEnd | None]) -> None:
        self._fleet, self._end_of = fleet, end_of
        self._open: dict[int, _Open] = {}

    @property
    def forwards(self) -> tuple[Forward, ...]:
        return tuple(each.forward for each in self._open.values())

    def probe(self, machine: Machine, port: int, answer: Callable[[bool], None]) -> None:
        if (end := self._end_of(machine)) is None:
            raise FleetError(f"{machine.name} has left. Start its worker again.")
        end.probe(port, answer)

    def add(self, machine: Machine, port: int, listener: socket.socket) -> Forward:
        forward = Forward(machine.name, port, listener.getsockname()[1])
        listener.setblocking(False)
        self._open[forward.to] = _Open(forward, machine.key, listener)
        self._resume()
        return forward

    def remove(self, forward: Forward) -> None:
        if opened := self._open.pop(forward.to, None):
            asyncio.get_running_loop().remove_reader(opened.listener)
            close_listener(opened.listener)
            for tunnel in list(opened.tunnels):
                tunnel.reset()
            self._fleet.news.drop_notes(_turned_away(forward))

    def close(self) -> None:
        for forward in self.forwards:
            self.remove(forward)

    def _resume(self) -> None:
        for opened in self._open.values():
            asyncio.get_running_loop().add_reader(opened.listener, self._accept, opened)

    def _accept(self, opened: _Open) -> None:
        loop = asyncio.get_running_loop()
        if sum(len(each.tunnels) for each in self._open.values()) >= MAX_CONNECTIONS:
            loop.remove_reader(opened.listener)
            return
        try:
            connection = opened.listener.accept()[0]
        except (BlockingIOError, ConnectionError):  # the caller has hung up already
            return
        except OSError:  # this process has no descriptor to spare
            loop.remove_reader(opened.listener)
            loop.call_later(_RETRY, self._resume)
        else:
            self._carry(opened, connection)

    def _carry(self, opened: _Open, connection: socket.socket) -> None:
        forward, news = opened.forward, self._fleet.news
        named = (
            m for m in self._fleet.registry if (m.name, m.key) == (forward.machine, opened.key)
        )
        if (end := next(map(self._end_of, named), None)) is None:
            connection.close()
            news.note(f"{_turned_away(forward)}: {forward.machine} has left.")
            return

        def dialled(connected: bool) -> None:
            if not connected:
                where = f"port {forward.port} of {forward.machine}'s loopback"
                news.note(f"{_turned_away(forward)}: nothing listens on {where}.")
            else:
                news.drop_notes(_turned_away(forward))

        def closed() -> None:
            opened.tunnels.remove(tunnel)
            self._resume()

        tunnel = end.open(FilteredSocket(connection), forward.port, dialled, closed)
        opened.tunnels.add(tunnel)


def _turned_away(forward: Forward) -> str:
    return f"A connection to {forward.url} was turned away"
