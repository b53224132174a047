"""In "exact" mode the result is one machine's, whatever the shares."""

import pytest
import torch

from nbdist import CellError
from tests.train.conftest import PRELUDE
from tests.train.programs import alone, train, weights

UNEQUAL = "max_rows=[None, 3][rank]"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"adam": True},
        {"rows": 65},  # the last batch has fewer rows than there are ranks
        {"accumulate": 2, "rows": 64},
        {"accumulate": 3},  # gradients are left over at each epoch's end
        {"tokens": True, "rows": 64},
        {"sampler": "weighted"},
        {"sampler": "batches"},
    ],
    ids=str,
)
def test_weights_and_losses_are_one_machines(pair, options):
    pair.run(f"run = train({UNEQUAL}, **{options})")
    expected, (first, second) = train(alone, **options), pair.pull("weights(run)")
    assert first.equal(second)
    torch.testing.assert_close(first, weights(expected), atol=1e-4, rtol=0)
    assert pair.pull("run.losses") == [pytest.approx(expected.losses, abs=1e-4)] * 2


@pytest.mark.slow
def test_so_they_are_on_zmq_with_several_buckets_and_a_nested_backward(fleets):
    cluster = fleets("zmq")
    for net in "partial(Net, 600)", "partial(Net, 600, reentrant=True)":
        cluster.run(f"{PRELUDE}\nassert_like_one_machine(train(net={net}, {UNEQUAL}), net={net})")


def test_a_sampler_that_never_ends_is_drawn_in_blocks(pair):
    pair.run("""
from unittest.mock import patch
with patch("nbdist.train.data.order.BLOCK", 60):
    assert_like_one_machine(train(sampler="endless", stop=14), sampler="endless", stop=14)
""")


def test_each_rank_loads_only_its_own_rows_and_the_slow_one_gets_fewer(pair):
    forget = "lambda run: run.batches or run.data.loaded.clear()"  # the rows that were compared
    options = "rows=320, batch=32, epochs=2, plain=True, per_row=[0, 0.01][rank]"
    pair.run(f"run = train({options}, each={forget})")
    fast, slow = pair.pull("run.batches")
    expected = train(alone, rows=320, batch=32, epochs=2)
    assert [a + b for a, b in zip(fast, slow, strict=True)] == expected.batches
    assert pair.pull("run.data.loaded == sum(run.batches[1:], [])") == [True, True]
    assert len(fast[0]) - len(slow[0]) == 2 and len(fast[-1]) > len(slow[-1]) > 0


def test_workers_that_load_ahead_agree_on_each_batchs_shares(pair):
    options = "rows=640, batch=32, epochs=1"
    pair.run(f"run = train({options}, workers=rank, per_row=[0.0002, 0.002][rank])")
    pair.run(f"assert_like_one_machine(run, {options})")
    assert len({len(batch) for batch in pair.pull("run.batches", rank=1)}) > 1


def test_ranks_with_different_seeds_all_follow_the_first(pair):
    pair.run("assert_like_one_machine(train(seed=rank))")


def test_a_parameter_that_no_rank_uses_keeps_no_gradient(pair):
    pair.run("run = train(stop=2); assert run.model.unused.weight not in run.optimizer.state")


def test_one_rank_trains_alone_with_no_edit(pair):
    result = pair.run("assert_like_one_machine(train(sync='local'))", ranks=1)
    assert "rank 1" in (text := result[1].outputs[0]["data"]["text/plain"]) and "alone" in text


def test_it_works_in_a_plain_process():
    assert weights(train()).equal(weights(train(alone)))


def test_the_loop_may_be_in_a_later_cell_and_may_unfreeze_layers(pair):
    make = """
torch.manual_seed(0)
model = Net(); optimizer = torch.optim.SGD(model.parameters(), 0.1)
model, optimizer, loader = {}(model, optimizer, DataLoader(Rows(40), 8, shuffle=True))
"""
    loop = """
for i, items in enumerate(loader):
    optimizer.zero_grad(); F.cross_entropy(model(items["x"]), items["y"]).backward()
    optimizer.step()
    if i == 2: model.frozen.requires_grad_(True)
"""
    pair.run(make.format("alone") + loop + loop + "expected = model.state_dict()")
    pair.run(make.format("prepare"))
    pair.run(loop)
    pair.run("model, optimizer, loader = prepare(model, optimizer, loader)")
    pair.run(loop + "torch.testing.assert_close(model.state_dict(), expected)")


def test_a_trained_model_is_never_replaced_by_a_fresh_one(pair):
    pair.run("run = train(); trained = weights(run)")
    pair.run("run.model = Net()", ranks=0)
    again = "torch.optim.SGD(run.model.parameters(), 0.1), run.loader"
    pair.run(f"prepare(run.model, {again}); assert weights(run).equal(trained)")


def test_an_error_on_one_rank_is_that_ranks_and_no_mismatch(pair):
    result = pair.run("train(each=at_step(3, lambda: 1 / rank))", check=False)
    assert [rank.state for rank in result.ranks] == ["failed", "stopped"] and not result.verdict
    pair.run("assert_like_one_machine(train())")


def test_training_on_stored_batches_is_refused_before_the_ranks_part(pair):
    with pytest.raises(CellError, match="were not shared"):
        pair.run("""
from nbdist.train import map_batches
run = train(epochs=0); stored = list(run.loader); map_batches(len, run.loader)
for items in stored:
    run.model(items["x"]).mean().backward(); run.optimizer.step()
""")


def test_a_step_that_only_one_rank_makes_is_refused(pair):
    cell = """
run = train(epochs=0)
for _ in range(2):
    for items in run.loader:
        run.model(items["x"]).mean().backward()
        if run.loader.batch % 2 or (run.loader.batch == 4 and rank == 1):
            run.optimizer.step(); run.optimizer.zero_grad()
"""
    with pytest.raises(CellError, match="rank 0 is after step 2, and rank 1 is after step 3"):
        pair.run(cell)


def test_a_deleted_model_is_freed_without_the_garbage_collector(pair):
    pair.run("""
import gc, weakref
train(stop=1)  # torch's first imports keep their caller's frame
gc.collect(); gc.disable()
try:
    run = train(stop=2); held = weakref.ref(run.model.first.weight); del run
    assert held() is None
finally:
    gc.enable()
""")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("rows=64 + rank", "rows in the dataset is 64 on rank 0, and 65 on rank 1"),
        ("net=partial(Net, 4 + rank)", r"first.weight is \[4, 8\] on rank 0"),
        ("sync=['exact', 'local'][rank]", "sync is 'exact' on rank 0"),
    ],
)
def test_ranks_that_differ_are_told_before_the_first_step(pair, options, words):
    with pytest.raises(CellError, match=words):
        pair.run(f"train({options}, each=lambda run: 1 / 0)")


@pytest.mark.parametrize("sync", ["exact", "compressed", "local"])
def test_ranks_train_and_agree_where_the_default_type_is_float64(pair, sync):
    pair.run("torch.set_default_dtype(torch.float64)")
    try:
        pair.run(f"run = train(sync={sync!r}, epochs=1)")
    finally:
        pair.run("torch.set_default_dtype(torch.float32)")
    first, second = pair.pull("run.model.last.weight.detach()")
    assert first.dtype == torch.float64 and first.equal(second)


def test_float64_buffers_are_averaged_in_float64(pair):
    pair.run(
        "def net():\n"
        "    model = Net()\n"
        "    model.register_buffer('running_mean', torch.zeros((), dtype=torch.float64))\n"
        "    return model\n"
        "each = lambda run: run.model.running_mean.fill_(1 + rank * 1e-9)\n"
        "run = train(net=net, epochs=1, each=each)"
    )
    assert all(1 < mean < 1 + 1e-9 for mean in pair.pull("run.model.running_mean.item()"))
