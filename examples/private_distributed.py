"""The private training of private_training.py on several processes.

    torchrun --standalone --nproc-per-node 2 examples/private_distributed.py [--shard]

Each rank sums the clipped gradients of its own samples, and rank 0 alone adds noise. The optimizer
then all-reduces once a step. With --shard, each rank holds only a part of the weights and of the
sums, and adds the noise of that part.
"""

import argparse
import gc
import os

import torch
import torch.distributed as dist
from private_training import options, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def sharded(model: nn.Module) -> nn.Module:
    """Each layer is gathered by itself."""
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard", action="store_true", help="shard the model with fully_shard")
    arguments = options(parser)
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this with torchrun. See --help.")
    device = "cpu"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    try:
        distribute = sharded if arguments.shard else nn.parallel.DistributedDataParallel
        train(arguments, device, dist.get_rank(), distribute)
    finally:
        gc.collect()  # DistributedDataParallel is in a cycle, and would keep the group's threads.
        dist.destroy_process_group()
