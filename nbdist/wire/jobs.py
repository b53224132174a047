"""Jobs (cells and tasks) as they travel: the request, the output and the outcome."""

from nbdist.wire.message import Message, Record

TENSOR_MIME = "application/vnd.nbdist.tensor+json"
"""Beside a tensor's repr: {shape, dtype, device, cells, summary}. See rank/previews.py."""


class Failure(Record, frozen=True):
    """An exception on a rank."""

    name: str
    message: str
    traceback: tuple[str, ...]
    """As IPython drew it, with ANSI colours. Empty where the message says it all."""


class Prompt(Message, frozen=True):
    """A rank waits for a line of input."""

    job: int
    text: str
    password: bool
