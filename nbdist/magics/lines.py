"""Declares a magic's flags once, for its parsing and for its help."""

import argparse
import functools
import inspect
import re
import shlex
from collections.abc import Callable
from typing import Any

from nbdist.errors import UsageError
from nbdist.flags import Parser

Flag = tuple[tuple[str, ...], dict[str, Any]]
Magic = Callable[..., Any]


def flag(*names: str, **options: Any) -> Flag:
    return names, options


def words(line: str) -> list[str]:
    """Split as a shell does, but keep backslashes, which are Windows paths. Drop a comment."""
    lexer = shlex.shlex(_without_comment(line), posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        return list(lexer)
    except ValueError:
        raise UsageError(f"A quote is not closed in  {line.strip()}") from None


def _without_comment(line: str) -> str:
    for match in re.finditer(r"""'[^']*'|"[^"]*"|(?:^|\s)(#)""", line):
        if match[1]:
            return line[: match.start()]
    return line


def takes(
    *flags: Flag, prefix: str = "%", split: Callable[[str], list[str]] = words
) -> Callable[[Magic], Magic]:
    """The magic gets its parsed flags in place of its line."""

    def decorate(method: Magic) -> Magic:
        parser = Parser(
            prefix + method.__name__,
            inspect.cleandoc(method.__doc__ or ""),
            add_help=False,
            formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, width=96),
        )
        for names, options in flags:
            parser.add_argument(*names, **options)

        @functools.wraps(method)
        def magic(self: Any, line: str = "", *cell: str) -> Any:
            if line.strip() in ("-h", "--help"):
                return print(magic.__doc__)
            try:
                return method(self, parser.read(split(line)), *cell)
            except KeyboardInterrupt as interrupt:
                # IPython would show a traceback through our waiting loop.
                interrupt._render_traceback_ = lambda: ["KeyboardInterrupt"]  # type: ignore[attr-defined]
                raise

        magic.__doc__ = parser.format_help()
        magic.parser = parser  # type: ignore[attr-defined]
        return magic

    return decorate


def seconds(text: str) -> float:
    """30, 30s, 5m or 2h."""
    match = re.fullmatch(r"\s*(-?[0-9.e+]+|inf)\s*(s|sec|m|min|h)?\s*", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[(match[2] or "s")[0]]
