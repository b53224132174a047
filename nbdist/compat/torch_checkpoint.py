"""What nbdist knows of the insides of torch.distributed.checkpoint. Run on 2.13."""

from pathlib import Path
from typing import Any

LOADER, LOAD = "torch.distributed.checkpoint.state_dict_loader", "_load_state_dict"
"""The module and the function through which every load and conversion goes."""
METADATA = ".metadata"


def files_of(reader: Any) -> set[Path]:
    """A FileSystemReader's metadata file, and the shards that it names."""
    shards = (each.relative_path for each in reader.read_metadata().storage_data.values())
    return {Path(reader.path, name) for name in {METADATA, *shards}}
