"""Magics that move values and files."""

import re
from argparse import Namespace
from typing import Any

from IPython.core.magic import line_magic, magics_class, no_var_expand

from nbdist.errors import UsageError
from nbdist.flags import nearest, read_numbers
from nbdist.magics.lines import flag, takes, words
from nbdist.magics.notebook import NotebookMagics

_SPEC_WORD = re.compile(r"[\[\]\d,\s-]+")
_PULL_FLAG = r"--rank[s]?[ =]+\S+|--[A-Za-z][\w-]*"


def _join_spec(line: str) -> list[str]:
    """`--ranks [0, 1] x`: the SPEC goes on for as long as the words look like one."""
    joined: list[str] = []
    for word in words(line):
        in_spec = len(joined) > 1 and joined[-2] in ("--ranks", "--rank")
        if in_spec and _SPEC_WORD.fullmatch(word):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _split_expression(line: str) -> list[str]:
    """The flags around a Python expression, and the expression whole."""
    match = re.fullmatch(
        rf"((?:\s*(?:{_PULL_FLAG})(?=\s|$))*)(.*?)"
        r"((?:\s+(?:--rank[ =]+\d+|--pickle))*)\s*(#[^'\"]*)?",
        line,
        re.DOTALL,
    )
    assert match is not None
    expression = match[2].strip()
    return [*match[1].split(), *match[3].split(), *([f" {expression}"] if expression else [])]


def _one_rank(text: str) -> int:
    ranks = read_numbers(text, "a rank")
    if len(ranks) != 1:
        raise UsageError(f"--rank takes one rank, not {text}.")
    return ranks[0]


@magics_class
class DataMagics(NotebookMagics):
    @line_magic
    @takes(
        flag("names", nargs="+", metavar="NAME", help="variables of the notebook"),
        flag("--ranks", "--rank", metavar="SPEC", help="only these ranks"),
        flag("--split", action="store_true", help="give each rank its share along the first axis"),
        split=_join_spec,
    )
    def dist_push(self, flags: Namespace) -> None:
        """Copy variables, functions and classes from the notebook to the ranks."""
        from nbdist.views.progress import TransferBar

        cluster, namespace = self.notebook.cluster, self.notebook.shell.user_ns
        names = " ".join(flags.names).replace(",", " ").split()
        for name in names:
            if not name.isidentifier():
                raise UsageError(f"%dist_push takes names, and {name} is none. Assign it to one.")
            if name not in namespace:
                ipythons = self.notebook.shell.user_ns_hidden  # such as open, exit and In
                known = [other for other in namespace if other[:1] != "_" and other not in ipythons]
                raise UsageError(
                    f"The notebook has no variable {name}. {nearest(name, known)}".strip()
                )
        values = {name: namespace[name] for name in names}
        with TransferBar(f"Pushing {', '.join(names)}") as bar:
            cluster.push(values, ranks=flags.ranks, split=flags.split, progress=bar)

    @no_var_expand
    @line_magic
    @takes(
        flag("expression", metavar="EXPR", help="a Python expression, evaluated on the ranks"),
        flag("--rank", metavar="R", help="return this rank's value alone"),
        flag(
            "--pickle",
            action="store_true",
            help="allow any object; a worker can then run code here",
        ),
        split=_split_expression,
    )
    def dist_pull(self, flags: Namespace) -> Any:
        """Return a list with each rank's value. Tensors arrive on the CPU.

        losses = %dist_pull loss
        weights = %dist_pull --rank 0 model.state_dict()
        """
        from nbdist.views.progress import TransferBar

        cluster, expression = self.notebook.cluster, flags.expression.strip()
        rank: Any = None if flags.rank is None else _one_rank(flags.rank)
        with TransferBar(f"Pulling {expression}") as bar:
            return cluster.pull(expression, rank=rank, pickle=flags.pickle, progress=bar)

    @line_magic
    @takes(
        flag("paths", nargs="+", metavar="PATH", help="files, folders or patterns"),
        flag("--ranks", "--rank", metavar="SPEC", help="only the machines of these ranks"),
        flag("--to", metavar="DIR", help="a folder inside the work folder"),
        split=_join_spec,
    )
    def dist_put(self, flags: Namespace) -> None:
        """Copy files and folders to each machine's work folder. Only changed files travel."""
        from nbdist.views.progress import TransferBar

        cluster = self.notebook.cluster
        with TransferBar(f"Putting {', '.join(flags.paths)}") as bar:
            done = cluster.put(*flags.paths, ranks=flags.ranks, to=flags.to, progress=bar)
        print(done)

    @line_magic
    @takes(
        flag("paths", nargs="+", metavar="PATH", help="files, folders or patterns"),
        flag("--rank", default="0", metavar="R", help="from this rank's machine (default: 0)"),
        flag("--to", metavar="DIR", help="the folder to put them in (default: the notebook's)"),
    )
    def dist_get(self, flags: Namespace) -> None:
        """Copy files and folders from a machine's work folder to the notebook's."""
        from nbdist.views.progress import TransferBar

        cluster = self.notebook.cluster
        with TransferBar(f"Getting {', '.join(flags.paths)}") as bar:
            done = cluster.get(*flags.paths, rank=_one_rank(flags.rank), to=flags.to, progress=bar)
        print(done)
