"""Python's ways to a tensor's values that do not pass through the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchrules._compat import _torch
from batchrules._step.plan import VALUES, Notes

# The place of the data among their arguments.
_CONSTRUCTORS = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, Tensor.new_tensor: 1}
# What these return for an assignment to .data that changes nothing, which is left out.
_ASSIGNMENTS = {_torch.assign_data: None, _torch.can_assign_data: True}


class PythonValues(TorchFunctionMode):
    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self._notes = notes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        place = _CONSTRUCTORS.get(func, len(args))
        if func is Tensor.tolist and _is_transformed(args[0]):
            self._notes.used.add(VALUES)
            agreed = torch.ops.batchrules._agreed(args[0])
            with _torch.without_transforms():
                return agreed.tolist()
        if func in _ASSIGNMENTS and len(args) == 2 and _are_same_view(*args):
            self._notes.used.add(VALUES)
            return _ASSIGNMENTS[func]
        if func is Tensor.retain_grad:
            self._notes.used.add(VALUES)
            return _torch.retain_grad(args[0])
        if place < len(args) and isinstance(args[place], list | tuple):
            entries = _torch.pytree.tree_leaves(args[place])
            if any(map(_is_transformed, entries)):
                self._notes.used.add(VALUES)
                return _from_entries(func, args, kwargs, entries)
        return func(*args, **kwargs)


def _is_transformed(value: Any) -> bool:
    return isinstance(value, Tensor) and _torch.level_of(value) > 0


def _are_same_view(a: Tensor, b: Any) -> bool:
    if not isinstance(b, Tensor) or {a.layout, b.layout} != {torch.strided}:
        return False
    form = lambda t: (_torch.storage_id(t), t.dtype, t.shape, t.stride(), t.storage_offset())
    return form(_torch.innermost(a)) == form(_torch.innermost(b))


def _from_entries(func: Any, args: Any, kwargs: Any, entries: list[Any]) -> Tensor:
    """PyTorch itself settles the shape, the dtype and the errors, on zeros for the tensors."""
    with _torch.without_transforms():
        zero = lambda t: torch.zeros(t.shape, dtype=t.dtype, device=t.device)
        like = func(*_torch.pytree.tree_map_only(Tensor, zero, args), **kwargs)
    options: Any = {"dtype": like.dtype, "device": like.device}
    scalars = [torch.as_tensor(entry, **options).detach().reshape(()) for entry in entries]
    return torch.stack(scalars).view(like.shape).requires_grad_(like.requires_grad)
