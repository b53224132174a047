"""DDP with no launcher: the ranks meet in a file. It is plain PyTorch.

Two ranks on this machine:

    python train_standalone.py

One rank on each of two machines that share a folder, each with its own way of writing the path:

    nbdist exec -- python train_standalone.py --rank 0 --meet file:///mnt/share/meeting
    nbdist exec -- python train_standalone.py --rank 1 --meet file://server/share/meeting
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train(rank, world_size, meet):
    dist.init_process_group("gloo", init_method=meet, rank=rank, world_size=world_size)
    # Each rank sees its own part of the line y = 3x + 1, and all learn the same weights.
    x = torch.linspace(-1, 1, 16 * world_size).chunk(world_size)[rank].unsqueeze(1)
    line = torch.nn.Linear(1, 1)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), 3 * x + 1).backward()
        optimizer.step()
    learned = f"y = {line.weight.item():.2f}x + {line.bias.item():.2f}"
    print(f"[rank {rank}] learned {learned}\n", end="", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--world-size", type=int, default=2)
    parser.add_argument("--rank", type=int, help="run this rank alone (default: all of them)")
    parser.add_argument("--meet", help="the file:// URL of a file that every rank can write")
    options = parser.parse_args()
    if options.rank is None:
        with tempfile.TemporaryDirectory() as folder:
            meet = options.meet or f"file:///{Path(folder, 'meeting').as_posix().lstrip('/')}"
            torch.multiprocessing.spawn(train, (options.world_size, meet), options.world_size)
    elif options.meet:
        train(options.rank, options.world_size, options.meet)
    else:
        parser.error("--rank needs --meet")


if __name__ == "__main__":
    main()
