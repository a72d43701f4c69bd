"""What the ranks exchange."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor


def add_up(tensors: list[Tensor]) -> list[Tensor]:
    """Replaces each entry by its sum over the ranks, in one exchange for each device.

    A DTensor is that already.

    Returns what was sent, for the caller to keep. Were Gloo's thread its last owner, that thread
    would need the GIL to free it, which aborts a Python that is exiting.
    """
    sent = []
    devices = {i: each.device for i, each in enumerate(tensors) if not isinstance(each, DTensor)}
    for device in dict.fromkeys(devices.values()):
        places = [i for i in devices if devices[i] == device]
        flat = torch.cat([tensors[i].flatten() for i in places])
        dist.all_reduce(flat)
        for i, total in zip(places, flat.split([tensors[i].numel() for i in places])):
            tensors[i] = total.view_as(tensors[i])
        sent.append(flat)
    return sent


def expect_one_model(parameters: list[Tensor]) -> None:
    """Where no wrapper has made the ranks' weights equal."""
    parameters = [each for each in parameters if not isinstance(each, DTensor)]
    if not parameters:
        return
    device = parameters[0].device
    total = sum(each.detach().flatten()[:64].float().abs().sum().to(device) for each in parameters)
    extremes = torch.stack([total, -total])  # type: ignore[list-item]
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    most, least = extremes.abs().tolist()
    if most > least * (1 + 1e-6):
        raise ValueError(
            "step: the ranks hold different weights. Wrap the model in DistributedDataParallel, "
            "or give make_private distributed=False if each rank trains a model of its own."
        )
