"""The tensors that a module holds, as they are at the start of a call."""

from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from batchrules._compat import _torch
from batchrules._isolation import nested

FROZEN = -1
_grad_of, _requires_grad = attrgetter("grad"), attrgetter("requires_grad")


def is_small(tensor: Tensor) -> bool:
    """Whether a copy for each sample is cheap, unlike one of a table."""
    return tensor.layout == torch.strided and tensor.numel() <= 2**20


class Model:
    """Tied tensors count once. If `deep`, it looks into plain objects and nested containers too."""

    def __init__(self, module: nn.Module, caller: str, deep: bool = False) -> None:
        self.module = module
        self.modules = dict(module.named_modules())
        self.names: list[str] = []
        self.parameters: list[Tensor] = []  # The trainable ones.
        self.frozen: dict[str, Tensor] = {}
        # By name: buffers, other tensors in attributes and their containers, and each .grad.
        self.state: dict[str, Tensor] = {}
        self.containers: list[Any] = []  # Most of them are for hooks.
        self.scripted = {
            child: _torch.script_attributes(child)
            for child in self.modules.values()
            if isinstance(child, ScriptModule)
        }
        self.grads: dict[Tensor, Tensor] = {}  # By the parameter.
        self._seen: set[int] = set()
        self._deep = deep
        self._holders: list[Any] = []
        for path, child in self.modules.items():
            for name, parameter in _torch.own_parameters(child).items():
                if parameter is not None and id(parameter) not in self._seen:
                    self._note_parameter(f"{path}.{name}" if path else name, parameter)
        for path, child in self.modules.items():
            self._note_attributes(path, vars(child))
            if child in self.scripted:
                self._note_attributes(path, self.scripted[child])
        if self._holders:
            opened: set[int] = set()
            for holder in self._holders:
                self.containers += nested.containers_in(holder, opened)
            # A quantised layer moves its codes from its weight to such an object.
            self.containers += map(vars, self.frozen.values())
        self._check(caller)
        self._all = [*self.parameters, *self.frozen.values()]
        self._trains = list(map(_requires_grad, self._all))
        self.leaves = {f"{n}.grad": p for n, p in zip(self.names, self.parameters) if p.is_leaf}
        self._lasting_state = self.state
        self.note_grads()

    def note_grads(self, forget: bool = False) -> None:
        """Each step has new ones. A model that is kept for the next call must `forget` them."""
        self.state, self.grads = self._lasting_state, {}
        found = [] if forget else list(map(_grad_of, self.leaves.values()))
        if all(grad is None for grad in found):
            return
        self.state, seen = dict(self.state), set(self._seen)
        for (name, parameter), grad in zip(self.leaves.items(), found):
            if grad is not None:
                self.grads[parameter] = grad
                if id(grad) not in seen:
                    seen.add(id(grad))
                    self.state[name] = grad

    def trains_the_same(self) -> bool:
        return list(map(_requires_grad, self._all)) == self._trains

    def _note_parameter(self, name: str, parameter: Tensor) -> None:
        self._seen.add(id(parameter))
        if not parameter.requires_grad:
            self.frozen[name] = parameter
            return
        self.names.append(name)
        self.parameters.append(parameter)

    def _note_attributes(self, path: str, attributes: dict[str, Any]) -> None:
        holders, can_open = self._holders, nested.can_open if self._deep else lambda _: False
        for name, value in attributes.items():
            kind = type(value)
            if kind in nested.CONTAINERS:
                self.containers.append(value)
            elif kind is not tuple:
                if issubclass(kind, Tensor):
                    self._note_state(f"{path}.{name}", value)
                elif can_open(kind):
                    holders.append(value)
                continue
            if value and not nested.is_table(value):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if issubclass(type(item), Tensor):
                        self._note_state(f"{path}.{name}.{key}", item)
                    elif can_open(type(item)):
                        holders.append(item)

    def _note_state(self, name: str, tensor: Tensor) -> None:
        # A recurrent layer keeps the weights of an earlier transform until its next forward pass.
        if id(tensor) not in self._seen and _torch.level_of(tensor) != _torch.ENDED:
            self._seen.add(id(tensor))
            self.state[name] = tensor

    def _check(self, caller: str) -> None:
        if not self.parameters:
            raise ValueError(
                f"{caller}: the model has nothing to train: no parameter requires grad"
            )
        for name, parameter in zip(self.names, self.parameters):
            if nn.parameter.is_lazy(parameter):
                raise ValueError(
                    f"{caller}: the parameter {name} is lazy and has no shape yet. "
                    "Run one forward pass first."
                )
            if name.endswith("_flat_param") or hasattr(parameter, "_fsdp_flattened"):
                raise ValueError(
                    f"{caller}: the parameter {name} is sharded by FullyShardedDataParallel, which "
                    "is not supported. Shard the model with fully_shard."
                )

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._seen

    def owner_of(self, name: str) -> tuple[str, str] | None:
        """The module's path and the key, if this state is an attribute or a saved buffer."""
        path, _, key = name.replace("._buffers.", ".").rpartition(".")
        module = self.modules.get(path)
        return None if module is None or key in _torch.unsaved_buffers(module) else (path, key)

    def replaced_buffers(self) -> set[str]:
        """The names of the state that a run has just assigned other tensors to."""
        return self.state.keys() & {
            f"{path}._buffers.{key}"
            for path, module in self.modules.items()
            for key, buffer in _torch.own_buffers(module).items()
            if buffer is not None and not self.holds(buffer)
        }

    @cached_property
    def batch_norms(self) -> list[str]:
        """The paths of the layers that would mix the samples of a batched forward pass."""
        return [
            path
            for path, module in self.modules.items()
            if isinstance(module, _torch.BatchNorm)
            and (module.training or module.running_mean is None)
        ]

    @cached_property
    def numbers(self) -> dict[int, int]:
        """By the id of each parameter: its place among the trainable ones, or FROZEN."""
        frozen = dict.fromkeys(map(id, self.frozen.values()), FROZEN)
        return frozen | {id(parameter): i for i, parameter in enumerate(self.parameters)}

    @cached_property
    def is_compiled(self) -> bool:
        """Whether any of its modules is under `torch.compile`."""
        return any(map(_torch.is_compiled, self.modules.values()))

    @cached_property
    def hooked(self) -> int:
        """It changes with the number of any module's hooks."""
        return hash(tuple(map(_torch.count_hooks, self.modules.values())))

    @cached_property
    def has_opacus_hooks(self) -> bool:
        return any(vars(m).get("autograd_grad_sample_hooks") for m in self.modules.values())
