"""Help after an error that comes from a mistyped magic, or from code on the wrong side."""

import difflib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from IPython.core.error import UsageError

from nbdist.client.cells.missing_files import file_hints
from nbdist.client.cells.missing_modules import module_hints
from nbdist.coordinator.snapshots import CellError, CellResult
from nbdist.flags import spell_path, spell_ranks
from nbdist.magics.device_hints import device_hints
from nbdist.magics.notebook import Notebook, NotebookMagics

_MISSING = re.compile(r"name '(\w+)' is not defined")
_NO_MAGIC = re.compile(r"(?:Line magic function|Cell magic) `(%%?\S+)` not found\.")
_NO_SHARD = re.compile(r"such file or directory: '(.{1,1000}?)[/\\]+(\.metadata|\w+\.distcp)'")
_GIVEN_TO_RANKS = ("torch", "dist", "rank", "world_size", "local_rank", "device")


def with_hints(result: CellResult, shell: Any) -> CellResult:
    """Add a note for each name, magic or module that a rank missed and the notebook has, and
    for a sharded checkpoint or code that assumed one machine.
    """
    hints = {}
    for failure in (rank.failure for rank in result.ranks if rank.failure is not None):
        if failure.name == "NameError" and (match := _MISSING.match(failure.message)):
            if (name := match[1]) in shell.user_ns:
                hints[name] = f"{name} exists only in the notebook. Send it with  %dist_push {name}"
        elif (match := _NO_MAGIC.match(failure.message)) and match[1] in _our_magics(shell):
            hints[match[1]] = f"{match[1]} works only in the notebook. Give it a cell of its own."
        elif failure.name == "CheckpointException" and (match := _NO_SHARD.search(failure.message)):
            folder = spell_path(re.sub(r"\\+", "/", match[1]))
            hints["/"] = (
                "Each machine has saved only its own ranks' part of a sharded checkpoint. "
                f"Give every machine all of it with  %dist_mirror {folder}"
            )
    modules = module_hints(result.ranks) if result.done else []  # too slow for every snapshot
    files = file_hints(result.ranks) if result.done else []
    notes = (*hints.values(), *modules, *files, *device_hints(result.ranks))
    return replace(result, notes=(*result.notes, *notes)) if notes else result


def _magics(shell: Any) -> dict[str, Any]:
    return {
        prefix + name: magic
        for kind, prefix in (("line", "%"), ("cell", "%%"))
        for name, magic in shell.magics_manager.magics[kind].items()
    }


def _our_magics(shell: Any) -> set[str]:
    return {
        name
        for name, magic in _magics(shell).items()
        if isinstance(getattr(magic, "__self__", None), NotebookMagics)
    }


def _magic_meant(typed: str, shell: Any) -> str | None:
    """The nearest of all magics, if it is one of ours."""
    nearest = difflib.get_close_matches(typed.lower(), _magics(shell), n=1, cutoff=0.75)
    return nearest[0] if nearest and nearest[0] in _our_magics(shell) else None


def _way_to(name: str, ranks: list[int]) -> str:
    pull = f"{name} = %dist_pull --rank {ranks[0]} {name}"
    fetch = "." if name in _GIVEN_TO_RANKS else f", or fetch it with  {pull}"
    return f"{name} exists only on {spell_ranks(ranks)}. Begin the cell with %%distributed{fetch}"


@contextmanager
def installed(notebook: Notebook) -> Iterator[None]:
    shell = notebook.shell

    def hint(result: Any) -> None:
        error = getattr(result, "error_in_exec", None)
        match = _MISSING.match(str(error)) if isinstance(error, NameError) else None
        if match and notebook.frontend and (ranks := notebook.frontend.ranks_that_have(match[1])):
            print(_way_to(match[1], ranks), file=sys.stderr)
        match = _NO_MAGIC.match(str(error)) if isinstance(error, UsageError) else None
        if match and (meant := _magic_meant(match[1], shell)):
            print(f"Did you mean {meant}?", file=sys.stderr)

    local_debug = shell.find_line_magic("debug")

    def debug(line: str = "", *rest: Any, **options: Any) -> Any:
        error = getattr(sys, "last_value", None)
        failed = error.result.ranks if isinstance(error, CellError) and not line.strip() else ()
        for rank in failed:
            if rank.state == "failed":
                return shell.run_cell_magic("rank", str(rank.rank), "%debug\n")
        return local_debug(line, *rest, **options)

    debug.__doc__ = f"After a failed %%distributed cell, debug the rank.\n\n{local_debug.__doc__}"
    debug.__dict__.update(local_debug.__dict__)  # IPython's marks, such as needs_local_scope
    magics = shell.magics_manager.magics["line"]
    magics["debug"] = debug
    shell.events.register("post_run_cell", hint)
    yield
    shell.events.unregister("post_run_cell", hint)
    magics["debug"] = local_debug
