import shutil
import sys
from pathlib import Path

import pytest

from nbdist.transfer.files.ledger import Arrival, Ledger


@pytest.mark.skipif(sys.platform == "win32", reason="The sample has POSIX paths.")
def test_the_stored_sample_of_version_1_is_read_whole(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "stored", tmp_path / "transfers")
    monkeypatch.setenv("NBDIST_HOME", str(tmp_path))
    watched, mirrored = Path("/nbdist-sample/model.py"), Path("/nbdist-sample/best.pt")
    copies, mirrors = Ledger(), Ledger("mirror")
    assert copies.get(watched) == Arrival(b"watched", 1_700_000_000_000_000_001, "a watch")
    assert copies.brought_by("a watch") == [watched]
    assert (copies.get(mirrored), mirrors.get(mirrored)) == (Arrival(), Arrival(b"mirrored", 2))
    copies.close(), mirrors.close()
