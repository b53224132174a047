"""Against a real etcd."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousParameters

from nbdist.errors import UsageError
from nbdist.launch import etcd_rendezvous
from nbdist.launch.etcd import Etcd, EtcdError, read_endpoint
from nbdist.launch.etcd_rendezvous import EtcdStore, Generation, handler
from tests.launch.jobs import EXAMPLE, assert_trained, finish, nbdist, script, start_on_each


@pytest.fixture
def join(network, etcd):
    """Joins a generation of one run, from a host of the lab."""
    joined = []

    def join():
        joined.append(Generation(Etcd(*read_endpoint(etcd)[1:], None, 60), "/run"))
        return joined[-1]

    with network.host("laptop").entered():
        yield join
        for generation in joined:
            generation.leave()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" 192.168.1.20 ", ("", "192.168.1.20", 2379)),
        ("https://etcd.test:4001/", ("https", "etcd.test", 4001)),
        ("[::1]:4001", ("", "::1", 4001)),
        ("", ("", "127.0.0.1", 2379)),
    ],
)
def test_endpoints_as_people_type_them(text, expected):
    assert read_endpoint(text) == expected


@pytest.mark.parametrize("text", ["host:port", "host:99999", "a:1,b:2", "ftp://host", ":2379"])
def test_a_bad_endpoint_is_refused(text):
    with pytest.raises(UsageError, match="is not the address of one etcd"):
        read_endpoint(text)


@pytest.mark.slow
def test_launchers_that_race_share_a_generation_until_all_have_left(join):
    with ThreadPoolExecutor(6) as pool:
        first = list(pool.map(lambda _: join(), range(6)))
    assert len({generation.prefix for generation in first}) == 1
    for generation in first[1:]:
        generation.leave()
    late = join()
    assert late.prefix == first[0].prefix
    first[0].leave()
    late.leave()
    assert join().prefix != first[0].prefix


@pytest.mark.slow
def test_the_store_answers_as_torchs_own_does(join):
    def session(store):
        store = dist.PrefixStore("prefix", store)
        store.multi_set(["a", "b"], ["1", b"\xff\x00"])
        yield store.multi_get(["a", "b"]), store.add("a", 2), store.add("n", -1)
        yield store.check(["a", "n"]), store.check(["a", "absent"])
        yield [store.compare_set("c", old, "new") for old in ("wrong", "", "wrong", "new")]
        with pytest.raises(dist.DistStoreError):
            store.wait(["absent"], timedelta(milliseconds=10))

    ours, theirs = EtcdStore(join()), dist.HashStore()
    assert list(session(ours)) == list(session(theirs))
    with ThreadPoolExecutor(5) as pool:
        waiting = pool.submit(ours.get, "late")
        assert sorted(pool.map(lambda _: ours.add("count", 1), range(20))) == list(range(1, 21))
        ours.set("late", "at last")
        assert waiting.result() == b"at last"


@pytest.mark.slow
def test_a_closed_rendezvous_is_not_joined_though_its_launcher_lives(network, etcd, monkeypatch):
    def meet():
        params = RendezvousParameters("etcd", etcd, "none", 1, 1, "127.0.0.1", timeout="60")
        rendezvous = handler(params)
        assert rendezvous.settings.timeout.join == timedelta(seconds=60)
        assert rendezvous.next_rendezvous().world_size == 1
        assert rendezvous.shutdown()

    exits = []
    monkeypatch.setattr(etcd_rendezvous, "atexit", SimpleNamespace(register=exits.append))
    with network.host("laptop").entered():
        meet()
        meet()
        for leave in exits:
            leave()


@pytest.mark.slow
def test_the_same_command_is_good_after_ctrl_c_and_after_success(network, etcd):
    hosts = [network.host(name, decoys=True) for name in ("alpha", "beta")]
    sleeper = script(hosts[0], "import time; print('asleep'); time.sleep(600)")
    launchers = start_on_each(hosts, "etcd", sleeper, etcd)
    for launcher in launchers:
        launcher.wait_for("asleep")
    for launcher in launchers:
        launcher.interrupt()
    assert [launcher.wait() for launcher in launchers] == [130, 130]
    greeter = script(hosts[0], "import os; print('rank', os.environ['RANK'])")
    assert "rank 1" in finish(start_on_each(hosts, "etcd", greeter, etcd))
    assert_trained(finish(start_on_each(hosts, "etcd", EXAMPLE, etcd)), hosts)


@pytest.mark.slow
def test_an_absent_etcd_is_one_clear_error(network):
    host = network.host("laptop")
    launcher = nbdist(host, "run", "--rdzv_backend=etcd", "--rdzv_endpoint=localhost", EXAMPLE)
    assert launcher.wait() != 0
    assert "No etcd answers at localhost:2379 (Connection refused)" in launcher.output
    assert "Traceback" not in launcher.output


def test_a_silent_etcd_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(EtcdError, match="timed"):
        Etcd(*silent.getsockname(), None, timeout=0.1).get("key")


@pytest.mark.slow
def test_etcds_port_for_peers_is_told_from_its_port_for_clients(network, etcd):
    with network.hosts[0].entered(), pytest.raises(EtcdError, match="client port, usually 2379"):
        Etcd("localhost", 2380, None, timeout=60).get("key")
