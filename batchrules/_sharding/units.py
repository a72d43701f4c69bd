"""What `fully_shard` has made of a model, and which kinds of sharding are refused."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from batchrules._compat import _torch


def is_shard(tensor: Tensor) -> bool:
    """Importing DTensor just to ask would take a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def of(model: nn.Module) -> list[_torch.ShardedUnit]:
    """Each is left sharded. After a forward pass, FSDP keeps the outermost one whole."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    found = [_torch.ShardedUnit(m) for m in model.modules() if kind and isinstance(m, kind)]
    units = list({id(unit.state): unit for unit in found}.values())
    for unit in units:
        unit.module.reshard()
    return units


def checked(model: nn.Module, caller: str) -> list[_torch.ShardedUnit]:
    """It needs no other rank, and all ranks come to the same answer."""
    if "torch.distributed.tensor" not in sys.modules:
        return []
    units = of(model)
    members = {id(each.shard): each for unit in units for each in unit.members()}
    shards = {name: each for name, each in model.named_parameters() if is_shard(each)}
    seen: dict[int, str] = {}
    for name, shard in shards.items():
        first: Any = next(iter(shards.values()))
        if fault := _fault(shard, members.get(id(shard)), first.device_mesh):
            raise ValueError(f"{caller}: the parameter {name} {fault}")
        if (other := seen.setdefault(members[id(shard)].origin, name)) != name:
            raise ValueError(
                f"{caller}: {other} and {name} were tied, but are sharded apart. Shard both "
                "modules by one call: fully_shard([a, b]), or that of a module that holds both."
            )
    if len(members) > len(shards):
        raise ValueError(f"{caller}: the model is sharded with other modules. Pass the whole.")
    return units if shards else []


def _fault(shard: Any, member: _torch.ShardedMember | None, mesh: Any) -> str | None:
    if member is None:
        return (
            "is a DTensor that no fully_shard of this model manages. Tensor parallelism is not "
            "supported, and of a model under fully_shard the whole must be passed."
        )
    if member.was_distributed:
        return "was a DTensor before fully_shard. Tensor parallelism is not supported."
    if shard.device_mesh != mesh:
        return "is on another device mesh than the first. Give every fully_shard the same mesh."
    if shard.is_meta:
        return "is on the meta device. Call to_empty() and load the weights first."
    if shard.device.type != mesh.device_type:
        return "is offloaded to the CPU, which is not supported."
    if type(local := _torch.local_shard(shard)) not in (Tensor, nn.Parameter):
        return f"is a sharded {type(local).__name__}. Only plain tensors may be sharded."
    return None


@contextmanager
def casting_only(units: list[_torch.ShardedUnit]) -> Iterator[None]:
    """FSDP's hooks would gather in an order that all ranks must share. Their casts stay."""
    with ExitStack() as stack:
        for unit in units:
            stack.enter_context(unit.hooks_replaced(partial(_before, unit), partial(_after, unit)))
        yield


def _cast(values: Any, dtype: Any, device: Any = None) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)

    return _torch.map_tensors(cast, values) if dtype or device else values


def _before(unit: _torch.ShardedUnit, _: nn.Module, args: Any, kwargs: Any) -> Any:
    policy, device = unit.policy, None if unit.device.type == "cpu" else unit.device
    return _cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None, device)


def _after(unit: _torch.ShardedUnit, _: nn.Module, args: Any, output: Any) -> Any:
    return _cast(output, unit.policy.output_dtype)
