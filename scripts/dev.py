"""Sets up .venv, then runs the demo, the tests or the linters. Needs only Python."""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
VENV = CHECKOUT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")
TORCH = "torch==2.13.0"


def run(*argv: object) -> int:
    path = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"
    environment = {**os.environ, "PATH": path, "VIRTUAL_ENV": str(VENV)}
    return subprocess.call([str(word) for word in argv], cwd=CHECKOUT, env=environment)


def has(module: str) -> bool:
    probe = f"import importlib.util; raise SystemExit(not importlib.util.find_spec({module!r}))"
    return PYTHON.exists() and run(PYTHON, "-c", probe) == 0


def pip_install(*arguments: str) -> None:
    print("Installing", *arguments, flush=True)
    if run(PYTHON, "-m", "pip", "install", "-qq", *arguments):
        sys.exit("pip failed, for the reason above. Run this again when that is mended.")


def set_up(*requirements: str) -> None:
    """Installs the checkout, unless this pyproject.toml was already installed in this way."""
    wanted = (CHECKOUT / "pyproject.toml").read_bytes() + repr((CHECKOUT, requirements)).encode()
    stamp = VENV / f"installed-{hashlib.sha256(wanted).hexdigest()[:12]}"
    if stamp.exists() and PYTHON.exists():
        return
    if not has("pip"):
        print("Making", VENV, flush=True)
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    if not has("torch"):  # A build that its owner chose stays.
        pip_install(TORCH)
    pip_install("--editable", *requirements)
    stamp.touch()


def demo() -> int:
    set_up(".", "nbclient", "nbformat")
    return run(PYTHON, "scripts/run_notebook.py", "notebooks/Ops.ipynb")


def test(lab: bool, pytest_arguments: list[str]) -> int:
    set_up(".[dev]")
    os.environ["NBDIST_NO_LAB"] = "" if lab else "1"
    # The tests start a thousand processes, and each would compile nbdist again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if not lab:
        print(
            "Leaving out the slow tests and those that need the lab. --lab adds them.", flush=True
        )
    elif status := run(PYTHON, "-m", "tests.lab"):
        return status
    in_parallel = ["--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder"]
    selection = [] if lab else ["-m", "not slow"]
    return run(PYTHON, "-m", "pytest", *in_parallel, *selection, *pytest_arguments)


def hardware() -> int:
    """What only a real Mac, Windows PC or GPU can show, as a report to send to the project."""
    set_up(".[dev]")
    probe = "import torch; raise SystemExit(torch.cuda.device_count() or torch.mps.device_count())"
    gpu = run(PYTHON, "-c", probe) != 0
    steps = [["nbdist", "doctor"], ["pytest", "--tb=short", *hardware_tests(gpu)]]
    report, status = CHECKOUT / "hardware-report.txt", 0
    print("This takes a few minutes, and its output goes to the report.", flush=True)
    with report.open("w", encoding="utf-8") as file:
        for step in steps:
            print("$", *step, flush=True)
            print("$", *step, file=file, flush=True)
            env = {**os.environ, "PYTHONUTF8": "1"}
            argv = [str(PYTHON), "-m", *step]
            status |= subprocess.call(argv, cwd=CHECKOUT, env=env, stdout=file, stderr=file)
    print(verdict(status, gpu))
    print(f"The report is in {report}")
    print("It holds this machine's name, addresses and paths, so read it before you send it.")
    return status


def hardware_tests(gpu: bool) -> list[str]:
    """With no GPU, tests/gpu would run on a simulated one, and say nothing of this machine."""
    tests = ["system", "worker", "fleet/test_mistakes.py", "fleet/test_values.py"]
    return [f"tests/{name}" for name in (["gpu", *tests] if gpu else tests)]


def verdict(status: int, gpu: bool) -> str:
    outcome = "Something failed." if status else "Nothing failed."
    if not gpu:
        return f"{outcome} The GPU tests were skipped, because the torch in .venv sees no GPU."
    return outcome


def lint() -> int:
    set_up(".[dev]")
    checks = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]
    failed = []
    for name, *arguments in checks:
        print("$", name, *arguments, flush=True)
        if run(PROGRAMS / name, *arguments):
            failed.append(" ".join([name, *arguments]))
    if failed:
        print("Failed:", ", ".join(failed))
    return 1 if failed else 0


def main() -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"nbdist needs Python 3.10 or later, and this is {sys.version.split()[0]}.")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run notebooks/Ops.ipynb on two local ranks")
    commands.add_parser("hardware", help="test this machine's GPU and system; write a report")
    commands.add_parser("lint", help="run ruff, mypy and import-linter")
    tests = commands.add_parser(
        "test", help="run the tests; other arguments go to pytest", allow_abbrev=False
    )
    tests.add_argument(
        "--lab",
        action="store_true",
        help="add the slow tests, and those that need Wine, namespaces or a browser",
    )
    options, rest = parser.parse_known_args()
    if options.command == "test":
        return test(options.lab, rest)
    if rest:
        parser.error(f"{options.command} takes no arguments")
    return {"demo": demo, "hardware": hardware, "lint": lint}[options.command]()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
