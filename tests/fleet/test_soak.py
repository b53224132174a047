import psutil
import pytest

from tests.fleet.notebook import Notebook

ROUND = """
for i in range({cells} // 5):
    for code in "pass", "print(i := 1)", "display(rank)", "dist.barrier()", "x = [0] * 99":
        cluster.run(code)
    if i % 100 == 0:
        cluster.run("1 / 0", check=False); cluster.pull("x"); cluster.status()
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ten_thousand_cells_leave_the_coordinator_and_the_agent_level(tmp_path):
    with Notebook(tmp_path) as notebook:
        notebook.run("import nbdist; cluster = nbdist.Cluster(1)")
        coordinator = psutil.Process(notebook.manager.provisioner.pid)
        (agent,) = coordinator.children()

        def use_after(cells):
            for _ in range(cells // 1000):
                notebook.run(ROUND.format(cells=1000))
            return [
                (p.memory_info().rss, p.num_threads(), p.num_fds()) for p in (coordinator, agent)
            ]

        warm = use_after(2000)  # the timeline fills up first
        for before, after in zip(warm, use_after(10_000), strict=True):
            assert after[0] - before[0] < 4 << 20
            assert after[1] <= before[1] and after[2] <= before[2] + 1  # the stay-awake pipe
