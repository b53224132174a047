"""Runs the checks of one machine side by side, so that the slowest alone sets the time."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from nbdist.doctor import network, software
from nbdist.doctor.findings import Finding
from nbdist.doctor.patience import side_by_side

Check = Callable[[], Iterable[Finding]]

PATIENCE = software.TORCH_PATIENCE + 5
"""Seconds after which a check is given up, whatever it is stuck in."""


def own_checks(environment: Mapping[str, str] = os.environ) -> dict[str, Check]:
    return {
        "python": lambda: [software.check_python()],
        "torch": software.check_torch,
        "environment": lambda: software.check_environment(environment),
        "interfaces": network.check_interfaces,
        "host name": lambda: [network.check_host_name()],
    }


def run(checks: Mapping[str, Check], patience: float = PATIENCE) -> list[Finding]:
    """Every check's findings, in the order of the checks."""
    outcomes = side_by_side({name: partial(_carry_out, checks[name]) for name in checks}, patience)
    findings = []
    for name in checks:
        found = outcomes.get(name)
        if found is None:
            found = [Finding(name, "fault", f"This check did not end within {patience:g} s.")]
        elif isinstance(found, Exception):
            found = [Finding(name, "fault", f"This check failed: {type(found).__name__}: {found}")]
        findings += found
    return findings


def _carry_out(check: Check) -> list[Finding]:
    return list(check())
