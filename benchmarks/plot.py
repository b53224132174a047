"""Draws the sweep of collectives."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure as Canvas

from benchmarks.figures import Figure


def draw(figures: Sequence[Figure], path: Path) -> None:
    lines = defaultdict(lambda: defaultdict(list))
    for figure in figures:
        engine, ranks, name, size = figure.work.split()
        lines[name][engine, ranks].append((int(size), figure.ratio))
    canvas = Canvas(figsize=(11, 3.6), layout="constrained")
    panels = canvas.subplots(1, len(lines), sharey=True)
    for axes, (name, curves) in zip(panels, lines.items(), strict=True):
        axes.axhline(1, color="0.6", linewidth=1)
        for (engine, ranks), points in curves.items():
            colour, marker = {"gloo": ("#0072B2", "o"), "zmq": ("#D55E00", "s")}[engine]
            style = "-" if ranks == "2" else "--"
            axes.plot(
                *zip(*points, strict=True),
                style,
                color=colour,
                marker=marker,
                label=f"{engine}, {ranks} ranks",
            )
        axes.set(title=name, xscale="log", yscale="log")
        axes.set_xticks([size for size, _ in points], ["1 KB", "64 KB", "4 MB", "256 MB"])
        axes.set_yticks([0.25, 0.5, 1, 2, 4, 8], ["0.25", "0.5", "1", "2", "4", "8"])
        axes.minorticks_off()
    panels[0].set_ylabel("time over bare Gloo's (lower is better)")
    canvas.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    canvas.savefig(path, dpi=100)
