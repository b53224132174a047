"""A rank that would slow the run is left out, measured again, and given the weights."""

import math

import pytest

from nbdist.train.data.shares import Shares
from nbdist.train.planning.absence import best_ranks
from nbdist.train.planning.plan import LinkSpeed, Measured, Workload
from nbdist.train.planning.planner import Planner, RankSpec

LONG = "rows=160, batch=8, epochs=2"
SLOW = "per_row=[0.5, 0][rank]"


def best(seconds_a_row, rate=1e12, limits=()):
    measured = [Measured(2, 2 * each, 0.0, 0.0, 0.0, math.inf) for each in seconds_a_row]
    shares = Shares([1] * len(measured), [math.inf] * len(measured), 1, limits)
    return best_ranks(
        measured, LinkSpeed(0, rate, 0, 0), Workload(8, 99, 10**6, 1), shares, "exact"
    )


def test_only_slow_computing_leaves_a_rank_out_and_the_advice_names_the_best_set():
    assert best([0.75, 0.025, 0.025])[:3] == ((1, 2), pytest.approx(2, 1e-3), (0,))
    assert best([0.075, 0.025]).slow == ()
    assert best([0.025, 0.025], rate=1e5)[:3:2] == ((0,), ())
    assert best([0.003, 0.0001, 0.0001]).slow == ()
    assert best([0.75, 0.025], limits=[8, 6]).slow == ()


def test_a_rank_is_left_out_only_once_it_has_cost_a_second():
    def batches_until_left_out(seconds):
        specs = [RankSpec(rank, "pc", "cpu", "", None, math.inf, math.inf, 0) for rank in range(2)]
        planner = Planner(specs, "exact", "exact", 1)
        planner.work = Workload(8, 99, 10, 1)
        while not planner.too_slow:
            planner.batches += 1
            planner.review([Measured(1, each, 0, 0, 0, math.inf) for each in (seconds, 1e-4)])
        return planner.batches

    assert [batches_until_left_out(seconds) for seconds in (5, 0.75, 0.03)] == [2, 3, 36]


@pytest.mark.parametrize("more", ["", "stop=27", "accumulate=3"])
def test_it_ends_with_one_machines_weights_and_the_history(pair, more):
    result = pair.run(f"run = train({LONG}, {SLOW}, {more})")
    pair.run(f"assert_like_one_machine(run, 1e-4, {LONG}, {more})")
    slow, fast = pair.pull("len(run.batches), run.loader.history, run.loader.plan.left_out[0].rank")
    assert slow[0] < 10 < fast[0] and slow[1:] == fast[1:] and slow[2] == 0
    assert "was left out" in result[0].stderr
    assert "Rank 0 (" in result[1].outputs[-1]["data"]["text/plain"]


def test_it_is_measured_again_and_comes_back_once_it_is_fast(pair):
    pair.run(f"""
from unittest.mock import patch
slow_at_first = lambda run: time.sleep(1 * (rank == 0 and run.loader.step < 3))
with patch("nbdist.train.planning.absence._LONGEST", 1e-9):
    run = train({LONG}, each=slow_at_first, per_row=0.01)
assert_like_one_machine(run, 1e-4, {LONG})
""")
    assert 30 < pair.pull("len(run.batches)", rank=0) < 40


def test_a_break_ends_the_pass_on_the_rank_that_was_left_out_too(pair, tmp_path):
    loop = """
for epoch in run.loader.epochs(2):
    for items in run.loader:
        time.sleep([0.5, 0][rank] * len(items["x"]) * slow)
        run.optimizer.zero_grad(); run.model(items["x"]).mean().backward(); run.optimizer.step()
        if run.loader.batch == 11: break
    if slow: dist.barrier(); 1 / 0
"""
    start = f"run = train(rows=160, batch=8, epochs=0, checkpoint={str(tmp_path)!r})"
    stopped = pair.run(f"slow = True; {start}{loop}", check=False)
    assert not stopped.ok and "was left out" in stopped[0].stderr
    pair.run(f"slow = False{loop}", ranks=0)
    assert pair.pull("run.loader.step", rank=0) == 24
