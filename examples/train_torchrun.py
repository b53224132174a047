"""A first check of several machines: gather every rank's number, then train a small model.

It is plain PyTorch. On two machines, with the first one's address on both:

    nbdist run --nnodes 2 --node_rank 0 --master_addr 192.168.1.20 train_torchrun.py
    nbdist run --nnodes 2 --node_rank 1 --master_addr 192.168.1.20 train_torchrun.py
"""

import os
import socket

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main():
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

    def report(text):
        print(f"[rank {rank}] {text}\n", end="", flush=True)  # One write keeps a line whole.

    report(f"world_size={world_size} device={device} hostname={socket.gethostname()}")

    mine = torch.tensor([rank], device=device)
    everyone = [torch.empty_like(mine) for _ in range(world_size)]
    dist.all_gather(everyone, mine)
    report(f"gathered={torch.cat(everyone).tolist()}")

    # Each rank sees its own part of the line y = 3x + 1, and all learn the same weights.
    x = torch.linspace(-1, 1, 16 * world_size, device=device).chunk(world_size)[rank].unsqueeze(1)
    line = torch.nn.Linear(1, 1).to(device)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), 3 * x + 1).backward()
        optimizer.step()
    report(f"learned y = {line.weight.item():.2f}x + {line.bias.item():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
