"""Collectives, DDP and transfers on loopback and over throttled links, against bare Gloo."""

import socket
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.figures import Figure, in_turns
from benchmarks.fleets import Timer, bare_gloo, delay, fleet, timer
from nbdist import Cluster
from tests.fleet.machines import start_cluster, start_worker
from tests.lab import Network
from tests.lab.host import Host

PEER = "bare Gloo"
KB, MB = 1 << 10, 1 << 20


def _compare(
    work: str, call: str, ours: Timer, theirs: Timer, turns: int, target: float | None = None
) -> Figure:
    return Figure(work, PEER, *in_turns(partial(ours, call), partial(theirs, call), turns), target)


def _call(name: str, size: int, seconds_per_mb: float = 0.002, least: float = 0.0005) -> str:
    """With as many repeats as take about 0.3 s."""
    return (
        f"collective({name!r}, {size}, {max(int(0.3 / (least + size / MB * seconds_per_mb)), 1)})"
    )


def _size(size: int) -> str:
    return f"{size // MB} MB" if size >= MB else f"{size // KB} KB"


def on_loopback(turns: int) -> Iterator[Figure]:
    """With three times the turns, since here the scheduler and the allocator make most noise."""
    targets = {
        "gloo": {KB: 2.0, 32 * KB: 1.15, 256 * KB: 1.5, 16 * MB: 1.05},
        "zmq": {KB: 1.25},
    }
    with Network() as network:
        hosts = [network.host("one")]
        with bare_gloo(hosts, 2) as bare:
            for engine in ("gloo", "zmq"):
                with fleet(hosts, 2, engine) as cluster:
                    compare = partial(_compare, ours=timer(cluster), theirs=bare, turns=3 * turns)
                    for size in (KB, 32 * KB, 256 * KB, MB, 16 * MB):
                        work = f"all_reduce on `{engine}`, {_size(size)}"
                        target = targets[engine].get(size)
                        yield compare(work, _call("all_reduce", size), target=target)
                    target = 1.03 if engine == "gloo" else None
                    yield compare(f"a DDP step on `{engine}`", "ddp_step(4)", target=target)
                    work = f"a DDP step on `{engine}`, layers of 512"
                    yield compare(work, "ddp_step(10, 512)", target=target)


def wrapping_in_ddp(turns: int) -> Iterator[Figure]:
    work = "wrapping 144 MB in DDP"
    with Network() as network:
        hosts = [network.host("one"), network.host("two")]
        with bare_gloo(hosts[:1], 2) as bare, fleet(hosts[:1], 2, "gloo") as cluster:
            yield _compare(work, "ddp_wrap(True)", timer(cluster), bare, 3 * turns, 1.05)
        hosts[1].throttle("100mbit")
        with bare_gloo(hosts, 1) as bare, fleet(hosts, 1, "gloo") as cluster:
            for which, shared, target in (("already held", True, 0.15), ("different", False, 1.05)):
                sides = (partial(side, f"ddp_wrap({shared})") for side in (timer(cluster), bare))
                times = in_turns(*sides, min(turns, 2), warm=False)
                yield Figure(f"{work}, frozen part {which}, 100 Mbit/s", PEER, *times, target)


def over_a_fast_link(turns: int) -> Iterator[Figure]:
    with Network() as network:
        hosts = [network.host("one"), network.host("two")]
        hosts[1].throttle("2500mbit")
        with bare_gloo(hosts, 1) as bare, fleet(hosts, 1, "zmq") as cluster:
            work, call = "all_reduce on `zmq`, 16 MB, 2.5 Gbit/s", _call("all_reduce", 16 * MB)
            yield _compare(work, call, timer(cluster), bare, turns, 1.2)
            yield from _transfers(cluster, hosts, "2.5 Gbit/s", turns, 1.05)


def over_a_gigabit(turns: int) -> Iterator[Figure]:
    with Network() as network:
        hosts = [network.host("one"), network.host("two")]
        hosts[1].throttle("1gbit")
        with bare_gloo(hosts, 1) as bare, fleet(hosts, 1, "zmq") as cluster:
            compare = partial(_compare, ours=timer(cluster), theirs=bare, turns=turns)
            yield compare(
                "all_reduce on `zmq`, 16 MB, 1 Gbit/s",
                _call("all_reduce", 16 * MB, 0.005),
                target=1.05,
            )
            yield compare("a DDP step on `zmq`, 1 Gbit/s", "ddp_step(3)", target=1.05)
            yield from _transfers(cluster, hosts, "1 Gbit/s", turns, 1.05)


def with_a_windows_worker(turns: int) -> Iterator[Figure]:
    """Whether the CURVE of pyzmq's Windows wheel fills a link: alone, and then with a worker."""
    with Network() as network:
        hosts = laptop, pc = [network.host("laptop"), network.windows_host("WINBOX")]
        data = np.random.default_rng(0).random(32 * MB)
        for rate, name in (("2500mbit", "2.5 Gbit/s"), ("1gbit", "1 Gbit/s")):
            pc.throttle(rate)
            raw = partial(_raw_socket, *hosts, data)
            times = in_turns(partial(_bare_curve, *hosts), raw, min(turns, 3), warm=False)
            yield Figure(f"bare CURVE, 256 MiB, {name}, Windows under Wine", "a raw socket", *times)
        with start_worker(pc, laptop), start_cluster(laptop, workers=1) as cluster:
            yield from _transfers(cluster, hosts, "1 Gbit/s, Windows under Wine", turns)


def _bare_curve(source: Host, target: Host) -> float:
    program = Path(__file__).with_name("bare_curve.py")
    with source.python(source.path(program), source.address, "send"):
        return float(target.python(target.path(program), source.address, "receive").finish())


def _transfers(
    cluster: Cluster, hosts: list[Host], link: str, turns: int, target: float | None = None
) -> Iterator[Figure]:
    """Between the notebook on the first host, and the last rank, which is on the second."""
    data, last = np.random.default_rng(0).random(32 * MB), len(cluster.status().ranks) - 1

    def push() -> float:
        start = time.perf_counter()
        cluster.push({"data": data}, ranks=last)
        return time.perf_counter() - start

    def pull() -> float:
        start = time.perf_counter()
        back = cluster.pull("data", rank=last)
        seconds = time.perf_counter() - start
        assert (back == data).all()
        return seconds

    for name, ours, way in (("push", push, hosts), ("pull", pull, hosts[::-1])):
        times = in_turns(ours, partial(_raw_socket, *way, data), min(turns, 3), warm=False)
        yield Figure(f"{name} of 256 MiB, {link}", "a raw socket", *times, target)


def _raw_socket(source: Host, target: Host, data: np.ndarray) -> float:
    with target.entered():
        server = socket.create_server((target.address, 0))
    with source.entered():
        sender = socket.create_connection(server.getsockname())
    with server, sender, server.accept()[0] as receiver:
        start = time.perf_counter()
        sending = threading.Thread(target=sender.sendall, args=(data.data.cast("B"),))
        sending.start()
        copy = np.empty_like(data)
        rest = copy.data.cast("B")
        while rest:
            rest = rest[receiver.recv_into(rest) :]
        seconds = time.perf_counter() - start
        sending.join()
    assert (copy == data).all()
    return seconds


def over_wifi(turns: int) -> Iterator[Figure]:
    with Network() as network:
        hosts = [network.host("one"), network.host("two")]
        hosts[1].throttle("100mbit")
        delay(hosts[1], 2.5)
        with bare_gloo(hosts, 1) as bare:
            for engine in ("gloo", "zmq"):
                with fleet(hosts, 1, engine) as cluster:
                    for size in (KB, MB):
                        work = f"all_reduce on `{engine}`, {_size(size)}, 100 Mbit/s and 5 ms"
                        call = _call("all_reduce", size, 0.08, 0.01)
                        yield _compare(work, call, timer(cluster), bare, turns)


def through_the_relay(turns: int) -> Iterator[Figure]:
    with Network() as network:
        notebook, *hosts = map(network.host, ("notebook", "one", "two"))
        with bare_gloo(hosts, 1) as bare:
            bare(_call("all_reduce", KB))  # connected, so the firewalls no longer stop it
            for host in hosts:
                host.refuse_inbound()
            with fleet(hosts, 1, "zmq", notebook) as cluster:
                assert not cluster.status().links[0].direct
                for size in (KB, 16 * MB):
                    work = f"all_reduce through the relay, {_size(size)}"
                    yield _compare(
                        work, _call("all_reduce", size, 0.01, 0.003), timer(cluster), bare, turns
                    )


def sweep(turns: int) -> Iterator[Figure]:
    """For the plot. The work is named "engine ranks collective bytes"."""
    with Network() as network:
        hosts = [network.host("one")]
        for ranks in (2, 4):
            with bare_gloo(hosts, ranks) as bare:
                for engine in ("gloo", "zmq"):
                    with fleet(hosts, ranks, engine) as cluster:
                        for name in ("all_reduce", "all_gather", "broadcast", "reduce_scatter"):
                            for size in (KB, 64 * KB, 4 * MB, 256 * MB):
                                call = _call(name, size, 0.008 * ranks, 0.002 * ranks)
                                sides = partial(timer(cluster), call), partial(bare, call)
                                times = in_turns(*sides, min(turns, 2), warm=size < 256 * MB)
                                yield Figure(f"{engine} {ranks} {name} {size}", PEER, *times)
