"""What scripts/dev.py tells the owner of a machine."""

import runpy
from pathlib import Path

verdict = runpy.run_path(str(Path(__file__).parents[1] / "scripts/dev.py"))["verdict"]


def test_a_hardware_run_that_saw_no_gpu_says_so():
    no_cuda, no_mps = "There is no cuda device.", "There is no mps device."
    assert "GPU tests were skipped" in verdict(0, no_cuda + no_mps)
    assert verdict(0, no_mps) == "Nothing failed."
    assert verdict(1, no_cuda) == "Something failed."
