"""Python runs this at start-up in every descendant of `nbdist run` and `nbdist exec`.

It may be any Python, with or without nbdist, so this file asks little of it.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _arm_the_repairs() -> None:
    try:
        from nbdist.launch import repairs
    except ImportError:
        if importlib.util.find_spec("torch"):
            advice = "so its torch is not repaired. Install nbdist there too."
            print(f"nbdist: {sys.executable} cannot import nbdist, {advice}", file=sys.stderr)
    else:
        repairs.arm()


def _run_the_one_that_this_hides() -> None:
    folders = [os.path.realpath(folder) for folder in sys.path]
    here = os.path.realpath(os.path.dirname(__file__))
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = hidden = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


_arm_the_repairs()
_run_the_one_that_this_hides()
