"""What the engine does otherwise for a model under `fully_shard`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from batchrules._api import scattered
from batchrules._sharding import units
from batchrules.opacus import _clipping
from batchrules.opacus._randomness import Randomness


def is_sharded(model: nn.Module, distributed: bool | None) -> bool:
    """It refuses a model whose sums would not be over the ranks that the loader samples for."""
    if not units.checked(model, "make_private"):
        return False
    mesh = next(each.device_mesh for each in model.parameters() if isinstance(each, DTensor))
    if mesh.size() != (1 if distributed is False else dist.get_world_size()):
        raise ValueError(
            "make_private: a sharded model must be on a mesh of all ranks, and is trained by them "
            "all. Leave out distributed=False."
        )
    return True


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


def add_later_parts(model: nn.Module, parameters: list[Tensor]) -> None:
    """BatchMemoryManager may have cut another rank's batch into more parts than this one's."""
    with _clipping.training_only(model, parameters):
        while (sums := scattered.of_other_ranks(model, "step")) is not None:
            for parameter, total in sums.items():
                parameter.summed_grad = parameter.summed_grad + total  # type: ignore[attr-defined]


@contextmanager
def own_shards_only(model: nn.Module) -> Iterator[None]:
    """`load_state_dict` would take another rank's shards for this one's."""

    def check(_: nn.Module, state: dict[str, Any], *rest: Any) -> None:
        places = lambda tensors: {
            (tuple(each.device_mesh.shape), tuple(each.device_mesh.get_coordinate() or ()))
            for each in tensors
            if isinstance(each, DTensor)
        }
        units.of(model)
        if places(state.values()) != places(model.parameters()):
            raise ValueError(
                "load_checkpoint: the file is not of this rank's shards. Each rank of a sharded "
                "model saves and loads a file of its own."
            )

    with model.register_load_state_dict_pre_hook(check):
        yield
