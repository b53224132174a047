"""Command lines that mend this machine. The doctor prints them; only the worker kit runs any."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

import psutil

from nbdist.system import NAME
from nbdist.system.gpus import Driver, Gpu

_RULE = 'name="nbdist"'
_PRIVATE = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16")


def python() -> str:
    """How to say this very Python in a terminal."""
    found = shutil.which("python")
    if found and os.path.normcase(found) == os.path.normcase(sys.executable):
        return "python"
    quote = subprocess.list2cmdline if NAME == "Windows" else shlex.join
    return quote([sys.executable])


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


def firewall(ports: range, *, allow: bool = True) -> tuple[str, ...]:
    """Lets in connections from private networks, or takes that back. Needs an administrator."""
    # Gloo's ports cannot be chosen, so where a rule can name a program it does.
    program = _real_interpreter()
    if NAME == "Windows":
        rule = f'{_RULE} dir=in program="{program}"'
        if not allow:
            return (f"netsh advfirewall firewall delete rule {rule}",)
        scope = "action=allow protocol=TCP profile=private remoteip=localsubnet"
        return (f"netsh advfirewall firewall add rule {rule} {scope}",)
    if NAME == "macOS":
        tool = "sudo /usr/libexec/ApplicationFirewall/socketfilterfw"
        verbs = ("--add", "--unblockapp") if allow else ("--remove",)
        return tuple(f"{tool} {verb} {shlex.quote(program)}" for verb in verbs)
    if shutil.which("firewall-cmd"):
        verb = f"sudo firewall-cmd --permanent --{'add' if allow else 'remove'}-rich-rule"
        accept = f"port port={ports[0]}-{ports[-1]} protocol=tcp accept"
        rules = [f"{verb} 'rule family=ipv4 source address={net} {accept}'" for net in _PRIVATE]
        return (*rules, "sudo firewall-cmd --reload")
    verb = "sudo ufw allow" if allow else "sudo ufw delete allow"
    return tuple(f"{verb} from {n} to any port {ports[0]}:{ports[-1]} proto tcp" for n in _PRIVATE)


def _real_interpreter() -> str:
    """A virtual environment's python.exe, like a framework's python, only starts this one."""
    if sys.platform == "win32":
        import _winapi

        return _winapi.GetModuleFileName(0)
    return psutil.Process().exe()


def unset(names: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """Advice and commands that clear environment variables in the terminal at hand."""
    if NAME == "Windows":
        advice = f"In PowerShell (in cmd, type  set {names[0]}=  instead):"
        return advice, ("Remove-Item " + ", ".join(f"Env:{name}" for name in names),)
    return "", ("unset " + " ".join(names),)
