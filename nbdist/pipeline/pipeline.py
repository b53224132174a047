"""One call of a split model, on every rank: the leader runs it, and the others serve.

The leader runs the model's own `forward` or `generate`, so whatever these do is done as on one
machine. All ranks then return its result. `backward` on that result is served in the same way.
"""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbdist.compat.torch_dynamo import uncompiled
from nbdist.errors import UsageError
from nbdist.pipeline import inputs
from nbdist.pipeline.caches import CacheChange, CacheNumber, Caches, NewCache, cache_types
from nbdist.pipeline.deferred import Withheld, resolve
from nbdist.pipeline.placement import Placement
from nbdist.pipeline.ranks import Ranks
from nbdist.pipeline.ring import Ring
from nbdist.pipeline.schedule import Schedule
from nbdist.pipeline.stage import Blocks, Stage
from nbdist.pipeline.tensors import (
    Grads,
    attach,
    backpropagate,
    detached,
    flatten,
    map_tensors,
    needing_grad,
    unflatten,
)

PIPELINE = "_nbdist_pipeline"
"""The attribute in which a split model has its `Pipeline`."""
_SENT_WITH_A_LOSS = 256 << 10
"""Bytes. A larger output of a call that has a loss, such as the logits, is sent when it is used."""
_SAME_GRADIENT = 0.1
"""The relative difference that rounding on different devices can explain."""


class _Start(NamedTuple):
    number: int
    summary: inputs.Summary
    streams: bool
    grad: bool
    hooked: bool


class _Unsent(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class _Outcome(NamedTuple):
    structure: bytes
    leaves: list[Tensor | CacheNumber | _Unsent]
    random_state: Tensor


class _Streamed(NamedTuple):
    """Tokens for each rank's streamer, or None for its end."""

    tokens: list[Any] | None


def pipeline_of(model: nn.Module) -> "Pipeline | None":
    """The pipeline of a split model, or of one that wraps it as peft's do. None for any other."""
    found = (getattr(type(module), PIPELINE, None) for module in model.modules())
    return next(filter(None, found), None)


class Pipeline:
    def __init__(
        self,
        ranks: Ranks,
        placement: Placement,
        blocks: Blocks,
        cut: Callable[[bool, Sequence[Tensor]], tuple[int, Sequence[bool]]],
        after_backward: Callable[[], None],
    ) -> None:
        self._after_backward = after_backward
        self.ranks, self.placement, self._blocks, self._cut = ranks, placement, blocks, cut
        self.leads = ranks.me == placement.leader
        self._numbers = count()
        self._lock = threading.Lock()
        self._running = threading.local()

    @property
    def schedule(self) -> Schedule | None:
        """The schedule of the call that this thread is leading, if it leads one."""
        return getattr(self._running, "schedule", None)

    def share_random_state(self) -> None:
        """Give every rank the leader's generator state, so that all draw the same batches."""
        states = self.ranks.agree("sharing random numbers", torch.get_rng_state())
        torch.set_rng_state(states[self.placement.leader].cpu())

    @uncompiled  # torch.compile cannot follow deferred tensors
    def call(
        self,
        action: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        training: bool,
    ) -> Any:
        """On every rank, the result of `function` on the leader."""
        if self.schedule:  # as when generate calls forward
            return function(*args, **kwargs)
        with self._lock:
            return self._call(action, function, args, dict(kwargs), training)

    def _call(
        self,
        action: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        training: bool,
    ) -> Any:
        ranks, stages = self.ranks, self.placement.stages
        args, kwargs = map_tensors(resolve, (tuple(args), dict(sorted(kwargs.items()))))
        streamer = kwargs.pop("streamer", None) if action == "generate" else None
        own_number, grad = next(self._numbers), torch.is_grad_enabled()
        streams, hooked = streamer is not None, self._blocks.hooked()
        starts = ranks.together(
            action,
            lambda: _Start(own_number, inputs.summarize(args, kwargs), streams, grad, hooked),
        )
        inputs.check_same({rank: each.summary for rank, each in starts.items()})
        number = starts[stages[0]].number
        if len({each.grad for each in starts.values()}) > 1 and action != "generate":
            raise UsageError("Only some ranks call the split model under torch.no_grad().")

        given: list[Tensor] = []
        map_tensors(given.append, (args, kwargs))
        home = given[0].device if given else ranks.device
        sources = needing_grad(given) if torch.is_grad_enabled() else []
        passed = [value for value in (*args, *kwargs.values()) if isinstance(value, cache_types())]
        caches = Caches(passed, self._blocks.own, len(self._blocks.modules))
        stage = Stage(self._blocks, caches, ranks.device)
        ring, back = Ring(ranks, stages), Ring(ranks, [stages[0], *reversed(stages[1:])])
        starts_of_graph: list[Tensor] = []
        if self.leads:

            def enter(tensor: Tensor) -> Tensor:
                if tensor.requires_grad and sources:
                    starts_of_graph.append(detached(tensor))
                    return starts_of_graph[-1].to(ranks.device, copy=True)
                return tensor.to(ranks.device)

            cut = partial(self._cut, any(each.hooked for each in starts.values()))
            schedule = Schedule(self._blocks, stage, caches, ring, back, cut, ranks.device)
            with ring.leading():
                args, kwargs = map_tensors(enter, (args, kwargs))
                if any(each.streams for each in starts.values()):
                    kwargs["streamer"] = _Streamer(streamer, ring)
                outcome, real = self._lead(schedule, caches, ring, function, args, kwargs)
                ring.end(outcome)
        else:
            with self._own_dropout(number, training):
                outcome = ring.follow(stage.forward, partial(self._apply_notice, caches, streamer))
            torch.set_rng_state(outcome.random_state.cpu())
            real = []

        def backward(grads: Grads) -> Grads:
            self._check_backward(number, grads, caches)
            if self.leads:
                with back.leading():
                    result = backpropagate(needing_grad(real), grads, starts_of_graph)
                    back.end(result)
            else:
                result = back.follow(stage.backward, lambda _: None)
            self._after_backward()
            pairs = zip(result, sources, strict=True)
            return [None if grad is None else grad.to(source.device) for grad, source in pairs]

        return self._rebuild(outcome, real, caches, sources, backward, home, number)

    def _lead(
        self,
        schedule: Schedule,
        caches: Caches,
        ring: Ring,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> tuple[_Outcome, list[Any]]:
        """Run the model. Returns what the others are told, and the leaves of the real result."""
        self._running.schedule = schedule
        try:
            with schedule.undo:
                result = function(*args, **kwargs)
                schedule.flush()
                structure, leaves = flatten(result, (Tensor, *cache_types()))
                real = [
                    resolve(x) if isinstance(x, Tensor) else schedule.number_of(x) for x in leaves
                ]
        finally:
            self._running.schedule = None
        for state in caches.states():
            ring.announce(state)
        has_loss = any(isinstance(x, Tensor) and x.ndim == 0 for x in real)
        told = [
            _Unsent(tuple(x.shape), x.dtype, x.requires_grad)
            if has_loss and isinstance(x, Tensor) and x.nbytes > _SENT_WITH_A_LOSS
            else x
            for x in real
        ]
        return _Outcome(structure, told, torch.get_rng_state()), real

    def _rebuild(
        self,
        outcome: _Outcome,
        real: list[Any],
        caches: Caches,
        sources: Sequence[Tensor],
        backward: Callable[[Grads], Grads],
        home: torch.device,
        number: int,
    ) -> Any:
        """The result as this rank returns it: on the device of its inputs, and with a backward."""
        tensors = [
            torch.zeros((), dtype=leaf.dtype, device=self.ranks.device)
            .expand(leaf.shape)
            .requires_grad_(leaf.requires_grad)
            if isinstance(leaf, _Unsent)
            else leaf
            for leaf in outcome.leaves
            if not isinstance(leaf, CacheNumber)
        ]
        attached = iter(attach(tensors, sources, backward))
        leaves = []
        for place, leaf in enumerate(outcome.leaves):
            if isinstance(leaf, CacheNumber):
                leaves.append(caches[leaf])
            elif isinstance(leaf, _Unsent):
                value = real[place].detach() if real else None
                fetch = partial(self._fetch, (number, place), next(attached), value, home)
                like = torch.empty((), dtype=leaf.dtype, device=home).expand(leaf.shape)
                leaves.append(Withheld.of_shape(like, fetch))
            else:
                leaves.append(next(attached).to(home))
        return unflatten(outcome.structure, leaves)

    def _fetch(
        self, which: tuple[int, int], stand_in: Tensor, value: Tensor | None, home: torch.device
    ) -> Tensor:
        """Send an output that was withheld. Its gradient goes to `stand_in`."""
        self.ranks.agree(f"reading output {which[1]} of call {which[0]}", None)
        if self.leads:
            self.ranks.send(value, self.ranks.others)
            self.ranks.finish_sends()
        else:
            value = self.ranks.recv(self.placement.leader)
        assert value is not None
        value = value.detach().requires_grad_(stand_in.requires_grad)
        with torch.set_grad_enabled(stand_in.requires_grad):
            return attach([value], [stand_in], lambda grads: grads)[0].to(home)

    def _apply_notice(self, caches: Caches, streamer: Any, notice: Any) -> None:
        if isinstance(notice, CacheChange | NewCache):
            caches.follow(notice)
        elif streamer is not None and notice.tokens is None:
            streamer.end()
        elif streamer is not None:
            streamer.put(torch.tensor(notice.tokens, dtype=torch.long))

    @contextmanager
    def _own_dropout(self, number: int, training: bool) -> Iterator[None]:
        """Ranks that were seeded alike would otherwise drop the same units in different blocks."""
        device = self.ranks.device
        if not training:
            yield
            return
        seed = hash((torch.initial_seed(), number, self.ranks.me)) % 2**63
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            torch.manual_seed(seed)
            yield

    def _check_backward(self, number: int, grads: Grads, caches: Caches) -> None:
        """Only the leader's loss is differentiated, so every rank must have computed the same."""
        sizes = [0.0 if grad is None else float(grad.float().norm()) for grad in grads]
        heard = self.ranks.agree(f"backward through call {number}", sizes)
        if caches.continued:
            raise UsageError(
                "A split model cannot send gradients through a cache from an earlier call. "
                "Pass the whole sequence in one call."
            )
        for rank, theirs in heard.items():
            pairs = zip(heard[self.placement.leader], theirs, strict=True)
            if any(_differ(a, b) for a, b in pairs):
                raise UsageError(
                    f"Ranks {self.placement.leader} and {rank} call backward on different losses. "
                    "Every rank must compute the same one. A GradScaler() turns itself off on a "
                    "CPU, so if you use one, give every rank  torch.amp.GradScaler(device.type)"
                )


def _differ(a: float, b: float) -> bool:
    return math.isfinite(a + b) and not math.isclose(a, b, rel_tol=_SAME_GRADIENT, abs_tol=1e-6)


class _Streamer:
    """The leader's streamer, which passes the tokens to every rank's own."""

    def __init__(self, own: Any, ring: Ring) -> None:
        self._own, self._ring = own, ring

    def put(self, tokens: Tensor) -> None:
        self._ring.announce(_Streamed(tokens.tolist()))
        if self._own is not None:
            self._own.put(tokens)

    def end(self) -> None:
        self._ring.announce(_Streamed(None))
        if self._own is not None:
            self._own.end()
