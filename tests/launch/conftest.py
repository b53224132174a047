import re

import pytest

from tests.lab import Network, need, program


@pytest.fixture
def network():
    with Network() as network:
        yield network


@pytest.fixture
def etcd(network):
    """The address of a real etcd, as installed and with its defaults, on a host of its own."""
    need("etcd")
    host = network.host("etcd")
    url = f"http://{host.address}:2379"
    server = host.popen(
        [program("etcd"), f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
    )
    server.wait_for(re.compile("serving (insecure client requests|client traffic)"))
    return f"{host.address}:2379"
