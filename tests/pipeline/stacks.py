"""Modules of a user's own, for `split`. They need nothing but torch."""

import copy
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from nbdist.pipeline import save, split
from nbdist.pipeline.placement import ROOM


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x, condition=0):
        return x + self.linear(x).tanh() * (1 + condition)


class Stack(nn.Module):
    """`loop(blocks, x, condition)` runs the blocks."""

    def __init__(self, loop=None, block=Block):
        super().__init__()
        self.enter, self.leave = nn.Linear(4, 16), nn.Linear(16, 2)
        self.condition = nn.Parameter(torch.randn(16))
        self.blocks = nn.ModuleList(block() for _ in range(8))
        self.loop = loop or in_order

    def forward(self, x):
        return self.leave(self.loop(self.blocks, self.enter(x), self.condition))


def in_order(blocks, x, condition):
    for block in blocks:
        x = block(x, condition=condition)
    return x


def limit(model, *shares):
    """This rank's max_memory. By default, the model needs every rank."""
    size = sum(each.nbytes for each in model.parameters())
    share = shares[dist.get_rank()] if shares else {2: 0.7, 3: 0.45}[dist.get_world_size()]
    return int(size * ROOM * share)


def same_grads(model, one, **tolerance):
    """This rank's gradients are one machine's, and the same weights have one."""
    tolerance = tolerance or {"atol": 1e-5, "rtol": 1e-3}
    pairs = zip(model.named_parameters(), one.named_parameters(), strict=True)
    for (name, ours), (their_name, theirs) in pairs:
        assert name == their_name
        assert (ours.grad is None) == (theirs.grad is None), name
        if not ours.is_meta:
            assert_close(ours.grad, theirs.grad, check_device=False, **tolerance)


def twins(build, *shares, **options):
    """A split model, and the same one whole on the CPU."""
    torch.manual_seed(0)
    one = build()
    return split(copy.deepcopy(one), limit(one, *shares), **options), one


def check_stack(build=Stack, *shares, device="cpu", **options):
    """Outputs and all gradients, the input's included, are those of one machine."""
    model, one = twins(build, *shares, **options)
    for step in range(2):
        x = torch.arange(24.0 + 4 * step).sin().view(-1, 4)
        ours, theirs = x.to(device, copy=True).requires_grad_(), x.clone().requires_grad_()
        outputs = model(ours), one(theirs)
        for output in outputs:
            output.square().mean().backward()
        close = {"check_device": False, "atol": 1e-4, "rtol": 1e-3}
        assert_close((outputs[0], ours.grad), (outputs[1], theirs.grad), **close)
        assert outputs[0].device == ours.device
    same_grads(model, one, atol=1e-4, rtol=1e-3)
    norms = (nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, one))
    assert_close(*norms, **close)
    return model, one


def check_pair(device="cpu"):
    """Each of two ranks leads in turn, and the first saves the whole."""
    for shares in (0.8, 0.5), (0.5, 0.8):
        model, one = check_stack(Stack, *shares, device=device, micro_batches=2)
        assert {each.device.type for each in model.parameters()} == {
            "meta",
            torch.device(device).type,
        }
        with tempfile.TemporaryDirectory() as folder:
            save(model, path := f"{folder}/stack.pt")
            if dist.get_rank() == 0:
                assert_close(torch.load(path, "cpu", weights_only=True), one.state_dict())
