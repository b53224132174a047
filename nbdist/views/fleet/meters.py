"""A machine's use of its processors, memory, cards and link: now, and over the last minutes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbdist.coordinator.snapshots import MachineStatus
from nbdist.coordinator.state.workers import HISTORY, STALE
from nbdist.transfer.stream import size_text
from nbdist.views.markup import escape
from nbdist.wire.messages.machines import Usage

FULL = 0.9
"""A link that carries this share of its speed is called full."""

_LEAST_SCALE = 1e6 / 8
"""Bytes a second. A link of unknown speed is drawn against its own peak, or else against this."""


class Gauge(NamedTuple):
    name: str
    value: float
    limit: float
    """0 if it is not known."""
    words: str
    full: bool = False


def as_text(machine: MachineStatus) -> str:
    meters = _meters(machine.usage) if machine.usage else ()
    return ", ".join(f"{meter.name} {meter.words}" for meter in meters)


def as_html(machine: MachineStatus) -> str:
    if machine.usage is None:
        return ""
    past: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for age, usage in machine.history or ((0.0, machine.usage),):
        for meter in _meters(usage):
            past[meter.name].append((age, meter.value))
    rows = "".join(
        f'<div class="{"nbd-full" * meter.full}"><small>{meter.name}</small> '
        f'<span class="nbd-meter" title="The last {HISTORY / 60:g} minutes">'
        f'<i style="clip-path:polygon({_outline(past[meter.name], meter.limit)})"></i></span> '
        f"<small>{escape(meter.words)}</small></div>"
        for meter in _meters(machine.usage)
    )
    return f'<div class="nbd-meters">{rows}</div>'


def _meters(usage: Usage) -> Iterator[Gauge]:
    def memory(name: str, used: int, total: int) -> Gauge:
        return Gauge(name, used, total, f"{size_text(used)} of {size_text(total)}")

    yield Gauge("CPU", usage.cpu_percent, 100, f"{usage.cpu_percent:.0f}%")
    yield memory("RAM", usage.memory_used, usage.memory_total)
    for gpu in usage.gpus:
        if gpu.percent is not None:
            yield Gauge(f"GPU {gpu.index}", gpu.percent, 100, f"{gpu.percent:.0f}%")
        yield memory(f"GPU {gpu.index} RAM", gpu.memory_used, gpu.memory_total)
    if link := usage.traffic:
        for name, rate in ("Link out", link.sent), ("Link in", link.received):
            full = 0 < FULL * link.speed <= rate
            words = f"{rate * 8 / 1e6:,.{0 if rate > 1.25e6 else 1}f} Mbit/s" + ", full" * full
            yield Gauge(name, rate, link.speed, words, full)


def _outline(readings: Sequence[tuple[float, float]], limit: float) -> str:
    """The corners of a step chart, in per cent. Time without readings is left empty."""
    limit = limit or max([_LEAST_SCALE, *(value for _, value in readings)])
    corners, before = ["0 100%"], HISTORY
    for age, value in readings:
        since = min(before, age + STALE)
        left, right = (f"{max(100 - 100 * each / HISTORY, 0):.1f}%" for each in (since, age))
        # A reading of nothing keeps a thin line, which tells it from no reading.
        top = f"{94 - 94 * min(value / limit, 1):.0f}%"
        if since < before or len(corners) == 1:
            corners += [f"{corners[-1].split()[0]} 100%", f"{left} 100%"]
        corners += [f"{left} {top}", f"{right} {top}"]
        before = age
    return ",".join([*corners, f"{corners[-1].split()[0]} 100%"])
