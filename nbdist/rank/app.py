"""Starts the rank's kernel: a stock ipykernel, with encrypted sockets and no files of its own."""

import json
import logging
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import zmq
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from traitlets import Type
from traitlets.config import Config

from nbdist.rank.channel import Channel
from nbdist.rank.rank import Rank
from nbdist.rank.shell import RankShell
from nbdist.rank.stream import Stream
from nbdist.system.home import private_folder
from nbdist.system.network import LOOPBACK
from nbdist.wire.jobs import Run
from nbdist.wire.machines import Booted, RankOrders


class RankKernel(IPythonKernel):
    shell_class = Type(RankShell)
    rank: Rank

    def pre_handler_hook(self) -> None:
        """ipykernel lets Ctrl+C land anywhere in a handler. Here, Interrupts decides."""

    def post_handler_hook(self) -> None:
        pass

    def _publish_execute_input(self, *_: Any) -> None:
        """The agent is the only client, and needs neither this nor the busy status."""

    def _publish_status(self, status: str, channel: str, parent: Any = None) -> None:
        if status == "idle":
            super()._publish_status(status, channel, parent)  # type: ignore[no-untyped-call]

    @contextmanager
    def _cancel_on_sigint(self, future: Any) -> Iterator[None]:
        with self.rank.interrupts.awaiting(future):
            yield

    async def do_execute(  # type: ignore[override]
        self, code: str, *, cell_meta: dict[str, Any], **_: Any
    ) -> dict[str, Any]:
        run = msgspec.convert({**cell_meta["nbdist"], "code": code}, Run)
        execute: Callable[..., Awaitable[object]] = super().do_execute
        await self.rank.run(run, lambda: execute(code, False, run.number > 0, None, True))
        # The outcome has gone by the side channel.
        return {"status": "ok", "execution_count": run.number}


class _App(IPKernelApp):
    """Its connection info goes to the agent, and never to a file."""

    def init_connection_file(self) -> None:
        self.ip = LOOPBACK
        self.curve_publickey, self.curve_secretkey = zmq.curve_keypair()
        self.session.key = b""  # no signatures: only a holder of the CURVE key can connect

    def write_connection_file(self, **kwargs: Any) -> None:
        pass

    def log_connection_info(self) -> None:
        pass

    def load_config_file(self, *args: Any, **kwargs: Any) -> None:
        """A rank is the same on every machine, whatever its user's IPython settings are."""

    def init_iopub(self, context: Any) -> None:
        context.sndhwm = 0  # at its default, a burst of output is silently dropped
        super().init_iopub(context)  # type: ignore[no-untyped-call]


def run(orders: RankOrders, channel: Channel) -> None:
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.display_page = True
    config.Kernel._execute_sleep = 0.0
    os.environ["IPYTHONDIR"] = str(private_folder("ipython"))
    app = _App.instance(
        config=config,
        kernel_class=RankKernel,
        outstream_class=f"{Stream.__module__}.Stream",
        capture_fd_output=False,
        log_level=logging.ERROR,
    )
    # No front end's debugger can attach to a rank, and debugpy's hook would mute breakpoint().
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    app.initialize([])  # type: ignore[no-untyped-call]
    del sys.modules["debugpy"]
    assert isinstance(sys.stderr, Stream)
    sys.stderr.witness = channel.note_stderr
    info = {**app.get_connection_info(), "key": ""}
    channel.send(Booted(json.dumps(info).encode()))
    app.kernel.rank = Rank(orders.start, channel, app.kernel.shell)
    app.start()  # type: ignore[no-untyped-call]
