"""A member's life: ranks that die, freeze, come and go; its store; and what it records."""

import os
import signal
from dataclasses import replace

import psutil
import pytest

from tests.group.bench import Bench, LocalRank

SUM = "s = torch.tensor([rank + 1.0]); dist.all_reduce(s); s.item()"
STORE = "store = dist.distributed_c10d._get_default_store()"


@pytest.fixture(scope="module")
def shared():
    with Bench(2, "zmq") as bench:
        yield bench


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_rank_is_replaced_and_new_subgroups_include_it(pair, victim):
    survivor = 1 - victim
    pair.run("kept = rank; dist.barrier(dist.new_group())\n" + SUM)
    pair.start(SUM, [survivor])
    pair.until_waiting(survivor)
    pair.kill(victim)
    pair.until(lambda: pair.outcomes)
    assert pair.outcomes[survivor].text == f"Rank {victim} died."
    pair.regroup([LocalRank() if n == victim else rank for n, rank in enumerate(pair.ranks)])
    assert pair.run("dist.all_reduce(torch.ones(1), group=dist.new_group())\n" + SUM) == [3, 3]
    assert pair.run("kept", [survivor]) == [survivor]


def test_after_an_abort_cells_still_run_but_calls_fail(shared):
    shared.abort("Rank 1 is gone.")
    assert shared.run("rank", [0]) == [0]
    assert shared.attempt(SUM, [0])[0].text == "Rank 1 is gone."
    assert shared.run(SUM) == [3, 3]


@pytest.mark.slow
def test_data_from_before_a_fault_never_reaches_a_tensor_after_it(pair):
    pair.run("big = torch.ones(20_000_000)\n" + SUM)
    frozen = pair.ranks[1].process.pid
    # Rank 1 comes to the collective, and is frozen before the data can move.
    pair.run("work = dist.all_reduce(big, async_op=True)", [1])
    pair.survey()
    pair.until(lambda: False, 0.3)
    os.kill(frozen, signal.SIGSTOP)
    try:
        pair.start("dist.all_reduce(big)", [0])
        pair.until_waiting(0)
        assert pair.waiting[0].waits[0].matched
        pair.form("Given up.")
        assert "are undefined" in pair.finish()[0].text
        pair.run("big.fill_(7).numel()", [0])
    finally:
        os.kill(frozen, signal.SIGCONT)
    assert pair.run(SUM) == [3, 3]
    assert pair.run("time.sleep(0.5); big.eq(7).all().item()", [0]) == [True]


def test_a_resize_keeps_ranks_and_refuses_the_old_group(pair):
    pair.run("old = dist.group.WORLD\n" + SUM)
    pair.relisten("127.0.0.1", range(21000, 21098))
    assert all(21000 <= peer_address.port < 21098 for peer_address in pair.peer_addresses)
    assert pair.run(SUM) == [3, 3]
    pair.regroup([*pair.ranks, LocalRank()])
    assert pair.run(SUM) == [6] * 3
    assert pair.run("import os; os.environ['WORLD_SIZE']") == ["3"] * 3
    assert "before the fleet changed size" in pair.attempt("old.barrier()", [0])[0].text
    pair.regroup(pair.ranks[:1])
    assert pair.run(SUM) == [1]


@pytest.mark.slow
def test_a_rank_that_leaves_fails_only_the_calls_that_need_it(trio):
    trio.run("two = dist.new_group([0, 1])")
    trio.run("dist.isend(torch.tensor([5.0]), 0); member.close()", [2])
    cell = "x = torch.ones(1); rank or dist.recv(x, 2); dist.all_reduce(x, group=two); x.item()"
    outcomes = []
    for source in cell, "dist.barrier()":
        trio.start(source, [0, 1])
        trio.until(lambda: len(trio.outcomes) == 2)
        outcomes += trio.outcomes.values()
    assert [outcome.value for outcome in outcomes[:2]] == [6, 6]
    assert all("needs rank 2, which left" in outcome.text for outcome in outcomes[2:])


@pytest.mark.skipif(not psutil.LINUX, reason="NCCL is for Linux.")
@pytest.mark.slow
def test_under_nccl_the_group_is_torchs_own_and_is_made_anew_in_each_epoch(monkeypatch):
    with Bench(2, "zmq") as bench:
        # Without GPUs, torch's own Gloo stands in for its own NCCL.
        bench.run("""
            import os
            from nbdist.compat import torch_c10d
            os.environ["GLOO_SOCKET_IFNAME"], init = "lo", torch_c10d.init_default_group
            torch_c10d.init_default_group = lambda _, *rest: init("gloo", *rest)""")
        choice = replace(bench.choice, engine="nccl")
        monkeypatch.setattr("nbdist.group.control.rendezvous.choose", lambda *_: choice)
        bench.connect()
        for _ in range(2):
            bench.form()
            assert not bench.attempt("1")[0].ended.groups
            outcome, _ = bench.attempt(SUM)
            assert (outcome.value, outcome.ended.groups, outcome.ended.calls) == (3, {"world"}, ())
            assert all(bench.run("type(dist.group.WORLD) is dist.ProcessGroup"))
        assert bench.run("dist.destroy_process_group(); dist.init_process_group()\n" + SUM) == [
            3,
            3,
        ]


@pytest.mark.slow
def test_without_checks_gloo_still_gives_results_and_verdicts():
    with Bench(2, "gloo", check=False) as bench:
        bench.run("from tests.group.conformance import *; each_call(range(3), SMALL)")
        assert "waits in all_reduce" in bench.attempt(SUM, [0])[0].text
        assert bench.run(SUM) == [3, 3]


def test_on_gloo_a_small_call_is_sent_with_its_header():
    with Bench(3, "gloo") as bench:
        bench.run("from tests.group.conformance import *; send_small_calls_eagerly()")
        assert bench.run("each_call(range(8), SMALL) + each_call([1], LARGE[:1])") == [135] * 3
        # Rank 0's data rides and the others' would go to Gloo.
        outcomes = bench.attempt("dist.all_reduce(torch.ones(100_000 if rank else 4))")
        assert all("Ranks disagree at all_reduce" in outcome.text for outcome in outcomes)
        counts = bench.run("""
            from unittest import mock
            from nbdist.group.engines.gloo import GlooEngine
            real, counts = GlooEngine._run, []
            with mock.patch.object(GlooEngine, "_run", autospec=True, side_effect=real) as run:
                for size in (4, 4, 32768, 32769):
                    dist.all_reduce(torch.ones(size))
                    counts.append(run.call_count)
            counts
        """)
        assert counts == [[1, 1, 1, 2]] * 3


@pytest.mark.slow
def test_faults_and_groups_leave_no_threads_or_descriptors_behind(pair):
    process = psutil.Process(pair.ranks[0].process.pid)

    def level():
        return process.num_threads(), process.num_fds()

    pair.run(SUM)
    before = level()
    for _ in range(10):
        pair.attempt("dist.broadcast(torch.ones(1), rank)")
        pair.run(SUM)
    pair.run("""
        for _ in range(10):
            group = dist.new_group()
            dist.all_reduce(torch.ones(1), group=group)
            dist.destroy_process_group(group)""")

    def no_higher():
        return all(now <= then for now, then in zip(level(), before, strict=True))

    assert any(pair.until(no_higher, 0.1) for _ in range(100)), (before, level())


def test_the_store_is_shared_and_outlives_a_fault(shared):
    shared.run(STORE)
    assert shared.run("store.set(f'k{rank}', str(rank)); store.get(f'k{1 - rank}')") == [b"1", b"0"]
    assert sorted(shared.run("store.add('n', 2)")) == [2, 4]
    shared.form()
    cell = """[
        store.compare_set("k0", "no", "x"), store.compare_set("k0", "0", "y"),
        store.append("k0", "z"), store.get("k0"), store.check(["k0", "none"]),
        store.delete_key("k1"), store.delete_key("k1"), store.num_keys()]"""
    assert shared.run(cell, [1]) == [[b"0", b"y", None, b"yz", False, True, False, 2]]
    assert "at most 960 KiB" in shared.attempt("store.set('big', bytes(1 << 20))", [1])[0].text
    cell = "import datetime; store.wait(['none'], datetime.timedelta(seconds=0.2))"
    assert "timed out" in shared.attempt(cell, [1])[0].text


def test_the_zmq_engine_opens_one_port(shared):
    shared.run(SUM)
    for rank, peer_address in zip(shared.ranks, shared.peer_addresses, strict=True):
        sockets = psutil.Process(rank.process.pid).net_connections("tcp")
        assert [s.laddr for s in sockets if s.status == "LISTEN"] == [
            ("127.0.0.1", peer_address.port)
        ]


def test_a_trace_holds_the_values_before_and_after(shared):
    cell = """
        x = torch.arange(40.0).reshape(2, 20) / 3 + rank
        dist.all_reduce(x)
        dist.recv(x) if rank else dist.send(x, 1)"""
    (reduced, sent), (_, received) = (each.ended.calls for each in shared.attempt(cell, trace=True))
    assert (reduced.op, reduced.reduce_op, reduced.members) == ("all_reduce", "SUM", (0, 1))
    assert (reduced.place.line, reduced.place.source) == (2, "dist.all_reduce(x)")
    assert (reduced.sent, reduced.received) == (160, 160)
    assert reduced.issued <= reduced.met <= reduced.ended
    assert reduced.before[0].head[:2] == ("0", "0.3333") and len(reduced.before[0].head) == 16
    assert reduced.after[0].head[:2] == ("1", "1.667") and reduced.after[0].shape == (2, 20)
    assert (sent.peer, received.peer, sent.number) == (1, 0, received.number)
    assert sent.before == received.after and not sent.after


def test_records_are_bounded_and_keep_the_call_that_failed(shared):
    cell = "for n in range(700): dist.broadcast(torch.ones(1), rank if n == 699 else 0)"
    ended = shared.attempt(cell)[0].ended
    assert (len(ended.calls), ended.dropped, ended.groups) == (512, 188, {"world"})
    assert ended.calls[-1].failure == "mismatch" and not ended.calls[0].before
    assert not shared.attempt("1")[0].ended.groups


@pytest.mark.slow
def test_a_finished_call_keeps_no_tensor_alive(pair):
    cell = """
        import weakref
        x = torch.ones(100_000)
        dist.all_reduce(x)
        alive = weakref.ref(x)
        del x
        any(alive() is None or time.sleep(0.02) for _ in range(100))"""
    assert pair.run(cell) == [True, True]


PEAK = """
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
"""
linux = pytest.mark.skipif(not psutil.LINUX, reason="Peak memory is read from /proc.")


@linux
@pytest.mark.slow
def test_a_gibibyte_all_reduce_needs_little_beyond_its_tensor(pair):
    pair.run(PEAK + "big = torch.ones(1 << 28); before = peak()")
    for extra, least, most in pair.run(
        "dist.all_reduce(big); peak() - before, big.min(), big.max()"
    ):
        assert extra < 1 << 27 and least == most == 2


@linux
@pytest.mark.slow
def test_a_slow_receiver_bounds_the_senders_memory():
    with Bench(2, "zmq") as bench:
        bench.run(PEAK + "big, small = torch.ones(1 << 25), torch.ones(1 << 14); before = peak()")
        bench.run("works = [dist.broadcast(big, 0, async_op=True), dist.isend(big, 1)]", [0])
        bench.run("works += [dist.isend(small, 1) for _ in range(1500)]; time.sleep(1)", [0])
        assert max(bench.run("peak() - before")) < 1 << 25
        cell = "dist.broadcast(big, 0); {dist.recv(x, 0) for x in [big, *[small] * 1500]}"
        assert bench.run(cell, [1]) == [{0}]
