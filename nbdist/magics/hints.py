"""Help after an error that comes from mixing up the notebook and its ranks."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nbdist.coordinator.records import CellError, CellResult
from nbdist.flags import spell_ranks
from nbdist.magics.notebook import Notebook

_MISSING = re.compile(r"name '(\w+)' is not defined")


def with_push_hints(result: CellResult, namespace: Mapping[str, object]) -> CellResult:
    """Add a note for each name that a rank missed and the notebook has."""
    names = {
        match[1]: None
        for rank in result.ranks
        if rank.failure is not None and rank.failure.name == "NameError"
        if (match := _MISSING.match(rank.failure.message)) and match[1] in namespace
    }
    hints = [
        f"{name} exists only in the notebook. Send it with  %dist_push {name}" for name in names
    ]
    return replace(result, notes=(*result.notes, *hints)) if hints else result


@contextmanager
def installed(notebook: Notebook) -> Iterator[None]:
    shell = notebook.shell

    def hint_at_pull(result: Any) -> None:
        error = getattr(result, "error_in_exec", None)
        match = _MISSING.match(str(error)) if isinstance(error, NameError) else None
        if match and notebook.frontend and (ranks := notebook.frontend.ranks_that_have(match[1])):
            print(
                f"{match[1]} exists only on {spell_ranks(ranks)}. Begin the cell with "
                f"%%distributed, or fetch it with  {match[1]} = %dist_pull {match[1]}",
                file=sys.stderr,
            )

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
    shell.events.register("post_run_cell", hint_at_pull)
    yield
    shell.events.unregister("post_run_cell", hint_at_pull)
    magics["debug"] = local_debug
