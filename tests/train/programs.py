"""Training loops as users write them. Each runs alone with `alone`, or on ranks with `prepare`."""

import os
import time
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

from nbdist.train import prepare


class Rows(Dataset):
    def __init__(self, size):
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(size, 8, generator=generator)
        self.y = (self.x @ torch.randn(8, 3, generator=generator)).argmax(1)
        self.loaded = []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        self.loaded.append(row)
        return {"x": self.x[row], "y": self.y[row], "row": row}


class Net(nn.Module):
    """It has a frozen layer, one that no row uses, and one that only some rows use."""

    def __init__(self, width=16, norm=False, reentrant=False):
        super().__init__()
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.first, self.last = nn.Linear(8, width), nn.Linear(width, 3)
        self.middle = nn.Linear(width, width)
        self.unused, self.rare = nn.Linear(2, 2), nn.Parameter(torch.ones(3))
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.run = partial(checkpoint, use_reentrant=True) if reentrant else lambda f, x: f(x)

    def forward(self, x):
        hidden = self.norm(self.first(self.frozen(x))).tanh()
        logits = self.last(self.middle(self.run(self.middle, hidden).tanh()))
        if (rare := x[:, :1] > 1.5).any():
            logits = logits + rare * self.rare
        return logits


def alone(model, optimizer, loader, **_):
    return model, optimizer, loader


def train(
    share=prepare,
    *,
    rows=70,
    batch=16,
    epochs=3,
    accumulate=1,
    per_row=0.0,
    tokens=False,
    sampler=None,
    workers=0,
    adam=False,
    seed=0,
    device="cpu",
    scaler=None,
    stop=None,
    each=lambda run: None,
    net=Net,
    plain=False,
    **options,
):
    """`each` is called before every batch's forward, and `stop` is the step at which to break.

    With `plain`, the outer loop is over `range`.
    """
    torch.manual_seed(seed)
    model, data = net().to(device), Rows(rows)
    make = partial(torch.optim.AdamW, eps=1e-3) if adam else partial(torch.optim.SGD, momentum=0.9)
    optimizer = make(model.parameters(), lr=0.05, weight_decay=0.01)
    warm_up = lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, 1) * 0.99**step)
    order = {
        None: {"batch_size": batch, "shuffle": True},
        "weighted": {"batch_size": batch, "sampler": WeightedRandomSampler(range(rows), rows)},
        "batches": {"batch_sampler": [range(rows)[start::5] for start in range(5)]},
        "endless": {"batch_size": batch, "sampler": Endless(rows)},
    }[sampler]
    loader = DataLoader(data, num_workers=workers, **order)
    model, optimizer, loader = share(model, optimizer, loader, **options)
    run = SimpleNamespace(model=model, optimizer=optimizer, loader=loader, data=data)
    run.batches, run.losses, steps = [], [], 0
    for _ in range(epochs) if share is alone or plain else loader.epochs(epochs):
        for i, items in enumerate(loader):
            assert share is alone or i == loader.batch
            each(run)
            run.batches.append(items["row"].tolist())
            time.sleep(per_row * len(items["row"]))
            x, y = items["x"].to(device), items["y"].to(device)
            if tokens:  # some rows count for nothing, as padding does
                y = torch.where(x[:, 1] > 0.2, -100, y)
            loss = F.cross_entropy(model(x), y)
            if share is not alone:
                loader.record(loss, (y != -100).sum() if tokens else None)
            (scaler.scale(loss) if scaler else loss).div(accumulate).backward()
            run.losses.append(loss.item() if share is alone else loader.loss)
            if (i + 1) % accumulate:
                continue
            if scaler:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer) if scaler else optimizer.step()
            scaler.update() if scaler else None
            warm_up.step()
            optimizer.zero_grad()
            steps = steps + 1 if share is alone else loader.step
            if steps == stop:
                return run
        list(DataLoader(range(2)))  # as a validation does, this draws from the global generator
    return run


class Endless:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        generator = torch.Generator().manual_seed(5)
        while True:
            yield from torch.randperm(self.rows, generator=generator).tolist()


def weights(run):
    return torch.cat([t.detach().cpu().float().flatten() for t in run.model.state_dict().values()])


def assert_like_one_machine(run, atol=2e-5, **options):
    expected = train(alone, **options)
    torch.testing.assert_close(weights(run), weights(expected), atol=atol, rtol=0)
    return expected


def error(run):
    return F.cross_entropy(run.model.eval()(run.data.x), run.data.y).item()


def at_step(step, action, once=None):
    """For `each`. With `once`, a file, it does not act again in a later process."""

    def each(run):
        if run.loader.step == step and not (once and os.path.exists(once)):
            if once:
                open(once, "w").close()
            action()

    return each


def interrupt():
    raise KeyboardInterrupt
