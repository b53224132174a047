"""Starts the launcher on the lab's hosts, and reads what the example prints."""

import textwrap

from tests.lab import CHECKOUT

EXAMPLE = CHECKOUT / "examples/train_torchrun.py"
STANDALONE = CHECKOUT / "examples/train_standalone.py"


def nbdist(host, *arguments, env=None):
    return host.python("-m", "nbdist", *arguments, env=env)


def script(host, source, name="script.py"):
    """Writes a script into the host's work folder, and returns its path there."""
    (host.work / name).write_text(textwrap.dedent(source), encoding="utf-8")
    return host.path(host.work / name)


def start_on_each(hosts, rendezvous, path=EXAMPLE, etcd=None, env=None, flags=()):
    first = hosts[0].address
    meeting = {
        "static": [f"--master_addr={first}"],
        "c10d": ["--rdzv-backend=c10d", f"--rdzv-endpoint={first}:29400"],
    }.get(rendezvous, [f"--rdzv_backend={rendezvous}", f"--rdzv_endpoint={etcd}"])
    common = ["run", f"--nnodes={len(hosts)}", *meeting, *flags]
    return [
        nbdist(host, *common, f"--node_rank={number}", host.path(path), env=env)
        for number, host in enumerate(hosts)
    ]


def finish(processes):
    """All the output, which is also what a failure shows: the cause may be on any host."""
    try:
        return "".join(process.finish() for process in processes)
    except AssertionError:
        outputs = "\n----\n".join(process.output for process in processes)
        raise AssertionError(f"{[p.returncode for p in processes]}\n{outputs}") from None


def assert_trained(output, hosts):
    """The example's lines, where `hosts` holds each rank's host."""
    size = len(hosts)
    for rank, host in enumerate(hosts):
        assert f"[rank {rank}] world_size={size} device=cpu hostname={host.name}\n" in output
        assert f"[rank {rank}] gathered={list(range(size))}\n" in output
        assert f"[rank {rank}] learned y = 3.00x + 1.00\n" in output
