"""A seeded generator of training loops, each of which is compared with the same loop alone.

`Recipe.draw(seed)` chooses a loop, and `check` runs it on a fleet. scripts/loops.py runs many.
"""

import math
import os
import random
import warnings
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

from nbdist.train import prepare

WEIGHTS = torch.tensor([1.0, 20.0, 0.5])


def padded(x, y):
    return torch.where(x[:, 1] > 0.3, -100, y)


def squares(out, x):
    return (out - x[:, :3]).square()


def penalty(model):
    return sum(p.square().sum() for p in model.parameters())


def masked(out, x, y, model):
    mask = (x[:, 3:6] > -0.3).float()
    return (squares(out, x) * mask).sum() / mask.sum().clamp(min=1)


def mean_of_mask(out, x, y, model):
    mask = x[:, 3:6].sigmoid()
    return (squares(out, x) * mask).mean() / mask.mean()


def row_by_row(out, x, y, model):
    return sum(F.cross_entropy(o, t) for o, t in zip(out, y, strict=True)) / len(x)


LOSSES = {
    "mean": lambda out, x, y, model: F.cross_entropy(out, y),
    "weighted": lambda out, x, y, model: F.cross_entropy(out, y, WEIGHTS),
    "sum": lambda out, x, y, model: 0.1 * F.cross_entropy(out, y, reduction="sum"),
    "padded": lambda out, x, y, model: F.cross_entropy(out, padded(x, y)),
    "smoothed": lambda out, x, y, model: F.cross_entropy(out, y, WEIGHTS, label_smoothing=0.1),
    "soft": lambda out, x, y, model: F.cross_entropy(out, x[:, :3].softmax(1)),
    "masked": masked,
    "mean of a mask": mean_of_mask,
    "sum over rows": lambda out, x, y, model: squares(out, x).sum() / len(x),
    "sum over a constant": lambda out, x, y, model: squares(out, x).sum() / 24,
    "mean times rows": lambda out, x, y, model: F.mse_loss(out, x[:, :3]) * len(x) / 10,
    "mean, then sum": lambda out, x, y, model: squares(out, x).mean(0).sum(),
    "sum, then mean": lambda out, x, y, model: squares(out, x).sum(1).mean(),
    "two divisors": lambda out, x, y, model: (
        F.cross_entropy(out, y, WEIGHTS) + 0.1 * out.square().mean()
    ),
    "mean and sum": lambda out, x, y, model: F.mse_loss(out, x[:, :3]) + 0.01 * out.abs().sum(),
    "stacked": lambda out, x, y, model: torch.stack(
        [F.cross_entropy(out, y), F.l1_loss(out, x[:, :3])]
    ).mean(),
    "penalised": lambda out, x, y, model: 1 - out[:, 0].tanh().mean() + 0.01 * penalty(model),
    "penalised sum": lambda out, x, y, model: (
        (F.cross_entropy(out, y, reduction="sum") + penalty(model)) / 20
    ),
    "learned weight": lambda out, x, y, model: (
        F.cross_entropy(out, y, WEIGHTS) * (-model.spread).exp() + model.spread
    ),
    "row by row": row_by_row,
    "batchmean": lambda out, x, y, model: F.kl_div(
        out.log_softmax(1), x[:, :3].softmax(1), reduction="batchmean"
    ),
    "root": lambda out, x, y, model: F.mse_loss(out, x[:, :3]).sqrt(),
    "ratio": lambda out, x, y, model: (out.sigmoid() * x[:, :3]).sum() / out.sigmoid().sum(),
}
NOT_ADDITIVE = {"root", "ratio"}


@dataclass(frozen=True)
class Recipe:
    seed: int = 0
    loss: str = "mean"
    rows: int = 50
    batch: int = 12
    cap: int = 3
    """The most rows of the last rank, which makes the shares unequal."""
    epochs: int = 3
    accumulate: int = 1
    optimizers: str = "SGD"
    scheduler: str | None = None
    skips: bool = False
    validation: str | None = None
    leave: str | None = None
    outer: str = "epochs"
    eval_mode: bool = False
    disturbance: str | None = None
    at: int = 4
    """The step after which it comes."""
    where: str = "before forward"

    @classmethod
    def draw(cls, seed, lost_ranks=0.04):
        draw = random.Random(seed)
        pick = draw.choice
        disturbance = pick([None, "stop and resume", "stop and resume", "stop and rerun"])
        disturbance = "lost rank" if draw.random() < lost_ranks else disturbance
        skips = draw.random() < 0.2
        # islice's count starts again at a resume, so a disturbed loop caps its epochs with a break.
        # A rank that skips that batch could print its epoch before it hears of the others' stop.
        limit = "islice" if not disturbance else None if skips else "cap"
        leave = pick([None, None, "step", "loss", "patience", limit])
        return cls(
            seed=seed,
            loss=pick(list(LOSSES)),
            rows=pick([37, 48, 49, 50, 64]),
            batch=pick([8, 12, 16]),
            cap=pick([1, 2, 3, 4, 6]),
            epochs=pick([2, 3]),
            accumulate=pick([1, 1, 2, 3]),
            optimizers=pick(["SGD", "AdamW", "two", "second not given", "each its own loss"]),
            scheduler=pick([None, "step", "epoch", "plateau", "made after prepare"]),
            skips=skips,
            validation=pick([None, "own loader", "prepared", "same loader", "within the epoch"]),
            leave=leave,
            outer=pick(["epochs", "epochs", "epochs", "range"]),
            eval_mode=draw.random() < 0.1 and not disturbance,
            disturbance=disturbance,
            at=draw.randrange(1, 7),
            where=pick(["before forward", "after backward", "after the batches"]),
        )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 6), nn.Linear(6, 3)
        self.spread = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.head(self.body(x).tanh())


class Alone:
    """What a plain loader has in place of the prepared one's additions."""

    def __init__(self, loader):
        self.original, self.step, self.batch = loader, 0, 0

    def __iter__(self):
        for self.batch, rows in enumerate(self.original):  # noqa: B020
            yield rows

    def epochs(self, count):
        return range(count)

    def log(self, **means):
        pass


def build(recipe, shared, **options):
    generator = torch.Generator().manual_seed(recipe.seed)
    x = torch.randn(recipe.rows + 10, 8, generator=generator)
    y = (x[:, :3] + x[:, 3:6]).argmax(1)
    train, held = TensorDataset(x[10:], y[10:]), TensorDataset(x[:10], y[:10])
    torch.manual_seed(recipe.seed)
    model = Model()
    body, rest = list(model.body.parameters()), [model.spread, *model.head.parameters()]
    sgd = lambda parameters: torch.optim.SGD(parameters, 0.03, momentum=0.8)  # noqa: E731
    adam = lambda parameters: torch.optim.AdamW(parameters, 0.02, eps=1e-2)  # noqa: E731
    optimizers = {"SGD": lambda: [sgd(body + rest)], "AdamW": lambda: [adam(body + rest)]}.get(
        recipe.optimizers, lambda: [adam(body), sgd(rest)]
    )()
    run = SimpleNamespace(model=model, optimizers=optimizers, printed=[], shared=shared)
    run.average, run.notes = AveragedModel(model), {"best": math.inf, "losses": []}
    run.scheduler = {
        "step": lambda: lr_scheduler.CosineAnnealingLR(optimizers[-1], 12),
        "epoch": lambda: lr_scheduler.StepLR(optimizers[0], 1, 0.5),
        "plateau": lambda: lr_scheduler.ReduceLROnPlateau(optimizers[0], patience=0, threshold=0.2),
    }.get(recipe.scheduler, lambda: None)()
    loader, run.validation = DataLoader(train, recipe.batch, shuffle=True), DataLoader(held, 4)
    if shared:
        given = optimizers[0] if recipe.optimizers == "second not given" else optimizers
        run.loader = prepare(model, given, loader, keep=[run.average, run.notes], **options)[2]
        if recipe.validation == "prepared" and recipe.disturbance != "lost rank":
            run.validation = prepare(model, optimizers, run.validation)[2]
    else:
        run.loader = Alone(loader)
    if recipe.scheduler == "made after prepare":
        run.scheduler = lr_scheduler.OneCycleLR(optimizers[0], 0.05, total_steps=40)
    if recipe.validation == "same loader":
        run.validation = run.loader if shared else loader
    return run


def validate(run):
    with torch.no_grad():
        return sum(F.cross_entropy(run.model(x), y).item() for x, y in run.validation)


def train_batch(recipe, run, x, y, disturb):
    """Returns whether to leave the loop."""
    model, loader, optimizers = run.model, run.loader, run.optimizers
    disturb("before forward")
    loss = LOSSES[recipe.loss](model(x), x, y, model)
    if recipe.skips and (x[:, 7] > 1.7).any():
        return False
    loader.log(first=x[:, 0].mean())
    (loss / recipe.accumulate).backward()
    run.notes["losses"].append(loss.item())
    disturb("after backward")
    if (loader.batch + 1) % recipe.accumulate:
        return False
    nn.utils.clip_grad_norm_(model.parameters(), 2.0)
    optimizers[0].step()
    if recipe.optimizers == "each its own loss":
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
    for optimizer in optimizers[1:]:
        optimizer.step()
    model.zero_grad()
    run.average.update_parameters(model)
    if recipe.scheduler in ("step", "made after prepare"):
        run.scheduler.step()
    if not run.shared:
        loader.step += 1
    if recipe.validation == "within the epoch" and loader.step % 3 == 0:
        run.notes["losses"].append(validate(run))
    if recipe.leave == "loss":
        return loader.step > 4 and loss.item() < run.notes["losses"][0]
    return recipe.leave == "step" and loader.step == 7


def train(recipe, run, disturb=lambda where: None):
    loader, notes = run.loader, run.notes
    run.model.train(not recipe.eval_mode)
    for epoch in loader.epochs(recipe.epochs) if recipe.outer == "epochs" else range(recipe.epochs):
        for x, y in islice(loader, 3) if recipe.leave == "islice" else loader:
            if train_batch(recipe, run, x, y, disturb):
                return
            if recipe.leave == "cap" and loader.batch == 2:
                break
        recent = notes["losses"][-3:]
        score = validate(run) if recipe.validation else sum(recent)
        if recipe.scheduler == "epoch":
            run.scheduler.step()
        elif recipe.scheduler == "plateau":
            run.scheduler.step(score)
        better, notes["best"] = score < 0.9 * notes["best"], min(score, notes["best"])
        disturb("after the batches")
        run.printed.append((epoch, score))
        if recipe.leave == "patience" and not better:
            return


def stop_once(recipe, run, marker, action):
    def disturb(where):
        if where == recipe.where and run.loader.step >= recipe.at and not os.path.exists(marker):
            open(marker, "w").close()
            action()

    return disturb


def interrupt():
    raise KeyboardInterrupt


def outcome(run, printed=()):
    tensors = [*run.model.parameters(), *run.average.parameters()]
    return {
        "weights": torch.cat([tensor.detach().flatten() for tensor in tensors]),
        "losses": run.notes["losses"],
        "printed": [*printed, *run.printed],
        "steps": run.loader.step,
        "history": [[h["step"], h["loss"]] for h in getattr(run.loader, "history", ())],
    }


def check(cluster, recipe, folder):
    """Returns "same" or "refused", or raises AssertionError. The fleet must have run SET_UP."""
    ranks, lost = len(cluster.status().ranks), recipe.disturbance == "lost rank"
    saved = f"checkpoint={str(folder / 'run')!r}, " * (recipe.disturbance != "lost rank")
    saved *= recipe.disturbance == "stop and resume" or bool(recipe.disturbance and recipe.seed % 2)
    # Every rank but the last can hold a whole batch, so the others can go on without any one.
    limit = f"max_rows={recipe.cap} if rank == {ranks - 1} else None"
    make = f"recipe = {recipe!r}\nrun = build(recipe, True, {saved}{limit})\n"
    marker = f"{str(folder / 'disturbed')!r} + str(rank)"
    action = {
        None: "lambda: None",
        "lost rank": f"lambda: rank == {recipe.seed % ranks} and os._exit(9)",
    }.get(recipe.disturbance, "interrupt")
    loop = f"train(recipe, run, stop_once(recipe, run, {marker}, {action}))"
    folder.mkdir(exist_ok=True)
    if recipe.disturbance == "stop and rerun":
        cluster.run(make)
    first = loop if recipe.disturbance == "stop and rerun" else make + loop
    result, printed = cluster.run(first, check=False, elastic=lost, timeout=120), [()] * ranks
    stopped = any(rank.state == "interrupted" for rank in result.ranks)
    if stopped:
        if recipe.disturbance == "stop and resume":
            printed = cluster.pull("run.printed")
        if recipe.outer == "range" and not saved:
            return "same"  # Run again, such a loop trains further, as it does on one machine.
        for rank in range(ranks):  # A rank that skipped that batch has not had its stop.
            (folder / f"disturbed{rank}").touch()
        result = cluster.run(first, check=False, timeout=120)
    if not result.ok:
        said = " ".join(rank.failure.message for rank in result.ranks if rank.failure)
        would_repeat = stopped and recipe.outer == "range" and "loader.epochs(n)" in said
        assert would_repeat or (recipe.loss in NOT_ADDITIVE and "not a sum" in said), said
        return "refused"
    with warnings.catch_warnings():  # An epoch may skip every batch, and then step its scheduler.
        warnings.filterwarnings("ignore", "Detected call of")
        train(recipe, alone := build(recipe, False))
    expected, histories = outcome(alone), []
    for rank in (rank.rank for rank in result.ranks if rank.state == "done"):
        got = cluster.pull(f"outcome(run, {printed[rank]!r})", rank=rank)
        close = {"atol": 3e-4, "rtol": 1e-3, "equal_nan": True}
        torch.testing.assert_close(got["weights"], expected["weights"], **close)
        torch.testing.assert_close(got["losses"], expected["losses"], **close)
        joined = lost and rank == recipe.seed % ranks
        unseen = len(expected["printed"]) - len(got["printed"]) if joined else 0
        torch.testing.assert_close(got["printed"], expected["printed"][unseen:], **close)
        assert got["steps"] == expected["steps"] == len(got["history"])
        histories.append(repr(got["history"]))
    assert len(set(histories)) == 1
    return "same"


SET_UP = "import os\nfrom tests.train.loops import *"


def first_failure(cluster, recipes, folder):
    """The first of these loops whose result is not one machine's, or None."""
    for recipe in recipes:
        with suppress(AssertionError):
            check(cluster, recipe, folder / str(recipe.seed))
            continue
        return recipe
    return None
