"""The GitHub workflows are valid."""

import subprocess

import pytest

from tests.lab import CHECKOUT, need, program


@pytest.mark.slow
def test_actionlint_accepts_the_workflows():
    need("actionlint")
    workflows = list(CHECKOUT.glob(".github/workflows/*.yml"))
    assert workflows
    done = subprocess.run([program("actionlint"), *workflows], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
