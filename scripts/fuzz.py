"""Runs the parsers' fuzz tests for longer: python scripts/fuzz.py [ROUNDS [SEED]]"""

import os
import secrets
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ROUNDS = "NBDIST_FUZZ_ROUNDS"


def main(rounds: str = "50000", seed: str = str(secrets.randbelow(10**6))) -> int:
    print(f"{rounds} rounds, seed {seed}", flush=True)
    files = [path for path in ROOT.glob("tests/**/test_*.py") if ROUNDS in path.read_text("utf-8")]
    env = {**os.environ, ROUNDS: rounds, "NBDIST_FUZZ_SEED": seed}
    return subprocess.call(
        [sys.executable, "-m", "pytest", "--timeout=0", *files], cwd=ROOT, env=env
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
