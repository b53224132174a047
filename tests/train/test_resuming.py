"""A resume repeats nothing, changes nothing in silence, and takes only its own run's checkpoint."""

import shutil
import subprocess
import sys
import threading
from copy import deepcopy
from functools import partial
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

from nbdist import CellError, UsageError
from nbdist.train import prepare
from tests.train.programs import Net, Rows, alone, at_step, interrupt, train, weights

X = torch.linspace(-1, 1, 32).view(16, 2)


def fit(folder, epochs=1, *, lr=0.1, decay=0.0, t_max=9, act=nn.ReLU, sign=1, model=None):
    model = model or nn.Sequential(nn.Linear(2, 4), act(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr, weight_decay=decay)
    loader = DataLoader(TensorDataset(X, sign * X.sum(1, keepdim=True)), 8)
    loader = prepare(model, optimizer, loader, checkpoint=folder)[2]
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, t_max)
    for _ in loader.epochs(epochs):
        for x, y in loader:
            (model(x) - y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
    return model, loader


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr": 0.2}, "lr was 0.1, and here it is 0.2"),
        ({"decay": 0.5}, "weight_decay was 0.0, and here it is 0.5"),
        ({"t_max": 20}, "CosineAnnealingLR's T_max was 9"),
        ({"act": nn.Tanh}, "model 0's 1 is ReLU there, and Tanh here"),
        ({"sign": -1}, r"other data: dataset\[\d+\]\[1\] differs"),
    ],
)
def test_a_changed_setting_layer_or_label_is_refused(tmp_path, change, words):
    fit(tmp_path / "a")
    saved = (path := tmp_path / "a" / "batch-000000002.pt").read_bytes()
    with pytest.raises(UsageError, match=words):
        fit(tmp_path / "a", 2, **change)
    assert path.read_bytes() == saved
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1))
    model.load_state_dict(torch.load(path)["model"])
    assert fit(tmp_path / "b", model=model, **change)[1].step == 2
    assert fit(tmp_path / "a", 2)[1].step == 4


def test_live_weights_that_are_further_on_are_not_replaced(tmp_path):
    model, _ = fit(tmp_path)
    assert fit(tmp_path, 2, model=model)[1].step == 4
    before = fit(None, 3, model=model)[0][0].weight.clone()
    with pytest.raises(UsageError, match="trained further than its checkpoint"):
        fit(tmp_path, 3, model=model)
    assert model[0].weight.equal(before)


def test_a_folder_that_another_process_holds_is_refused(tmp_path):
    held = fit(tmp_path)
    code = f"from tests.train.test_resuming import fit; fit({str(tmp_path)!r})"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert "Another run is writing its checkpoints" in done.stderr and held


def test_a_sweep_that_shares_a_folder_is_refused(pair, tmp_path):
    for number, seeds in enumerate(["0, 1", "0, 0"]):
        with pytest.raises(CellError, match="Give each run a folder of its own"):
            pair.run(
                f"[train(seed=s, checkpoint={str(tmp_path / str(number))!r}) for s in ({seeds})]"
            )


def test_a_loop_that_would_repeat_an_epochs_code_is_refused_and_the_advice_works(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=tmp_path, plain=True, each=at_step(7, interrupt))
    with pytest.raises(UsageError, match=r"in epoch 1, but .* loader.epochs\(n\)"):
        train(checkpoint=tmp_path, plain=True)
    assert weights(train(checkpoint=tmp_path)).equal(weights(train(alone)))


def test_a_look_at_a_batch_does_not_disturb_a_resume(tmp_path):
    train(checkpoint=tmp_path, epochs=1)
    run = train(checkpoint=tmp_path, epochs=0)
    assert len(next(iter(run.loader))["x"]) == run.loader.batch_size
    assert list(run.loader.epochs(2)) == [1]


def test_more_epochs_in_a_later_cell_are_trained_and_none_is_said(pair, tmp_path):
    loop = """
for epoch in {}:
    for items in run.loader:
        1 / (run.loader.step - {})
        run.optimizer.zero_grad(); run.model(items["x"]).mean().backward(); run.optimizer.step()
"""
    pair.run(f"run = train(epochs=0, checkpoint={str(tmp_path)!r})")
    assert not pair.run(loop.format("range(5)", 17), check=False).ok
    pair.run(loop.format("range(3)", -1))
    assert pair.pull("run.loader.step") == [32, 32]
    said = pair.run(loop.format("run.loader.epochs(3)", -1))[0].stderr
    assert "Nothing was trained" in said and "loader.epochs(10)" in said
    said = pair.run(loop.format("run.loader.epochs(10)", -1))[0].stdout
    assert "has done 7 of its 10 epochs" in said
    assert pair.pull("run.loader.step") == [47, 47]


def test_a_rate_that_is_set_after_a_stop_is_used(pair):
    loop = """
for epoch in run.loader.epochs(1):
    for items in run.loader:
        1 / (run.loader.step - {})
        run.model(items["x"]).mean().backward(); run.optimizer.step()
"""
    pair.run("run = train(epochs=0)")
    assert not pair.run(loop.format(2), check=False).ok
    pair.run("run.optimizer.param_groups[0]['lr'] = 0.0; before = weights(run)")
    pair.run(loop.format(-1) + "assert weights(run).equal(before) and run.loader.step == 5")


def test_a_resume_names_what_it_restored_and_keeps_the_history(tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=tmp_path, keep=[{"best": 1}], each=at_step(7, interrupt))
    run = train(checkpoint=tmp_path, keep=[notes := {"best": 9, "stale": 0}, {"new": 1}])
    assert "Restored the model, SGD, LambdaLR, keep[0], loader.history" in capsys.readouterr().out
    assert notes == {"best": 1}
    assert [h["loss"] for h in run.loader.history] == pytest.approx(train(alone).losses)


def test_what_is_kept_and_changed_in_place_counts_no_batch_twice(tmp_path):
    def count(folder, stop=None):
        torch.manual_seed(0)
        net, large, listed = nn.Linear(2, 1), torch.zeros(2**20 + 1), [torch.zeros(2)]
        totals = {"large": large, "listed": listed, "log": [], "best": net.state_dict()}
        average, optimizer = AveragedModel(net), torch.optim.SGD(net.parameters(), 0.1)
        keep = [totals, average, net]
        loader = prepare(net, optimizer, DataLoader(X, 2), checkpoint=folder, keep=keep)[2]
        for _ in loader.epochs(1):
            for x in loader:
                if loader.batch % 3 == 0:
                    totals["log"].append({"rows": 0})
                    totals["best"] = deepcopy(net.state_dict())
                totals["log"][-1]["rows"] += len(x)
                large.add_(len(x)), listed[0].data.add_(len(x)), average.update_parameters(net)
                if loader.batch == stop:
                    raise KeyboardInterrupt
                net(x).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return large, totals, average.state_dict(), net.state_dict()

    with pytest.raises(KeyboardInterrupt):
        count(tmp_path, stop=7)
    torch.testing.assert_close(count(tmp_path), count(None), atol=0, rtol=0)


@pytest.mark.parametrize(("stop", "second_every"), [(0, 1), (2, 1), (1, 2), (3, 2)])
@pytest.mark.parametrize("from_file", [True, False])
def test_a_batch_that_stops_between_its_steps_is_done_again_from_its_start(
    tmp_path, stop, second_every, from_file
):
    def make(folder):
        torch.manual_seed(0)
        nets, notes = [nn.Linear(2, 2), nn.Linear(2, 1)], {"losses": []}
        optimizers = [torch.optim.Adam(net.parameters(), 0.1) for net in nets]
        return *prepare(nets, optimizers, DataLoader(X, 4), checkpoint=folder, keep=[notes]), notes

    def fit_both(nets, optimizers, loader, notes, stop=None):
        for _ in loader.epochs(2):
            for x in loader:
                made = nets[0](x)  # As a generator's images, these outlast its step.
                for optimizer in optimizers[: 1 + ((loader.batch + 1) % second_every == 0)]:
                    if loader.batch == stop and optimizer is optimizers[1]:
                        raise KeyboardInterrupt
                    optimizer.zero_grad()
                    (loss := nets[1](made).square().mean()).backward()
                    optimizer.step()
                    notes["losses"].append(loss.item())
                    made = made.detach()
        return [net.state_dict() for net in nets], loader.history, notes

    run = make(tmp_path if from_file else None)
    with pytest.raises(KeyboardInterrupt):
        fit_both(*run, stop)
    resumed = fit_both(*make(tmp_path) if from_file else run)
    torch.testing.assert_close(resumed, fit_both(*make(None)), atol=0, rtol=0)


def test_a_kept_view_is_put_back_without_changing_what_it_views():
    net, data, notes = nn.Linear(2, 1), X.clone(), {}
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    loader = prepare(net, optimizer, DataLoader(data, 2), keep=[notes])[2]

    def fit(stop=None):
        for _ in loader.epochs(1):
            for x in loader:
                notes["row"] = data[loader.batch]
                if loader.batch == stop:
                    raise KeyboardInterrupt
                net(x).mean().backward()
                optimizer.step()

    with pytest.raises(KeyboardInterrupt):
        fit(stop=3)
    fit()
    assert data.equal(X)


def accumulate(folder, stop=None, numbered=enumerate):
    torch.manual_seed(0)
    net, printed = nn.Linear(2, 1), ()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    loader = prepare(net, optimizer, DataLoader(X[:15], 2), checkpoint=folder)[2]
    for epoch in loader.epochs(2):
        for i, x in numbered(loader):
            (net(x).square().mean() / 3).backward()
            if (epoch, loader.batch) == stop:
                raise KeyboardInterrupt
            if (i + 1) % 3 == 0 or i + 1 == len(loader):
                optimizer.step()
                optimizer.zero_grad()
        if (epoch, "end") == stop:
            raise KeyboardInterrupt
        printed = loader.mean("loss")
    return net.state_dict(), printed


@pytest.mark.parametrize("stop", [(0, 7), (1, 4), (1, "end")])
def test_enumerate_and_an_epochs_mean_go_on_where_they_were(tmp_path, stop):
    with pytest.raises(KeyboardInterrupt):
        accumulate(tmp_path, stop)
    torch.testing.assert_close(accumulate(tmp_path), accumulate(None))


@pytest.mark.parametrize(
    "numbered",
    [
        lambda loader: enumerate(tqdm(loader)),
        lambda loader: tqdm(enumerate(loader)),
        lambda loader: enumerate(islice(loader, 99)),
        lambda loader: enumerate(loader, loader.batch),
        lambda loader: ((i - 1, x) for i, x in enumerate(loader, loader.batch + 1)),
    ],
)
def test_so_does_an_enumerate_with_a_wrapper_or_a_start(tmp_path, numbered):
    with pytest.raises(KeyboardInterrupt):
        accumulate(tmp_path, (1, 4))
    torch.testing.assert_close(accumulate(tmp_path, numbered=numbered), accumulate(None))


class Adapted(Net):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(600, 600).requires_grad_(False)


def test_frozen_weights_are_written_once_and_come_back(tmp_path):
    first = train(checkpoint=tmp_path, net=Adapted, epochs=1)
    [frozen] = tmp_path.glob("frozen-*.pt")
    written = frozen.stat().st_ino
    again = train(checkpoint=tmp_path, net=Adapted, epochs=2, seed=5)
    assert again.model.base.weight.equal(first.model.base.weight)
    assert [path.stat().st_ino for path in tmp_path.glob("frozen-*.pt")] == [written]
    assert all(path.stat().st_size < 100_000 for path in tmp_path.glob("batch-*.pt"))
    frozen.unlink()
    with pytest.raises(UsageError, match="frozen weights, and is missing"):
        train(checkpoint=tmp_path, net=Adapted, seed=5)
    assert weights(train(checkpoint=tmp_path, net=Adapted)).equal(
        weights(train(alone, net=Adapted))
    )


def test_training_goes_on_while_the_disk_is_busy(tmp_path):
    free, save = threading.Event(), torch.save
    with patch("torch.save", lambda *arguments: (free.wait(), save(*arguments))):
        train(checkpoint=tmp_path, checkpoint_every=0, each=at_step(14, free.set))
    assert train(checkpoint=tmp_path).loader.step == 15


def test_a_sampler_that_counts_its_epochs_goes_on_counting_through_several_blocks(tmp_path):
    class Rotating:
        turn = 0

        def __len__(self):
            return 40

        def __iter__(self):
            self.turn += 1
            return iter((torch.randperm(40) + self.turn).remainder(40).tolist())

    def rows(folder, stop=None):
        torch.manual_seed(0)
        model, seen = Net(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = DataLoader(Rows(40), 4, sampler=Rotating())
        loader = prepare(model, optimizer, loader, checkpoint=folder)[2]
        for _ in loader.epochs(3):
            for items in loader:
                if loader.step == stop:
                    return seen
                model(items["x"]).mean().backward()
                optimizer.step()
                seen.append(items["row"].tolist())
        return seen

    with patch("nbdist.train.data.order.BLOCK", 12):
        assert rows(tmp_path, 14) + rows(tmp_path) == rows(None)


def test_the_stored_sample_of_version_2_resumes(tmp_path):
    shutil.copytree(Path(__file__).parent / "stored" / "checkpoint-2", tmp_path, dirs_exist_ok=True)
    resumed = partial(train, adam=True, seed=9, keep=[notes := {}])
    run, expected = resumed(checkpoint=tmp_path), train(alone, adam=True)
    assert run.batches == expected.batches[7:] and notes == {"best": 0.5}
    assert [h["loss"] for h in run.loader.history] == pytest.approx(expected.losses, abs=1e-4)
    torch.testing.assert_close(weights(run), weights(expected), atol=1e-4, rtol=0)
