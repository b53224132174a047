"""The checks for the lessons' exercises. They run on the ranks: `check(your_function)`.

Each check calls the function on every rank, and yields whatever is wrong on this one. It never
stops early, since the other ranks would be left waiting in its next call.
"""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

MESSAGES = ("send", "recv", "isend", "irecv")
WATCHED = [
    name
    for name in dir(dist)
    if name.startswith(("all_", "broadcast", "gather", "reduce_scatter", "scatter", "batch_"))
    or name in (*MESSAGES, "reduce")
]

_EXERCISES = {}


def check(function):
    """Try the function on every rank, and print the same verdict on all of them."""
    name = function.__name__
    if name not in _EXERCISES:
        raise ValueError(f"No exercise is called {name}. Keep the name that the lesson gave it.")
    test, hint, allowed = _EXERCISES[name]
    trial = Trial(function)
    try:
        with trial.watching():
            problems = [problem for problem in test(trial) if problem]
    except NotImplementedError:
        print(f"{name}: not solved yet.")
        return
    if allowed and (others := sorted({call for call, _, _ in trial.calls} - set(allowed))):
        problems.insert(0, f"it uses {', '.join(others)}, but may use only {', '.join(allowed)}")
    everyone = [None] * trial.size
    dist.all_gather_object(everyone, problems)
    for rank, found in enumerate(everyone):
        if found:
            print(f"{name}: not yet. On rank {rank}, {found[0]}.\nHint: {hint}")
            return
    print(f"{name}: correct.")


class Trial:
    """A student's function, and inputs for it that every rank can work out for every other."""

    def __init__(self, function):
        self.run = function
        self.device = function.__globals__.get("device", "cpu")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.calls = []

    def numbers(self, *shape, seed=0):
        """Small whole numbers, whose sums are exact."""
        count = math.prod(shape)
        values = [(7 * i * i + 11 * seed * (i + 1) + 3 * i + seed) % 19 - 6 for i in range(count)]
        return torch.tensor(values, dtype=torch.float32, device=self.device).reshape(shape)

    def each(self, *shape):
        """A different tensor for each rank."""
        return [self.numbers(*shape, seed=rank + 1) for rank in range(self.size)]

    def model(self, seed):
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1)).to(self.device)
        for index, parameter in enumerate(model.parameters()):
            parameter.data = self.numbers(*parameter.shape, seed=seed + index)
            parameter.grad = self.numbers(*parameter.shape, seed=2 * seed + index + 1)
        return model

    @contextmanager
    def watching(self):
        def watched(name, original):
            def call(*args, **kwargs):
                self.calls.append((name, args, kwargs))
                return original(*args, **kwargs)

            return call

        with ExitStack() as stack:
            for name in WATCHED:
                stack.enter_context(
                    mock.patch.object(dist, name, watched(name, getattr(dist, name)))
                )
            yield

    def at_most_one_call(self):
        return len(self.calls) > 1 and f"it makes {len(self.calls)} calls, and one is enough"


def differs(got, wanted, what="the result"):
    """What is wrong with `got`, or None."""
    if got is None:
        return f"{what} is None, so a `return` may be missing"
    if isinstance(wanted, list):
        if not isinstance(got, list | tuple) or len(got) != len(wanted):
            return f"{what} should be a list of {len(wanted)} tensors"
        pairs = enumerate(zip(got, wanted, strict=True))
        return next(filter(None, (differs(g, w, f"item {i}") for i, (g, w) in pairs)), None)
    try:
        got = torch.as_tensor(got).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        return f"{what} is a {type(got).__name__}, and should be a tensor or a number"
    wanted = torch.as_tensor(wanted).detach().cpu()
    if got.shape != wanted.shape and not got.numel() == wanted.numel() == 1:
        return f"{what} has the shape {tuple(got.shape)}, and should have {tuple(wanted.shape)}"
    if not torch.allclose(got.double(), wanted.double(), rtol=1e-4, atol=1e-5):
        return f"{what} is {_short(got)}, and should be {_short(wanted)}"
    return None


def _short(tensor):
    return (tensor.double().round(decimals=5) if tensor.is_floating_point() else tensor).tolist()


def exercise(hint, allowed=()):
    def register(test):
        _EXERCISES[test.__name__] = (test, hint, allowed)

    return register


def _from_all(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone


@exercise("Deal the items like cards: start at your own rank, and step by world_size.")
def my_share(trial):
    for length in (3 * trial.size, 3 * trial.size - 1, 1):
        items = list(range(100, 100 + length))
        shares = _from_all(list(trial.run(list(items)) or ()))
        if sorted(item for share in shares for item in share) != items:
            yield f"the shares of {items} came out as {shares}"
        lengths = [len(share) for share in shares]
        yield max(lengths) - min(lengths) > 1 and f"the shares have the lengths {lengths}"


@exercise("Make one seed from both seed and rank, and give it to torch.manual_seed.")
def own_noise(trial):
    first, again, other = (trial.run(seed) for seed in (5, 5, 50))
    if not (isinstance(first, torch.Tensor) and first.shape == (5,)):
        yield "the result should be a tensor of five numbers"
    yield differs(again, first) and "the same seed gave other numbers the second time"
    yield not differs(other, first) and "another seed gave the same numbers"
    yield _from_all(repr(first)).count(repr(first)) > 1 and "another rank drew the same numbers"


def _shifted(trial):
    inputs = trial.each(3)
    yield differs(trial.run(inputs[trial.rank].clone()), inputs[trial.rank - 1])


@exercise("Start an isend to (rank + 1) % world_size, recv into a new tensor, then wait.", MESSAGES)
def pass_right(trial):
    yield from _shifted(trial)


@exercise("Receive the sum so far from rank - 1, add your own, and send that on.", MESSAGES)
def running_sum(trial):
    inputs = trial.each(3)
    yield differs(trial.run(inputs[trial.rank].clone()), sum(inputs[: trial.rank + 1]))


@exercise("The root, which need not be 0, sends to every other rank. They recv into t.", MESSAGES)
def my_broadcast(trial):
    inputs = trial.each(3)
    for src in (0, trial.size - 1):
        yield differs(trial.run(inputs[trial.rank].clone(), src), inputs[src])


@exercise(
    "Scatter list(data.chunk(world_size)), square, gather, and join with torch.cat.",
    ("scatter", "gather"),
)
def parallel_square(trial):
    data = trial.numbers(3 * trial.size)
    got = trial.run(data.clone() if trial.rank == 0 else None)
    yield trial.rank == 0 and differs(got, data**2)
    yield len(trial.calls) < 2 and "the work is not shared out and collected"


@exercise("Reduce the sum of the samples and their number, and divide last.", ("all_reduce",))
def global_mean(trial):
    samples = [trial.numbers(2 * rank + 1, seed=rank) + 5 * rank for rank in range(trial.size)]
    yield differs(trial.run(samples[trial.rank].clone()), torch.cat(samples).mean())


@exercise("MAX tells you the best score, but not whose it is. all_gather keeps the ranks apart.")
def best_rank(trial):
    for winner in range(trial.size):
        score = -1.5 if trial.rank == winner else -3.0 - trial.rank
        yield differs(trial.run(torch.tensor([score], device=trial.device)), winner)


@exercise(
    "reduce_scatter the chunks of t into one chunk, then all_gather those and join them.",
    ("reduce_scatter", "all_gather", "reduce_scatter_tensor", "all_gather_into_tensor"),
)
def my_all_reduce(trial):
    inputs = trial.each(2 * trial.size)
    yield differs(trial.run(inputs[trial.rank].clone()), sum(inputs))
    yield len(trial.calls) < 2 and "it takes both halves, and only one was called"


@exercise(
    "Cut rows along dim=1, make each block contiguous, exchange them, and join along dim=0.",
    ("all_to_all", "all_to_all_single"),
)
def my_columns(trial):
    matrix = torch.cat(trial.each(2, 2 * trial.size))
    rows, columns = (matrix.chunk(trial.size, dim)[trial.rank] for dim in (0, 1))
    yield differs(trial.run(rows.clone()), columns)


@exercise("Pass on what you last got. After s steps, that is the tensor of rank - s.", MESSAGES)
def ring_all_gather(trial):
    inputs = trial.each(2)
    yield differs(trial.run(inputs[trial.rank].clone()), inputs)
    for name, args, kwargs in trial.calls:
        target = args[1] if len(args) > 1 else kwargs.get("dst")
        if name in ("send", "isend") and target != (trial.rank + 1) % trial.size:
            yield f"it sends to rank {target}, which is not its right neighbour"


@exercise("Set the two terms in the model's bracket equal, and solve for S.")
def break_even(trial):
    for n, alpha, bandwidth in ((4, 0.001, 1e8), (10, 0.005, 2e6)):
        what = f"the size for n={n}, alpha={alpha} and bandwidth={bandwidth:g}"
        yield differs(trial.run(n, alpha, bandwidth), n * alpha * bandwidth, what)


@exercise("Let even ranks send first, and odd ranks receive first.", ("send", "recv"))
def careful_shift(trial):
    yield from _shifted(trial)


@exercise(
    "Turn your own answer into 0 or 1, and all_reduce that. torch.isfinite covers both cases."
)
def should_stop(trial):
    for culprit, value in ((None, 0.0), (0, math.nan), (trial.size - 1, -math.inf)):
        loss = torch.tensor([value if trial.rank == culprit else 0.5], device=trial.device)
        what = "the answer" + ("" if culprit is None else f" when rank {culprit} has {value}")
        yield differs(trial.run(loss), culprit is not None, what)


@exercise("Gather the lengths, pad to the longest, gather again, and cut.", ("all_gather",))
def gather_ragged(trial):
    inputs = [trial.numbers(1 + (2 * rank + 2) % 5, seed=rank) for rank in range(trial.size)]
    yield differs(trial.run(inputs[trial.rank].clone()), inputs)


@exercise("Broadcast each parameter's .data from rank 0.")
def copy_weights(trial):
    model = trial.model(trial.rank)
    trial.run(model)
    wanted = trial.model(0).state_dict()
    for name, parameter in model.named_parameters():
        yield differs(parameter, wanted[name], f"the parameter {name}")


@exercise(
    "Join the flattened gradients, all_reduce, divide by world_size, and copy the pieces back.",
    ("all_reduce",),
)
def average_in_one_call(trial):
    model = trial.model(trial.rank)
    trial.run(model)
    everyone = [dict(trial.model(rank).named_parameters()) for rank in range(trial.size)]
    for name, parameter in model.named_parameters():
        wanted = sum(other[name].grad for other in everyone) / trial.size
        yield differs(parameter.grad, wanted, f"the gradient of {name}")
    yield trial.at_most_one_call()


@exercise(
    "relu needs no other rank, and your columns of its result are just what your rows multiply.",
    ("all_reduce",),
)
def parallel_mlp(trial):
    x, columns, rows = trial.numbers(2, 3), trial.each(3, 2), trial.each(2, 3)
    wanted = (x @ torch.cat(columns, dim=1)).relu() @ torch.cat(rows)
    yield differs(trial.run(x, columns[trial.rank], rows[trial.rank]), wanted)
    yield trial.at_most_one_call()


@exercise("Norms do not add up, but their squares do. Never scale up.", ("all_reduce",))
def clip_shard(trial):
    shards = trial.each(3)
    mine, norm = shards[trial.rank], torch.cat(shards).norm().item()
    yield differs(trial.run(mine.clone(), norm / 2), mine / 2)
    yield differs(trial.run(mine.clone(), norm * 2), mine, "a gradient that is within the limit")
