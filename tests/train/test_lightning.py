"""FleetStrategy on two machines, beside the same Trainer in this process."""

import re

import pytest
import torch

from nbdist import CellError
from tests.train.machines import assert_same, stopped, view_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

PRELUDE = "from tests.train.modules import *\nfrom tests.train.machines import *"


@pytest.fixture
def modules():
    from tests.train import modules

    return modules


@pytest.fixture
def alone(modules):
    return lambda **options: modules.outcome(modules.fit(None, accelerator="cpu", **options))


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_clip_val": 0.3, "enable_progress_bar": True},
        {"accumulate_grad_batches": 4, "gradient_clip_val": 0.3},
        {"kind": "Measured", "accumulate_grad_batches": 2},
        {"kind": "Manual"},
        {"kind": "Skipping", "accumulate_grad_batches": 2},
        {"max_steps": 8, "val_check_interval": 2, "limit_train_batches": 5},
        {"reload_dataloaders_every_n_epochs": 1},
    ],
    ids=str,
)
def test_the_weights_and_the_one_log_are_one_machines(machines, modules, alone, options):
    machines.run(f"trainer = fit(**{options})")
    assert_same(machines, alone(**options))
    log = machines.pull("logged()", rank=0)
    torch.testing.assert_close(log, modules.logged(), atol=1e-5, rtol=1e-4)
    assert machines.pull("sorted(os.listdir())", rank=1) == ["downloaded", "saved"]


def test_accumulation_sends_the_gradients_once_a_step(machines):
    machines.run("with counting_sums() as sizes: trainer = fit(accumulate_grad_batches=3)")
    values = len(machines.pull("outcome(trainer)['weights']", rank=0))
    assert machines.pull(f"sum({values} <= size < {2 * values} for size in sizes)") == [6, 6]


def test_early_stopping_and_the_best_checkpoint_are_the_same_on_each_machine(machines, modules):
    test = "trainer.test(ckpt_path='best', datamodule=Data(), verbose=False)"
    machines.run(f"trainer = fit(patience=2, max_epochs=9); tested = {test}")
    trainer = modules.fit(None, accelerator="cpu", patience=2, max_epochs=9)
    assert trainer.current_epoch < 9
    expected = trainer.test(ckpt_path="best", datamodule=modules.Data(), verbose=False)
    torch.testing.assert_close(machines.pull("tested"), [expected] * 2, atol=1e-5, rtol=0)
    assert_same(machines, modules.outcome(trainer))


@pytest.mark.parametrize("lacking", [None, 0, 1])
def test_a_run_resumes_from_the_checkpoint_of_any_machine(machines, alone, lacking):
    save = "fit(max_epochs=2).save_checkpoint('two.ckpt')"
    machines.run(save)
    if lacking is not None:
        machines.run("os.remove('two.ckpt')", ranks=lacking)
    machines.run("trainer = fit(resume='two.ckpt', seed=1)")
    machines.get("two.ckpt", rank=int(lacking == 0))
    assert_same(machines, alone(resume="two.ckpt", seed=1))


@pytest.mark.parametrize("sync", ["compressed", "local"])
def test_the_other_modes_learn_and_leave_the_ranks_the_same(machines, alone, sync):
    machines.run(f"trainer = fit({sync!r}, accumulate_grad_batches=2)")
    first, second = machines.pull("outcome(trainer)")
    assert first["weights"].equal(second["weights"])
    expected = pytest.approx(alone(accumulate_grad_batches=2)["results"]["val_loss"], abs=0.15)
    assert first["results"]["val_loss"] == second["results"]["val_loss"] == expected


def test_a_stop_says_where_the_run_was_and_what_was_saved(machines):
    result = stopped(machines, "fit(each=wait_at(8), limit_train_batches=4)")
    assert re.search(r"Stopped after step 6\. Step 4 was saved at .*saved ", result[0].stdout)
    assert view_of(result[0]).startswith("Epoch 2 of 3, batch 2 of 4, step 6.")
    assert all(r.state == "interrupted" and not r.failure.traceback for r in result.ranks)


def test_all_ranks_stop_when_ones_time_is_up(machines):
    machines.run(
        "trainer = fit(max_time={'seconds': 1e-6 + 999 * rank}, accumulate_grad_batches=2)"
    )
    assert machines.pull("trainer.global_step") == [1, 1]


@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 3}, {"kind": "Manual"}], ids=str)
def test_a_rank_that_dies_and_returns_changes_nothing(machines, alone, options):
    options |= {"max_epochs": 4}
    result = machines.run(f"trainer = fit(each=lose_rank_0(4, 14), **{options})", elastic=True)
    assert re.search(r"Going on after step \d, on rank 1\.", result[1].stdout)
    assert_same(machines, alone(**options))
    assert machines.pull("logged()[-1]['epoch']", rank=1) == 3  # It has taken over the log.
    assert machines.pull("os.path.isfile(trainer.checkpoint_callback.best_model_path)") == [1, 1]


@pytest.mark.parametrize("sync", [None, "exact"])
def test_a_trainer_in_a_cell_for_one_rank_trains_and_logs_there(machines, modules, alone, sync):
    result = machines.run(f"trainer = fit({sync!r}, 'Measured')", ranks=1)
    assert "not distributed" not in result[1].stderr
    assert_same(machines, alone(kind="Measured"), [1])
    torch.testing.assert_close(machines.pull("logged()", rank=1), modules.logged())


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("fit(resume='absent.ckpt')", "No machine has a checkpoint at absent.ckpt"),
        (
            "L.pytorch.tuner.Tuner(L.Trainer(strategy=FleetStrategy(), max_epochs=1))"
            ".lr_find(Tagger(int), Data(), update_attr=False)",
            "Tuner cannot work",
        ),
        (
            "class Several(Tagger):\n"
            "    def training_step(self, batch, index):\n"
            "        self.log('several', torch.ones(2)); return self.loss(batch)\n"
            "L.Trainer(strategy=FleetStrategy(), max_epochs=1).fit(Several(int), Data())",
            "must have a single element",
        ),
        ("FleetStrategy('exactly')", "sync cannot be"),
        ("fit(each=lambda step: 1 / (step + rank - 3))", "ZeroDivisionError"),
        (
            "L.Trainer(strategy=FleetStrategy()).fit(Tagger(int), [Data().train_dataloader()] * 2)",
            "the batches of one DataLoader",
        ),
    ],
)
def test_what_cannot_work_is_said_and_the_next_run_trains(machines, alone, cell, words):
    with pytest.raises(CellError, match=words):
        machines.run(cell)
    machines.run("trainer = fit(max_epochs=1)")
    assert_same(machines, alone(max_epochs=1))
