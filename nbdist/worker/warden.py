"""A small process that outlives a killed agent, to end its children and tell the notebook.

It reads orders, a line each, until its input ends, which is however the agent ends.
"""

import socket
import subprocess
import sys
from contextlib import suppress

from nbdist.system import APART, Family
from nbdist.system.python import python_module


class Warden:
    def __init__(self) -> None:
        null = subprocess.DEVNULL
        self._process = subprocess.Popen(
            python_module(__name__),
            stdin=subprocess.PIPE,
            stdout=null,
            stderr=null,
            bufsize=0,
            **APART,
        )

    def watch(self, family: Family) -> None:
        self._order(f"watch {family.process.pid}")

    def end(self, family: Family) -> None:
        """End a family now, and have the warden forget an id that may soon be another's."""
        family.end()
        self._order(f"forget {family.process.pid}")

    def bid_farewell_to(self, address: str, port: int, agent: bytes) -> None:
        # Imported here, to keep them out of the warden's own process.
        from nbdist.wire.frames import frame
        from nbdist.wire.pairing import Farewell

        self._order(f"farewell {address} {port} {b''.join(frame(Farewell(agent))).hex()}")

    def close(self) -> None:
        self._order("farewell")
        self._process.communicate()

    def _order(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):  # without it, each rank still ends with its agent
            self._process.stdin.write(f"{line}\n".encode())


def _keep_watch() -> None:
    watched: set[int] = set()
    farewell: list[str] = []
    for line in sys.stdin:
        match line.split():
            case ["watch", pid]:
                watched.add(int(pid))
            case ["forget", pid]:
                watched.discard(int(pid))
            case ["farewell", *rest]:
                farewell = rest
    for leader in watched:
        Family.end_by_id(leader)
    if farewell:
        address, port, words = farewell
        with suppress(OSError), socket.socket() as line_out:
            line_out.settimeout(3)
            line_out.connect((address, int(port)))
            line_out.sendall(bytes.fromhex(words))


if __name__ == "__main__":
    _keep_watch()
