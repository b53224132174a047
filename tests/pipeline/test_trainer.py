import pytest

HELPERS = """
from transformers import Trainer, TrainerCallback, TrainingArguments
from nbdist.compat.frameworks_alone import Role, acting
from nbdist.train import prepare

ROWS = [{key: value[i] for key, value in batch(0, rows=12).items()} for i in range(12)]

def trainer_for(model, folder, **options):
    options = {
        "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 3,
        "learning_rate": 0.01, "logging_steps": 1, "save_steps": 3, "disable_tqdm": True,
    } | options
    def metrics(guess):
        return {"mean": float(guess.predictions.mean())}
    return Trainer(
        model, TrainingArguments(folder, **options), train_dataset=ROWS, eval_dataset=ROWS[:5],
        compute_metrics=metrics,
    )

def on_one_machine(model, **options):
    trainer = trainer_for(model, "alone", **options)
    with acting(Role()):
        trainer.train()
        trainer.evaluate()
    return trainer

def figures(trainer):
    names = "loss", "grad_norm", "learning_rate", "eval_loss", "eval_mean"
    return [[each.get(name, 0.0) for name in names] for each in trainer.state.log_history]

CLOSE = {"atol": 2e-3, "rtol": 2e-3}
"""


@pytest.fixture
def trainers(three):
    three.run(HELPERS)
    return three


@pytest.mark.parametrize("adapt", ["lambda *models: models", "lora"], ids=["full", "lora"])
def test_a_trainer_logs_saves_and_resumes_as_on_one_machine(trainers, adapt):
    folder = "run " + adapt[:4]
    trainers.run(f"import pytest; adapt, folder = {adapt}, {folder!r}")
    result = trainers.run("""
        model, one = adapt(*both("llama", 0, 0.6, 0.7))
        with pytest.raises(Exception, match="Leave out sync= and max_rows="):
            prepare(trainer_for(model, folder), sync="local")
        trainer = prepare(trainer_for(model, folder))
        trainer.train()
        trainer.evaluate()
    """)
    assert ["train_loss" in each.stdout for each in result.ranks] == [True, False, False]
    trainers.run("""
        expected = on_one_machine(one, save_strategy="no")
        assert expected.state.global_step == 6
        assert_close(figures(trainer), figures(expected), **CLOSE)
        assert bool([*Path(folder).rglob("*.*")]) == (rank == 0)

        (again,) = adapt(both("llama")[0])  # with the blocks on other ranks
        resumed = prepare(trainer_for(again, folder))
        resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-3")
        assert_close(again(**batch(7)).loss, one(**batch(7)).loss, **CLOSE)
        with pytest.raises(UsageError, match="no checkpoint in empty"):
            prepare(trainer_for(again, "empty")).train(resume_from_checkpoint=True)
    """)


def test_a_trainer_says_to_prepare_it_and_then_loads_the_best_model_at_the_end(trainers):
    trainers.run("""
        options = {
            "eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True,
            "metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 1,
            "bf16": True, "use_cpu": True, "gradient_checkpointing": True,
        }
        model, one = both("llama")
        trainer = trainer_for(model, "best", **options)
        with pytest.raises(UsageError, match=r"DDP.* this one is split.*prepare\\(trainer"):
            trainer.train()
        prepare(trainer).train()
        assert trainer.state.best_global_step == 3
        best = whole("../rank 0/best/checkpoint-3")
        for name, ours in model.named_parameters():
            assert ours.is_meta or ours.equal(best.get_parameter(name))
    """)


@pytest.mark.slow
def test_trls_trainer_with_its_own_forward_on_some_of_the_ranks(trainers):
    trainers.run(
        """
        from datasets import Dataset
        from peft import LoraConfig
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast, set_seed
        from trl import SFTConfig, SFTTrainer

        words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
        names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
        data = Dataset.from_list([{"input_ids": [*range(3 + n, 12)]} for n in range(4)])

        def sft(model):
            set_seed(0)
            options = {"per_device_train_batch_size": 2, "learning_rate": 0.01, "logging_steps": 1}
            return SFTTrainer(
                model,
                SFTConfig("sft", use_cpu=True, bf16=False, max_steps=3, **options),
                train_dataset=data,
                processing_class=PreTrainedTokenizerFast(tokenizer_object=words, **names),
                peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]),
            )

        model, one = both("llama", 0, 0.6, 0.7)
        trainer = prepare(sft(model))
        trainer.train()
        assert Path("sft/checkpoint-3/adapter_model.safetensors").exists() == (rank == 1)
        (expected := sft(one)).args.save_strategy = "no"
        with acting(Role()):
            expected.train()
        assert_close(figures(trainer), figures(expected), **CLOSE)

        with pytest.raises(UsageError, match="cannot give router_logits"):
            prepare(sft(both("mixtral", 0, 0.7, 0.7)[0])).train()
        """,
        ranks=[1, 2],
    )
