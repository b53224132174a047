"""A rank's port serves its peers, and nothing else."""

import random
import socket
from contextlib import suppress

import pytest
import zmq

from nbdist.errors import FleetError
from nbdist.group import messages
from nbdist.group.links.mesh import Mesh
from tests.group.bench import Bench

SUM = "s = torch.tensor([rank + 1.0]); dist.all_reduce(s); s.item()"


def test_stray_bytes_and_a_client_that_is_no_peer_go_unnoticed():
    with Bench(2, "zmq") as bench, zmq.Context() as context:
        card = bench.cards[0]
        for stray in b"GET / HTTP/1.1\r\n\r\n", random.Random(0).randbytes(1 << 20), b"\xff" * 99:
            with socket.create_connection(("127.0.0.1", card.port)) as s, suppress(OSError):
                s.sendall(stray)
        # It knows the rank's public key, and says what would end the epoch if a peer said it.
        with context.socket(zmq.DEALER) as stranger:
            stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
            stranger.curve_serverkey, stranger.routing_id = card.key, b"\x20" + bytes(16)
            stranger.immediate, stranger.linger = True, 5000
            stranger.connect(f"tcp://127.0.0.1:{card.port}")
            stranger.send(messages.pack(messages.Break(bench.epoch, "no", None)) + bytes(17))
            stranger.send_multipart([b"in", b"three", b"parts"])
        context.term()
        assert bench.run(SUM) == [3, 3] and not bench.broken


def test_a_range_with_no_free_port_is_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(FleetError, match=f"no free port from {port} to {port}.*--port"):
            Mesh("127.0.0.1", range(port, port + 1), print, print)
