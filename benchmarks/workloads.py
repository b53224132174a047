"""What the training benchmark runs on its ranks: three small tasks, on emulated cards.

The arithmetic is real. A sleep then pads each forward and backward to a fixed time for each row.
"""

import inspect
import math
import time
from functools import cache
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from nbdist.train import prepare

BATCH, EPOCHS, RATE, CONTEXT = 32, 2, 3e-3, 24


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        heads = self.attend(self.norms[0](x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(self.norms[1](x))))


class Gpt(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.letters = nn.Embedding(128, width)
        self.places = nn.Parameter(torch.randn(CONTEXT, width))
        self.body = nn.Sequential(Block(width), Block(width), nn.LayerNorm(width))
        self.head = nn.Linear(width, 128)

    def forward(self, x):
        return self.head(self.body(self.letters(x) + self.places))


class Lora(nn.Module):
    def __init__(self, base, rank=16):
        super().__init__()
        self.base, self.a = base, nn.Linear(base.in_features, rank, bias=False)
        self.b = nn.Parameter(torch.zeros(rank, base.out_features))

    def forward(self, x):
        return self.base(x) + self.a(x) @ self.b


def _letters(text):
    codes = torch.tensor(list(text.encode("ascii", errors="ignore")))
    rows = codes.unfold(0, CONTEXT + 1, CONTEXT)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return [TensorDataset(part[:, :-1], part[:, 1:]) for part in (rows[1000:], rows[:1000])]


def _digits():
    """Each image of the UCI handwritten digits, at 25 places in a larger frame."""
    digits = load_digits()
    x, y = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    shifts = [(left, 4 - left, top, 4 - top) for left in range(5) for top in range(5)]
    return [
        TensorDataset(torch.cat([F.pad(x[part], shift) for shift in shifts]), y[part].repeat(25))
        for part in (slice(300, None), slice(300))
    ]


@cache
def datasets(task):
    if task == "CNN":
        return _digits()
    if task == "GPT":
        return _letters("".join(topics.values()))
    modules = map(__import__, ("argparse", "inspect", "tarfile", "pydoc", "doctest"))
    return _letters("".join(map(inspect.getsource, modules)))


@cache
def _pretrained():
    return train("GPT", 0, 400, "alone")["weights"]


def build(task, seed):
    base = _pretrained() if task == "LoRA" else None
    torch.manual_seed(seed)
    if task == "CNN":
        layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)
        return nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)
        )
    model = Gpt()
    if base:
        model.load_state_dict(base)
        for block in model.requires_grad_(False).body[:2]:
            for name in "attend", "mix", "up", "down":
                setattr(block, name, Lora(getattr(block, name)))
    return model


def gradient_bytes(task):
    return sum(4 * p.numel() for p in build(task, 0).parameters() if p.requires_grad)


def loss_of(model, x, y):
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def train(task, seed, steps, how, per_row=0.0, stop=None):
    """`how` is "alone", one of prepare's modes, or a peer. `stop` ends it early, for a timing."""
    model, (data, held_out) = build(task, seed), datasets(task)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / 10, 0.5 + 0.5 * math.cos(math.pi * n / steps))
    )
    generator = torch.Generator().manual_seed(seed)
    sampler = RandomSampler(data, num_samples=steps // EPOCHS * BATCH, generator=generator)
    loader, due = DataLoader(data, BATCH, sampler=sampler), 0.0
    trained[0].register_hook(lambda _: time.sleep(max(due - time.perf_counter(), 0)))

    if how != "alone":  # a rank's first optimizer imports for seconds, which no side counts
        torch.distributed.barrier()
    began, forward, averager, mine = time.perf_counter(), model, None, slice(None)
    if how in ("DDP", "PowerSGD", "PostLocalSGD"):
        mine = slice(torch.distributed.get_rank(), None, 2)
        forward = DistributedDataParallel(model)
    if how == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
        forward.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif how == "PostLocalSGD":  # from the first step on, with no gradients sent
        forward, averager = model, PeriodicModelAverager(25)
    elif how not in ("alone", "DDP"):
        model, optimizer, loader = prepare(model, optimizer, loader, sync=how)
    times, predicted = [], None
    for _ in loader.epochs(EPOCHS) if hasattr(loader, "epochs") else range(EPOCHS):
        for x, y in loader:
            due = time.perf_counter() + per_row * len(x[mine])
            optimizer.zero_grad()
            loss_of(forward, x[mine], y[mine]).backward()
            nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
            if averager:
                averager.average_parameters(trained)
            times.append(time.perf_counter() - began)
            if len(times) == 20 and (plan := getattr(loader, "plan", None)):
                predicted = plan.predicted[plan.mode], plan.mode
            if len(times) == stop:
                return {"times": times}
    if averager:
        PeriodicModelAverager(1).average_parameters(trained)
    seconds = time.perf_counter() - began
    with torch.no_grad():
        loss = loss_of(model, *held_out.tensors).item()
    weights = model.state_dict() if how == "alone" else None
    return {"seconds": seconds, "loss": loss, "predicted": predicted, "weights": weights}
