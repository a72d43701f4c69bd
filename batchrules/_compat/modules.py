"""What PyTorch's own modules do for a whole batch, and must not do for each sample.

These attributes are set on the instances, for the length of a call. TorchScript and Dynamo read
the source of a module's class, so the classes stay as they are. A new `forward` is a bound method,
since Dynamo in torch 2.11 would compile again for each new `partial`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from batchrules._compat import _torch

Entry = tuple[dict[str, Any], str, Any]  # A dictionary of a module, a key, and a value for it.
_ABSENT = object()


def assign(entries: Sequence[Entry]) -> list[Entry]:
    """Returns the entries that undo it."""
    before = [(held, name, held.get(name, _ABSENT)) for held, name, _ in entries]
    for held, name, value in entries:
        if value is _ABSENT:
            held.pop(name, None)
        else:
            held[name] = value
    return before


class Override(NamedTuple):
    find: Callable[[nn.Module], Iterable[nn.Module]]  # Asked once, of each module of a model.
    attributes: Callable[[Any], dict[str, Any]]  # Asked at each call, of those that were found.


def of_type(*kinds: type) -> Callable[[nn.Module], Iterable[nn.Module]]:
    return lambda module: [module] if isinstance(module, kinds) else []


class Overrides:
    """A context manager that can be entered many times, and visits only the modules concerned."""

    def __init__(self, table: Sequence[Override], modules: Iterable[nn.Module]) -> None:
        self._rows = [
            (found, row.attributes) for each in modules for row in table for found in row.find(each)
        ]
        self._undo: list[list[Entry]] = []

    def __enter__(self) -> bool:
        """Tells whether it has changed anything."""
        changes = [(vars(m), *pair) for m, wanted in self._rows for pair in wanted(m).items()]
        self._undo.append(assign(changes))
        return bool(changes)

    def __exit__(self, *_: object) -> None:
        assign(self._undo.pop())


def without_running_statistics(norm: Any) -> dict[str, Any]:
    """In train mode batch norm never reads them, so it need not write them."""
    own = norm.training and type(norm).forward is _torch.BatchNorm.forward
    return {"track_running_stats": False} if own else {}


def suited_to_cudnn(layer: nn.RNNBase) -> dict[str, Any]:
    # On CUDA this method would ask for data pointers, which transformed tensors lack.
    attributes: dict[str, Any] = {"flatten_parameters": lambda: None}
    own = type(layer).forward in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)
    if own and "forward" not in vars(layer):
        attributes["forward"] = MethodType(_differentiable_forward, layer)
    return attributes


def _differentiable_forward(layer: nn.RNNBase, *args: Any, **kwargs: Any) -> Any:
    """cuDNN has no backward pass in eval mode. Train mode without dropout computes the same."""
    training, dropout = layer.training, layer.dropout
    try:
        layer.training, layer.dropout = True, dropout * training
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        layer.training, layer.dropout = training, dropout


def without_replicas(wrapper: nn.Module) -> dict[str, Any]:
    return {"forward": MethodType(_local_forward, wrapper)}


def _local_forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Samples need no other process and no other thread, but they go to the wrapper's device."""
    if wrapper.device_ids:
        held = next(chain(wrapper.module.parameters(), wrapper.module.buffers()), None)
        device = wrapper.src_device_obj if held is None else held.device
        args, kwargs = _torch.pytree.tree_map_only(Tensor, lambda t: t.to(device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


class PowerIteration(NamedTuple):
    """Of spectral norm. It depends on no sample, so a call under a bound may keep one step."""

    owner: nn.Module  # It holds the vectors, as buffers named f"{prefix}_u" and f"{prefix}_v".
    prefix: str
    step: Callable[[], Any]

    def advance(self) -> list[Tensor]:
        """Returns the vectors that have moved."""
        held = _torch.own_buffers(self.owner)
        if not self.owner.training or f"{self.prefix}_u" not in held:  # A vector has none.
            return []
        with torch.no_grad():
            self.step()
        return [held[f"{self.prefix}_{side}"] for side in "uv"]


def power_iterations(modules: Iterable[nn.Module]) -> Iterator[PowerIteration]:
    for module in modules:
        for child in _torch.own_modules(module).values():
            if isinstance(child, _torch.SpectralNorm):
                yield PowerIteration(child, "", module)
        for hook in _torch.pre_hooks(module).values():
            if isinstance(hook, _torch.SpectralNormHook):
                yield PowerIteration(module, hook.name, partial(hook.compute_weight, module, True))
