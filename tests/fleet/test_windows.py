"""Windows workers: real Windows Python and torch wheels, under Wine."""

import sys

import pytest

from nbdist import CellError, FleetError
from tests.fleet import cases
from tests.fleet.machines import CODE, start_cluster, start_worker
from tests.fleet.waiting import until
from tests.lab import Network

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SPLIT_MODEL = "from tests.pipeline.stacks import check_pair\ncheck_pair()"


class TestTwoWorkersOnGloo:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls):
        with Network() as network:
            laptop = network.host("laptop")
            pcs = [network.windows_host(f"WINBOX-{n}", torch="2.7.1") for n in (1, 2)]
            folder = ("--workdir", "my wörk")
            yield laptop, pcs, [start_worker(pc, laptop, *folder) for pc in pcs]

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, lab):
        with start_cluster(lab[0], workers=2) as cluster:
            yield cluster

    def test_they_form_gloo_and_work_in_their_own_folders(self, cluster):
        """test_newest_torch.py drives two of them from a notebook's kernel."""
        assert cluster.status().engine == "gloo"
        where = "__import__('os').name, __import__('os').getcwd()[-7:], torch.__version__[:5]"
        assert cluster.pull(where) == [("nt", "my wörk", "2.7.1")] * 2

    @pytest.mark.parametrize(
        "case",
        [
            cases.main_job,
            cases.one_rank_raises,
            cases.one_rank_skips,
            cases.shapes_differ,
            cases.a_progress_bar_is_one_line,
            cases.native_output_is_shown,
            cases.prompts_reach_the_caller,
            cases.an_idle_rank_ends_as_a_kernel_does_and_its_children_are_asked,
        ],
    )
    def test_as_on_linux(self, cluster, case):
        case(cluster)

    def test_a_model_is_split_between_them(self, cluster):
        cluster.run(SPLIT_MODEL)

    @pytest.mark.parametrize("where", cases.BLOCKED)
    def test_an_interrupt_reaches_a_rank_wherever_it_is(self, cluster, where):
        cases.interrupt_reaches(cluster, where)

    def test_a_dead_rank_is_reported_and_replaced(self, cluster):
        cases.a_rank_dies(cluster, "os._exit(7)", "exit code 7")

    def test_nothing_outlives_a_worker_that_is_killed_or_stopped(self, lab, cluster):
        _, pcs, workers = lab
        cell = cluster.submit(
            "import subprocess, sys, time\n"
            "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(3600)'])\n"
            "print('in'); time.sleep(3600)"
        )
        until(cell, lambda result: all(rank.stdout for rank in result.ranks))
        workers[0].interrupt()
        workers[1].kill()
        with pytest.raises(CellError) as raised:
            cell.wait()
        assert "WINBOX-1 left: it was stopped" in str(raised.value)
        assert "WINBOX-2 left: its process was killed" in str(raised.value)
        assert workers[0].wait() == 0
        for pc in pcs:
            pc.wait_until_idle()


def test_a_linux_laptop_and_a_windows_build_with_no_gloo_need_no_flag():
    with Network() as network:
        laptop, pc = network.host("laptop"), network.windows_host("WINBOX", torch="2.8.0")
        start_worker(pc, laptop)
        with start_cluster(laptop, 1, workers=1) as cluster:
            status = cluster.status()
            assert status.engine == "zmq" and status.links[0].direct
            assert "drift" in " ".join(status.notes)
            linux, windows = cluster.pull("hash('cat')")
            assert (linux != windows) == ("set of strings" in " ".join(status.notes))
            assert linux == windows or sys.version_info < (3, 11)
            cases.main_job(cluster)
            cases.one_rank_raises(cluster)
            cases.one_rank_skips(cluster)
            cases.shapes_differ(cluster)
            cluster.run(SPLIT_MODEL)
            for where in ("collective", "backward"):
                cases.interrupt_reaches(cluster, where)
            with laptop.entered(), pytest.raises(FleetError, match="gloo"):
                cluster.configure(1, workers=1, backend="gloo", on_status=lambda _: None)


def test_a_notebook_on_windows_serves_its_own_rank_and_a_linux_worker():
    script = f"""
from glob import glob
from tempfile import gettempdir
from nbdist import Cluster, FleetError
with Cluster(1, workers=1, code="{CODE}") as cluster:
    cluster.run("t = torch.tensor(rank + 1); dist.all_reduce(t)")
    print("sums", cluster.pull("int(t)"))
    cluster.push({{"large": (large := bytes(range(251)) * 100_000)}})
    print("whole", cluster.pull("large") == [large, large], glob(gettempdir() + "/nbdist-*"))
    try:
        Cluster(workers=1)
    except FleetError as error:
        print(error)
with Cluster(workers=1) as cluster:
    print("again", cluster.pull("rank"))
"""
    with Network() as network:
        pc, box = network.windows_host("WINBOX", torch="2.7.1"), network.host("box")
        (pc.work / "main.py").write_text(script)
        start_worker(box, pc)
        notebook = pc.python(pc.path(pc.work / "main.py"))
        for said in "sums [3, 3]", "whole True []", "Port 12355 is taken", "again [0]":
            notebook.wait_for(said)
        notebook.finish()
