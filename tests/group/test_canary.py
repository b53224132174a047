"""The canary as its agent runs it, on one machine."""

import socket
import subprocess
import sys

import msgspec
import pytest

from nbdist.wire.group import CanaryPlan, CanaryReady, CanaryResult

pytestmark = pytest.mark.slow


@pytest.fixture
def canary():
    command = [sys.executable, "-m", "nbdist.group.canary"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process, msgspec.json.decode(process.stdout.readline(), type=CanaryReady).port
        finally:
            process.kill()


def result_of(process, plan):
    line, _ = process.communicate(msgspec.json.encode(plan) + b"\n")
    return msgspec.json.decode(line, type=CanaryResult)


def test_one_machine_proves_gloo_alone(canary):
    process, port = canary
    assert result_of(process, CanaryPlan(0, ("127.0.0.1",), port)).failure is None


def test_a_store_that_is_not_there_is_a_failure_with_its_reason(canary):
    process, _ = canary
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        plan = CanaryPlan(1, ("127.0.0.1",) * 2, closed.getsockname()[1])
        assert "refused" in result_of(process, plan).failure


def test_a_canary_that_is_not_needed_exits(canary):
    process, _ = canary
    assert process.communicate(b"") == (b"", None) and process.returncode == 0
