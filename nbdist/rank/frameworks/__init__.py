"""Fits training frameworks to a rank, as each is imported. Nothing here imports one."""

from functools import partial

import torch

from nbdist.compat import torch_checkpoint
from nbdist.compat.frameworks_private import (
    LIGHTNING_ENTER_BARRIER,
    LIGHTNING_RESUME,
    TRANSFORMERS_LOAD_CHECKPOINT,
)
from nbdist.compat.import_hooks import wrap_on_import
from nbdist.rank.frameworks import alone, checkpoints, lightning, tensorboard


def install(device: torch.device) -> None:
    for package in "lightning.pytorch", "pytorch_lightning":
        wrap_on_import(package, {"Trainer.__init__": partial(lightning.init, package, device)})
        wrap_on_import(f"{package}.strategies", {"DDPStrategy.configure_ddp": lightning.wrap_model})
        connector = f"{package}.trainer.connectors.checkpoint_connector"
        wrap_on_import(connector, {LIGHTNING_RESUME: checkpoints.resume_lightning})
    for package in "lightning.fabric", "lightning_fabric":
        init = partial(lightning.init, package, device)
        wrap_on_import(package, {"Fabric.__init__": init, "Fabric.load": checkpoints.load_fabric})
        wrap_on_import(f"{package}.strategies", {"DDPStrategy.setup_module": lightning.wrap_model})
        wrap_on_import(
            f"{package}.plugins", {"TorchCheckpointIO.load_checkpoint": checkpoints.load_lightning}
        )
        wrap_on_import(
            f"{package}.utilities.distributed", {LIGHTNING_ENTER_BARRIER: alone.enter_barrier}
        )
    wrap_on_import(torch_checkpoint.LOADER, {torch_checkpoint.LOAD: checkpoints.load_sharded})
    wrap_on_import("torchmetrics.metric", {"jit_distributed_available": alone.is_distributed})
    wrap_on_import(
        "transformers.trainer",
        {
            "Trainer.save_model": checkpoints.save_transformers,
            "get_last_checkpoint": checkpoints.find_transformers,
            TRANSFORMERS_LOAD_CHECKPOINT: checkpoints.load_transformers,
        },
    )
    wrap_on_import("tensorboard.manager", {"get_all": tensorboard.running_servers})
    wrap_on_import(
        "transformers.training_args", {"TrainingArguments.__post_init__": alone.make_arguments}
    )
    wrap_on_import(
        "transformers.distributed.mixin",
        {"DistributedMixin.should_save_on_this_rank": alone.should_save},
    )
    wrap_on_import(
        "accelerate",
        {
            "Accelerator.load_state": checkpoints.load_accelerate,
            "Accelerator.prepare_model": alone.prepare_model,
            "PartialState.__init__": alone.make_state,
        },
    )
