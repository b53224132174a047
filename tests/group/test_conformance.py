"""One suite for both engines and every size of group."""

import pytest

from tests.group.bench import Bench

SIZES = [pytest.param(n, marks=[] if n == 3 else pytest.mark.slow) for n in (1, 2, 3, 4, 5)]


@pytest.fixture(scope="module", params=["zmq", "gloo"])
def engine(request):
    return request.param


@pytest.fixture(scope="module", params=SIZES)
def bench(request, engine):
    with Bench(request.param, engine) as bench:
        bench.run("from tests.group.conformance import *")
        yield bench


def test_every_call_gives_the_right_bytes_for_any_shape_dtype_and_layout(bench):
    assert (
        bench.run("each_call(range(8 * world_size, 8 * world_size + 8), SMALL)")
        == [120] * bench.size
    )


@pytest.mark.slow
def test_every_call_gives_the_right_bytes_for_tensors_of_many_chunks(bench):
    shapes = "LARGE" if bench.size < 4 else "LARGE[:2]"
    assert bench.run(f"each_call([world_size], {shapes})") == [15] * bench.size


@pytest.mark.slow
def test_every_reduce_op_works_on_every_dtype_that_it_is_defined_for(bench):
    calls = "REDUCING" if bench.size == 3 else "REDUCING[:1]"
    assert min(bench.run(f"each_reduction({calls})")) > 100


def test_async_calls_may_interleave_groups_and_be_awaited_in_any_order(bench):
    assert min(bench.run("async_calls_on_several_groups(world_size, 12)")) >= 24


def test_all_ranks_get_the_same_bits_where_rounding_matters(bench):
    first, *others = bench.run("checksum_of_rounded_sums()")
    assert others == [first] * len(others)


def test_async_calls_on_one_tensor_take_effect_in_order(bench):
    totals = bench.run("""
        tensors = torch.ones(3), torch.ones(400_000), torch.ones(10)[::2]
        for work in [dist.all_reduce(t, async_op=True) for _ in range(3) for t in tensors]:
            work.wait()
        [t.unique().tolist() for t in tensors]""")
    assert totals == [[[bench.size**3]] * 3] * bench.size


def test_objects_travel(bench):
    last = bench.size - 1
    results = bench.run("""
        last, everyone, given = world_size - 1, [None] * world_size, [None]
        dist.all_gather_object(everyone, "x" * rank)
        news = [{"from": rank}]
        dist.broadcast_object_list(news, last)
        dist.scatter_object_list(given, [[n] * n for n in range(world_size)], last)
        gathered = [None] * world_size if rank == last else None
        dist.gather_object({rank}, gathered, last)
        everyone, news, given, gathered""")
    for rank, (everyone, news, given, gathered) in enumerate(results):
        assert everyone == ["x" * n for n in range(bench.size)]
        assert (news, given) == ([{"from": last}], [[rank] * rank])
        assert gathered == ([{n} for n in range(bench.size)] if rank == last else None)


def test_inputs_may_share_memory_with_outputs(bench):
    bench.run("""
        for n in 2, 300_000:
            whole = torch.full((world_size, n), float(rank))
            ranks = torch.arange(world_size).float()[:, None].expand(-1, n)
            dist.all_to_all_single(whole, whole)
            assert torch.equal(whole, ranks)
            dist.reduce_scatter_tensor(whole[rank], whole)
            assert whole[rank].eq(rank * world_size).all()
            dist.all_gather_into_tensor(whole, whole[rank])
            assert torch.equal(whole, ranks * world_size)""")


def test_a_nan_wins_a_maximum_whichever_rank_has_it(bench):
    assert all(
        bench.run("""
        t = torch.zeros(world_size)
        t[rank] = float("nan")
        dist.all_reduce(t, dist.ReduceOp.MAX)
        t.isnan().all().item()""")
    )


def test_sparse_tensors_are_summed(bench):
    sums = bench.run("""
        t = torch.zeros(world_size + 1, 2)
        t[: rank] = 1
        t = t.to_sparse(1)
        dist.all_reduce(t)
        t.is_sparse, t.to_dense()[:, 0].tolist()""")
    assert sums == [(True, [*range(bench.size - 1, -1, -1), 0])] * bench.size


def test_parameters_and_inference_tensors_take_results(bench):
    sums = bench.run("""
        parameter = torch.nn.Parameter(torch.ones(2, 2).T)
        dist.all_reduce(parameter)
        with torch.inference_mode():
            inferred = torch.ones(4, dtype=torch.bfloat16)
            dist.all_reduce(inferred[::2])
        parameter.sum().item(), inferred.tolist()""")
    assert sums == [(4 * bench.size, [bench.size, 1] * 2)] * bench.size
