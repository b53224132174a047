"""Cells and transfers through a real kernel, against ipyparallel."""

import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from benchmarks.figures import Figure, in_turns
from tests.fleet.notebook import Notebook
from tests.fleet.ports import free_port

PEER = "ipyparallel"
SUM = "t = torch.tensor([rank + 1.]); dist.all_reduce(t); assert t.item() == 3"
DATA = "import numpy as np; data = np.random.default_rng(0).random(1 << 25)"


def _touch_memory() -> None:
    """A virtual machine's host takes back free memory. Its return can cost ten times a copy."""
    np.ones(3 << 30, np.uint8)


class Side:
    magic: str
    push: str
    pull: str
    stop: str

    def __init__(self, folder: str) -> None:
        self.notebook = Notebook(folder, env={"IPYTHONDIR": folder}, load=False)

    def start_cells(self) -> list[str]:
        raise NotImplementedError

    def start(self) -> float:
        return sum(map(self.time, self.start_cells()))

    def close(self) -> None:
        with self.notebook:
            self.notebook.run(self.stop)

    def time(self, code: str) -> float:
        start = time.perf_counter()
        execution = self.notebook.start(code)
        self.notebook.pump(lambda: execution.idle, lambda: execution.text)
        seconds = time.perf_counter() - start
        assert execution.finish().ok, execution.text
        self.last = execution
        return seconds

    def first_line(self) -> float:
        """From the print to the front end. In nbdist's panel, text travels in display updates."""
        code = "import time; time.sleep(0.1); print('at', time.time(), 'sharp'); time.sleep(0.5)"
        execution = self.notebook.start(f"{self.magic}\n{code}")
        printed = float(execution.wait_for(r"at ([\d.]+) sharp")[1])
        late = time.time() - printed
        execution.finish()
        return late

    def flood(self) -> float:
        seconds = self.time(f"{self.magic}\nfor i in range(200_000): print(i)")
        assert re.search(r"^199999$", self.last.text, re.MULTILINE)
        return seconds

    def pushed(self) -> float:
        _touch_memory()
        seconds = self.time(self.push)
        self.time(f"{self.magic}\nassert data.shape == (1 << 25,) and 0.49 < data.mean() < 0.51")
        return seconds

    def pulled(self) -> float:
        _touch_memory()
        seconds = self.time(self.pull)
        self.time("assert len(back) == 2 and all((each == data).all() for each in back); del back")
        return seconds


class Ours(Side):
    magic, stop = "%%distributed", "%dist_shutdown"
    push, pull = "%dist_push data", "back = %dist_pull data"

    def start_cells(self) -> list[str]:
        return ["%load_ext nbdist", "%dist_init -n 2", f"%%distributed\n{SUM}"]


class Theirs(Side):
    magic, stop = "%%px", "cluster.stop_cluster_sync()"
    push, pull = "view.push({'data': data})", "back = view.pull('data')"

    def start_cells(self) -> list[str]:
        return [
            "import ipyparallel as ipp\ncluster = ipp.Cluster(n=2, log_level=40)\n"
            "view = cluster.start_and_connect_sync(activate=True)[:]; view.block = True\n"
            "view.scatter('rank', [0, 1], flatten=True)",
            "%%px\nimport torch, torch.distributed as dist\ntorch.set_num_threads(1)\n"
            f"address = 'tcp://127.0.0.1:{free_port()}'\n"
            "dist.init_process_group('gloo', address, rank=rank, world_size=2)\n" + SUM,
        ]


def measure(turns: int) -> Iterator[Figure]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def cold_start(kind: type[Side]) -> float:
            side = kind(folder)
            try:
                return side.start()
            finally:
                side.close()

        starts = in_turns(
            lambda: cold_start(Ours), lambda: cold_start(Theirs), min(turns, 3), False
        )
        yield Figure("`%load_ext` to the first all_reduce", PEER, *starts, 0.6)

        sides = ours, theirs = Ours(folder), Theirs(folder)
        for side in sides:
            stack.callback(side.close)
            side.start()
            side.time(DATA)

        tails: dict[Side, list[float]] = {side: [] for side in sides}

        def empty(side: Side) -> float:
            times = [side.time(f"{side.magic}\npass") for _ in range(150)]
            tails[side].append(statistics.quantiles(times, n=100, method="inclusive")[98])
            return statistics.median(times)

        medians = in_turns(lambda: empty(ours), lambda: empty(theirs), turns)
        yield Figure("an empty cell, median", PEER, *medians, 0.65)
        yield Figure("an empty cell, p99", PEER, tails[ours][1:], tails[theirs][1:], 0.75)
        for work, method, target in (
            ("a printed line reaches the notebook", "first_line", 0.25),
            ("200,000 printed lines", "flood", 0.75),
            ("push of 256 MiB", "pushed", 0.5),
            ("pull of 256 MiB", "pulled", 0.6),
        ):
            yield Figure(work, PEER, *in_turns(*(getattr(s, method) for s in sides), turns), target)
