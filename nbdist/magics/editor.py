"""Tab and Shift+Tab in a cell that runs on the ranks are answered by a rank."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from nbdist.errors import UsageError
from nbdist.flags import read_numbers
from nbdist.magics.mode import route
from nbdist.magics.notebook import Notebook

_HEAD = re.compile(r"(?:\s*#.*\n)*\s*%%(?:distributed|rank)\b(.*)\n")
_SPEC = re.compile(r"(?:^|--ranks?[ =])\s*([\[\d][\d\s,\]-]*?)\s*(?:--|#|$)")


def _ask_a_rank(
    notebook: Notebook,
    kind: Literal["complete_request", "inspect_request"],
    code: str,
    cursor: int,
    **more: Any,
) -> dict[str, Any] | None:
    head, ranks = _HEAD.match(code), None
    if head is None:
        lines = code.splitlines(keepends=True)
        if len(route(lines, notebook.plain_cells_go_to_ranks)) <= len(lines) or "%%" in code:
            return None
    elif spec := _SPEC.search(head[1]):
        with suppress(UsageError):
            ranks = read_numbers(spec[1], "ranks")
    skip = head.end() if head else 0
    if notebook.frontend is None or cursor < skip:
        return None
    question = {"code": code[skip:], "cursor_pos": cursor - skip, **more}
    reply = notebook.frontend.ask(ranks, kind, question)
    if reply is not None and kind == "complete_request":
        with suppress(KeyError, TypeError, AttributeError):  # shown as it came, if it is odd
            reply["cursor_start"] += skip
            reply["cursor_end"] += skip
            for match in reply["metadata"].get("_jupyter_types_experimental", ()):
                match["start"] += skip
                match["end"] += skip
    return reply


@contextmanager
def installed(notebook: Notebook) -> Iterator[None]:
    kernel = getattr(notebook.shell, "kernel", None)
    if kernel is None:
        yield
        return
    complete, inspect = kernel.do_complete, kernel.do_inspect

    def do_complete(code: str, cursor_pos: int) -> Any:
        reply = _ask_a_rank(notebook, "complete_request", code, cursor_pos)
        return reply or complete(code, cursor_pos)

    def do_inspect(code: str, cursor_pos: int, detail_level: int = 0, *rest: Any) -> Any:
        reply = _ask_a_rank(
            notebook, "inspect_request", code, cursor_pos, detail_level=detail_level
        )
        return reply or inspect(code, cursor_pos, detail_level, *rest)

    kernel.do_complete, kernel.do_inspect = do_complete, do_inspect
    yield
    kernel.do_complete, kernel.do_inspect = complete, inspect
