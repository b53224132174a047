"""Checkpoints, mostly in one plain process."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader

from nbdist import UsageError
from nbdist.train import prepare
from tests.fleet.waiting import eventually
from tests.train.programs import Net, alone, at_step, interrupt, train, weights

STORED = Path(__file__).parent / "stored"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("options", [{"adam": True}, {"accumulate": 2, "rows": 96}], ids=str)
@pytest.mark.parametrize("step", [1, 3, 5, 7])
def test_a_stop_resumes_at_that_step_with_optimizer_scheduler_and_order(
    tmp_path, capsys, step, options
):
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=tmp_path, each=at_step(step, interrupt), **options)
    run, expected = train(checkpoint=tmp_path, **options), train(alone, **options)
    assert f"Resumed from {tmp_path} on " in (said := capsys.readouterr().out)
    assert f"after step {step}:" in said
    assert run.batches == expected.batches[step * options.get("accumulate", 1) :]
    assert weights(run).equal(weights(expected))


def test_a_finished_run_makes_no_step_and_can_be_given_more_epochs(tmp_path):
    first = train(checkpoint=tmp_path, accumulate=3)
    again = train(checkpoint=tmp_path, accumulate=3)
    assert not again.batches and weights(again).equal(weights(first))
    assert again.loader.loss == first.losses[-1]
    assert names(tmp_path) == ["batch-000000010.pt", "batch-000000015.pt"]
    longer = train(checkpoint=tmp_path, accumulate=3, epochs=5)
    assert weights(longer).equal(weights(train(alone, accumulate=3, epochs=5)))


def test_after_a_break_the_epoch_goes_on(tmp_path):
    train(checkpoint=tmp_path, stop=7)
    assert weights(train(checkpoint=tmp_path)).equal(weights(train(alone)))


def test_it_is_written_at_intervals(tmp_path):
    seen = []

    def each(run):
        run.loader._loop.run.saver.folder.wait()
        seen.append(names(tmp_path))

    train(checkpoint=tmp_path, checkpoint_every=0, each=each)
    assert seen[3] == ["batch-000000002.pt", "batch-000000003.pt"]


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_one_falls_back_to_the_one_before(tmp_path, capsys, damage):
    train(checkpoint=tmp_path, epochs=2)
    data = bytearray((path := tmp_path / "batch-000000010.pt").read_bytes())
    row = torch.load(path)["model"]["first.weight"][0].detach().numpy().tobytes()
    data[data.index(row)] ^= 1
    path.write_bytes({"cut": data[:999], "flipped": data, "empty": b""}[damage])
    assert weights(train(checkpoint=tmp_path)).equal(weights(train(alone)))
    said = capsys.readouterr()
    assert "after step 5:" in said.out and "010.pt is damaged" in said.err
    assert "batch-000000010.damaged" in names(tmp_path)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"net": partial(Net, 5)}, r"first.weight is \[16, 8\] there, and \[5, 8\] here"),
        ({"adam": True}, "the optimizer is SGD"),
        ({"rows": 71}, "rows in the dataset is 70 there"),
    ],
)
def test_another_runs_is_refused_and_left_alone(tmp_path, other, words):
    train(checkpoint=tmp_path / "a", epochs=1)
    before = (tmp_path / "a" / "batch-000000005.pt").read_bytes()
    with pytest.raises(UsageError, match=f"{words}.*another checkpoint folder"):
        train(checkpoint=tmp_path / "a", **other)
    assert [path.read_bytes() for path in (tmp_path / "a").iterdir()] == [before]
    assert train(checkpoint=tmp_path / "b", **other).loader.step == 15


def test_a_newer_format_or_another_kind_of_file_is_refused(tmp_path):
    torch.save({"format": 3}, tmp_path / "batch-000000001.pt")
    with pytest.raises(UsageError, match="newer nbdist"):
        train(checkpoint=tmp_path)
    torch.save(tmp_path, tmp_path / "batch-000000001.pt")
    with pytest.raises(UsageError, match="loads safely"):
        train(checkpoint=tmp_path)
    assert names(tmp_path) == ["batch-000000001.pt"]


def test_a_folder_that_cannot_be_made_is_an_error_and_a_later_failure_is_not(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot be written"):
        train(checkpoint=tmp_path / "file")

    def block():
        shutil.rmtree(tmp_path / "a")
        (tmp_path / "a").touch()

    assert train(checkpoint=tmp_path / "a", each=at_step(6, block)).loader.step == 15
    assert capsys.readouterr().err.count("No checkpoint could be written") == 1


def test_the_stored_sample_of_version_1_resumes(tmp_path):
    shutil.copytree(STORED / "checkpoint-1", tmp_path, dirs_exist_ok=True)
    run, expected = train(checkpoint=tmp_path, adam=True, seed=9), train(alone, adam=True)
    assert run.batches == expected.batches[7:]
    torch.testing.assert_close(weights(run), weights(expected), atol=1e-4, rtol=0)


def fit(rate, epochs, folder=None):
    """Release 0.2.0 wrote the stored samples from this, with `range(1)` for the epochs."""
    torch.manual_seed(0)
    model, loader = torch.nn.Linear(2, 1), DataLoader(torch.randn(8, 2), 4, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    loader = prepare(model, optimizer, loader, checkpoint=folder)[2]
    scheduler = OneCycleLR(optimizer, 0.5, 8) if rate == "one-cycle" else None
    for _ in loader.epochs(epochs):
        for x in loader:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        if scheduler:
            scheduler.step()
        else:
            optimizer.param_groups[0]["lr"] /= 2
    return model.weight


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("rate", ["by-hand", "one-cycle"])
def test_version_1_resumes_with_the_code_after_its_last_batch(tmp_path, rate):
    shutil.copytree(STORED / f"checkpoint-1-{rate}", tmp_path, dirs_exist_ok=True)
    torch.testing.assert_close(fit(rate, 3, tmp_path), fit(rate, 3))


def test_the_stored_sample_of_version_2_brings_its_frozen_weights(tmp_path):
    """It was written with FROZEN_APART at 1, after one step on a weight of 1 and a bias of 7."""
    shutil.copytree(STORED / "checkpoint-2-frozen", tmp_path, dirs_exist_ok=True)
    model = torch.nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    resume = partial(prepare, model, loader=DataLoader(torch.ones(2, 1), 2), checkpoint=tmp_path)
    assert resume(torch.optim.SGD([model.weight], 0.25))[2].step == 1
    assert (model.weight.item(), model.bias.item()) == (0.75, 7)
    next(tmp_path.glob("frozen-*.pt")).unlink()  # Its name says that the model has those weights.
    assert resume(torch.optim.SGD([model.weight], 0.25))[2].step == 1


def test_the_stop_button_saves_and_any_fleet_resumes_from_the_machine_that_has_it(pair, tmp_path):
    options = "rows=640, epochs=2, adam=True"
    folder, reached = str(tmp_path / "saved"), tmp_path / "reached"
    slow = f"lambda run: run.loader.step > 45 and (open({str(reached)!r}, 'w'), time.sleep(99))"
    cell = pair.submit(f"train({options}, checkpoint={folder!r}, each={slow})")
    eventually(reached.exists)
    cell.interrupt()
    assert not cell.wait(check=False).ok
    assert names(tmp_path / "saved")[-1] in ("batch-000000045.pt", "batch-000000046.pt")
    theirs = f"[{str(tmp_path / 'empty')!r}, {folder!r}][rank]"
    result = pair.run(f"run = train({options}, checkpoint={theirs})")
    assert "Resumed from" in result[1].stdout and pair.pull("len(run.batches)", rank=0) in (34, 35)
    pair.run(f"assert_like_one_machine(run, 1e-4, {options})")


def test_a_loop_in_a_later_cell_resumes_too_with_a_scheduler_that_came_late(pair, tmp_path):
    loop = """
for epoch in run.loader.epochs(3):
    if epoch == 1: late = lr_scheduler.ExponentialLR(run.optimizer, 0.5)
    for items in run.loader:
        1 / (run.loader.step - {})
        run.optimizer.zero_grad(); run.model(items["x"]).mean().backward(); run.optimizer.step()
        if epoch: late.step()
"""
    pair.run(f"run = train(epochs=0, checkpoint={str(tmp_path)!r})")
    assert not pair.run(loop.format(7), check=False).ok
    pair.run(loop.format(-1))
    assert pair.pull("run.loader.step, late.last_epoch") == [(15, 10)] * 2


def test_a_stop_waits_for_the_optimizers_step_and_the_schedulers(pair, tmp_path):
    cell = f"""
import signal
def each(run):
    if run.loader.step == 3:
        run.optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
train(checkpoint={str(tmp_path)!r}, each=each)
"""
    assert pair.run(cell, ranks=0, check=False)[0].state == "interrupted"
    assert names(tmp_path) == ["batch-000000004.pt"]
    assert weights(train(checkpoint=tmp_path)).equal(weights(train(alone)))
