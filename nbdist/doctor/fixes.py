"""Command lines that mend this machine. The doctor prints them; only the worker kit runs any."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from nbdist.system import NAME
from nbdist.system.gpus import Driver, Gpu


def python() -> str:
    """How to say this very Python in a terminal."""
    found = shutil.which("python")
    if found and os.path.normcase(found) == os.path.normcase(sys.executable):
        return "python"
    quote = subprocess.list2cmdline if NAME == "Windows" else shlex.join
    return quote([sys.executable])


def install_line(requirements: Sequence[str]) -> str:
    """The command that installs these. Double quotes keep < and > from every system's shell."""
    quoted = " ".join(f'"{each.partition(";")[0].strip()}"' for each in requirements)
    if importlib.util.find_spec("pip") is None:  # as in an environment that uv has made
        return f'uv pip install --python "{sys.executable}" {quoted}'
    return f"{python()} -m pip install {quoted}"


def torch_build(cards: Sequence[Gpu], driver: Driver | None) -> str | None:
    """The build of torch for these cards and this driver, or None if no build has them."""
    if not cards or driver is None:
        return "cpu"
    # The newest card decides: it is the one that the user means to train on.
    card = max(card.capability for card in cards)
    if card < (5, 0) or driver.cuda < (11, 0):
        return None
    if driver.cuda < (12, 0):  # within a major version, an older driver runs a newer CUDA
        return "cu118"
    # CUDA 13 has dropped every card before Turing, and 12.6 predates Blackwell.
    oldest = min(card.capability for card in cards)
    if driver.cuda >= (13, 0) and (oldest >= (7, 5) or card >= (10, 0)):
        return "cu130"
    return "cu128" if card >= (10, 0) else "cu126"


def install_torch(build: str) -> list[list[str]]:
    """Arguments to Python. uv knows where PyTorch keeps each build, which pip does not."""
    if build == "cpu" and NAME != "Linux":
        return [["-m", "pip", "install", "--upgrade", "torch"]]
    afresh = ["--upgrade-package", "torch", "--reinstall-package", "torch"]
    return [
        ["-m", "pip", "install", "--upgrade", "uv"],
        ["-m", "uv", "pip", "install", *afresh, "--torch-backend", build, "torch"],
    ]


def install_torch_lines(build: str) -> tuple[str, ...]:
    return tuple(" ".join([python(), *arguments]) for arguments in install_torch(build))


def unset(names: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """Advice and commands that clear environment variables in the terminal at hand."""
    if NAME == "Windows":
        advice = f"In PowerShell (in cmd, type  set {names[0]}=  instead):"
        return advice, ("Remove-Item " + ", ".join(f"Env:{name}" for name in names),)
    return "", ("unset " + " ".join(names),)
