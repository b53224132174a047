import pytest

from nbdist import CellError, Cluster
from tests.fleet.waiting import until
from tests.pipeline.conftest import PRELUDE

STACKS = f"{PRELUDE}\nfrom tests.pipeline.stacks import *\n"
WORKS = "assert_close(model(x), one(x))"


@pytest.mark.parametrize("during", ["forward", "backward"])
def test_after_a_stop_the_model_still_works(either, during):
    either.run(f"""{STACKS}
import time
model, one = check_stack(micro_batches=2)
x = torch.ones(4, 4)

def stall(*_):
    print("stalled", flush=True)
    time.sleep(600)

last = model.blocks[-1]
hook = {{"forward": last.register_forward_pre_hook, "backward": last.linear.bias.register_hook}}
hook = hook[{during!r}](stall)
""")
    cell = either.submit("model(x).sum().backward()")
    until(cell, lambda result: any(rank.stdout for rank in result.ranks))
    cell.interrupt()
    assert not cell.wait(check=False).ok
    either.run("""
hook.remove()
model.zero_grad(), one.zero_grad()
model(x).sum().backward(), one(x).sum().backward()
same_grads(model, one)
""")


def test_a_rank_that_is_left_out_or_lost_is_explained(_own_home_and_no_leaks):
    with Cluster(2, device="cpu") as cluster:
        make = f"{STACKS}\nmodel, one = twins(Stack)\nx = torch.ones(4, 4)\n{WORKS}"
        cluster.run(make)
        with pytest.raises(CellError, match="split over ranks 0, 1, and this cell runs on rank 1"):
            cluster.run("model(x)", ranks=1)
        with pytest.raises(CellError, match=r"[Dd]eadlock|waits"):
            cluster.run("if rank == 0: model(x)")
        cluster.run(WORKS)

        # The ranks' measured speeds decide which one has the last block.
        holder = cluster.pull("model.blocks[-1].linear.weight.is_meta").index(False)
        dies = "model.blocks[-1].register_forward_pre_hook(lambda *_: os._exit(3)); model(x)"
        assert not cluster.run(dies, check=False).ok
        with pytest.raises(CellError, match=rf"lost rank {holder}.*Load or split the model again"):
            cluster.run("model(x)")
        cluster.run(make)
