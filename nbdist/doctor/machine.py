"""Runs the checks of one machine side by side, so that the slowest alone sets the time."""

import os
import queue
import threading
from collections.abc import Callable, Iterable, Mapping

from nbdist.doctor import network, software
from nbdist.doctor.findings import Finding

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
    ended: queue.SimpleQueue[tuple[str, list[Finding]]] = queue.SimpleQueue()

    def attempt(name: str) -> None:
        try:
            found = list(checks[name]())
        except Exception as error:  # a sick machine must not cost the user the other findings
            found = [Finding(name, "fault", f"This check failed: {type(error).__name__}: {error}")]
        ended.put((name, found))

    for name in checks:
        threading.Thread(target=attempt, args=(name,), name="nbdist-doctor", daemon=True).start()
    results: dict[str, list[Finding]] = {}
    slices = patience * 10  # on Windows, Ctrl+C cannot end one long wait
    while len(results) < len(checks) and slices > 0:
        try:
            results.update([ended.get(timeout=0.1)])
        except queue.Empty:
            slices -= 1
    late = f"This check did not end within {patience:g} s."
    return [f for name in checks for f in results.get(name, [Finding(name, "fault", late)])]
