"""A prepared Trainer on two machines, beside the same Trainer in this process."""

import re

import pytest
import torch

from nbdist import CellError
from tests.train.machines import assert_same, stopped, view_of

pytestmark = pytest.mark.slow

PRELUDE = "from tests.train.trainers import *\nfrom tests.train.machines import *"
BEST = {"save_strategy": "epoch", "load_best_model_at_end": True, "greater_is_better": True}
"""A high loss is said to be better, so the best epoch is not the last."""
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3}


def alone(**options):
    from tests.train import trainers

    return trainers.outcome(trainers.train(sync=None, use_cpu=True, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate": 3},
        {"batch": 1, "accumulate": 4},
        {"kind": "classes", "accumulate": 2},
        {"kind": "classes", "batch": 2, "accumulate": 3, "max_steps": 7},
        {"kind": "lora", "accumulate": 2, "train_sampling_strategy": "group_by_length"},
        {"kind": "sft", "accumulate": 2},
        {"kind": "sft", "batch": 2, "accumulate": 4},
        {"kind": "kto", "accumulate": 2},
        {"kind": "reward"},
        {"stream": True, "accumulate": 3, "max_steps": 7},
        {"stream": True, "max_steps": 5, "dataloader_num_workers": 2, "eval_strategy": "no"},
        {"stream": True, "batch": 2, "accumulate": 4, "max_steps": 6},
        {"accumulate": 2, "label_smoothing_factor": 0.1, "eval_on_start": True},
        {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "mode": "max"},
            "num_train_epochs": 3,
        },
    ],
    ids=str,
)
def test_the_weights_the_logs_and_the_evaluations_are_one_machines(machines, options):
    machines.run(f"trainer = train(**{options})")
    assert_same(machines, alone(**options))


@pytest.mark.parametrize("batch", [2, 6])
def test_accumulation_sends_the_gradients_once_a_step(machines, batch):
    machines.run(
        "with counting_sums() as sizes:\n"
        f"    trainer = train(batch={batch}, accumulate=4, max_steps=5)\n"
        "values = trainer.model.num_parameters()"
    )
    assert machines.pull("sum(values <= size < 2 * values for size in sizes)") == [5, 5]


def test_early_stopping_ends_on_the_best_model_and_each_machine_has_it(machines):
    options = BEST | {"patience": 1, "num_train_epochs": 9, "save_total_limit": 1}
    machines.run(f"trainer = train(**{options}); trainer.save_model('final')")
    expected = alone(**options)
    assert expected["logs"][-1]["epoch"] < 9
    assert_same(machines, expected)
    machines.run(
        "saved = t.LlamaForCausalLM.from_pretrained('final')\n"
        "assert saved.lm_head.weight.equal(trainer.model.lm_head.weight)\n"
        "assert len(checkpoints()) == 1"
    )


@pytest.mark.parametrize("lacking", [None, 0, 1])
def test_a_run_resumes_from_the_latest_checkpoint_on_any_machine(machines, lacking):
    options = ADAM | {"accumulate": 2, "save_strategy": "steps", "save_steps": 3}
    machines.run(f"train(**{options}); import shutil; shutil.rmtree('out/checkpoint-8')")
    if lacking is not None:
        machines.run("shutil.rmtree('out/checkpoint-6')", ranks=lacking)
    machines.run(
        f"steps = []; trainer = train(resume=True, each=steps.append, seed=1, **{options})"
    )
    alone(**options)
    assert_same(machines, alone(resume="out/checkpoint-6", **options))
    assert machines.pull("steps") == [[6, 7]] * 2


def test_reports_are_made_once(machines):
    result = machines.run("trainer = train(report_to='tensorboard'); trainer.evaluate()")
    bars = machines.run("trainer = train(disable_tqdm=False); trainer.evaluate();")
    assert bars[0].outputs and not bars[1].outputs
    assert machines.pull("len(__import__('glob').glob('out/runs/*'))") == [1, 0]
    assert "eval_loss" in result[0].stdout and not result[1].stdout


def test_a_stop_says_where_the_run_was_and_what_was_saved(machines):
    result = stopped(
        machines, "train(each=wait_at(5), max_steps=20, save_strategy='steps', save_steps=4)"
    )
    assert re.search(r"Stopped after step 5\. Step 4 was saved at .*, in out ", result[0].stdout)
    assert view_of(result[0]).startswith("Epoch 1 of 3, batch 5 of 8, step 5 of 20.")
    assert all(r.state == "interrupted" and not r.failure.traceback for r in result.ranks)


def test_a_trainer_that_has_run_as_plain_ddp_can_be_prepared(machines):
    machines.run(
        "trainer = make(learning_rate=0.0); trainer.train()\n"
        "trainer.args.learning_rate, trainer.optimizer = 0.3, None\n"
        "prepare(trainer).train()"
    )
    assert_same(machines, alone())


@pytest.mark.parametrize("sync", ["compressed", "local", "auto"])
def test_the_other_modes_learn_and_leave_the_ranks_the_same(machines, sync):
    options = ADAM | {"accumulate": 2, "num_train_epochs": 4, "eval_strategy": "steps"}
    machines.run(f"trainer = train({sync!r}, **{options})")
    first, second = machines.pull("outcome(trainer)")
    assert first["weights"].equal(second["weights"])
    for name in "loss", "eval_loss":
        ours, theirs, expected = (
            [entry[name] for entry in each["logs"] if name in entry]
            for each in (first, second, alone(**options))
        )
        assert ours == theirs == pytest.approx(expected, abs=0.1)


def test_a_rank_that_dies_and_returns_changes_nothing_and_gets_the_best_model(machines):
    options = ADAM | BEST | {"accumulate": 2, "num_train_epochs": 4, "patience": 3}
    cell = f"trainer = train(each=lose_rank_0(2, back_at=9), **{options})"
    result = machines.run(cell, elastic=True)
    assert re.search(r"Going on after step [12], on rank 1\.", result[1].stdout)
    assert "train_loss" in result[1].stdout  # It has taken over the reports.
    assert_same(machines, alone(**options))
    assert machines.pull("'checkpoint-4' in checkpoints()") == [False, True]


def test_a_plain_trainer_follows_its_cell(machines):
    expected = alone(save_strategy="epoch")
    for ranks in 1, None, 0:
        machines.run("trainer = train(None, save_strategy='epoch')", ranks=ranks)
        if ranks is None:
            assert machines.pull("trainer.state.global_step") == [8, 8]
        else:
            assert_same(machines, expected, [ranks])
            machines.run("t.LlamaForCausalLM.from_pretrained('out/checkpoint-16')", ranks=ranks)


def test_a_plain_trainer_trains_alone_in_a_pools_task(machines):
    def task(rate):
        from tests.train import trainers

        return trainers.outcome(trainers.train(None, learning_rate=rate))

    with machines.executor() as pool:
        got = list(pool.map(task, [0.1, 0.2]))
    expected = [alone(learning_rate=rate) for rate in (0.1, 0.2)]
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-4)


def test_an_error_inside_the_framework_keeps_its_traceback(machines):
    result = machines.run("x = prepare(make()); x.model.lm_head = None; x.train()", check=False)
    assert "modeling_llama.py" in "".join(result[0].failure.traceback)


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("train(resume=True)", "No machine has a checkpoint in out"),
        ("prepare(make(), checkpoint='runs')", "writes its own checkpoints"),
        ("prepare(make(auto_find_batch_size=True))", "different batch sizes"),
        ("train(batch=4 + rank)", "Give every rank one machine's values"),
        ("train(each=lambda step: 1 / (step + rank - 3))", "ZeroDivisionError"),
    ],
)
def test_what_cannot_work_is_said_and_the_next_run_trains(machines, cell, words):
    with pytest.raises(CellError, match=words):
        machines.run(cell)
    machines.run("trainer = train(max_steps=3)")
    assert_same(machines, alone(max_steps=3))
