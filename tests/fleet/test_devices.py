"""A fleet on this machine's real GPU. With none, the same cells run on the CPU."""

import pytest
import torch

from nbdist import Cluster
from tests.fleet import cases
from tests.fleet.waiting import until

pytestmark = pytest.mark.slow

DEVICE = (
    "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
)


def test_ranks_on_a_device_and_on_the_cpu_train_together_and_can_be_interrupted():
    with Cluster(2, device=DEVICE) as cluster:
        assert cluster.pull("device.type") == [DEVICE, DEVICE]
        cluster.push({"sent": torch.ones(3, device=DEVICE)})
        assert cluster.pull("sent.device.type") == [DEVICE, DEVICE]
        assert cluster.pull("sent", rank=0).equal(torch.ones(3))

        cluster.run("here = device if rank == 0 else torch.device('cpu')")
        train = cases.TRAIN.replace(
            "    trained,", "    x, y, net = x.to(here), y.to(here), net.to(here)\n    trained,"
        )
        cluster.run(train.replace("(together, alone)", "(together, alone, rtol=1e-3, atol=1e-4)"))
        assert cluster.pull("together.device.type") == [DEVICE, "cpu"]

        cluster.run(
            "ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(here))"
        )
        step = "ddp(torch.ones(1, 2, device=here)).sum().backward()"
        cell = cluster.submit(f"import time; time.sleep(3600 * rank)\n{step}")
        until(cell, lambda result: result[0].state == "waiting")
        cell.interrupt()
        assert {rank.state for rank in until(cell, lambda result: result.done).ranks} == {
            "interrupted"
        }
        cluster.run(f"ddp.zero_grad(); {step}")
        assert cluster.pull("ddp.module.bias.grad.tolist()") == [[1, 1], [1, 1]]
