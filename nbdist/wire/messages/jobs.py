"""The messages that start a job on a rank, and that bring back its output and its outcome."""

from typing import ClassVar, Literal

from nbdist.wire.messages.base import Message, Record
from nbdist.wire.messages.group import (
    Build,
    Call,
    Fingerprint,
    FromMember,
    PeerAddress,
    Timing,
    ToMember,
)

TENSOR_MIME = "application/vnd.nbdist.tensor+json"
"""Beside a tensor's repr: {shape, dtype, device, cells, summary}. See rank/previews.py."""


Outcome = Literal["done", "failed", "stopped", "interrupted"]


class Failure(Record, frozen=True):
    """An exception on a rank."""

    name: str
    message: str
    traceback: tuple[str, ...]
    """As IPython drew it, with ANSI colours. Empty where the message says it all."""
    packages: tuple[str, ...] = ()
    """The packages that it came from, innermost first."""
    files: tuple[str, ...] = ()
    """Those that it did not find, as seen from the work folder if they belong in it."""


# From the coordinator to a rank.


class Listen(Message, frozen=True):
    """Where a rank's peer links and store listen. Sent again, the answer is a new Ready."""

    address: str
    ports: tuple[int, int] | None
    """The first and the last; None for any."""

    @property
    def span(self) -> range | None:
        return self.ports and range(self.ports[0], self.ports[1] + 1)


class RankInfo(Message, frozen=True):
    """A rank's place in the fleet."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    machine: int
    machines: int


class CellJob(Message, frozen=True):
    """The user's code."""

    code: str
    number: int
    trace: bool = False
    setup: bool = False
    """Whether it will run again on single ranks, and so may make no call on a group."""
    elastic: bool = False
    """Whether it goes on when a rank is lost, and is run by ranks that come later."""

    ordered: ClassVar[bool] = True
    """Whether it may change the rank's state, and so must not overtake a queued job."""
    uses_group: ClassVar[bool] = True
    """Whether it waits for the group to form."""


class TransferJob(Message, frozen=True):
    """Values or files, which travel through a pipe. It may run beside a cell."""

    name: Literal["push", "pull", "put", "get", "mirror", "stamps", "variables"]

    uses_group: ClassVar[bool] = False

    @property
    def ordered(self) -> bool:
        return self.name not in ("pull", "get")


class CallJob(Message, frozen=True):
    """One call of torch.distributed that nbdist makes itself. It shows no output."""

    name: Literal["barrier"]

    ordered: ClassVar[bool] = True
    uses_group: ClassVar[bool] = True


class InstallJob(Message, frozen=True):
    """Packages for the rank's Python, as pip reads them. It shows the installer's output."""

    requirements: tuple[str, ...]
    replay: bool = False
    """Whether the rank is new. It then fails if it has imported what the installer replaced."""

    name: ClassVar[str] = "%dist_install"
    ordered: ClassVar[bool] = True
    uses_group: ClassVar[bool] = False


class TaskJob(Message, frozen=True):
    """A pool's call of a function. Its outcome comes back through a pipe."""

    pool: int
    number: int
    pieces: tuple[tuple[bool, bytes], ...]
    """The call's bytes, in order. True marks the hash of a piece that the rank holds."""
    coming: tuple[tuple[bytes, int], ...]
    """The hash and the size of each piece that the pipe will bring first."""
    forget: tuple[bytes, ...]
    pickle: bool

    ordered: ClassVar[bool] = True
    uses_group: ClassVar[bool] = False


JobKind = CellJob | TransferJob | CallJob | TaskJob | InstallJob
PipedJob = TransferJob | TaskJob


class Run(Message, frozen=True):
    """Answer: Started, then Finished."""

    job: int
    kind: JobKind
    epoch: int | None
    """The job can use each group that has not been rebuilt after this epoch. None: no group."""
    concurrent: bool = False
    """Whether to run it on a thread, because the rank is busy with a cell."""
    ranks: frozenset[int] | None = None
    """The ranks that run it; None for all. One that joins an elastic cell is not yet among them."""


class Members(Message, frozen=True):
    """An elastic cell goes on with these ranks, in this epoch. With none, it cannot go on."""

    job: int
    epoch: int
    ranks: tuple[int, ...]


class OpenPools(Message, frozen=True):
    """The rank may forget what it holds for any other."""

    pools: frozenset[int]


class Interrupt(Message, frozen=True):
    job: int
    unless_failing: bool = False
    """Spare a job that has had an error from its group, and so may be cleaning up already."""
    signalled_at: float | None = None
    """From the agent to the rank: when, by `time.monotonic`, it sent the process a SIGINT too."""


class LastJob(Message, frozen=True):
    """From the agent to the rank: the notebook has gone, so leave the group when this job ends."""


class Exit(Message, frozen=True):
    """From the agent to an idle rank: clean up as Python does at its exit, and end."""


class Input(Message, frozen=True):
    """The answer to a Prompt. None is the end of input."""

    job: int
    text: str | None


class Question(Message, frozen=True):
    """A Jupyter request about code, with its content as JSON. Answer: Reply."""

    id: int
    kind: Literal["complete_request", "inspect_request"]
    content: bytes


# From a rank to the coordinator.


class Ready(Message, frozen=True):
    listen: Listen
    build: Build
    peer_address: PeerAddress
    pid: int
    device: str
    device_name: str
    warning: str = ""
    string_hash: int = 0
    """Its hash of a fixed string. Ranks in which that differs order sets differently."""


class Started(Message, frozen=True):
    job: int
    time: float


class AwaitMembers(Message, frozen=True):
    """The rank cannot go on with an elastic cell in this epoch. Answer: Members."""

    job: int
    epoch: int


class CaughtUp(Message, frozen=True):
    """The rank has the state and the position that an elastic cell's members had in this epoch."""

    job: int
    epoch: int


class Printed(Message, frozen=True):
    name: Literal["stdout", "stderr"]
    text: str


class Displayed(Message, frozen=True):
    """A Jupyter output message, with its content as JSON."""

    kind: Literal["display_data", "update_display_data", "execute_result", "clear_output"]
    content: bytes


class Prompt(Message, frozen=True):
    """A rank waits for a line of input."""

    job: int
    text: str
    password: bool


class Reply(Message, frozen=True):
    id: int
    content: bytes


class Finished(Message, frozen=True):
    """Comes after all of the job's output."""

    job: int
    time: float
    outcome: Outcome
    failure: Failure | None = None
    groups: frozenset[str] = frozenset()
    """The groups that the job used."""
    left_threads: bool = False
    """Whether it has left threads or tasks running, which may use any group."""
    fingerprints: tuple[Fingerprint, ...] = ()
    """Of the DDP models that the job used or changed."""
    device_fault: str = ""
    """Why the rank's device can run nothing more, until the rank is restarted."""
    calls: tuple[Call, ...] = ()
    calls_dropped: int = 0
    names: tuple[str, ...] | None = None
    """The rank's variables, if they have changed."""
    started: float | None = None
    """Stands in for the Started of a cell that was over in a moment."""
    timing: Timing = Timing()
    packages: dict[str, str] | None = None
    """The versions of the packages that the rank has imported, if there are more of those."""


class Replayed(Message, frozen=True):
    """From the agent: all that the rank said before this session has now been said again."""


class PipeSpool(Message, frozen=True):
    """To a rank on the notebook's machine: the file through which its pipe's large chunks pass."""

    job: int
    path: bytes


# Both ways.


class PipeData(Message, frozen=True):
    """Beside it travel the next bytes of a transfer's pipe."""

    job: int


class PipeCredit(Message, frozen=True):
    """The pipe's reader has made this much room."""

    job: int
    size: int


class Comm(Message, frozen=True):
    """A Jupyter comm message, which is how a rank's widgets talk. Both dicts are JSON."""

    kind: Literal["comm_open", "comm_msg", "comm_close"]
    content: bytes
    metadata: bytes = b"{}"
    buffers: tuple[bytes, ...] = ()


ToRank = (
    Listen
    | RankInfo
    | Run
    | Members
    | OpenPools
    | Interrupt
    | LastJob
    | Exit
    | Input
    | Question
    | PipeSpool
    | PipeData
    | PipeCredit
    | Comm
    | ToMember
)
FromRank = (
    Ready
    | Started
    | AwaitMembers
    | CaughtUp
    | Printed
    | Displayed
    | Prompt
    | Reply
    | Finished
    | Replayed
    | PipeData
    | PipeCredit
    | Comm
    | FromMember
)
