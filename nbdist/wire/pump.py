"""ZMQ sockets on an asyncio loop, with plain callbacks and no task or future per message."""

import asyncio
from collections.abc import Callable, Sequence

import zmq

from nbdist.wire.message import Bytes

_BURST = 64  # messages in one go, before other sockets get their turn
_READABLE = int(zmq.POLLIN)


def new_loop() -> asyncio.AbstractEventLoop:
    """Windows' default loop cannot watch a ZMQ socket."""
    return asyncio.SelectorEventLoop()


def close_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Close a stopped loop, after its tasks have been cancelled and have cleaned up."""
    while tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks))
    loop.close()


class Pump:
    """Owns a socket whose sends never block, and calls `arrived` with each message."""

    def __init__(
        self, socket: "zmq.Socket[bytes]", arrived: Callable[[list[zmq.Frame]], None]
    ) -> None:
        self.socket = socket
        self._arrived = arrived
        self._loop = asyncio.get_running_loop()
        self._due = False
        self._loop.add_reader(socket.FD, self._drain)
        self.check()

    def send(self, frames: Sequence[Bytes]) -> None:
        if self.socket.closed:
            return
        try:
            self.socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
        except zmq.Again:
            pass  # the connection is gone; the link sends it again on the next one
        finally:
            self.check()

    def check(self) -> None:
        """Call after any use of the socket, which may have swallowed its descriptor's edge."""
        if not self._due:
            self._due = True
            self._loop.call_soon(self._drain)

    def close(self, linger_ms: int = 0) -> None:
        if not self.socket.closed:
            self._loop.remove_reader(self.socket.FD)
            self.socket.close(linger_ms)

    def _drain(self) -> None:
        self._due = False
        for _ in range(_BURST):
            if self.socket.closed or not int(self.socket.get(zmq.EVENTS)) & _READABLE:
                return
            try:
                self._arrived(self.socket.recv_multipart(zmq.NOBLOCK, copy=False))
            except BaseException:
                self.check()
                raise
        self.check()
