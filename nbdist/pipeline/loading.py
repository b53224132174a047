"""Loads a Transformers model so that each rank reads only its own part."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nbdist.compat import transformers_loading
from nbdist.errors import UsageError
from nbdist.pipeline import pretrained
from nbdist.pipeline.blocks import find_blocks, plan
from nbdist.pipeline.micro_batches import check_count
from nbdist.pipeline.model import install
from nbdist.pipeline.ranks import Ranks

_PLACING = "device_map", "tp_plan", "tp_size", "distributed_config", "output_loading_info"


def load(
    name: str | os.PathLike[str],
    cls: Any = None,
    max_memory: int | str | None = None,
    *,
    micro_batches: int | None = None,
    **kwargs: Any,
) -> Any:
    """`cls.from_pretrained(name, **kwargs)`, with the layers spread over the cell's ranks.

    `cls` is AutoModelForCausalLM by default. `max_memory` is what this rank may use, as "6GB" or in
    bytes, and by default what is free. `micro_batches` replaces the automatic choice.
    """
    check_count(micro_batches)
    for option in _PLACING:
        if kwargs.get(option):
            raise UsageError(f"load places the model itself, and takes no {option}. Leave it out.")
    if kwargs.get("quantization_config") or kwargs.get("gguf_file"):
        raise UsageError(pretrained.QUANTIZED)
    ranks = Ranks(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    empty = ranks.each("reading the configuration", partial(_without_weights, name, cls, kwargs))
    placement = plan(empty, ranks, max_memory)

    blocks = {block: index for index, block in enumerate(find_blocks(empty))}
    own = placement.blocks_of(ranks.me)
    mine = {path: blocks[m] in own for path, m in empty.named_modules() if m in blocks}
    mine[""] = ranks.me == placement.leader
    device_map = {path: ranks.device if here else "meta" for path, here in mine.items()}

    def read() -> Any:
        with transformers_loading.skipping_meta(ranks.device):
            return _class(cls).from_pretrained(name, device_map=device_map, **kwargs)

    model = ranks.each("reading the weights", read)
    # A file may hold both of two tied weights, and only a rank that reads them sees them equal.
    count = len(list(model.parameters()))
    if ranks.agree("counting the weights", count)[placement.leader] < count:
        model.tie_weights()
    return install(model, ranks, placement, micro_batches)


def _class(cls: Any) -> Any:
    from transformers import AutoModelForCausalLM

    return cls or AutoModelForCausalLM


def _without_weights(name: str | os.PathLike[str], cls: Any, kwargs: dict[str, Any]) -> Any:
    """The model on the meta device, which takes only its configuration to build."""
    from transformers import AutoConfig, PreTrainedConfig

    cls, options = _class(cls), dict(kwargs)
    dtypes = options.pop("dtype", None), options.pop("torch_dtype", None)
    config = options.pop("config", None) or name
    if Path(name, "adapter_config.json").exists():
        raise UsageError(
            f"{name} holds an adapter. Load its base model, and then call  "
            f"model.load_adapter({str(name)!r})"
        )
    if not isinstance(config, PreTrainedConfig):
        reader = getattr(cls, "config_class", AutoConfig)
        config = reader.from_pretrained(config, return_unused_kwargs=True, **options)[0]
    with torch.device("meta"):
        if hasattr(cls, "from_config"):
            model = cls.from_config(config, trust_remote_code=options.get("trust_remote_code"))
        else:
            model = cls(config)
    pretrained.check_supported(model)
    dtype = next((each for each in dtypes if each not in (None, "auto")), config.dtype)
    if not isinstance(dtype := getattr(torch, str(dtype), dtype), torch.dtype | None):
        raise UsageError(f'dtype must be one of torch\'s, such as "bfloat16", and not {dtype!r}.')
    return model.to(dtype or torch.float32)
