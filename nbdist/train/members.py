"""Brings the ranks of a cell to one state, at first and after each change of members."""

import platform
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from nbdist.errors import UsageError
from nbdist.flags import spell_ranks
from nbdist.group.errors import GroupError
from nbdist.train import fleet
from nbdist.train.checkpoints.folder import PROCESS
from nbdist.train.checkpoints.saver import FURTHER_ON, Saver
from nbdist.train.data.compare import DataCheck, advice_for
from nbdist.train.data.shares import check_room
from nbdist.train.history import History
from nbdist.train.mark import Mark, Position
from nbdist.train.meetings import Meetings
from nbdist.train.peers import Peers
from nbdist.train.planning.meter import Meter
from nbdist.train.planning.plan import Mode, Plan, RankPlan, Sync
from nbdist.train.planning.planner import Planner, RankSpec
from nbdist.train.state import RunState, Trained, first_difference, owner_of
from nbdist.train.sync.syncer import Syncer

_SAME = "Give prepare the same models, optimizers and options on each."
INTRODUCING = "in prepare or map_batches"
_POLL = 0.05


class LoopProgress(NamedTuple):
    started: bool
    """Whether the rank has trained since `prepare`, and so has an optimizer's state of its own."""
    in_epoch: int | None
    """The epoch whose pass it is in."""


class FellBehind(Exception):
    """This rank is in the code of an epoch that the others have finished."""


class Absence(NamedTuple):
    ranks: tuple[RankPlan, ...]
    until: int
    """The run's count of batches at which those ranks are measured again."""


class _Introduction(NamedTuple):
    description: dict[str, str]
    spec: RankSpec
    process: str
    compared: bool


class _Report(NamedTuple):
    position: Position
    run: str
    trained: dict[str, Trained]
    restored: bool
    mode: Mode
    first_epoch: int
    progress: LoopProgress
    plan: Plan | None


class Participant:
    """One rank's place in a cell. Under --elastic it holds a fault until the ranks can regroup."""

    def __init__(self) -> None:
        self.cell = fleet.current()
        self.fault: GroupError | None = None
        self._epoch = self.cell.epoch

    @property
    def changed(self) -> bool:
        return bool(self.fault or self.cell.changed or self.cell.epoch != self._epoch)

    @contextmanager
    def surviving(self) -> Iterator[None]:
        try:
            yield
        except GroupError as error:
            if not self.cell.elastic:
                raise
            self.fault = error.with_traceback(None)

    def regroup(self) -> bool:
        """Wait for a working group, unless other code has. Returns whether the group is new."""
        changed, cell = self.changed, self.cell
        if (cell.changed or (self.fault and cell.epoch == self._epoch)) and not cell.regroup():
            raise self.fault or GroupError("The cell has failed on another rank.")
        self.fault, self._epoch = None, cell.epoch
        if changed:
            fleet.notes(cell).present = ()
        return changed


class Members(Participant):
    """The ranks of one run."""

    syncer: Syncer

    def __init__(
        self,
        state: RunState,
        data: DataCheck,
        meter: Meter,
        sync: Sync,
        saver: Saver | None,
        history: History,
    ) -> None:
        self._state, self._data, self._meter, self._history = state, data, meter, history
        self._sync, self._saver = sync, saver
        self._mode: Mode = "exact" if sync == "auto" else sync
        self.prefetched = self.first_epoch = 0
        """The batches that this rank loads ahead, and the epochs begun before this cell."""
        self.leads = self.writes = False
        self.enter_cell()
        self._reads = not self.cell.late

    def enter_cell(self) -> None:
        super().__init__()
        self.trained_in_cell = self._compared = False
        self.absence: Absence | None = None
        self.whole: Syncer | None = None
        """The syncer of all the cell's ranks, while some are left out."""

    def meet(self, mark: Mark, progress: LoopProgress) -> Mark:
        """Form the cell's group, and return the mark of its most advanced rank, which is loaded."""
        regrouped, before = False, None
        if hasattr(self, "syncer"):
            self._mode, before = self.syncer.planner.mode, self.syncer.peers.ranks
        while True:
            regrouped |= self.regroup()
            if regrouped:
                self.absence = self.whole = None
            with self.surviving():
                peers = Peers(self.cell)
                specs, processes = self._introduce(peers)
                restored = self._restore(processes)
                mark = restored or mark
                if not self._has_room(peers, specs, regrouped):
                    continue
                if (agreed := self._agree(peers, specs, mark, progress, bool(restored))) is None:
                    continue
                if regrouped and self.leads and peers.ranks != before:
                    ranks = spell_ranks(peers.ranks)
                    print(f"Going on after step {agreed.position.steps}, on {ranks}.")
                elif restored and self._saver and agreed is mark:
                    print(self._saver.describe_resume(mark, self.cell.machine))
                return agreed

    def leave_out(self) -> bool:
        """Go on without the ranks of `absence`. Returns False on those ranks."""
        assert self.absence is not None
        self.whole, away = self.syncer, {each.rank for each in self.absence.ranks}
        if self.cell.rank in away:
            self._meter.forget_timings()
            return False
        ranks = self.whole.peers.ranks
        planner = self.whole.planner.among([i for i, rank in enumerate(ranks) if rank not in away])
        planner.left_out = self.absence.ranks
        self._start(Peers(self.cell, tuple(spec.rank for spec in planner.specs)), planner, 0)
        return True

    def call_back(self, leaving: bool = False) -> bool:
        """Bring the left-out ranks and the others together. Returns whether the loop is left."""
        assert self.whole is not None
        return any(self.whole.peers.gather(leaving, "calling back the ranks that were left out"))

    def _start(self, peers: Peers, planner: Planner, leader: int) -> None:
        notes = fleet.notes(self.cell)
        notes.maps, notes.present = 0, peers.ranks if self.whole else ()
        self.leads = peers.index == leader
        self.writes = peers.index == [s.machine for s in planner.specs].index(self.cell.machine)
        meetings = Meetings(peers, self._state, self._history)
        self.syncer = Syncer(meetings, planner, self._meter, self._state)

    def _introduce(self, peers: Peers) -> tuple[list[RankSpec], list[str]]:
        """Check that the ranks have the same models, options and data."""
        cell, state, meter = self.cell, self._state, self._meter
        description = self._data.describe() | state.describe() | self._data.settings()
        description |= {
            f"the dtype of {name}": str(p.dtype) for name, p in state.parameters.items()
        }
        description |= {
            "sync": repr(self._sync),
            "checkpoint": "given" if self._saver else "not given",
            "keep": str(state.kept.names),
        }
        memory = meter.free_memory, meter.cap, meter.max_rows
        spec = RankSpec(
            cell.rank,
            cell.machine,
            str(state.device),
            build_of(state.device),
            *memory,
            self.prefetched,
        )
        mine = _Introduction(description, spec, PROCESS, self._compared)
        everyones = peers.gather(mine, INTRODUCING)
        while not all(isinstance(each, _Introduction) for each in everyones):
            everyones = peers.gather(mine, INTRODUCING)  # They come when their map_batches ends.
        check_same(peers, [each.description for each in everyones])
        specs = [each.spec for each in everyones]
        if peers.size > 1 and not all(each.compared for each in everyones):
            self._data.compare(peers, len({spec.build for spec in specs}) == 1)
        self._compared = True
        return specs, [each.process for each in everyones]

    def _restore(self, processes: Sequence[str]) -> Mark | None:
        reads, self._reads = self._reads, False
        if self._saver is None:
            return None
        self._saver.folder.hold(processes)
        return self._saver.restore(self.cell, self._history) if reads else None

    def _has_room(self, peers: Peers, specs: Sequence[RankSpec], regrouped: bool) -> bool:
        """If ranks have been lost and the batch no longer fits, wait for the members to change."""
        limits, rows = [spec.max_rows for spec in specs], self._data.batch_size or 0
        if min(limits) < self._least:
            raise UsageError("BatchNorm needs two rows on each rank. Give a max_rows of 2 or more.")
        if not regrouped or sum(limits) >= rows:
            check_room(limits, rows)
            return True
        if peers.index == 0:
            print(
                f"Waiting for a machine to return or join. A batch has {rows} rows, and max_rows "
                f"allows {sum(limits):.0f} on {spell_ranks(peers.ranks)}.",
                flush=True,
            )
        while not self.cell.changed:
            time.sleep(_POLL)
        return False

    def _agree(
        self,
        peers: Peers,
        specs: Sequence[RankSpec],
        mark: Mark,
        progress: LoopProgress,
        restored: bool,
    ) -> Mark | None:
        """Take the most advanced rank's mark, or return None if some rank must start again."""
        state = self._state
        mine = _Report(
            mark.position,
            mark.run,
            state.trained(),
            restored,
            self._mode,
            self.first_epoch,
            progress,
            self.syncer.planner.plan if self.whole else None,
        )
        reports = peers.gather(mine, "in prepare")
        advance = [(r.position, sum(each.steps for each in r.trained.values())) for r in reports]
        leader = reports[source := advance.index(max(advance))]
        at = leader.position.epoch + leader.position.done
        behind = [r.progress.in_epoch is not None and r.progress.in_epoch < at for r in reports]
        if behind[peers.index]:
            raise FellBehind
        if any(behind):
            return None
        trained = _keep_trained_modules(peers, state, reports, source)
        if peers.size > 1:
            own_moments = leader.mode == "local" and all(r.progress.started for r in reports)
            content = peers.share(mark.dump(state, self._history, not own_moments), source)
            if peers.index != source:
                mark = Mark.load(content, state, self._history)
        state.set_trained(trained)
        self.first_epoch = max(report.first_epoch for report in reports)
        if self._saver and self.cell.late and not progress.started:
            self._saver.folder.set_aside_beyond(mark.position.batches)
        # Code for a large batch may not expect a single row, as `out.squeeze()` does not.
        large = (self._data.batch_size or 0) >= 8 * len(specs)
        least = 2 if large and all(spec.max_rows >= 2 for spec in specs) else self._least
        planner = Planner(specs, self._sync, leader.mode, least)
        if self.whole:
            planner, self.whole = self.whole.planner.among(range(peers.size)), None
            planner.mode, planner.plan = leader.mode, leader.plan
        self._start(peers, planner, source)
        return mark

    @property
    def _least(self) -> int:
        modules = (module for model in self._state.models for module in model.modules())
        return 1 + any(hasattr(module, "running_mean") for module in modules)


def build_of(device: torch.device) -> str:
    cpu = platform.machine(), torch.backends.cpu.get_cpu_capability()
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return " ".join([torch.__version__, platform.system(), *cpu, card])


def check_same(peers: Peers, descriptions: Sequence[Mapping[str, str]]) -> None:
    for rank, description in zip(peers.ranks, descriptions, strict=True):
        if description != descriptions[0]:
            name, first, other = first_difference(descriptions[0], description)
            raise UsageError(
                f"The ranks differ: {name} is {first} on rank {peers.ranks[0]}, and {other} on "
                f"rank {rank}. {advice_for(name) or _SAME}"
            )


def _keep_trained_modules(
    peers: Peers, state: RunState, reports: Sequence[_Report], source: int
) -> dict[str, Trained]:
    """Give all ranks each module that another run has trained further than the source's."""
    leader, owners = reports[source], {}
    for module, trained in leader.trained.items():
        theirs = [report.trained.get(module, trained) for report in reports]
        steps = [each.steps * (each.run != leader.run) for each in theirs]
        owners[module] = steps.index(max(steps)) if max(steps) > trained.steps else source
    if (others := set(owners.values()) - {source}) and leader.restored:
        raise UsageError(FURTHER_ON)
    for other in sorted(others):
        tensors = {n: t for n, t in state.tensors().items() if owners.get(owner_of(n)) == other}
        state.load_tensors(peers.share(tensors, other))
    return state.trained() | {module: reports[o].trained[module] for module, o in owners.items()}
