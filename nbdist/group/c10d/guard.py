"""The guard: the ProcessGroup that user code holds.

It checks and records each call and passes it to an engine. It stays valid when the engine behind it
is replaced after a fault, so models and subgroups do too.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from operator import index
from typing import Any

import torch.distributed as dist
from torch import Tensor

from nbdist.compat import torch_c10d, torch_dynamo, torch_modes
from nbdist.group.c10d import isolation, profiling, sparse
from nbdist.group.c10d.plans import CallPlan, CallPlanner, ReduceOp, real
from nbdist.group.c10d.work import Work, Works
from nbdist.group.errors import GroupError
from nbdist.group.messages import Signature
from nbdist.group.runtime.attempts import Attempt, StrictStage
from nbdist.group.runtime.dispatcher import Dispatcher
from nbdist.group.runtime.operation import GroupId, Operation
from nbdist.group.tensors.reductions import name_dtype
from nbdist.group.tensors.staging import Stage
from nbdist.group.transport.streams import Steps
from nbdist.group.wording import name_ranks
from nbdist.wire.messages.group import WORLD

Tensors = Sequence[Tensor]


@torch_dynamo.uncompiled_methods
class Guard(torch_c10d.PythonGroup):
    """Its methods are those that torch calls, under every name that they have had since 2.4."""

    def __init__(self, dispatcher: Dispatcher, group_id: GroupId) -> None:
        self._rank = group_id.members.index(group_id.own_rank)
        super().__init__(self._rank, len(group_id.members))
        self._group_id, self._destroyed = group_id, False
        self._dispatcher = dispatcher
        self._plan = CallPlanner(group_id.members, self._rank, partial(_new_stage, dispatcher))
        self._coalescing: list[Work] | None = None

    def __repr__(self) -> str:
        return f"<nbdist group of {name_ranks(self._group_id.members)}>"

    @property
    def wire_name(self) -> str:
        return self._group_id.name

    @property
    def group_id(self) -> GroupId:
        if self._destroyed:
            raise ValueError(
                "This group was destroyed, by destroy_process_group or by a change in the "
                "fleet's size or ranks. Make it again on all of its ranks."
            )
        attempt = self._dispatcher.threads.job().attempt
        return attempt.group_id if attempt and self._group_id.name == WORLD else self._group_id

    def attempt(self, name: str, bookkeeping: bool) -> AbstractContextManager[Attempt]:
        """On the default group, watch the calls of the function `name`, and keep them apart."""
        return isolation.isolated(self._dispatcher, self.group_id, name, bookkeeping)

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        tensor, by = _one(tensors), _reduce_op(opts)
        if tensor.is_sparse:
            return self._issue(sparse.all_reduce(tensor, by), [tensor], opts)
        return self._issue(self._plan.all_reduce("all_reduce", [tensor], by), [tensor], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        plan = self._plan.all_reduce("all_reduce_coalesced", _some(tensors), _reduce_op(opts))
        return self._issue(plan, tensors, opts)

    def reduce(self, tensors: Tensor | Tensors, opts: Any = 0, op: Any = None) -> Work:
        tensor, by = _one(tensors), _reduce_op(op if isinstance(opts, int) else opts)
        return self._issue(self._plan.reduce(tensor, _root(opts), by), [tensor], opts)

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = 0) -> Work:
        tensor, between = _one(tensors), self._dispatcher.spans_machines(self._group_id)
        plan = self._plan.broadcast(tensor, _root(opts), between_machines=between)
        return self._issue(plan, [tensor], opts)

    def allgather(self, outputs: Any, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        outputs = outputs if isinstance(tensors, Tensor) else outputs[0]
        plan = self._plan.all_gather("all_gather", [outputs], [_one(tensors)])
        return self._issue(plan, outputs, opts)

    def allgather_coalesced(
        self, lists: Sequence[Tensors], tensors: Tensors, opts: Any = None
    ) -> Work:
        if len(lists) != self.size() or any(len(each) != len(tensors) for each in lists):
            raise ValueError(
                f"all_gather_coalesced needs {self.size()} lists of {len(tensors)} tensors."
            )
        by_tensor = list(zip(*lists, strict=True))
        plan = self._plan.all_gather("all_gather_coalesced", by_tensor, _some(tensors))
        return self._issue(plan, [output for each in lists for output in each], opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        plan = self._plan.all_gather_single("all_gather_into_tensor", [output], [tensor])
        return self._issue(plan, [output], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        op = "all_gather_into_tensor" + _coalesced(tensors)
        return self._issue(self._plan.all_gather_single(op, outputs, tensors), outputs, opts)

    def reduce_scatter(self, outputs: Tensor | Tensors, tensors: Any, opts: Any = None) -> Work:
        output, tensors = _one(outputs), tensors if isinstance(outputs, Tensor) else tensors[0]
        plan = self._plan.reduce_scatter(output, tensors, _reduce_op(opts))
        return self._issue(plan, [output], opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        op = "reduce_scatter_tensor" + _coalesced(tensors)
        plan = self._plan.reduce_scatter_single(op, outputs, tensors, _reduce_op(opts))
        return self._issue(plan, outputs, opts)

    def gather(self, outputs: Any, tensors: Tensor | Tensors, opts: Any = 0) -> Work:
        outputs = outputs if isinstance(tensors, Tensor) or not outputs else outputs[0]
        return self._issue(self._plan.gather(outputs, _one(tensors), _root(opts)), outputs, opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = 0) -> Work:
        return self._issue(self._plan.gather_single(output, tensor, _root(opts)), [output], opts)

    def scatter(self, outputs: Tensor | Tensors, tensors: Any, opts: Any = 0) -> Work:
        tensors = tensors if isinstance(outputs, Tensor) or not tensors else tensors[0]
        output = _one(outputs)
        return self._issue(self._plan.scatter(output, tensors, _root(opts)), [output], opts)

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        return self._issue(self._plan.all_to_all(outputs, tensors), outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        plan = self._plan.all_to_all_single(output, tensor, output_rows, rows)
        return self._issue(plan, [output], opts)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

    def barrier(self, opts: Any = None) -> Work:
        timeout = getattr(opts, "timeout", None)
        if timeout and timeout > timedelta() and not getattr(opts, "asyncOp", True):
            return self._timed_barrier("barrier", timeout)
        operation = self._dispatcher.collective(
            self.group_id, Signature("barrier"), None, None, _async(opts)
        )
        profiling.record(operation, [])
        return self._track(Work(self._dispatcher, operation, None, []))

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every rank that came names all those that did not."""
        if timeout is not None and timeout <= timedelta() and self.size() > 1:
            # Elsewhere in torch a timeout of zero means none, but here Gloo gives up at once.
            raise self._dispatcher.error(
                f"Rank {self.group_id.members[self._rank]} timed out in monitoredBarrier, "
                f"whose timeout of {timeout.total_seconds():g} s leaves no time to meet. "
                "Give it a longer one."
            )
        self._timed_barrier("monitored_barrier", timeout)

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> Work:
        return self._pair("send", tensors, destination, tag)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        return self._pair("recv", tensors, source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._pair("recv", tensors, None, tag)

    def _start_coalescing(self, device: object) -> None:
        self._coalescing = []

    def _end_coalescing(self, device: object) -> Works:
        works, self._coalescing = self._coalescing or [], None
        return Works(works)

    def shutdown(self) -> None:
        # The fleet's own group goes on, for the next init_process_group to join.
        if self._group_id.name != WORLD and not self._destroyed:
            self._destroyed = True
            self._dispatcher.destroy(self._group_id)

    def abort(self) -> None:
        self._dispatcher.leave_call("aborted it", self.wire_name)

    def _issue(self, plan: CallPlan, result: Tensors, opts: Any) -> Work:
        signature, stage, move = plan
        operation = self._dispatcher.collective(
            self.group_id, signature, stage, lambda engine: _modeless(move(engine)), _async(opts)
        )
        profiling.record(operation, stage.inputs or result)
        return self._work(operation, stage, result)

    def _pair(self, op: str, tensors: Tensors, peer: int | None, tag: int) -> Work:
        if peer == self._rank or (peer is None and self.size() == 1):
            raise ValueError(
                f"Rank {self.group_id.members[self._rank]} cannot "
                f"{'send to' if op == 'send' else 'recv from'} itself."
            )
        tensor, stage = real(_one(tensors)), _new_stage(self._dispatcher)
        data = stage.view(tensor, read=op == "send", write=op == "recv")
        signature = Signature(op, name_dtype(tensor.dtype), (tuple(tensor.shape),))
        member = None if peer is None else self._plan.member(index(peer), op)
        operation = self._dispatcher.point_to_point(
            self.group_id, signature, stage, data, member, _tag(tag)
        )
        profiling.record(operation, [tensor], any_source=peer is None)
        return self._work(operation, stage, tensors)

    def _timed_barrier(self, op: str, timeout: timedelta | None) -> Work:
        operation = self._dispatcher.collective(self.group_id, Signature(op), None, None, False)
        profiling.record(operation, [])
        work = Work(self._dispatcher, operation, None, [])
        try:
            work.wait(timeout)
        except GroupError as error:
            # Left on its way, it would meet the late ranks' next collective.
            if operation.error is None:
                self._dispatcher.fail_and_notify(str(error), self.wire_name)
            raise
        return work

    def _work(self, operation: Operation, stage: Stage, result: Tensors) -> Work:
        if attempt := self._dispatcher.threads.job().attempt:
            attempt.add(operation, stage)
        return self._track(Work(self._dispatcher, operation, stage, list(result)))

    def _track(self, work: Work) -> Work:
        if self._coalescing is not None:
            self._coalescing.append(work)
        return work


def _new_stage(dispatcher: Dispatcher) -> Stage:
    return StrictStage() if dispatcher.threads.job().attempt else Stage()


def _modeless(steps: Steps) -> Steps:
    """Any thread that waits may run a step, and its modes must not reach the engine's tensors."""
    while True:
        if torch_modes.any_active():
            with torch_modes.suspended():
                ended = next(steps, True)
        else:
            ended = next(steps, True)
        if ended:
            return
        yield


def _one(tensors: Tensor | Tensors) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"Each rank gives this call one tensor, but there are {len(tensors)}.")
    return tensors[0]


def _some(tensors: Tensors) -> Tensors:
    if not tensors:
        raise ValueError("The list of tensors is empty.")
    return tensors


def _coalesced(tensors: Tensors) -> str:
    # Functional collectives use the coalesced form even for one tensor.
    return "_coalesced" if len(_some(tensors)) > 1 else ""


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else int(opts.rootRank)


def _tag(tag: int) -> int:
    if not -(1 << 31) <= index(tag) < 1 << 31:
        raise ValueError(f"A tag must fit in 32 bits, but this one is {tag}.")
    return index(tag)


def _async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", False)


def _reduce_op(opts: Any) -> ReduceOp:
    if opts is None:
        return "SUM", None
    if not hasattr(opts, "reduceOp"):
        op, opts = opts, dist.AllreduceOptions()
        opts.reduceOp = op
    return torch_c10d.reduce_op(opts)
