"""What the coordinator and an agent tell each other about the machine and its processes."""

from nbdist.wire.message import Message, Record


class GpuUsage(Record, frozen=True):
    index: int
    name: str
    percent: float | None
    memory_used: int
    memory_total: int


class Usage(Message, frozen=True):
    cpu_percent: float
    memory_used: int
    memory_total: int
    gpus: tuple[GpuUsage, ...]
