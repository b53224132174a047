"""Shares, predictions and their wording, with no ranks."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.train.data.shares import Shares
from nbdist.train.planning.plan import Forecast, LinkSpeed, Measured, Plan, RankPlan, Workload
from nbdist.train.quantise import BLOCK, quantise, restore
from nbdist.train.view.plan import draw


def test_a_batch_with_fewer_rows_than_ranks_can_be_split_unequally_too():
    shares = Shares([1, 1, 1], [math.inf] * 3, unequal=True)
    assert [shares.part([7, 8], rank)[1] for rank in range(3)] == [(2, 2), (0, 1), (0, 1)]


RANK = st.tuples(st.floats(0.01, 1000), st.just(math.inf) | st.integers(1, 300))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(RANK, min_size=1, max_size=6), st.integers(1, 1000), st.integers(1, 2))
def test_shares_cover_the_batch_fit_and_cannot_be_bettered_by_moving_a_row(ranks, rows, least):
    speeds, caps = zip(*ranks, strict=True)
    counts, caps = Shares(speeds, caps, least).split(rows), [max(cap, least) for cap in caps]
    assert sum(counts) == rows
    assert all(count == 0 or count >= min(least, rows) for count in counts)
    if least * len(ranks) <= rows <= sum(caps):
        assert all(least <= count <= cap for count, cap in zip(counts, caps, strict=True))
        movable = [n / speed for n, speed in zip(counts, speeds, strict=True) if n > least]
        room = [(n + 1) / s for n, s, cap in zip(counts, speeds, caps, strict=True) if n < cap]
        assert max(movable, default=0) <= min(room, default=math.inf) * (1 + 1e-9)


def forecast(speeds, rate):
    measured = [Measured(128, 0.128 / speed, 0.0, 0.0, 0.0, math.inf) for speed in speeds]
    return Forecast(
        measured, LinkSpeed(0.0, rate, 0.0, 0.0), Workload(256, 1000, 1_000_000, 1), Shares([], [])
    )


def test_on_a_fast_link_the_gain_is_the_summed_speed_and_auto_stays_exact():
    fast = forecast([3, 1], 1e12)
    assert fast.counts == [192, 64] and fast.first_that_pays() == "exact"
    assert fast.gains()["exact"] == pytest.approx(4 / 3, 1e-3)


@pytest.mark.parametrize(
    ("seconds", "mode", "exact"),
    [(0.005, "exact", 1.925), (0.064, "compressed", 4 / 3), (0.896, "local", 0.25)],
)
def test_auto_takes_the_first_mode_that_pays(seconds, mode, exact):
    slow = forecast([1, 1], 4e6 / seconds)
    assert slow.first_that_pays() == mode
    assert slow.gains()["exact"] == pytest.approx(exact, 1e-3)


def test_rounds_grow_until_they_hide_a_slower_link():
    assert forecast([1, 1], 4e6).rounds == (25, 4)
    assert forecast([1, 1], 4e5).rounds == (84, 40)


def test_the_view_says_when_one_machine_is_faster_and_keeps_names_as_text():
    ranks = RankPlan(0, "<b>", "cpu", 10, 1, False), RankPlan(2, "pc", "cuda:0", 70, 7, False)
    gains = {"exact": 0.3, "compressed": 0.7, "local": 1.1}
    text, html = draw(Plan("exact", "exact", ranks, 2, 1e6, 0.1, 0.3, 0.31, gains), 9)
    assert 'One machine would be faster. Use  %%rank 2, or give sync="local".' in text
    assert "8 Mbit/s" in text and "<td>&lt;b&gt;</td>" in html


@pytest.mark.parametrize(("gain", "said"), [(0.68, True), (1.2, False)])
def test_a_measured_loss_is_told_even_against_the_prediction(gain, said):
    ranks = RankPlan(0, "a", "cpu", 10, 4, False), RankPlan(1, "b", "cpu", 10, 4, False)
    gains = {"exact": 1.3, "compressed": 1.1, "local": 1.7}
    text, _ = draw(Plan("exact", "exact", ranks, 0, 1e6, 0.1, 0.3, gain, gains), 9)
    assert ("One machine would have been faster" in text) == said


def test_quantising_errs_by_half_a_step_of_each_block_and_keeps_overflows():
    values = torch.randn(4, BLOCK) * torch.tensor([[1e-20], [1.0], [0.0], [1e20]])
    errors = (restore(quantise(values.view(-1))).view(4, -1) - values).abs()
    assert (errors <= values.abs().amax(1, keepdim=True) / 253).all()
    values[1, 0] = math.inf
    assert restore(quantise(values.view(-1))).view(4, -1).isfinite().all(1).tolist() == [1, 0, 1, 1]
