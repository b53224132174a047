import json
import socket

import pytest
import torch.distributed as dist

from nbdist.cli import launch
from nbdist.errors import UsageError
from nbdist.launch.stores import open_file_store, open_tcp_store, read_file_url
from tests.launch.jobs import nbdist, script


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("file:///C:/runs/x", r"C:\runs\x"),
        ("file://C:/runs/x", r"C:\runs\x"),
        (r"file://C:\runs\x", r"C:\runs\x"),
        ("file:C:/runs/x", r"C:\runs\x"),
        ("file://localhost/C:/runs/x", r"C:\runs\x"),
        ("file:///C:/my%20runs/#1", r"C:\my runs\#1"),
        ("file://server/share/x", r"\\server\share\x"),
        ("file:////server/share/x", r"\\server\share\x"),
        ("file://///server/share/x", r"\\server\share\x"),
        ("file://////server/share/x", r"\\server\share\x"),
        (r"file://\\server\share\x", r"\\server\share\x"),
        ("file:///runs/a/x", r"\runs\a\x"),
        ("file://./runs/a/x", r".\runs\a\x"),
        ("file://x", "x"),
    ],
)
def test_windows_spellings_of_a_file(url, path):
    assert read_file_url(url, windows=True) == (path, {})


def test_posix_spellings_of_a_file():
    numbers = {"rank": 1, "world_size": 2}
    assert read_file_url("file:///a b/#1?rank=1&world_size=2", False) == ("/a b/#1", numbers)
    assert read_file_url("file://localhost/a%20b", False) == ("/a b", {})
    with pytest.raises(UsageError, match="names a Windows drive"):
        read_file_url("file:///C:/x", False)
    with pytest.raises(UsageError, match="names no file"):
        read_file_url("file://", False)


def test_a_file_that_cannot_be_a_store_is_named_and_left_alone(tmp_path):
    thesis = tmp_path / "thesis.txt"
    thesis.write_text("Chapter one")
    for path, fault in [
        (thesis, "is not a torch store"),
        (tmp_path, "is a folder"),
        (tmp_path / "unmounted" / "x", "unmounted does not exist"),
    ]:
        with pytest.raises(UsageError, match=fault):
            open_file_store(path, 2)
    assert thesis.read_text() == "Chapter one"


def test_a_file_store_is_shared_and_removed_by_the_last_to_leave(tmp_path):
    stores = [open_file_store(tmp_path / "x", 2) for _ in range(2)]
    stores[0].set("key", "value")
    assert stores[1].get("key") == b"value"
    stores.clear()
    assert not (tmp_path / "x").exists()


def test_a_taken_port_is_named_with_its_owner():
    with socket.create_server(("", 0)) as taken:
        port, store = taken.getsockname()[1], dist.TCPStore.__new__(dist.TCPStore)
        with pytest.raises(UsageError, match=rf"Port {port} is taken by .* \(process \d+\)"):
            open_tcp_store(dist.TCPStore.__init__, store, "127.0.0.1", port, is_master=True)


@pytest.mark.slow
def test_the_ways_to_choose_the_legacy_store_keep_their_order(network):
    source = """
        import os, socket
        import torch.distributed as dist

        def by_argument(**options):
            return dist.TCPStore("localhost", 0, is_master=True, **options).libuvBackend

        def by_url(query):
            return next(dist.rendezvous(f"tcp://localhost:0{query}", 0, 1))[0].libuvBackend

        assert by_argument() and by_url("")
        assert not by_argument(use_libuv=False) and not by_url("?use_libuv=0")
        os.environ["USE_LIBUV"] = "0"
        assert not by_argument() and not by_url("")
        assert by_argument(use_libuv=True) and by_url("?use_libuv=1")
        os.environ["USE_LIBUV"] = "1"
        assert not by_argument(use_libuv=False) and not by_url("?use_libuv=0")

        listener = socket.create_server(("127.0.0.1", 5000))
        server = dist.TCPStore("127.0.0.1", 5000, 1, True, master_listen_fd=listener.detach())
        server.set("key", "value")
        print(dist.TCPStore("127.0.0.1", 5000).get("key"))
    """
    host = network.host("laptop")
    assert "b'value'" in nbdist(host, "exec", *host.interpreter, script(host, source)).finish()


@pytest.mark.slow
def test_bench_times_every_store_at_every_count(network):
    arguments = ["bench", "store", "--clients", "1,", "4", "--repeats=2", "--json"]
    output = nbdist(network.host("laptop"), *arguments).finish()
    rows = json.loads(output[output.index("[\n") :])
    expected = [(store, count) for store in ("libuv", "legacy", "file") for count in (1, 4)]
    assert [(row["store"], row["clients"]) for row in rows] == expected
    assert all(row["start"] > 0 and row["barrier"] > 0 for row in rows)


@pytest.mark.parametrize("flag", ["--clients=0", "--clients=x", "--repeats=0", "--folder=nowhere"])
def test_bench_refuses_nonsense_by_name(flag, capsys):
    with pytest.raises(SystemExit):
        launch.bench(["store", flag])
    assert f"error: {flag.partition('=')[0]}" in capsys.readouterr().err
