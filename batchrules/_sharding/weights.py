"""Whole weights for a sharded model, which have memory only around their use.

runner/paging.cpp reports each operator that is given one without. So it does not matter who uses a
weight, or when: a layer, its backward pass, a checkpoint, a tied head or a penalty in the loss.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from batchrules._compat import _torch


class Weight:
    """Stands in the model for one sharded parameter."""

    def __init__(self, member: _torch.ShardedMember, places: list[tuple[nn.Module, str]]) -> None:
        self.shard, self._places = member.shard, places
        # Writes through this one leave the parameter's version as autograd has saved it.
        self.values = torch.empty(self.shard.shape, dtype=member.dtype, device=self.shard.device)
        self.whole = nn.Parameter(self.values.data, self.shard.requires_grad)
        self._storage = self.values.untyped_storage()
        self.address = _torch.storage_id(self.values)
        self.free()

    def put(self, parameter: Tensor) -> None:
        for module, name in self._places:
            if type(module).__setattr__ is nn.Module.__setattr__:
                _torch.own_parameters(module)[name] = parameter  # type: ignore[index]
            else:  # A recurrent layer also keeps a list of them.
                setattr(module, name, parameter)

    def guards(self, hook: Callable[..., None]) -> list[Any]:
        return [module.register_forward_pre_hook(hook) for module, _ in self._places]

    def held(self) -> Tensor:
        module, name = self._places[0]
        return _torch.own_parameters(module)[name]

    def fill(self, values: Tensor) -> None:
        if not self._storage.nbytes():
            self._storage.resize_(self.values.nbytes)
        self.values.copy_(values)

    def free(self) -> None:
        if self._storage.resizable():  # Or else a NumPy array refers to it.
            self._storage.resize_(0)

    def close(self) -> None:
        """A log or a traceback may still refer to it."""
        self.put(self.shard)
        self.free()
        _torch.forbid_access(self._storage, "a sharded model's whole weight ends with its call")


class Weights:
    """It holds the units that the last operator needed, and one more."""

    def __init__(
        self, model: nn.Module, units: list[_torch.ShardedUnit], ask: Callable[[int], object]
    ) -> None:
        """`ask` has all ranks `gather` a unit."""
        places: dict[int, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for name, parameter in _torch.own_parameters(module).items():
                places.setdefault(id(parameter), []).append((module, name))
        self._units, self._ask = units, ask
        self._members = [
            [Weight(each, places[id(each.shard)]) for each in unit.members(ready=True)]
            for unit in units
        ]
        self.all = [weight for members in self._members for weight in members]
        self._owners = {w.address: i for i, members in enumerate(self._members) for w in members}
        self._present: list[int] = []
        self._change: Callable[[Tensor], Tensor] | None = None
        for weight in self.all:  # A kernel that is launched from Python, such as Triton's.
            vars(weight.whole)["data_ptr"] = partial(_pointer, weight.values)

    def fetch(self, addresses: Iterable[int]) -> None:
        needed = sorted({self._owners[each] for each in addresses if each in self._owners})
        if absent := [unit for unit in needed if unit not in self._present]:
            self._free([unit for unit in self._present if unit not in needed][:-1])
            for unit in absent:
                self._ask(unit)

    def gather(self, unit: int, wanted: bool) -> None:
        module, members = self._units[unit].module, self._members[unit]
        before = [weight.held() for weight in members]
        try:
            module.unshard()
            for weight in members if wanted else ():
                change = self._change if weight.shard.requires_grad else None
                weight.fill(change(weight.held()) if change else weight.held())
        finally:
            module.reshard()
            for weight, parameter in zip(members, before):
                weight.put(parameter)
        self._present += [unit] * wanted

    def changing(self, change: Callable[[Tensor], Tensor] | None) -> None:
        """It is applied to each trainable weight from now on."""
        self._change = change
        self._free(list(self._present))

    def _free(self, units: list[int]) -> None:
        for unit in units:
            self._present.remove(unit)
            for weight in self._members[unit]:
                weight.free()


def _pointer(values: Tensor) -> int:
    return values.view(-1).data_ptr()  # Any operator fetches it.
