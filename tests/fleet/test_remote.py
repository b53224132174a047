"""Forwarded ports, watched files and mirrors, between machines that share nothing."""

import asyncio
import random
import re
import shlex
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import websocket
from tornado import httpserver, web
from tornado.websocket import WebSocketHandler

from nbdist import CellError, UsageError
from nbdist.coordinator.net import forwarder
from nbdist.magics.hints import with_hints
from tests.fleet.machines import start_cluster, start_worker
from tests.fleet.waiting import TIMEOUT, eventually, until
from tests.lab import Network

pytestmark = pytest.mark.slow

DATA = random.Random(0).randbytes(12 << 20)


@pytest.fixture(scope="module")
def _lab():
    """Rank 0 is on the laptop, and ranks 1 and 2 on a PC whose firewall lets nothing in."""
    with Network() as network, pytest.MonkeyPatch.context() as patch:
        laptop, pc = network.host("laptop"), network.host("pc")
        pc.refuse_inbound()
        worker = start_worker(pc, laptop, "-n", "2")
        patch.chdir(laptop.work)
        with start_cluster(laptop, 1, workers=1, backend="zmq") as cluster:
            yield SimpleNamespace(laptop=laptop, pc=pc, worker=worker, cluster=cluster)


@pytest.fixture
def lab(_lab):
    with _lab.laptop.entered():
        yield _lab
    _lab.cluster.stop_forwarding()


@pytest.fixture
def cluster(lab):
    return lab.cluster


@contextmanager
def server(host, serve, address=("127.0.0.1", 0)):
    """Calls `serve` with each connection, on a thread. Yields the port."""

    def handle(connection):
        with connection, suppress(OSError):
            serve(connection)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=handle, args=(listener.accept()[0],), daemon=True).start()

    with host.entered():
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        listener = socket.create_server(address, family=family, backlog=512)
    with listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def echo(connection):
    while data := connection.recv(1 << 16):
        connection.sendall(data)


def connect(port):
    return socket.create_connection(("127.0.0.1", port), TIMEOUT)


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def ask(port, data):
    """Send all, close that direction, and read the answer."""
    with connect(port) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return read_all(connection)


# Forwarded ports. Those of the tests are their hosts' own, so they are always free.


def test_many_connections_each_get_their_own_bytes_and_the_rest_wait(lab, cluster, monkeypatch):
    monkeypatch.setattr(forwarder, "MAX_CONNECTIONS", 60)
    with server(lab.pc, lambda c: c.sendall(read_all(c)[::-1]), ("127.0.0.1", 6006)):
        forward = cluster.forward(6006)
        assert (forward.machine, forward.url) == ("pc", "http://127.0.0.1:6006/")
        assert forward.listening and cluster.forward(6006) == forward
        assert "127.0.0.1:6006 " in lab.laptop.shell("ss -Hltn sport = :6006")
        questions = [DATA, b"", *(DATA[n : n * 500] for n in range(1, 200))]
        with ThreadPoolExecutor(150) as threads:
            answers = threads.map(lambda question: ask(6006, question), questions)
            assert all(a == q[::-1] for a, q in zip(answers, questions, strict=True))
    eventually(lambda: not lab.pc.shell("ss -Htn state close-wait dport = :6006"))


def test_a_server_may_speak_first_and_finish_first(lab, cluster):
    heard = []

    def greet(connection):
        connection.sendall(b"hello")
        connection.shutdown(socket.SHUT_WR)
        heard.append(read_all(connection))

    with server(lab.pc, greet, ("::1", 0)) as port:
        with connect(cluster.forward(port, rank="pc", to=0).to) as connection:
            assert read_all(connection) == b"hello"
            connection.sendall(DATA)
        assert eventually(lambda: heard) == [DATA]  # and finding the server took no connection


def test_a_reader_that_stalls_holds_back_only_its_own_server(lab, cluster):
    sent, stalled, ended = [], threading.Event(), threading.Event()

    def flood(connection):
        connection.settimeout(0.5)
        try:
            while True:
                try:
                    sent.append(connection.send(DATA[: 1 << 16]))
                except TimeoutError:
                    stalled.set()
        finally:
            ended.set()

    with server(lab.pc, flood) as port, server(lab.pc, echo) as other:
        with connect(cluster.forward(port, to=0).to):
            eventually(lambda: stalled.is_set() or sum(sent) > 1 << 28)
            assert ask(cluster.forward(other, to=0).to, b"ping") == b"ping"
            cluster.run("pass")
            assert sum(sent) < 1 << 26
        assert ended.wait(TIMEOUT)


def test_a_websocket_works(lab, cluster):
    class Shout(WebSocketHandler):
        def on_message(self, message):
            self.write_message(message.upper())

    def talk():
        with closing(websocket.create_connection(url, TIMEOUT, socket=connect(8765))) as caller:
            for text in "hello", "x" * 300_000:
                caller.send(text)
                assert caller.recv() == text.upper()

    async def serve():
        http = httpserver.HTTPServer(web.Application([("/", Shout)]))
        with lab.pc.entered():
            http.listen(8765, "127.0.0.1")
        await asyncio.to_thread(talk)
        http.stop()

    url = cluster.forward(8765).url.replace("http", "ws")
    asyncio.run(serve())


def test_a_connection_goes_on_after_a_cut(lab, cluster):
    with server(lab.pc, echo) as port, ThreadPoolExecutor() as threads:
        here = cluster.forward(port, to=0).to
        with connect(here) as connection:
            sending = threads.submit(connection.sendall, DATA * 4)
            first = connection.recv(1000)
            lab.pc.cut()
            try:
                lab.pc.shell("ss --kill --tcp dport = :12355")  # or it would wait 10 s to redial
                meanwhile = threads.submit(ask, here, b"made during the cut")
                lab.worker.wait_for(re.compile("[Dd]ialling again"))
            finally:
                lab.pc.mend()
            rest = threads.submit(read_all, connection)
            sending.result()
            connection.shutdown(socket.SHUT_WR)
            assert first + rest.result() == DATA * 4
        assert meanwhile.result() == b"made during the cut"


def test_nothing_listening_is_said_and_the_port_works_once_something_does(lab, cluster):
    assert cluster.forward(7860).listening is False
    with pytest.raises(ConnectionResetError), connect(7860) as connection:
        connection.recv(1)
    assert any("nothing listens on port 7860 of pc" in note for note in cluster.status().notes)
    with server(lab.pc, echo, ("0.0.0.0", 7860)):
        assert ask(7860, b"up") == b"up"
    assert not any("7860" in note for note in cluster.status().notes)


def test_a_stop_ends_the_connections_and_frees_the_port(lab, cluster):
    with server(lab.pc, echo, ("127.0.0.1", 5000)):
        kept, stopped = cluster.forward(5000), cluster.forward(5000, to=5001)
        with connect(5001) as connection:
            connection.sendall(b"x")
            assert connection.recv(1) == b"x"
            assert [each.to for each in cluster.stop_forwarding(5001)] == [stopped.to]
            with pytest.raises(ConnectionResetError):
                connection.recv(1)
        with pytest.raises(ConnectionRefusedError):
            connect(5001)
        assert [each.to for each in cluster.forwards] == [kept.to]
        assert ask(cluster.forward(5000, to=5001).to, b"again") == b"again"


def test_a_port_that_cannot_be_had_gets_one_line(lab, cluster):
    for address in "127.0.0.1", "0.0.0.0", "::1":
        with server(lab.laptop, echo, (address, 8000)), pytest.raises(UsageError) as raised:
            cluster.forward(8000)
        assert "is taken by" in str(raised.value) and "\n" not in str(raised.value)
    cluster.forward(8000)
    for port, options, says in [
        (8001, {"to": 8000}, "already leads to port 8000 of pc"),
        (8000, {"rank": 0, "to": 8002}, "already leads to port 8000 of pc"),
        (0, {}, "from 1 to 65535"),
        ("80", {}, "from 1 to 65535"),
        (80, {"to": 70000}, "--to cannot be 70000"),
        (80, {"rank": 3}, "There is no rank 3"),
    ]:
        with pytest.raises(UsageError, match=says):
            cluster.forward(port, **options)


def test_a_local_ranks_port_needs_no_forward_but_may_have_one(lab, cluster):
    with server(lab.laptop, echo) as port:
        assert cluster.forward(port, rank=0).to == port and not cluster.forwards
        assert ask(cluster.forward(port, rank=0, to=0).to, b"local") == b"local"


# Mirrors.


def test_a_sharded_checkpoint_loads_everywhere_by_the_advice_of_its_error(lab, cluster):
    save = (
        "dcp.save({'w': distribute_tensor(whole, mesh, [Shard(0)])}, checkpoint_id='runs/step 1')"
    )
    cluster.run(
        "import torch.distributed.checkpoint as dcp\n"
        "from torch.distributed.device_mesh import init_device_mesh\n"
        "from torch.distributed.tensor import Shard, distribute_tensor\n"
        "mesh, whole = init_device_mesh('cpu', (3,)), torch.arange(36.0).view(6, 6)\n"
        f"{save}"
    )
    load = (
        "state = {'w': distribute_tensor(torch.zeros(6, 6), mesh, [Shard(1)])}\n"
        "dcp.load(state, checkpoint_id='runs/step 1')\n"
        "assert state['w'].full_tensor().equal(whole)"
    )
    export = (
        "from torch.distributed.checkpoint.format_utils import dcp_to_torch_save\n"
        "dcp_to_torch_save('runs/step 1', 'whole.pt')"
    )
    with pytest.raises(CellError, match=r"has no checkpoint(.|\n)*  %dist_mirror 'runs/step 1'"):
        cluster.run(load)
    with pytest.raises(CellError) as raised:
        cluster.run(export, ranks=0)
    (hint,) = with_hints(raised.value.result, shell=None).notes
    assert hint.endswith("  %dist_mirror 'runs/step 1'")
    done = cluster.mirror("runs/step 1")
    assert done.copied == (".metadata", "__0_0.distcp", "__1_0.distcp", "__2_0.distcp")
    cluster.run(load)
    cluster.run(f"whole += 1\n{save}")
    for code, ranks in (load, None), (export, 0), (export, 1):
        with pytest.raises(CellError, match=r"two saves(.|\n)*  %dist_mirror 'runs/step 1'"):
            cluster.run(code, ranks=ranks)
    cluster.mirror("runs/step 1")
    cluster.run(load)
    cluster.run(f"{export}\nassert torch.load('whole.pt')['w'].equal(whole)", ranks=1)
    cluster.run("dcp.save({'w': whole + 1}, checkpoint_id='runs/step 1', no_dist=True)", ranks=0)
    with pytest.raises(CellError, match="another checkpoint"):  # the PC has all of the older one
        cluster.run(load)
    cluster.mirror("runs/step 1")
    cluster.run(f"whole += 1\n{load}")


def test_any_rank_of_a_machine_or_its_name_makes_it_the_winner(lab, cluster):
    for winner, text in (2, "pc"), ("laptop", "laptop"):
        for host in lab.laptop, lab.pc:
            (host.work / "best.txt").write_text(host.name)
        assert cluster.mirror("best.txt").differing == {"best.txt": ("laptop", "pc")}
        assert cluster.mirror(Path("best.txt"), rank=winner).replaced == ("best.txt",)
        assert cluster.pull("open('best.txt').read()") == [text] * 3


# Watched files. They stay watched, so each test has its own.


def values(cluster, code, **options):
    return [rank.text for rank in cluster.run(code, **options).ranks]


def test_each_cell_runs_the_code_as_it_is_now(lab, cluster):
    Path("pkg").mkdir()
    Path("pkg/a.py").write_text("V = 0")
    assert cluster.put("pkg", watch=True).copied == ("pkg/a.py",)
    cluster.run("import pkg.a")
    for version in range(1, 6):
        Path("pkg/a.py").write_text(f"V = {version}")
        assert values(cluster, "pkg.a.V") == [str(version)] * 3
    Path("pkg/b.py").write_text("V = 7")
    assert values(cluster, "import pkg.b; pkg.b.V", ranks=2) == ["7"]

    (lab.pc.work / "pkg/b.py").write_text("V = 8")
    Path("pkg/b.py").unlink()
    Path("pkg/a.py").write_text("V = 9")
    assert values(cluster, "pkg.a.V, pkg.b.V", ranks=2) == ["(9, 8)"]


def follow(cluster, line):
    """Run a line of advice."""
    magic, path, *flags = shlex.split(line)
    options = {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    getattr(cluster, magic.removeprefix("%dist_"))(path, **options)


@pytest.mark.parametrize(("folder", "to"), [("plain", None), ("my runs", "else where")])
def test_a_watch_keeps_a_better_checkpoint_and_its_advice_works(lab, cluster, folder, to):
    here, there = Path(folder, "best.pt"), Path(to or "", folder, "best.pt")
    here.parent.mkdir()
    cluster.put(folder, to=to, watch=True, ranks="pc")

    def conflict(better):
        (lab.pc.work / there).write_text("good")
        cluster.get(there, rank="pc", to=folder)
        (lab.pc.work / there).write_text(better)
        (note,) = cluster.run("pass").notes
        assert "best.pt" in note and not cluster.run("pass").notes
        assert (lab.pc.work / there).read_text() == better
        return re.findall("%dist_.*", note)

    get, _ = conflict("better")
    assert cluster.put(folder, to=to, watch=True, ranks="pc").conflicts == (here.as_posix(),)
    follow(cluster, get)
    assert here.read_text() == "better" and not cluster.run("pass").notes
    follow(cluster, conflict("worse")[1])
    assert (lab.pc.work / there).read_text() == "good"


def test_a_renamed_module_is_gone_from_every_ranks_imports(cluster):
    Path("mod_old.py").write_text("V = 1")
    cluster.put("mod_*.py", watch=True)
    cluster.run("import mod_old")
    Path("mod_old.py").rename("mod_new.py")
    result = cluster.run("import mod_new; import mod_old", check=False)
    assert {rank.failure.message for rank in result.ranks} == {"No module named 'mod_old'"}


def test_a_cell_is_queued_at_once_and_its_edits_wait_with_it(lab, cluster):
    Path("rate.txt").write_text("old")
    cluster.put("rate.txt", ranks=1, to="conf", watch=True)
    read = "open('conf/rate.txt').read()"
    busy = cluster.submit(
        f"import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n{read}", ranks=2
    )
    until(busy, lambda result: result[2].started)
    Path("rate.txt").write_text("new")
    queued = cluster.submit(read, ranks=2)
    assert cluster.status().phase == "ready" and not queued.done
    (lab.pc.work / "go").touch()
    assert (busy.wait()[2].text, queued.wait()[2].text) == ("'old'", "'new'")
    assert not Path("conf").exists()


def test_edits_that_cannot_travel_are_reported_until_they_can(lab, cluster):
    Path("lib").mkdir()
    Path("lib/x").write_text("1")
    cluster.put("lib", ranks="pc", watch=True)
    Path("lib/link").symlink_to("nowhere")
    Path("lib/x").write_text("2")
    (note,) = cluster.run("dist.barrier()").notes
    assert "The edits to lib did not reach pc" in note and "link is a broken link" in note
    Path("lib/link").unlink()
    Path("lib/y").touch()
    (lab.pc.work / "lib/y").mkdir()
    (note,) = cluster.run("dist.barrier()").notes
    assert "a folder of that name is in the way" in note
    (lab.pc.work / "lib/y").rmdir()
    result = cluster.run("open('lib/x').read()", ranks=1)
    assert (result[1].text, result.notes) == ("'2'", ())
    assert not any("did not reach" in note for note in cluster.status().notes)


def test_a_new_rank_gets_the_files_in_their_place_in_the_set_up(lab, cluster):
    Path("late.py").write_text("V = 1")
    cluster.run("import os; before = os.path.exists('late.py')", setup=True)
    cluster.put("late.py", watch=True)
    cluster.run("from late import V as first", setup=True)
    (lab.pc.work / "late.py").unlink()
    Path("late.py").write_text("V = 2")
    with server(lab.pc, echo) as port:
        here = cluster.forward(port, to=0).to
        assert not any("set-up" in note for note in cluster.reset(ranks=2).notes)
        assert ask(here, b"still") == b"still"
    assert cluster.pull("before, first", rank=2) == (False, 2)


def test_a_worker_that_is_started_again_has_its_forward_and_its_files(lab, cluster):
    Path("again.txt").write_text("1")
    cluster.put("again.txt", watch=True)
    with server(lab.pc, echo) as port:
        here = cluster.forward(port, to=0).to
        with connect(here) as connection, pytest.raises(ConnectionResetError):
            connection.sendall(b"x")
            connection.recv(1)
            lab.worker.kill()
            connection.recv(1)
        eventually(lambda: cluster.status().ranks[1].state == "gone")
        with connect(here) as connection:
            assert connection.recv(1) == b""
        assert any("turned away: pc has left" in note for note in cluster.status().notes)
        Path("again.txt").write_text("2")
        lab.worker = start_worker(lab.pc, lab.laptop, "-n", "2")
        eventually(lambda: cluster.status().ranks[1].state != "gone")
        assert values(cluster, "open('again.txt').read()") == ["'2'"] * 3
        assert ask(here, b"back") == b"back"
