"""Runs a model on stand-ins for its parameters and buffers, and leaves it as it was."""

import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

_CONTAINERS = frozenset({list, dict, set, OrderedDict, defaultdict, deque})
_OTHER_HOLDERS = frozenset({Tensor, nn.Parameter, tuple})

_locks: "weakref.WeakValueDictionary[int, threading.RLock]" = weakref.WeakValueDictionary()
_locks_guard = threading.Lock()


def lock_of(module: nn.Module) -> "threading.RLock":
    """Stand-ins are put into the model itself, so threads that share it take turns."""
    with _locks_guard:
        return _locks.setdefault(id(module), threading.RLock())


def is_small(tensor: Tensor) -> bool:
    """Whether a copy for each sample is cheap, unlike one of a table that is only read."""
    return tensor.layout == torch.strided and tensor.numel() <= 2**20


class Model:
    """A module's trainable parameters and its buffers, as they are now. Tied ones count once.

    A small plain tensor attribute counts as a buffer.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.modules = dict(module.named_modules())
        self.names: list[str] = []
        self.parameters: list[Tensor] = []
        self.buffers: list[Tensor] = []
        self._empty: list[Any] = []  # Containers, most of them for hooks.
        self._filled: list[tuple[Any, Any]] = []  # The other containers, each with a copy.
        self._holders: list[list[str]] = []  # By module, the attributes that may hold a tensor.
        seen = set()
        for path, child in self.modules.items():
            for name, parameter in child._parameters.items():
                if parameter is not None and parameter.requires_grad and id(parameter) not in seen:
                    seen.add(id(parameter))
                    self.names.append(f"{path}.{name}" if path else name)
                    self.parameters.append(parameter)
            buffers = [] if _only_writes_statistics(child) else [*child._buffers.values()]
            buffers += self._note_attributes(child)
            for buffer in buffers:
                if buffer is not None and id(buffer) not in seen:
                    seen.add(id(buffer))
                    self.buffers.append(buffer)
        self._check()

    def _note_attributes(self, module: nn.Module) -> list[Tensor]:
        """Returns the plain tensors among them."""
        holders, tensors = [], []
        for name, value in vars(module).items():
            kind = type(value)
            if kind in _CONTAINERS:
                if not value:
                    self._empty.append(value)
                    continue
                self._filled.append((value, value.copy()))
            elif kind is Tensor and not value.requires_grad and is_small(value):
                tensors.append(value)
            elif kind not in _OTHER_HOLDERS:
                continue
            holders.append(name)
        self._holders.append(holders)
        return tensors

    def _check(self) -> None:
        if not self.parameters:
            raise ValueError(
                "per_sample_grad: the model has nothing to train: no parameter requires grad"
            )
        for name, parameter in zip(self.names, self.parameters):
            if nn.parameter.is_lazy(parameter):
                raise ValueError(
                    f"per_sample_grad: the parameter {name} is lazy and has no shape yet. "
                    "Run one forward pass first."
                )

    def batch_norms(self) -> list[str]:
        """The paths of the layers that would mix the samples of a batched forward pass."""
        return [
            path
            for path, module in self.modules.items()
            if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)
        ]

    @contextmanager
    def using(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> Iterator[None]:
        """Swaps the stand-ins in. Afterwards, whatever the run set on a module is gone too."""
        for stand_in, original in zip(parameters, self.parameters):
            stand_in.__dict__.update(original.__dict__, _is_param=True)  # For isinstance.
        swaps = dict(zip(map(id, [*self.parameters, *self.buffers]), [*parameters, *buffers]))
        undo: list[tuple[Any, ...]] = []
        cached = self._take_cached()
        try:
            for module, holders in zip(self.modules.values(), self._holders):
                if isinstance(module, ScriptModule):
                    _swap_entries(module, swaps, undo)
                else:
                    undo.append((object.__setattr__, module, "__dict__", module.__dict__))
                    object.__setattr__(module, "__dict__", _swapped_state(module, holders, swaps))
            yield
        finally:
            for assign, *arguments in undo:
                assign(*arguments)
            for container in filter(None, self._empty):
                container.clear()
            for container, contents in self._filled:
                _refill(container, contents)
            self._take_cached()
            parametrize._cache.update(cached)

    def _take_cached(self) -> dict[Any, Any]:
        """Inside `parametrize.cached()`, a weight of one run would be used in the next."""
        cache = parametrize._cache
        ours = set(map(id, self.modules.values())) if cache else ()
        return {key: cache.pop(key) for key in list(cache) if key[0] in ours}


def _refill(container: Any, contents: Any) -> None:
    """In place, as the handles of hooks and the caller may refer to the container."""
    unchanged = len(container) == len(contents) and all(map(is_, container, contents))
    if unchanged and isinstance(container, dict):
        unchanged = all(map(is_, container.values(), contents.values()))
    if unchanged:
        return
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _only_writes_statistics(module: nn.Module) -> bool:
    """Whether this is PyTorch's own batch norm, in the mode that never reads running ones."""
    return (
        isinstance(module, _BatchNorm)
        and module.training
        and type(module).forward is _BatchNorm.forward
    )


def _swapped_state(
    module: nn.Module, holders: list[str], swaps: dict[int, Tensor]
) -> dict[str, Any]:
    state = module.__dict__.copy()
    for name in holders:
        value = state[name]
        kind = type(value)
        if kind is dict or kind is OrderedDict:  # The parameters and the buffers are among these.
            if not swaps.keys().isdisjoint(map(id, value.values())):
                state[name] = kind({k: swaps.get(id(v), v) for k, v in value.items()})
        elif kind is list or kind is tuple:
            if not swaps.keys().isdisjoint(map(id, value)):
                state[name] = kind(swaps.get(id(v), v) for v in value)
        elif id(value) in swaps:
            state[name] = swaps[id(value)]
    if _only_writes_statistics(module):
        state["track_running_stats"] = False
    if isinstance(module, nn.RNNBase):
        # Left to notice the swap, it would ask for data pointers, which stand-ins lack.
        weights = state["_flat_weights"]
        state["_flat_weight_refs"] = [None if w is None else weakref.ref(w) for w in weights]
    return state


def _swap_entries(module: nn.Module, swaps: dict[int, Tensor], undo: list[tuple[Any, ...]]) -> None:
    """A scripted module keeps its tensors in C++."""
    for table in (module._parameters, module._buffers):
        for name, tensor in table.items():
            if id(tensor) in swaps:
                undo.append((table.__setitem__, name, tensor))
                table[name] = swaps[id(tensor)]  # type: ignore[assignment]
