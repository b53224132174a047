"""The messages of one pass through a split model, forward or backward.

The leader starts every message. A micro-batch goes around the stages and returns to the leader. A
notice goes down the same chain, and on to the ranks that hold nothing. Each rank therefore hears
from one other, in one order. An error on any rank ends the pass on all of them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbdist.group.errors import GroupError
from nbdist.pipeline.ranks import Ranks, RemoteError


class _Notice(NamedTuple):
    content: Any


class _End(NamedTuple):
    result: Any


class Ring:
    def __init__(self, ranks: Ranks, stages: Sequence[int]) -> None:
        chain = [*stages, *(rank for rank in ranks.all if rank not in stages)]
        place = chain.index(ranks.me)
        self._ranks = ranks
        self._previous = chain[place - 1] if place else stages[-1]
        self._next_in_chain = chain[place + 1 : place + 2]
        self._next_stage = stages[(place + 1) % len(stages)]
        self._outstanding = 0
        self._relayed: tuple[Exception, RemoteError] | None = None

    # On the leader.

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Unless an error comes first, the block must call `end`."""
        try:
            yield
        except GroupError:
            raise
        except Exception as error:
            for _ in range(self._outstanding):
                self._ranks.recv(self._previous)
            relayed, failure = self._relayed or (None, None)
            self.end(failure if relayed is error else RemoteError(self._ranks.me, error))
            raise
        finally:
            self._relayed = None

    def submit(self, work: Any) -> None:
        self._ranks.send(work, [self._next_stage])
        self._outstanding += 1

    def collect(self) -> Any:
        """The oldest work that has been submitted, once every stage has done its part."""
        self._outstanding -= 1
        work = self._ranks.recv(self._previous)
        if isinstance(work, RemoteError):
            self._relayed = work.error(), work
            raise self._relayed[0]
        return work

    def announce(self, content: Any) -> None:
        self._ranks.send(_Notice(content), self._next_in_chain)

    def end(self, result: Any) -> None:
        self._ranks.send(_End(result), self._next_in_chain)
        self._ranks.finish_sends()

    # On every other rank.

    def follow(self, work_on: Callable[[Any], Any], on_notice: Callable[[Any], None]) -> Any:
        """Serve the leader until it ends the pass, and return its result."""
        errors: list[Exception] = []
        try:
            while not isinstance(message := self._ranks.recv(self._previous), _End):
                try:
                    if isinstance(message, _Notice):
                        self._ranks.send(message, self._next_in_chain)
                        on_notice(message.content)
                    elif not errors:
                        done = message if isinstance(message, RemoteError) else work_on(message)
                        self._ranks.send(done, [self._next_stage])
                except GroupError:
                    raise
                except Exception as error:
                    errors.append(error)
                if errors and not isinstance(message, _Notice):
                    self._ranks.send(RemoteError(self._ranks.me, errors[0]), [self._next_stage])
            self.end(message.result)
            if errors:
                raise errors[0]
        finally:
            errors.clear()  # an error's frames refer to this list, and may hold much memory
        if isinstance(message.result, RemoteError):
            raise message.result.error()
        return message.result
