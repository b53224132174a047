"""Runs the throw-away process that proves Gloo, so that a Gloo that hangs costs no rank."""

import asyncio
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec

from nbdist.system import Family
from nbdist.system.python import python_module
from nbdist.wire.group import CanaryPlan, CanaryReady, CanaryResult
from nbdist.wire.jobs import Listen
from nbdist.worker.native import post
from nbdist.worker.warden import Warden

PATIENCE = 8.0
"""Seconds from the plan to the result. torch is loaded before they start."""

_read = msgspec.json.Decoder(CanaryReady | CanaryResult)


class Canary:
    def __init__(
        self, listen: Listen, warden: Warden, send: Callable[[CanaryReady | CanaryResult], None]
    ) -> None:
        self._warden, self._send = warden, send
        self._loop = asyncio.get_running_loop()
        self._stopped = False
        argv = python_module("nbdist.group.canary", *map(str, listen.ports or ()))
        self._family = Family(argv, os.environ, tempfile.gettempdir())
        warden.watch(self._family)
        threading.Thread(target=self._listen, name="nbdist-canary", daemon=True).start()

    def prove(self, plan: CanaryPlan) -> None:
        assert self._family.process.stdin is not None
        with suppress(OSError, ValueError):  # its death is reported by _listen
            self._family.process.stdin.write(msgspec.json.encode(plan) + b"\n")
        self._loop.call_later(PATIENCE, self._heard, CanaryResult("it hung"))

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._warden.end(self._family)

    def _heard(self, message: CanaryReady | CanaryResult) -> None:
        if not self._stopped:
            self._send(message)
        # One that has passed stays until it is told: the others may still be using its store.
        if isinstance(message, CanaryResult) and message.failure is not None:
            self.stop()

    def _listen(self) -> None:
        with self._family.process as process:
            assert process.stdout is not None and process.stderr is not None
            noise = threading.Thread(target=process.stderr.read, daemon=True)
            noise.start()
            answered = False
            for line in process.stdout:
                with suppress(msgspec.DecodeError):  # torch may print here too
                    message = _read.decode(line)
                    answered = isinstance(message, CanaryResult)
                    post(self._loop, self._heard, message)
            noise.join()
        if not answered:
            post(self._loop, self._heard, CanaryResult("it aborted its process"))
