"""The public surface. Programs rely on it, so a line here may be added but never removed."""

import inspect
import re
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell

import nbdist
from nbdist import cli
from nbdist.cli import fleets, lessons, peers
from nbdist.worker import command

ROOT = Path(__file__).parents[1]
CELL_FLAGS = "--each-machine --timeout --background --trace --setup --elastic"

MAGICS = {
    "%dist_init": "-n --num-processes -w --workers --port -a --master-addr -g --gpu-ids --device "
    "--backend --wait --grace -t --timeout --code --no-check --keep",
    "%%distributed": f"--ranks --rank {CELL_FLAGS}",
    "%%rank": CELL_FLAGS,
    "%dist_push": "--ranks --rank --split --setup",
    "%dist_pull": "--rank --pickle",
    "%dist_put": "--ranks --rank --to --watch",
    "%dist_pool": "--ranks --rank --retries --pickle",
    "%dist_mirror": "--rank",
    "%dist_forward": "--rank --to --stop",
    "%dist_get": "--rank --to",
    "%dist_mode": "-e --enable -d --disable",
    "%dist_doctor": "--save",
    "%dist_reset": "--ranks --rank",
    "%dist_timeline": "--save --clear",
    **dict.fromkeys(("%%local", "%dist_status", "%dist_wait"), ""),
    **dict.fromkeys(("%dist_interrupt", "%sync"), ""),
    **dict.fromkeys(("%dist_install", "%dist_env"), ""),
    "%dist_shutdown": "--port",
    "%timeline_save": "",
}
ALIASES = {"%dist_debug", "%dist_sync_ide", "%timeline_debug", "%timeline_clear"}

METHODS = {
    "configure": "num_processes workers port master_addr gpu_ids device backend wait grace code "
    "check on_status keep",
    "run": "code ranks each_machine timeout trace number check on_update on_input setup elastic",
    "submit": "code ranks each_machine timeout trace number setup elastic",
    "push": "values ranks split progress setup",
    "pull": "expression rank pickle progress",
    "put": "paths ranks to progress watch",
    "executor": "ranks retries pickle",
    "mirror": "path rank progress",
    **dict.fromkeys(("forward", "stop_forwarding"), "port rank to"),
    "get": "paths rank to progress",
    "install": "names on_update",
    "env": "names",
    "status": "measure",
    "timeline": "clear",
    "doctor": "save",
    "reset": "on_status ranks",
    **dict.fromkeys(("sync", "shutdown", "detach"), ""),
}


def flags_of(parser):
    flags = (flag for action in parser._actions for flag in action.option_strings)
    return " ".join(flag for flag in flags if flag not in ("-h", "--help"))


@pytest.fixture(scope="module")
def magics():
    shell = InteractiveShell()

    def registered():
        kinds = shell.magics_manager.magics
        marks = (("%", "line"), ("%%", "cell"))
        return {mark + name: magic for mark, kind in marks for name, magic in kinds[kind].items()}

    shell.find_line_magic("debug")  # IPython loads some of its own on first use
    before = registered()
    nbdist.load_ipython_extension(shell)
    yield {name: magic for name, magic in registered().items() if name not in before}
    nbdist.unload_ipython_extension(shell)


def test_the_magics_and_their_flags(magics):
    assert magics.keys() == MAGICS.keys() | ALIASES
    assert {name: flags_of(magics[name].parser) for name in MAGICS} == MAGICS


def test_every_magic_explains_itself_and_is_in_the_manual(magics):
    manual = "".join(
        (ROOT / "docs" / page).read_text("utf-8") for page in ("reference.md", "nbdistributed.md")
    )
    for name, magic in magics.items():
        assert len(magic.__doc__) > 20 and name in manual
        for flag in MAGICS.get(name, "").split():
            assert re.search(rf"[` ]{flag}[` ]", manual), flag


def test_the_commands_and_their_flags():
    assert set(cli.COMMANDS) == {
        *("worker", "doctor", "lessons", "peers", "fleets", "run", "exec", "bench")
    }
    assert flags_of(command.parser()) == (
        "--host --port --code -n --num-processes -g --gpu-ids --device --name --workdir "
        "-v --verbose"
    )
    assert (flags_of(peers.parser()), flags_of(lessons.parser())) == ("--forget", "--no-solutions")
    assert flags_of(fleets.parser()) == "--end"


def test_the_names_of_the_package():
    assert " ".join(getattr(nbdist, name).__name__ for name in nbdist.__all__) == (
        "Cell CellError CellResult Checkup Cluster FleetError Forward Mirrored NbdistError "
        "Pool RankResult Status TransferError Transferred UsageError"
    )


def test_the_methods_of_a_cluster_and_of_a_cell():
    methods = inspect.getmembers(nbdist.Cluster, inspect.isfunction)
    assert {
        name: " ".join(list(inspect.signature(method).parameters)[1:])
        for name, method in methods
        if name[0] != "_"
    } == METHODS
    public = [name for name in dir(nbdist.Cell) if name[0] != "_"]
    assert public == ["done", "interrupt", "result", "updates", "wait"]


def test_what_training_and_a_pool_offer():
    from nbdist import train

    def public(kind):
        return " ".join(name for name in dir(kind) if name[0] != "_")

    assert train.__all__ == ["Loader", "Plan", "map_batches", "prepare"]
    assert " ".join(inspect.signature(train.prepare).parameters) == (
        "model optimizer loader sync checkpoint checkpoint_every max_rows keep"
    )
    assert public(nbdist.Pool) == "interrupt last_map map shutdown submit"
    assert public(train.Loader) == "batch epochs history log loss mean original plan record step"
