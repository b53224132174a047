"""The interface between a run and its data, and the part that serves a dataset with indices."""

from collections.abc import Iterator
from typing import Any, Protocol

from torch.utils.data import DataLoader

from nbdist.train.data.batches import Batches
from nbdist.train.data.generators import Generators
from nbdist.train.data.order import Order, OrderSampler
from nbdist.train.data.shares import Share, Shares
from nbdist.train.peers import Peers


class Feed(Protocol):
    ahead: int
    """How many batches may be split before the loop has asked for them."""

    @property
    def batches(self) -> int | None:
        """The number of batches in a pass, if it is known."""

    def begin(self, epoch: int) -> Order:
        """Draw a new pass."""

    def seek(self, order: Order, number: int, keep_from: int, epoch: int, peers: Peers) -> Order:
        """With all ranks, get ready for this batch. Those from `keep_from` may be needed again."""

    def has(self, order: Order, number: int) -> bool: ...

    def rows(self, order: Order, number: int) -> int: ...

    def take(
        self, order: Order, number: int, index: int, shares: Shares, ahead: int
    ) -> tuple[Any, Share]:
        """The rows of the rank with this index.

        New `shares` count from `ahead` batches later, since some rank may have split those.
        """

    def restart(self) -> None:
        """The next batch may be any, and its shares count at once."""

    def end(self) -> None:
        """The pass is over, or was left."""


class IndexedFeed:
    def __init__(self, loader: DataLoader[Any], generators: Generators) -> None:
        self._sampler, self._batches = OrderSampler(loader, generators), Batches(loader)
        self.ahead = self._batches.ahead
        self._loaded: Iterator[tuple[Any, Share]] | None = None

    @property
    def batches(self) -> int | None:
        return self._sampler.batches

    def begin(self, epoch: int) -> Order:
        return self._sampler.begin(epoch)

    def seek(self, order: Order, number: int, keep_from: int, epoch: int, peers: Peers) -> Order:
        while number >= order.end and not order.complete:
            drawn = self._sampler.extend(order, min(keep_from, order.end), epoch)
            order, self._loaded = Order(**peers.share(drawn._asdict(), 0)), None
        return order

    def has(self, order: Order, number: int) -> bool:
        return order.first <= number < order.end

    def rows(self, order: Order, number: int) -> int:
        return len(order.batch(number))

    def take(
        self, order: Order, number: int, index: int, shares: Shares, ahead: int
    ) -> tuple[Any, Share]:
        if self._loaded is None:
            self._loaded = self._batches.load(order, number, index, shares)
        else:
            self._batches.change_shares(shares, number + ahead)
        return next(self._loaded)

    def restart(self) -> None:
        self._loaded = None

    def end(self) -> None:
        self._loaded = None  # which ends the loader's workers
