"""A pipe whose two ends are on one machine."""

import os
import random
import resource
import tempfile
from collections import deque

import pytest

from nbdist.errors import TransferError
from nbdist.wire.messages.base import CHUNK, SMALL
from nbdist.wire.transport.pipe import WINDOW, PipeEnd
from nbdist.wire.transport.spool import Spool


@pytest.fixture
def ends(tmp_path, monkeypatch):
    """Both ends, and the sizes of what has crossed the link."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sizes = []

    def carry(data, to):
        sizes.append(len(data))
        to.arrive(data)

    near = PipeEnd(lambda data: carry(data, far), lambda size: far.credit(size))
    far = PipeEnd(lambda data: carry(data, near), lambda size: near.credit(size))
    near.spool = Spool.create(WINDOW)
    far.spool = Spool.join(near.spool.path, WINDOW)
    assert not list(tmp_path.iterdir())
    yield near, far, sizes
    near.close()
    far.close()


def has_room(end):
    while not end._credits.empty():
        end._window.credited(end._credits.get())
    return end._window.open


@pytest.mark.parametrize("seed", range(3))
def test_a_reader_that_is_a_whole_window_behind_gets_every_chunk_in_order(ends, seed):
    near, far, sizes = ends
    chance, noise = random.Random(seed), os.urandom(2 * CHUNK)
    unread = {near: deque(), far: deque()}
    for _ in range(400):
        sender, reader = chance.sample([near, far], 2)
        while not has_room(sender):
            assert bytes(reader.receive()) == unread[reader].popleft()
        size = chance.choice([1, SMALL - 1, SMALL, CHUNK, chance.randint(1, CHUNK)])
        unread[reader].append(noise[(start := chance.randrange(CHUNK)) : start + size])
        sender.send(unread[reader][-1])
    for reader, rest in unread.items():
        assert [bytes(reader.receive()) for _ in rest] == list(rest)
    assert max(sizes) == SMALL - 1


def test_what_the_disk_refuses_goes_over_the_link(ends):
    near, far, sizes = ends
    chunks, before = (
        [os.urandom(CHUNK) for _ in range(4)],
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    near.send(chunks[0])
    resource.setrlimit(resource.RLIMIT_FSIZE, (CHUNK + CHUNK // 2, before[1]))
    try:
        near.send(chunks[1])  # half of it fits
        far.send(chunks[2])  # none does
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    near.send(chunks[3])
    assert [far.receive(), far.receive(), near.receive(), far.receive()] == chunks
    assert sizes == [0, CHUNK, CHUNK, 0]


def test_an_end_that_could_not_open_the_file_still_sends_and_says_why_it_cannot_receive(ends):
    near, far, _ = ends
    far.close()
    far.spool = None
    far.send(chunk := os.urandom(CHUNK))
    assert near.receive() == chunk
    near.send(chunk)
    with pytest.raises(TransferError, match="temporary folder"):
        far.receive()
