"""Where nbdist keeps its files, and how it writes the private ones."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs


def home() -> Path:
    moved = os.environ.get("NBDIST_HOME", "").strip()
    if moved:
        return Path(moved).expanduser().absolute()
    return platformdirs.user_data_path("nbdist", appauthor=False)


def private_folder(name: str) -> Path:
    """A folder of the home that only this user can open."""
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = home() / name
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def write_private(path: Path, data: bytes, *, replace: bool = True) -> None:
    """Write all or nothing. Without `replace`, the first of several writers wins."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        if not replace:
            with suppress(OSError):  # it exists, or this file system has no hard links
                os.link(draft, path)
        if replace or not path.exists():
            os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
