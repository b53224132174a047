"""Runs the jobs that reach a rank, and routes what comes by the side channel."""

import logging
import os
import re
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch.distributed as dist
from msgspec.structs import replace

from nbdist.errors import TransferError
from nbdist.group.build import probe
from nbdist.group.member import Member
from nbdist.group.runtime.recording import CallLog
from nbdist.rank import device_health, previews, spawning
from nbdist.rank.beside import BESIDE_A_CELL
from nbdist.rank.channel import AgentChannel
from nbdist.rank.current import Restart, RunningCell
from nbdist.rank.environment import apply_rank_info, select_device
from nbdist.rank.exiting import CleanExit
from nbdist.rank.imported import ImportedPackages
from nbdist.rank.installing import run_install
from nbdist.rank.interrupts import Interrupts
from nbdist.rank.not_found import files_not_found
from nbdist.rank.reloading import Reloader
from nbdist.rank.shell import INTERRUPTS, RankShell
from nbdist.rank.tasks import TaskRunner, draw_traceback
from nbdist.rank.transfers import TRANSFERS, Transfer
from nbdist.system import precise_time
from nbdist.wire.messages import jobs as j
from nbdist.wire.messages.base import Bytes
from nbdist.wire.messages.group import Fingerprint
from nbdist.wire.messages.machines import Start
from nbdist.wire.transport.pipe import WINDOW, PipeEnd
from nbdist.wire.transport.spool import Spool

log = logging.getLogger(__name__)

_POST_MORTEM = re.compile(r"\s*%?(debug|tb)\b|.*\b(pdb\.(pm|post_mortem)|sys\.last_)", re.DOTALL)
"""A cell that may look at the last failure's frames, which are otherwise freed before it runs."""


class Rank:
    def __init__(self, start: Start, channel: AgentChannel, shell: RankShell) -> None:
        self.interrupts = Interrupts(shell.cell_of)
        self._channel, self._shell = channel, shell
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._workdir = Path.cwd()
        self._device, self._device_name, self._warning = select_device(start.device)
        self._device_fault = ""
        self._build = probe()
        listen = start.listen
        self._member = Member(
            listen=listen.address, ports=listen.span, send=channel.send, cell_of=shell.cell_of
        )
        self._reloader = Reloader(self._workdir)
        self._info: j.RankInfo | None = None
        self._info_applied: j.RankInfo | None = None
        self._members: j.Members | None = None
        self._pipes: dict[int, PipeEnd] = {}
        self._tasks = TaskRunner()
        self._names: set[str] = set()
        self._packages, self._local = ImportedPackages(), start.local
        self._last_job = False
        shell.explain = self._member.explain
        previews.install(shell)
        spawning.install()
        self._exit = CleanExit()
        self._say_ready(listen)
        channel.deliver_to(self._handle)

    async def run(
        self, run: j.Run, execute: Callable[[j.CellJob], Awaitable[object]]
    ) -> j.Finished:
        """On the main thread. However it goes, it returns with the job's output flushed."""
        shell, kind = self._shell, run.kind
        shell.in_cell = isinstance(kind, j.CellJob)
        if isinstance(kind, j.PipedJob):
            self._open_pipe(run.job)
        error: BaseException | None = None
        try:
            try:
                self.interrupts.arm(run.job)
                self._channel.send(j.Started(run.job, precise_time()))
                self._prepare(run)
                match kind:
                    case j.CellJob():
                        error = await self._run_cell(run, kind, execute)
                    case j.TransferJob():
                        self._transfer(run.job, TRANSFERS[kind.name])
                    case j.TaskJob():
                        self._run_task(run, kind)
                    case j.InstallJob():
                        run_install(kind, self._packages, self._place().rank, self._local)
                    case j.CallJob():
                        getattr(dist, kind.name)()
                if error is None:
                    self._member.raise_unseen_errors(run.ranks)
                    if not self._device_fault:  # otherwise no cell could save what is on the CPU
                        device_health.wait_for_kernels(self._device)
            finally:
                self.interrupts.job = None
        except BaseException as raised:
            self.interrupts.job = None
            error = raised
        if pipe := self._pipes.pop(run.job, None):
            pipe.close()
        self._mend_streams()
        finished = self._outcome(run, error)
        if self._last_job:  # no coordinator is left to free the peers that wait for this rank
            self._member.close()
        shell.print_pending_traceback()
        shell.in_cell, shell.shown_error = False, None
        for stream in self._streams.values():
            stream.flush()
        self._channel.mark_end_of_output()
        return finished

    def _prepare(self, run: j.Run) -> None:
        cell = run.kind if isinstance(run.kind, j.CellJob) else j.CellJob("", 0)
        task = isinstance(run.kind, j.TaskJob)
        self._member.begin(
            run.epoch, cell.trace, "task" if task else "set-up" if cell.setup else None
        )
        self._place()

    def _place(self) -> j.RankInfo:
        info = self._info
        assert info is not None
        if info != self._info_applied:
            apply_rank_info(info, self._device, self._shell.user_ns)
            self._info_applied = info
        return info

    async def _run_cell(
        self, run: j.Run, kind: j.CellJob, execute: Callable[[j.CellJob], Awaitable[object]]
    ) -> BaseException | None:
        cell = self._new_cell(run)
        error: BaseException | None
        while True:
            try:
                cell.begin()
                self._prepare_cell(kind)
                await execute(kind)
                self.interrupts.in_ipython = False
                error = self._shell.cell_error()
            except BaseException as raised:
                error = raised
            cell.end(error)
            if isinstance(error, Restart) or cell.stop_explained:
                self._shell.drop_traceback()
            if not isinstance(error, Restart):
                return error

    def _run_task(self, run: j.Run, task: j.TaskJob) -> None:
        """To `nbdist.train`, a task is a cell that one rank runs."""
        cell = self._new_cell(replace(run, ranks=frozenset([self._place().rank])))
        try:
            cell.begin()
            self._shell.forget_failure()
            self._reload()
            self._tasks.run(task, self._pipes[run.job], self._shell.user_ns)
        finally:
            cell.end(sys.exc_info()[1])

    def _new_cell(self, run: j.Run) -> RunningCell:
        hooks = self._place, lambda: self._members, self._channel.send
        return RunningCell(run, self._member, self._device, self.interrupts, *hooks)

    def _reload(self) -> None:
        for line in self._reloader.refresh():
            print(line, file=sys.stderr)

    def _prepare_cell(self, cell: j.CellJob) -> None:
        if not _POST_MORTEM.match(cell.code):
            self._shell.forget_failure()
        self._shell.last_execution_result = None
        self._shell.execution_count = cell.number or self._shell.execution_count
        self._reload()
        self.interrupts.in_ipython = True

    def _mend_streams(self) -> None:
        """ipykernel never ends a request if a cell has left it a stream that cannot be flushed."""
        for name, original in self._streams.items():
            stream = getattr(sys, name)
            try:
                if stream is not original:
                    stream.flush()
            except Exception:
                setattr(sys, name, original)
                print(f"sys.{name} was left closed, and is back as it was.", file=original)

    def _outcome(self, run: j.Run, error: BaseException | None) -> j.Finished:
        call_log = self._member.end()
        if error is not None:
            self._device_fault = self._device_fault or device_health.lasting_fault(self._device)
        fingerprints: tuple[Fingerprint, ...] = ()
        if isinstance(run.kind, j.CellJob):
            fingerprints = self._fingerprints(call_log, error is not None)
            # Otherwise each cell would make the next one slower.
            for namespace in (self._shell.user_ns, self._shell.user_ns_hidden):
                namespace.pop(f"_i{run.kind.number}", None)
        finished = partial(
            j.Finished,
            run.job,
            precise_time(),
            groups=call_log.groups,
            left_threads=call_log.left_threads,
            fingerprints=fingerprints,
            device_fault=self._device_fault,
            calls=call_log.calls,
            calls_dropped=call_log.dropped,
            timing=call_log.timing,
            names=self._new_names(),
            packages=self._packages.news(),
        )
        if error is None:
            return finished("done")
        explanation = self._member.explain(error)
        drawn = draw_traceback(error) if isinstance(run.kind, j.TaskJob) else None
        failure = replace(
            self._shell.failure(error),
            packages=self._packages.involved_in(error),
            files=files_not_found(error, self._workdir),
        )
        if drawn is not None and not isinstance(error, INTERRUPTS):
            return finished("failed", replace(failure, traceback=drawn))
        if isinstance(error, INTERRUPTS):
            return finished("interrupted", failure)
        if explanation is not None:
            return finished("stopped", j.Failure("GroupError", explanation, ()))
        return finished("failed", failure)

    def _fingerprints(self, call_log: CallLog, failed: bool) -> tuple[Fingerprint, ...]:
        try:
            return tuple(self._member.fingerprints(self._shell.user_ns, call_log, failed))
        except Exception as error:  # a user's module can do anything, and the cell must still end
            log.warning("A model's fingerprint could not be taken (%s).", type(error).__name__)
            return ()

    def _new_names(self) -> tuple[str, ...] | None:
        hidden = self._shell.user_ns_hidden
        names = {
            name
            for name in list(self._shell.user_ns)
            if isinstance(name, str) and name[:1] != "_" and name not in hidden
        }
        before, self._names = self._names, names
        return None if names == before else tuple(name for name in names if name.isidentifier())

    def _open_pipe(self, job: int) -> None:
        send = self._channel.send
        self._pipes[job] = PipeEnd(
            partial(send, j.PipeData(job)), lambda size: send(j.PipeCredit(job, size))
        )

    def _transfer(self, job: int, transfer: Transfer) -> None:
        transfer(self._pipes[job], self._shell.user_ns, self._workdir)

    def _transfer_concurrently(self, run: j.Run, kind: j.TransferJob) -> None:
        self._channel.send(j.Started(run.job, precise_time()))
        try:
            with self._member.concurrent_job():
                self._transfer(run.job, BESIDE_A_CELL[kind.name])
            finished = j.Finished(run.job, precise_time(), "done")
        except BaseException as error:
            explanation = self._member.explain(error)
            message = (explanation or str(error)).encode(errors="replace").decode()
            failure = j.Failure("GroupError" if explanation else type(error).__name__, message, ())
            finished = j.Finished(run.job, precise_time(), "failed", failure)
        self._pipes.pop(run.job).close()
        self._channel.send(finished)

    def _handle(self, message: j.ToRank, blob: Bytes) -> None:
        """On the side channel's thread."""
        match message:
            case j.PipeData() | j.PipeCredit() | j.Interrupt():
                pipe = self._pipes.get(message.job)
                if isinstance(message, j.Interrupt):
                    if message.job == self.interrupts.job:
                        self._member.interrupt()
                        if message.unless_failing:
                            self.interrupts.spares = lambda: self._member.failing
                    self.interrupts.interrupt(message.job, message.signalled_at)
                    if pipe is not None:
                        pipe.fail(TransferError("The notebook gave up the transfer."))
                elif pipe is not None and isinstance(message, j.PipeCredit):
                    pipe.credit(message.size)
                elif pipe is not None:
                    pipe.arrive(blob)
            case j.PipeSpool():
                with suppress(KeyError, OSError):  # the transfer has ended
                    self._pipes[message.job].spool = Spool.join(os.fsdecode(message.path), WINDOW)
            case j.Run(kind=j.TransferJob() as kind):
                self._open_pipe(message.job)
                transfer = partial(self._transfer_concurrently, message, kind)
                threading.Thread(target=transfer, name="nbdist-transfer", daemon=True).start()
            case j.LastJob():
                self._last_job = True
            case j.Exit():
                self._exit.run()
            case j.RankInfo():
                self._info = message
            case j.Members():
                self._members = message
            case j.OpenPools():
                self._tasks.keep_only(message.pools)
            case j.Listen():
                self._member.relisten(message.address, message.span)
                self._say_ready(message)
            case j.Run() | j.Input() | j.Question() | j.Comm():
                pass  # for the kernel, and sent before it was there
            case _:
                self._member.handle(message, blob)

    def _say_ready(self, listen: j.Listen) -> None:
        device = (str(self._device), self._device_name, self._warning)
        address, pid = self._member.peer_address, os.getpid()
        self._channel.send(j.Ready(listen, self._build, address, pid, *device, hash("nbdist")))
