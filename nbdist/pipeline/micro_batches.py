"""Decides how the inputs of the blocks are cut into micro-batches."""

from collections.abc import Sequence

from torch import Tensor

from nbdist.errors import UsageError

_PER_STAGE = 4
"""Micro-batches. With more, the stages would idle hardly less."""
_MIN_TOKENS = 128
"""In a smaller micro-batch, reading the weights takes longer than using them."""


def check_count(asked: object) -> None:
    if asked is not None and (type(asked) is not int or asked < 1):
        raise UsageError(f"micro_batches must be a whole number from 1 up, and not {asked!r}.")


def by_rows(asked: int | None, hooked: bool, inputs: Sequence[Tensor]) -> tuple[int, list[bool]]:
    """Cut a user's own blocks' inputs only if asked, since their rows may not be independent."""
    rows = len(inputs[0]) if inputs and inputs[0].ndim else 1
    return max(1, min(asked or 1, rows)), [each.shape[:1] == (rows,) for each in inputs]


def by_sequences(
    asked: int | None, stages: int, hooked: bool, inputs: Sequence[Tensor]
) -> tuple[int, list[bool]]:
    """Cut the inputs of Transformers' blocks, unless one of them has an unknown layout.

    A hook expects the whole batch, so with one they are cut only if asked.
    """
    if (hooked and not asked) or not inputs or inputs[0].ndim != 3:
        return 1, []
    rows, tokens, _ = inputs[0].shape
    has_rows = [
        each.shape[:2] == (rows, tokens) or (each.ndim == 4 and len(each) == rows)
        for each in inputs
    ]
    shared = [each.ndim < 2 or len(each) == 1 for each in inputs]
    if not all(map(max, has_rows, shared)):
        return 1, []
    wanted = asked or max(stages, min(_PER_STAGE * stages, rows * tokens // _MIN_TOKENS))
    return max(1, min(wanted, rows)), has_rows
