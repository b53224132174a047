"""The small transformer of lessons 11 to 14, its data, and a comparison with one process."""

import time

import torch
from torch import nn
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention

VOCABULARY, LENGTH, WIDTH, HEAD_WIDTH, BLOCKS = 64, 32, 128, 32, 4


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))

    def forward(self, x):
        return self.tokens(x) + self.positions


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, h):
        # The number of heads follows from the weights, so a rank may hold only some heads.
        q, k, v = (
            layer(h).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, features=4 * WIDTH):
        super().__init__()
        self.up = nn.Linear(WIDTH, features, bias=False)
        self.down = nn.Linear(features, WIDTH, bias=False)

    def forward(self, h):
        return self.down(gelu(self.up(h)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), MLP()

    def forward(self, h):
        h = h + self.attention(self.norm1(h))
        return h + self.mlp(self.norm2(h))


class Transformer(nn.Module):
    """From tokens [rows, LENGTH], by way of hidden states [rows, LENGTH, WIDTH], to logits."""

    def __init__(self, blocks):
        super().__init__()
        self.embedding = Embedding()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))

    def forward(self, x):
        h = self.embedding(x)
        for block in self.blocks:
            h = block(h)
        return self.head(h)

    def layers(self):
        return [self.embedding, *self.blocks, self.head]


def new_model(blocks=BLOCKS):
    """A model with the same weights each time, on every rank."""
    torch.manual_seed(0)
    return Transformer(blocks)


def batch(rows):
    """Rows that count upwards by some step, and the token that follows each of their tokens."""
    generator = torch.Generator().manual_seed(1)
    start = torch.randint(VOCABULARY, (rows, 1), generator=generator)
    step = torch.randint(1, 4, (rows, 1), generator=generator)
    tokens = (start + step * torch.arange(LENGTH + 1)) % VOCABULARY
    return tokens[:, :-1], tokens[:, 1:]


def loss_of(logits, y):
    return cross_entropy(logits.flatten(0, 1), y.flatten())


def slow_down(model, seconds_per_row):
    """Emulate large blocks on a graphics card, which leaves the processor free while it works.

    Each block sleeps in its forward pass, and twice as long in its backward pass.
    """

    def sleep(block, inputs, output):
        time.sleep(len(output) * seconds_per_row)
        output.register_hook(lambda gradient: time.sleep(2 * len(gradient) * seconds_per_row))

    for block in model.blocks:
        block.register_forward_hook(sleep)
    return model


def gradients(model):
    """The gradients that this rank has, by name. Those that torch has sharded are gathered."""
    own = {name: p for name, p in model.named_parameters() if not p.is_meta}
    found = {name: p.grad for name, p in own.items() if p.grad is not None}
    return {name: g.full_tensor() if hasattr(g, "full_tensor") else g for name, g in found.items()}


def one_process(x, y, blocks=BLOCKS):
    """A new model after one backward pass on a whole batch. Its gradients are the ones to match."""
    model = new_model(blocks)
    loss_of(model(x), y).backward()
    return model


def compare(got, wanted):
    """Print whether each of the named gradients in `got` is what `wanted` has under that name."""
    gaps = {name: ((g - wanted[name]).norm() / wanted[name].norm()) for name, g in got.items()}
    wrong = [name for name, gap in gaps.items() if not gap < 1e-3]
    if wrong:
        print(f"differs from one process in {len(wrong)} of {len(got)} gradients")
    else:
        print("matches one process" if got else "has no gradients")
