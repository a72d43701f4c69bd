"""The private training of private_training.py on several processes.

    torchrun --standalone --nproc-per-node 2 examples/private_distributed.py

Each rank clips the gradients of its own samples. Opacus's distributed optimizer adds noise on
rank 0 alone, and all-reduces the sums.
"""

import os

import torch
import torch.distributed as dist
from opacus.optimizers import DistributedDPOptimizer
from private_training import options, train

if __name__ == "__main__":
    arguments = options(__doc__)
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this with torchrun. See --help.")
    device = "cpu"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    try:
        train(arguments, DistributedDPOptimizer, dist.get_rank(), dist.get_world_size(), device)
    finally:
        dist.destroy_process_group()
