"""A break may cap an epoch or pause the run. A resume gives the undisturbed result for both."""

import shutil
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from nbdist.train import prepare
from tests.train.loops import Alone

X = torch.linspace(-1, 1, 40).view(20, 2)


class Noisy(IterableDataset):
    def __iter__(self):
        return (row + torch.rand(2) for row in X)


def make(folder, stream=False):
    """With no folder, nothing is prepared."""
    torch.manual_seed(0)
    net = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    loader = DataLoader(Noisy(), 2) if stream else DataLoader(X, 2, shuffle=True)
    loader = prepare(net, optimizer, loader, checkpoint=folder)[2] if folder else Alone(loader)

    def train(x, every=1):
        net(x).square().mean().backward()
        run.batches += 1
        if (loader.batch + 1) % every == 0:
            optimizer.step(), schedule.step(), optimizer.zero_grad()

    return (run := SimpleNamespace(net=net, loader=loader, train=train, batches=0))


def at_the_end(run, every=1):
    for i, x in enumerate(run.loader):
        run.train(x, every)
        if i == 4:
            break


def at_the_top(run):
    for i, x in enumerate(run.loader):
        if i >= 4:
            break
        run.train(x)
    return i


def while_accumulating(run):
    at_the_end(run, every=3)


def after_a_look(run):
    next(iter(run.loader))
    at_the_end(run)


def twice(run):
    at_the_end(run), at_the_end(run)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("how", ["rerun", "stopped", "killed"])
@pytest.mark.parametrize("capped", [at_the_end, at_the_top, while_accumulating, twice])
def test_a_capped_epoch_that_stops_in_its_validation_trains_no_more(tmp_path, capped, how, stream):
    def fit(run, stop=None):
        for epoch in run.loader.epochs(3):
            capped(run)
            torch.rand(1)
            if epoch == stop:
                shutil.copytree(tmp_path / "stopped", tmp_path / "killed")
                raise KeyboardInterrupt
        return run.net.state_dict()

    with pytest.raises(KeyboardInterrupt):
        fit(run := make(tmp_path / "stopped", stream), stop=1)
    resumed = fit(run if how == "rerun" else make(tmp_path / how, stream))
    torch.testing.assert_close(resumed, fit(make(None, stream)))


def test_nor_does_one_that_first_looks_at_a_batch(tmp_path):
    with suppress(KeyboardInterrupt):
        for _ in (run := make(tmp_path)).loader.epochs(1):
            after_a_look(run)
            raise KeyboardInterrupt
    for _ in (run := make(tmp_path)).loader.epochs(1):
        after_a_look(run)
    assert run.loader.step == 5


def until(run, steps, epochs=iter, leave=lambda: None):
    held = epochs(run.loader.epochs(3))
    for _ in held:
        for x in run.loader:
            run.train(x)
            if run.loader.step == steps:
                break
        if run.loader.step == steps:
            leave()
            break
    return run.net.state_dict()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("more", [{}, {"epochs": tqdm}, {"leave": sys.exit}])
def test_a_run_that_a_break_has_paused_goes_on_within_its_epoch(tmp_path, more, stream):
    with suppress(SystemExit):
        until(make(tmp_path, stream), 13, **more)
    torch.testing.assert_close(until(make(tmp_path, stream), -1), until(make(None, stream), -1))


def test_no_batch_comes_again_if_both_loops_were_seen_to_be_left(tmp_path):
    for _ in (run := make(tmp_path)).loader.epochs(3):
        at_the_end(run)
        break
    until(run := make(tmp_path), -1)
    assert run.batches == 25


@pytest.mark.parametrize("sync", ["exact", "local"])
@pytest.mark.parametrize(("cap", "steps"), [(1, 2 + 2), (99, 5 + 5)])
def test_ranks_break_again_together_or_go_on_together(pair, sync, cap, steps):
    loop = """
for epoch in run.loader.epochs(2):
    for items in run.loader:
        run.optimizer.zero_grad(); run.model(items["x"]).mean().backward(); run.optimizer.step()
        if run.loader.batch == {}: break
    {}
"""
    pair.run(f"run = train(epochs=0, sync={sync!r})")
    assert not pair.run(loop.format(1, "dist.barrier(); 1 / 0"), check=False).ok
    pair.run(loop.format(cap, "pass"))
    assert pair.pull("run.loader.step") == [steps, steps]
    assert torch.equal(*pair.pull("weights(run)"))
