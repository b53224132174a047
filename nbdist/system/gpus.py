"""NVIDIA cards as the driver reports them, through NVML: no torch and no CUDA context."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pynvml


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: tuple[int, int]
    memory_used: int
    memory_total: int
    percent: float | None


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: tuple[int, int]
    """The newest CUDA that it can run."""


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def gpus() -> list[Gpu]:
    """Empty where there is no NVIDIA driver."""
    with suppress(pynvml.NVMLError), _nvml():
        return [_read(index) for index in range(pynvml.nvmlDeviceGetCount())]
    return []


def driver() -> Driver | None:
    with suppress(pynvml.NVMLError), _nvml():
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        return Driver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10))
    return None


def _read(index: int) -> Gpu:
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    used, total, percent = 0, 0, None
    with suppress(pynvml.NVMLError):  # not every card and driver model reports these
        memory = pynvml.nvmlDeviceGetMemoryInfo(card)
        used, total = memory.used, memory.total
        percent = float(pynvml.nvmlDeviceGetUtilizationRates(card).gpu)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    name = "NVIDIA card"
    with suppress(UnicodeDecodeError):  # under WSL, driver 555 answers with garbage
        name = pynvml.nvmlDeviceGetName(card)
    return Gpu(index, name, (major, minor), used, total, percent)
