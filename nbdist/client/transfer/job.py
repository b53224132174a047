"""Starts a push, pull, put, get or mirror as a job, and gives the caller a pipe to each rank."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from nbdist.coordinator.jobs.model import FAILED_STATES, Job
from nbdist.coordinator.jobs.scheduler import transfer_error
from nbdist.coordinator.service import Service
from nbdist.coordinator.snapshots import CellResult
from nbdist.coordinator.state.ranks import Process, tell
from nbdist.coordinator.watch import Watch
from nbdist.errors import TransferError
from nbdist.flags import Selection
from nbdist.wire.messages.base import Bytes
from nbdist.wire.messages.jobs import PipeCredit, PipeData, PipeSpool, TransferJob
from nbdist.wire.transport.pipe import WINDOW, Pipe, PipeEnd
from nbdist.wire.transport.spool import Spool

_CLEAN_UP = 2.0


class JobPipes:
    def __init__(self, service: Service, job: Job) -> None:
        self._service, self._id = service, job.id
        self.processes = [part.process for part in job.parts.values()]
        self._ends: dict[int, PipeEnd] = {}
        number = job.id
        for rank, part in job.parts.items():
            post = partial(service.post, tell, [part.process])
            part.pipe = self._ends[rank] = PipeEnd(
                partial(post, PipeData(number)),
                lambda size, post=post: post(PipeCredit(number, size)),  # type: ignore[misc]
            )

    @property
    def each(self) -> Mapping[int, Pipe]:
        return self._ends

    def send(self, data: Bytes) -> None:
        spooled = [process for process, end in self._by_process() if not end.reserve(data)]
        others = [process for process in self.processes if process not in spooled]
        if spooled:
            self._service.post(tell, spooled, PipeData(self._id))
        if others:
            self._service.post(tell, others, PipeData(self._id), data)

    def open_spools(self) -> None:
        """Call it once the ranks have started. With no temporary folder, the link carries all."""
        for process, end in self._by_process():
            if process.machine.local:
                with suppress(OSError):
                    end.spool = Spool.create(WINDOW)
                    path = os.fsencode(end.spool.path)
                    self._service.post(tell, [process], PipeSpool(self._id, path))

    def close(self) -> None:
        for end in self._ends.values():
            end.close()

    def _by_process(self) -> Iterator[tuple[Process, PipeEnd]]:
        return zip(self.processes, self._ends.values(), strict=True)


@contextmanager
def transfer_job(
    service: Service, kind: TransferJob, ranks: Selection | None, each_machine: bool = False
) -> Iterator[JobPipes]:
    """Leaves only when every rank has finished, and raises TransferError if one has failed."""
    fleet = service.fleet
    snapshots: Watch[CellResult] = Watch()
    jobs: list[Job] = []
    pipes: JobPipes | None = None

    def start() -> JobPipes:
        jobs.append(fleet.submit(kind, ranks, each_machine, snapshots.publish))
        jobs[0].waiters = 1
        return JobPipes(service, jobs[0])

    def raise_first_failure(result: CellResult) -> None:
        for rank in result.ranks:
            if rank.state in FAILED_STATES:
                raise transfer_error(rank)

    try:
        pipes = service.call(start)
        result = snapshots.next()
        while not all(rank.started for rank in result.ranks):
            raise_first_failure(result)
            result = snapshots.next(result)
        if kind.name != "variables":  # whose values are written to no file
            pipes.open_spools()
        yield pipes
        while not result.done:
            raise_first_failure(result)
            result = snapshots.next(result)
        raise_first_failure(result)
    except BaseException as error:
        service.post(lambda: fleet.canceller.interrupt(jobs[0]) if jobs else None)
        # A short wait, so that the ranks' clean-up is done when the caller hears of the error.
        deadline = time.monotonic() + _CLEAN_UP
        while (seen := snapshots.value) and not seen.done and time.monotonic() < deadline:
            snapshots.newer(seen, deadline - time.monotonic())
        # The first pipe to fail may be that of a rank which only waited for the one at fault.
        if seen and isinstance(error, TransferError):
            if culprit := next((r for r in seen.ranks if r.state in ("failed", "lost")), None):
                raise transfer_error(culprit) from None
            if seen.verdict:
                raise TransferError(seen.verdict) from None
        raise
    finally:
        if pipes:
            pipes.close()
