import os
import sys

import pytest

from nbdist import Cluster
from tests.fleet.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="uses sh")]


def test_the_machine_is_kept_awake_while_a_cell_runs_and_no_longer(tmp_path, monkeypatch):
    awake = tmp_path / "awake"
    for name in ("systemd-inhibit", "caffeinate"):  # each runs its last argument, and holds on
        program = tmp_path / name
        program.write_text(
            f'#!/bin/sh\ntouch "{awake}"; for last; do :; done; $last; rm "{awake}"\n'
        )
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with Cluster(1) as cluster:
        assert not awake.exists()
        cluster.run(
            f"import os, time\nwhile not os.path.exists({str(awake)!r}): time.sleep(0.01)",
            timeout=120,
        )
        eventually(lambda: not awake.exists())
