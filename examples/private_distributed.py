"""The private training of private_training.py on several processes.

    torchrun --standalone --nproc-per-node 2 examples/private_distributed.py

Each rank sums the clipped gradients of its own samples, and rank 0 alone adds noise. The optimizer
then all-reduces once a step.
"""

import gc
import os

import torch
import torch.distributed as dist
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
        train(arguments, device, dist.get_rank())
    finally:
        gc.collect()  # DistributedDataParallel is in a cycle, and would keep the group's threads.
        dist.destroy_process_group()
