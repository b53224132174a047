"""Decides where a typed cell runs, before IPython reads it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbdist.magics.notebook import Notebook

_OUR_CELL_MAGIC = re.compile(r"%%(distributed|rank|local)\b")
_OUR_LINE_MAGIC = re.compile(
    r"\s*(?:[\w\s,.\[\]()*]+=\s*)?%(dist_\w+|sync\b|timeline_\w+|(re|un)?load_ext\s+nbdist\b)"
)


def route(lines: list[str], to_ranks: bool) -> list[str]:
    """The cell as IPython should see it."""
    start = next((i for i, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), None)
    if start is None:
        return lines
    if match := _OUR_CELL_MAGIC.match(first := lines[start]):
        # People put comments above a cell magic, and write %%rank[0]. IPython takes neither.
        if match[1] == "local":
            return lines[start + 1 :] or ["\n"]
        body = lines[start + 1 :] or ["\n"]
        return (
            [f"{match[0]} {first[match.end() :].strip()}\n", *body] if "?" not in first else lines
        )
    if to_ranks and not any(map(_OUR_LINE_MAGIC.match, lines)):
        return ["%%distributed\n", *lines]
    return lines


class _Router:
    has_side_effects = True  # which keeps IPython from calling it to see if input is complete

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._depth = 0

    def __call__(self, lines: list[str]) -> list[str]:
        return route(lines, self._notebook.plain_cells_go_to_ranks and self._typed_by_the_user())

    def entered(self, *_: Any) -> None:
        self._depth += 1

    def left(self, *_: Any) -> None:
        self._depth = max(self._depth - 1, 0)

    def _typed_by_the_user(self) -> bool:
        """Not code that a magic such as %time runs, nor a front end's own silent question."""
        kernel = getattr(self._notebook.shell, "kernel", None)
        request = kernel.get_parent().get("content", {}) if kernel else {}
        return not self._depth and not request.get("silent") and request.get("store_history", True)


@contextmanager
def installed(notebook: Notebook) -> Iterator[None]:
    shell, router = notebook.shell, _Router(notebook)
    shell.input_transformers_cleanup.append(router)
    shell.events.register("pre_execute", router.entered)
    shell.events.register("post_execute", router.left)
    yield
    shell.input_transformers_cleanup.remove(router)
    shell.events.unregister("pre_execute", router.entered)
    shell.events.unregister("post_execute", router.left)
