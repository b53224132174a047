"""Reads a checkpoint's file, of any released format."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from nbdist.errors import UsageError

FORMAT = 2


def is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None  # torch.load does not check the sums
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
        return False


def read(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version = content["format"]
    except (pickle.UnpicklingError, RuntimeError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} is whole, but is no checkpoint that loads safely. Nothing was changed. Give "
            "this run another checkpoint folder."
        ) from error
    if version not in (1, FORMAT):
        raise UsageError(f"{path} is from a newer nbdist. Upgrade nbdist to resume from it.")
    return _from_version_1(content) if version == 1 else content


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    position, order, schedule = old["position"], old["order"], old["schedule"]
    closed, random = position["closed"], order["random"]
    # It lacks the first settings. Those that a scheduler may have changed cannot be checked.
    scheduled = ("lr", "betas", "momentum") if schedule["schedulers"] else ()
    # These schedulers ignore the optimizer's rate, and put their own in "initial_lr".
    own_rate = any(name in ("OneCycleLR", "CyclicLR") for name, _ in schedule["schedulers"])
    first = [
        {key: value for key, value in group.items() if key not in scheduled}
        | ({"lr": group["initial_lr"]} if "initial_lr" in group and not own_rate else {})
        for group in schedule["groups"]
    ]
    return {
        **{key: old[key] for key in ("model", "gradients", "loss", "description")},
        "optimizers": {"0": old["optimizer"]},
        "settings": {"0": schedule | {"first": first}},
        "kept": ([], []),
        "position": {
            "epoch": position["epoch"],
            "done": False,  # It was written before the code that follows the epoch's batches.
            "passes": int(closed),
            "batch": 0 if closed else position["batch"],
            "batches": position["batches"],
            "steps": position["steps"],
        },
        "order": None if closed else order | {"seed": position["epoch"]},
        "random": random,
        "history": None,
        "run": "1",
        "trained": position["steps"],
        "identity": {},
        "data": {},
        "frozen": None,
    }
