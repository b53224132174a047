"""Proves Gloo between a script's machines, in throw-away processes, before the ranks rely on it."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from nbdist.launch.roll_call import RollCall
from nbdist.system import Family
from nbdist.system.python import python_module
from nbdist.wire.group import CanaryPlan, CanaryReady, CanaryResult

T = TypeVar("T")

_PORTS = ("49152", "65535")
_START, _TRIAL = 180.0, 20.0


def try_gloo(roll_call: RollCall, machines: Sequence[str], addresses: Sequence[str]) -> str | None:
    """Each machine's first rank runs a canary. Every rank learns what went wrong, if anything."""
    firsts = [machines.index(machine) for machine in dict.fromkeys(machines)]
    canary = _Canary(alone=len(firsts) == 1) if roll_call.rank in firsts else None
    try:
        ports = roll_call.exchange(canary.port() if canary else 0, int)
        failure = ""
        if not all(ports[rank] for rank in firsts):
            failure = "its process did not start"
        elif canary:
            pinned = tuple(addresses[rank] for rank in firsts)
            failure = canary.run(CanaryPlan(firsts.index(roll_call.rank), pinned, ports[0]))
        return next(filter(None, roll_call.exchange(failure, str)), None)
    finally:
        if canary:
            canary.end()


class _Canary:
    def __init__(self, alone: bool) -> None:
        argv = python_module("nbdist.group.canary", *(() if alone else _PORTS))
        self._family = Family(argv, os.environ, os.getcwd())
        assert self._family.process.stderr
        # Or a torch that logs a lot would fill the pipe, and stop.
        self._drain = threading.Thread(target=self._family.process.stderr.read, daemon=True)
        self._drain.start()

    def port(self) -> int:
        ready = self._read(CanaryReady, _START)
        return ready.port if ready else 0

    def run(self, plan: CanaryPlan) -> str:
        assert self._family.process.stdin
        with suppress(OSError):
            self._family.process.stdin.write(msgspec.json.encode(plan) + b"\n")
        result = self._read(CanaryResult, _TRIAL)
        return (result.failure or "") if result else "it hung or crashed"

    def end(self) -> None:
        with self._family.process:
            self._family.end()
            self._drain.join()

    def _read(self, kind: type[T], seconds: float) -> T | None:
        assert self._family.process.stdout
        timer = threading.Timer(seconds, self._family.end)
        timer.start()
        try:
            for line in self._family.process.stdout:
                with suppress(msgspec.DecodeError):  # Gloo prints too.
                    return msgspec.json.decode(line, type=kind)
            return None
        finally:
            timer.cancel()
