import os
import random
import socket


def free_port():
    """A --port whose first two ports are free, below the range that the system hands out."""
    # Test processes that run side by side never draw the same one.
    index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    while True:
        port = random.SystemRandom().choice(range(15000, 30000, 100)[index % count :: count])
        try:
            with (
                socket.create_server(("127.0.0.1", port)),
                socket.create_server(("127.0.0.1", port + 1)),
            ):
                return port
        except OSError:
            continue
