"""What the engine does otherwise for a model under `fully_shard`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial

from batchrules import ClippedGradients, clipped_grad
from batchrules.opacus._randomness import Randomness


def reshard(model: nn.Module) -> None:
    """An evaluation leaves FSDP's whole parameters in the model, in place of the optimizer's."""
    for module in model.modules() if dist.is_initialized() else ():
        if isinstance(module, FSDPModule):
            module.reshard()


def expect_all_ranks(model: nn.Module, ranks: int, caller: str) -> None:
    """It refuses a model whose sums would not be over the ranks that the loader samples for."""
    reshard(model)
    meshes = [each.device_mesh for each in model.parameters() if isinstance(each, DTensor)]
    if any(mesh.size() != ranks for mesh in meshes):
        raise ValueError(
            f"{caller}: a sharded model must be on a mesh of all ranks, and is trained by them "
            "all. Leave out distributed=False."
        )


def noised(total: DTensor, deviation: float, source: Randomness, is_given: bool) -> DTensor:
    """Each element gets its noise once, and replicas of a shard get the same.

    Ranks may seed a generator that `is_given` alike. Rank 0 then draws all, as one process does.
    """
    mesh, placements, own = total.device_mesh, total.placements, total.to_local()
    layout: dict[str, Any] = {"shape": total.shape, "stride": total.stride()}
    if is_given:
        noise = source.noised(own.new_zeros(total.shape), deviation if dist.get_rank() == 0 else 0)
        terms = DTensor.from_local(noise, mesh, [Partial()] * mesh.ndim)
        own = own + terms.redistribute(placements=placements).to_local()
    else:
        copies = [dim for dim, each in enumerate(placements) if each.is_replicate()]
        is_first = not any(mesh.get_local_rank(dim) for dim in copies)
        own = source.noised(own, deviation) if is_first else torch.zeros_like(own)
        for dim in copies if own.numel() else ():
            dist.all_reduce(own, group=mesh.get_group(dim))
    return DTensor.from_local(own, mesh, placements, **layout)


def has_more(own: bool, device: torch.device) -> bool:
    """Whether any rank has another piece of its batch. Each rank asks after each piece."""
    flag = torch.tensor([int(own)], device=device)
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


def joined_call(model: nn.Module, max_norm: Any, **options: Any) -> ClippedGradients:
    """Takes part in the other ranks' next call with no samples, to get its shards of theirs."""
    nothing = torch.empty(0, device=next(model.parameters()).device)
    loss: Any = lambda model, x: (x.sum(), {}) if options.get("has_aux") else x.sum()
    return clipped_grad(model, loss, max_norm, **options)(nothing)


@contextmanager
def own_shards_only(model: nn.Module) -> Iterator[None]:
    """`load_state_dict` would take another rank's shards for this one's."""

    def check(_: nn.Module, state: dict[str, Any], *rest: Any) -> None:
        places = lambda tensors: {
            (tuple(each.device_mesh.shape), tuple(each.device_mesh.get_coordinate() or ()))
            for each in tensors
            if isinstance(each, DTensor)
        }
        reshard(model)
        if places(state.values()) != places(model.parameters()):
            raise ValueError(
                "load_checkpoint: the file is not of this rank's shards. Each rank of a sharded "
                "model saves and loads a file of its own."
            )

    with model.register_load_state_dict_pre_hook(check):
        yield
