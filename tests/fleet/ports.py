import random
import socket


def free_port():
    """A --port whose first two ports are free, below the range that the system hands out."""
    while True:
        port = random.SystemRandom().randrange(15000, 30000, 100)
        try:
            with (
                socket.create_server(("127.0.0.1", port)),
                socket.create_server(("127.0.0.1", port + 1)),
            ):
                return port
        except OSError:
            continue
