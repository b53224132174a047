"""Watches torch's GradScalers, so that scaled gradients are never added to unscaled ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from weakref import WeakSet

import torch
from torch.amp import GradScaler
from torch.distributed.algorithms.join import Join

from nbdist.compat.check import patch


class LossScaling:
    active: bool | None = False
    """Whether an enabled scaler is between `scale` and `update`, or None if that is unknown."""
    _scaler: GradScaler | None = None
    _scale: float | None = None

    def __init__(self) -> None:
        self._stepped = WeakSet[GradScaler]()
        """The scalers that have made a step in this job."""

    @property
    def scale(self) -> float | None:
        """The gradients' scale, in each scaler's first step of a job.

        Scalers that agree then go on agreeing, and to read the scale is to wait for the card.
        """
        return self._scale if self.active else None

    def watch(self, undo: ExitStack) -> None:
        watched: set[type] = set()
        plain_init, plain_exit = GradScaler.__init__, Join.__exit__

        def watch_class(kind: type) -> None:
            for name, active in ("scale", True), ("update", False):
                if kind not in watched and name in vars(kind):
                    patch(undo, kind, name, self._setting(active, vars(kind)[name]))
            for name in "unscale_", "step":
                if kind not in watched and name in vars(kind):
                    patch(undo, kind, name, self._unscaling(vars(kind)[name]))
            watched.add(kind)

        @wraps(plain_init)
        def init(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
            # FSDP's subclass replaces both methods, and is too slow to import for every rank.
            for kind in type(scaler).__mro__:
                watch_class(kind)
            plain_init(scaler, *args, **kwargs)

        @wraps(plain_exit)
        def join(*args: Any) -> Any:
            # A rank that has run out of batches gives zeros, which fit any scale.
            before, self.active = self.active, None
            try:
                return plain_exit(*args)
            finally:
                self.active = before

        watch_class(GradScaler)
        patch(undo, GradScaler, "__init__", init)
        patch(undo, Join, "__exit__", join)

    @contextmanager
    def handled(self) -> Iterator[float]:
        """Yields the scale, for a caller that divides by it itself. Its calls fit any scale."""
        before, self.active = self.active, None
        try:
            yield self._scaler.get_scale() if before and self._scaler else 1.0
        finally:
            self.active = before

    def begin_job(self) -> None:
        """A step that a cell left unfinished may go on in the next one, or may be given up."""
        self._stepped.clear()
        if self.active:
            self.active = None

    def _setting(self, active: bool, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def noting(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            self.active, self._scaler = active and scaler.is_enabled(), scaler
            first = self.active and scaler not in self._stepped and not _capturing_a_graph()
            self._scale = scaler.get_scale() if first else None
            return method(scaler, *args, **kwargs)

        return noting

    def _unscaling(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def noting(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            self._scale = None
            self._stepped.add(scaler)
            return method(scaler, *args, **kwargs)

        return noting


def _capturing_a_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
