"""Trainers of Transformers' as tutorials write them, which run on a fleet and on one machine."""

import os

import torch
import transformers as t
from torch.nn.utils.rnn import pad_sequence

from nbdist.train import prepare

WORDS = 32
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "vocab_size": WORDS, "pad_token_id": 0}


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (count,), generator=generator).tolist()
    return [torch.randint(1, WORDS, (n,), generator=generator).tolist() for n in lengths]


def pad(rows):
    ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def for_language(rows):
    batch = pad(rows)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)}


def for_classes(rows):
    return pad(rows) | {"labels": torch.tensor([row["input_ids"][0] % 3 for row in rows])}


def llama():
    return t.LlamaForCausalLM(t.LlamaConfig(**SIZES))


def language(arguments, **given):
    return t.Trainer(llama(), t.TrainingArguments(**arguments), for_language, **given)


def lora(arguments, **given):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(llama(), LoraConfig(r=2, task_type="CAUSAL_LM"))
    return t.Trainer(model, t.TrainingArguments(**arguments), for_language, **given)


class ClassWeights(t.Trainer):
    """It ignores num_items_in_batch, as most overrides do."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        weights = torch.tensor([1.0, 5.0, 0.2], device=labels.device)
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels, weights)
        return (loss, outputs) if return_outputs else loss


def classes(arguments, **given):
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = t.BertForSequenceClassification(t.BertConfig(num_labels=3, **SIZES, **dropout))

    def accuracy(output):
        return {"accuracy": float((output.predictions.argmax(1) == output.label_ids).mean())}

    given["compute_metrics"] = accuracy
    return ClassWeights(model, t.TrainingArguments(**arguments), for_classes, **given)


def of_trl(method, model, row, arguments, given):
    """`row` makes a row of that method's data from a list of tokens."""
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(n): n for n in range(WORDS)}, "1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = t.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    for name in "train_dataset", "eval_dataset":
        given[name] = Dataset.from_list([row(each["input_ids"]) for each in given[name]])
    given |= {"processing_class": tokenizer, "peft_config": LoraConfig(r=2)}
    config = getattr(trl, f"{method}Config")(**arguments, bf16=False)
    return getattr(trl, f"{method}Trainer")(model, args=config, **given)


def spelled(ids):
    return "".join(f"{n} " for n in ids)


def sft(arguments, **given):
    return of_trl("SFT", llama(), lambda ids: {"input_ids": ids}, arguments, given)


def kto(arguments, **given):
    def row(ids):
        return {"prompt": spelled(ids[:2]), "completion": spelled(ids[2:]), "label": ids[0] > 16}

    return of_trl("KTO", llama(), row, arguments, given)


def reward(arguments, **given):
    def row(ids):
        return {"chosen": spelled(ids), "rejected": spelled(ids[::-1])}

    model = t.LlamaForSequenceClassification(t.LlamaConfig(num_labels=1, **SIZES))
    return of_trl("Reward", model, row, arguments, given)


class Each(t.TrainerCallback):
    def __init__(self, function):
        self.function = function

    def on_step_begin(self, args, state, control, **given):
        self.function(state.global_step)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        rows, worker = texts(29, 0), torch.utils.data.get_worker_info()
        own = [rows[:6], rows[6:]][worker.id] if worker else rows  # The first ends early.
        return ({"input_ids": ids} for ids in own)


def make(
    kind="language",
    batch=4,
    accumulate=1,
    patience=None,
    each=None,
    seed=0,
    stream=False,
    **arguments,
):
    """SGD shows a gradient's scale, which Adam would hide. The last batch and step are short."""
    arguments = {
        "output_dir": "out",
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulate,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.3,
        "warmup_steps": 2,
        "max_grad_norm": 0.8,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "include_num_input_tokens_seen": "non_padding",
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
    } | arguments
    callbacks = [t.EarlyStoppingCallback(patience)] if patience else []
    torch.manual_seed(seed)
    return globals()[kind](
        arguments,
        train_dataset=Stream() if stream else list(Stream()),
        eval_dataset=[{"input_ids": ids} for ids in texts(9, 1)],
        callbacks=callbacks + ([Each(each)] if each else []),
    )


def train(sync="exact", resume=None, **options):
    """With no `sync`, the Trainer is not prepared."""
    trainer = make(**options)
    trainer = prepare(trainer, sync=sync) if sync else trainer
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def outcome(trainer):
    """The weights and the logs, without what depends on the clock or on a rank's padding."""
    logs = [
        {k: float(v) for k, v in entry.items() if not k.endswith(("runtime", "second", "flos"))}
        for entry in trainer.state.log_history
    ]
    weights = torch.cat([p.detach().cpu().flatten() for p in trainer.model.parameters()])
    return {"weights": weights, "logs": logs}


def checkpoints():
    return sorted(name for name in os.listdir("out") if name.startswith("checkpoint"))
