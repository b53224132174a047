"""Refuses a loss that compares a batch's rows with each other, as a contrastive loss does.

Its graph holds a tensor with two dimensions that grow with the rows. Only unequal shares show that.
"""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations

from torch import Tensor

from nbdist.compat import torch_graph as graph
from nbdist.errors import UsageError

_MOST_VIEWS = 8
"""The most entries that such a dimension has for each row, as for its views or its negatives."""

_PAIRS = (
    "This loss compares the batch's rows with each other, and a rank holds only some of them. If "
    "that is not meant, look for shapes such as [n, 1] and [n] that broadcast. For a contrastive "
    "loss, start again on one rank, as in a %%rank 0 cell. Or, to compare only each rank's own "
    "rows in a plain loop, call  loader.record(loss)  before backward."
)


def candidates(root: Tensor, rows: int) -> list[int]:
    """A checksum for each place in the graph at which two dimensions are multiples of `rows`."""
    found, nodes = list[int](), [root.grad_fn] if root.grad_fn else []
    seen = {None, *nodes}
    for place, node in enumerate(nodes):
        children = [child for child in dict.fromkeys(graph.inputs(node)) if child not in seen]
        nodes += children
        seen.update(children)
        with suppress(RuntimeError, ValueError):  # A nested tensor has no one shape.
            multiples = [
                (dimension, size // rows)
                for dimension, size in enumerate(graph.shape(node))
                if 0 < size <= _MOST_VIEWS * rows and size % rows == 0
            ]
            found += (zlib.crc32(f"{place} {two}".encode()) for two in combinations(multiples, 2))
    return found


class PairCheck:
    """It waits for a second batch, since padded lengths can follow the rows once by chance."""

    def __init__(self) -> None:
        self._found: dict[int, set[int]] = {}

    def check(self, index: int, everyones: Sequence[tuple[int, Sequence[int]]]) -> None:
        """`everyones` has each rank's rows and candidates, in a batch's backward of this index."""
        found = {rows: set(each) for rows, each in everyones}
        # Every small size is a multiple of one row, so such a share can only confirm a finding.
        larger = [each for rows, each in found.items() if rows > 1]
        common = set.intersection(*(larger if len(larger) > 1 else found.values()))
        if len(found) > 1 and common & self._found.get(index, set()):
            raise UsageError(_PAIRS)
        if len(larger) > 1:
            self._found[index] = common
