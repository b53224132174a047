"""Refuses, with the reason, what torch and peft cannot do to a split model."""

from collections.abc import Callable
from functools import cache
from typing import Any

from nbdist.compat.import_hooks import wrap_now_or_on_import
from nbdist.errors import UsageError
from nbdist.pipeline.blocks import holders
from nbdist.pipeline.pipeline import pipeline_of

_RANDOM_STARTS = True, False, "gaussian", "orthogonal"
"""The values of `init_lora_weights` that do not read the model's own weights."""


@cache
def install() -> None:
    wrap_now_or_on_import("torch.nn.parallel", {"DistributedDataParallel.__init__": _start_ddp})
    wrap_now_or_on_import("peft.peft_model", {"PeftModel.__init__": _start_peft})
    wrap_now_or_on_import("peft.tuners.tuners_utils", {"BaseTuner.merge_and_unload": _merge})


def check_not_split(model: Any, sharer: str) -> None:
    """`sharer` names what would give each rank a share of the batch."""
    if hasattr(model, "modules") and pipeline_of(model):
        raise UsageError(
            f"{sharer} needs the whole model on each rank, and this one is split. Train it as it "
            "is, in the loop of one machine. For a Trainer, first call  trainer = "
            "nbdist.train.prepare(trainer)"
        )


def _start_ddp(
    plain: Callable[..., None], ddp: Any, module: Any, *args: Any, **kwargs: Any
) -> None:
    check_not_split(module, "DDP, which a Trainer or an Accelerator adds,")
    plain(ddp, module, *args, **kwargs)


def _start_peft(
    plain: Callable[..., None], peft: Any, model: Any, peft_config: Any, *args: Any, **kwargs: Any
) -> None:
    if pipeline := pipeline_of(model):
        if peft_config.is_prompt_learning:
            raise UsageError(
                f"A split model cannot take a {type(peft_config).__name__}, which feeds its "
                "layers from outside. Use an adapter that sits in them, such as LoraConfig."
            )
        if (start := getattr(peft_config, "init_lora_weights", True)) not in _RANDOM_STARTS:
            raise UsageError(
                f"init_lora_weights={start!r} reads weights that other ranks hold. Leave it out."
            )
    plain(peft, model, peft_config, *args, **kwargs)
    if pipeline:
        holders(model, pipeline.placement)  # refuses adapters that share weights between blocks


def _merge(
    plain: Callable[..., Any],
    tuner: Any,
    progressbar: bool = False,
    safe_merge: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if safe_merge and pipeline_of(tuner):
        raise UsageError("safe_merge=True reads weights that other ranks hold. Leave it out.")
    return plain(tuner, progressbar, safe_merge, *args, **kwargs)
