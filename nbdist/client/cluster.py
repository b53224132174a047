"""`Cluster`, the public API. The magics are thin wrappers around it."""

import atexit
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex, TypedDict, overload
from weakref import WeakSet

from nbdist.client import versions
from nbdist.client.cells.handle import Cell, OnInput, OnUpdate
from nbdist.client.cells.starter import CellStarter
from nbdist.client.fleet import forwarding
from nbdist.client.fleet.diagnostics import Checkup, check_fleet, check_this_machine
from nbdist.client.fleet.report import check_and_report
from nbdist.client.fleet.startup import Inviter, OnStatus, follow, read_status, take_measurements
from nbdist.client.pool.executor import Pool
from nbdist.client.pool.repeats import RepeatCheck
from nbdist.client.pool.submitter import Submitter
from nbdist.client.pushing import Pushed
from nbdist.client.supply.install import install
from nbdist.client.supply.models import models_among, put_models
from nbdist.client.supply.variables import send_variables
from nbdist.client.transfer import mirror, transfers
from nbdist.client.transfer.job import transfer_job
from nbdist.client.transfer.putting import Puts
from nbdist.client.transfer.results import Mirrored, Transferred
from nbdist.client.transfer.transfers import Progress
from nbdist.client.transfer.watching import Watcher
from nbdist.coordinator.membership import Done
from nbdist.coordinator.net.forwarder import Forward
from nbdist.coordinator.service import Service
from nbdist.coordinator.settings import parse_settings
from nbdist.coordinator.snapshots import CellResult, Status
from nbdist.errors import UsageError
from nbdist.flags import read_rank, read_ranks, spell_ranks
from nbdist.wire.messages.jobs import CallJob, TransferJob

if TYPE_CHECKING:
    from typing_extensions import Unpack

Ranks = SupportsIndex | str | Iterable[SupportsIndex] | None
"""A rank, several, a SPEC such as "0,2-3" or a machine's name, or None for all."""
StrPath = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keywords of `Cluster.configure`."""

    workers: int | str | Sequence[str]
    port: int | None
    master_addr: str | None
    gpu_ids: str | Sequence[int] | None
    device: str | None
    backend: str
    wait: float | None
    grace: float
    code: str | None
    check: bool
    on_status: OnStatus | None
    keep: bool


class Cluster:
    """A fleet of ranks, started at once, and shut down at the end of a `with` block.

        with Cluster(2) as cluster:
            cluster.run("t = torch.tensor([rank + 1.0]); dist.all_reduce(t)")
            assert cluster.pull("t.item()") == [3.0, 3.0]

    The arguments are those of `configure`.
    """

    def __init__(self, num_processes: int | None = None, **options: "Unpack[Options]") -> None:
        self._open()
        try:
            self.configure(num_processes, **options)
        except BaseException:
            self._close(for_good=not self._service.attached)
            raise

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self._close(for_good=self._fleet.keep is None)

    @property
    def resumed(self) -> tuple[Cell, ...]:
        """A kept fleet's cells that were running when an earlier process let go of it."""
        return self._service.read(lambda: tuple(self._cells.resumed))

    @property
    def earlier(self) -> tuple[CellResult, ...]:
        """A kept fleet's latest cells that ended under an earlier process, the oldest first."""
        return self._service.read(lambda: tuple(self._fleet.adoption.ended.values()))

    @property
    def forwards(self) -> tuple[Forward, ...]:
        return forwarding.open_forwards(self._service)

    @property
    def world_size(self) -> int:
        return self._service.read(lambda: len(self._fleet.ranks))

    def configure(
        self,
        num_processes: int | None = None,
        *,
        workers: int | str | Sequence[str] = 0,
        port: int | None = None,
        master_addr: str | None = None,
        gpu_ids: str | Sequence[int] | None = None,
        device: str | None = None,
        backend: str = "auto",
        wait: float | None = None,
        grace: float = 600.0,
        code: str | None = None,
        check: bool = True,
        on_status: OnStatus | None = None,
        keep: bool = False,
    ) -> Status:
        """Make the fleet as described, as %dist_init does, and return when its group works.

        Each rank whose machine and device stay the same keeps its variables. With `keep`, the fleet
        outlives this process, and one that an earlier process kept is attached to.
        `on_status` follows the progress; without it, the line for workers goes to stderr.
        """
        settings = parse_settings(
            num_processes,
            workers,
            port,
            master_addr,
            gpu_ids,
            device,
            backend,
            wait,
            grace,
            code,
            check,
            keep,
        )
        start = partial(self._service.configure, settings)
        wait = settings.wait if settings.workers else None
        return follow(self._service, start, on_status or Inviter(), wait)

    def reset(self, *, on_status: OnStatus | None = None, ranks: Ranks = None) -> Status:
        """Fresh processes for these ranks, or for all, on the same machines."""
        fleet, chosen = self._fleet, read_ranks(ranks)

        def start(done: Done) -> None:
            self._service.call(lambda: fleet.membership.reset(fleet.ranks.select(chosen), done))

        return follow(self._service, start, on_status)

    def shutdown(self) -> None:
        """End the ranks, even those of a kept fleet. Workers go back to waiting for a notebook."""
        self._close(for_good=True)

    def detach(self) -> None:
        """Let go of a kept fleet, whose cells go on. So do a `with` block's end and an exit."""
        if self._fleet.keep is None:
            raise UsageError("Only a kept fleet can go on alone. Configure it with keep=True.")
        self._close(for_good=False)

    def status(self, *, measure: bool = False) -> Status:
        """With `measure`, first sample the machines' use and time the links, for up to a second."""
        if measure and not self._service.closed:
            take_measurements(self._service)
        return read_status(self._service)

    def submit(
        self,
        code: str,
        *,
        ranks: Ranks = None,
        each_machine: bool = False,
        timeout: float | None = None,
        trace: bool = False,
        number: int | None = None,
        setup: bool | str = False,
        elastic: bool = False,
    ) -> Cell:
        """Start a cell and return at once. `number` is what tracebacks and messages call it.

        With `setup`, a cell that succeeds runs again on each later rank. If that is a name, the
        cell replaces the earlier one of that name. With `elastic`, it goes on when a rank is lost,
        and each rank that starts meanwhile runs it too.
        """
        kind = self._cells.cell_job(code, number, trace, setup, elastic)
        with Cell(self._service)._interrupt_on_exception() as cell:
            self._cells.start(cell, kind, ranks, each_machine, timeout, setup)
            return cell

    def run(
        self,
        code: str,
        *,
        ranks: Ranks = None,
        each_machine: bool = False,
        timeout: float | None = None,
        trace: bool = False,
        number: int | None = None,
        check: bool = True,
        on_update: OnUpdate | None = None,
        on_input: OnInput | None = None,
        setup: bool | str = False,
        elastic: bool = False,
    ) -> CellResult:
        """`submit` a cell and wait for it. Unless `check` is false, a failure is a CellError."""
        kind = self._cells.cell_job(code, number, trace, setup, elastic)
        with Cell(self._service)._interrupt_on_exception() as cell:
            self._cells.start(cell, kind, ranks, each_machine, timeout, setup)
            return cell.wait(check=check, on_update=on_update, on_input=on_input)

    def executor(self, *, ranks: Ranks = None, retries: int = 2, pickle: bool = False) -> Pool:
        """A concurrent.futures.Executor that gives each task to the next free rank.

        The task of a lost rank is run again up to `retries` times. While the pool is open, joblib
        has the backend "nbdist".
        """
        if not isinstance(retries, int) or retries < 0:
            raise UsageError(f"--retries cannot be {retries!r}. Give 0 or more.")
        submitter = Submitter(self._service, self._watcher, read_ranks(ranks), retries, pickle)
        self._pools.add(submitter)
        pool = Pool(submitter, self._pushed, self._repeats)
        if find_spec("joblib"):
            import_module("nbdist.client.pool.joblib_backend").offer(pool)
        return pool

    def sync(self) -> None:
        """Return when every rank has finished its earlier cells and passed a barrier."""
        self._sync()

    def push(
        self,
        values: Mapping[str, object],
        *,
        ranks: Ranks = None,
        split: bool = False,
        progress: Progress | None = None,
        setup: bool = False,
    ) -> None:
        """Set variables on the ranks. With `split`, each gets its share along the first axis.

        With `setup`, each later rank gets them too, as they are now.
        """
        if setup and split:
            raise UsageError(
                "--setup cannot go with --split, since the shares change with the fleet. Push the "
                "whole value with --setup, and take each rank's share in a cell."
            )
        if setup and values:
            self._pushed.push_for_set_up(values, read_ranks(ranks), progress or _quiet)
        else:
            self._pushed.push(values, read_ranks(ranks), split, progress or _quiet)

    @overload
    def pull(
        self,
        expression: str,
        *,
        rank: SupportsIndex | str,
        pickle: bool = ...,
        progress: Progress | None = ...,
    ) -> Any: ...

    @overload
    def pull(
        self,
        expression: str,
        *,
        rank: None = ...,
        pickle: bool = ...,
        progress: Progress | None = ...,
    ) -> list[Any]: ...

    def pull(
        self,
        expression: str,
        *,
        rank: SupportsIndex | str | None = None,
        pickle: bool = False,
        progress: Progress | None = None,
    ) -> Any:
        """Each rank's value of an expression; or, with `rank`, that one's."""
        chosen = None if rank is None else [read_rank(rank)]
        with transfer_job(self._service, TransferJob("pull"), chosen) as pipes:
            if chosen and len(pipes.each) > 1:
                raise UsageError(f"{rank} has {spell_ranks(pipes.each)}. Give --rank one number.")
            values = transfers.pull(pipes, expression, pickle=pickle, progress=progress or _quiet)
        return values if rank is None else values[0]

    def put(
        self,
        *paths: StrPath,
        ranks: Ranks = None,
        to: str | None = None,
        progress: Progress | None = None,
        watch: bool = False,
    ) -> Transferred:
        """Copy files and folders to each machine's work folder, or to `to` as seen from it.

        With `watch`, later ranks get them too, and edits travel before each cell or task.
        A path such as hf://ORG/MODEL copies that model between the Hugging Face caches.
        """
        if urls := models_among(paths, bool(to or watch)):
            return put_models(self._service, urls, read_ranks(ranks), progress or _quiet)
        if watch:
            return self._watcher.put(paths, read_ranks(ranks), to, progress or _quiet)
        return self._puts.put(paths, read_ranks(ranks), to, progress or _quiet)

    def get(
        self,
        *paths: StrPath,
        rank: SupportsIndex | str = 0,
        to: StrPath | None = None,
        progress: Progress | None = None,
    ) -> Transferred:
        """Copy files and folders from the work folder of a rank's machine."""
        names = [os.fspath(path) for path in paths]
        with transfer_job(self._service, TransferJob("get"), [read_rank(rank)], True) as pipes:
            folder = None if to is None else Path(to)
            return transfers.get(pipes, names, to=folder, progress=progress or _quiet)

    def mirror(
        self,
        path: StrPath,
        *,
        rank: SupportsIndex | str | None = None,
        progress: Progress | None = None,
    ) -> Mirrored:
        """Give every machine the union of their copies of a folder, and delete nothing.

        Files that differ are left as they are, unless `rank` says whose copy wins.
        """
        return mirror.run(self._service, path, rank, progress or _quiet)

    def install(self, *names: str, on_update: OnUpdate | None = None) -> CellResult:
        """Install packages on the workers at this machine's versions, now and on each later one.

        With no name, match those that ranks have imported at another version. torch is never
        replaced. The result has the installer's output, and a failure is a CellError.
        """
        return install(self._service, self._cells, names, on_update)

    def env(self, *names: str) -> None:
        """Give the ranks these environment variables of this process, now and when they start."""
        send_variables(self._service, names)

    def forward(
        self, port: int, *, rank: SupportsIndex | str | None = None, to: int | None = None
    ) -> Forward:
        """Open a port of a rank's machine, by default the first worker, on this one's loopback.

        `to` is the port here: by default the same, and with 0 any free one.
        """
        return forwarding.start(self._service, port, rank, to)

    def stop_forwarding(
        self,
        port: int | None = None,
        *,
        rank: SupportsIndex | str | None = None,
        to: int | None = None,
    ) -> tuple[Forward, ...]:
        """Close the forwards that fit what is given, with their connections, and return them."""
        return forwarding.stop(self._service, port, rank, to)

    def doctor(self, *, save: StrPath | None = None) -> Checkup:
        """Check each machine, and who can reach whom. It changes nothing.

        With `save`, also write the findings and every machine's log to that file.
        """
        if self._service.closed:
            return check_and_report(check_this_machine, save, None)
        listen = self._service.call(lambda: self._fleet.membership.settings.listen)

        def check() -> Checkup:
            found = check_fleet(lambda code, r: self.pull(code, rank=r), self.status(), listen)
            imported = self._service.read(lambda: versions.imported_by(self._fleet.ranks))
            return replace(found, fleet=(*found.fleet, *versions.findings(imported)))

        return check_and_report(check, save, self._service)

    def timeline(self, *, clear: bool = False) -> tuple[CellResult, ...]:
        """The last cells, with their calls and without their output. `clear` forgets them."""
        return self._service.read(partial(self._cells.history.read, clear))

    def _open(self) -> None:
        self._service = Service()
        self._fleet = self._service.fleet
        self._watcher = Watcher(self._service)
        self._puts = Puts(self._service)
        self._cells = CellStarter(self._service, self._watcher, self._puts)
        self._pushed, self._repeats = Pushed(self._service), RepeatCheck()
        self._pools = WeakSet[Submitter]()
        self._owner = os.getpid()
        atexit.register(self._close, for_good=False)

    def _close(self, *, for_good: bool) -> None:
        if os.getpid() == self._owner:
            atexit.unregister(self._close)
            self._service.close(for_good=for_good)
            for pool in list(self._pools):
                pool.fleet_ended()

    def _sync(self, on_update: OnUpdate | None = None) -> None:
        with Cell(self._service)._interrupt_on_exception() as cell:
            self._cells.start(cell, CallJob("barrier"), None, False, None)
            cell.wait(on_update=on_update)


def _quiet(done: int, total: int) -> None:
    pass
