"""Selections whose size depends on values, such as `x[mask]`, where all samples give one size.

Models select what is the same size in practice: the labels that are not ignored, the one
end-of-text token, the slots for an image. Where the sizes differ, the run fails.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchrules._compat import _torch
from batchrules._step.plan import SELECTIONS, Notes
from batchrules._step.workarounds.branches import physical

_NONZERO = (torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere)
_MASKED_SELECT = (torch.masked_select, Tensor.masked_select)
_UNIQUE = (torch.unique, Tensor.unique, torch.unique_consecutive, Tensor.unique_consecutive)


class EqualSelections(TorchFunctionMode):
    def __init__(self, level: int, notes: Notes) -> None:
        super().__init__()
        self._level = level
        self._notes = notes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = self._select(func, args, kwargs) if args else None
        if result is None:
            return func(*args, **kwargs)
        self._notes.used.add(SELECTIONS)
        return result

    def _select(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func is Tensor.__getitem__:
            return self._index(*args)
        if func in _NONZERO and kwargs.keys() <= {"as_tuple"}:
            if not kwargs.get("as_tuple"):
                return self._nonzero(args[0])
            return self._coordinates(torch.atleast_1d(args[0]))
        if func is torch.where and len(args) == 1 and not kwargs:
            return self._coordinates(torch.atleast_1d(args[0]))
        if func in _MASKED_SELECT and len(args) == 2 and not kwargs and _is_mask(args[1]):
            return self._index(*torch.broadcast_tensors(*args))
        if func in _UNIQUE and args[0].shape == (1,) and len(args) == 1:
            options = [value for name, value in kwargs.items() if name != "sorted"]
            return None if any(options) else args[0].detach().clone()
        return None

    def _nonzero(self, tensor: Tensor) -> Tensor | None:
        if physical(tensor, self._level) is None:
            return None
        counts = physical(tensor.ne(0).sum(), self._level)
        assert counts is not None
        with _torch.without_transforms():
            sizes = counts.flatten().tolist()
        if len(set(sizes)) > 1:
            self._notes.unequal = sizes
            raise RuntimeError(
                "A selection by value has a dynamic shape: samples select unequally."
            )
        self._notes.counts.append(sizes[0])
        return torch.nonzero_static(tensor.detach(), size=sizes[0])

    def _coordinates(self, tensor: Tensor) -> tuple[Tensor, ...] | None:
        places = self._nonzero(tensor)
        return None if places is None else places.unbind(1)

    def _index(self, tensor: Tensor, index: Any) -> Tensor | None:
        entries = index if isinstance(index, tuple) else (index,)
        indices: list[Any] = []
        probe = list(entries)
        for i, entry in enumerate(entries):
            if _is_mask(entry) and (coordinates := self._coordinates(entry)):
                indices += coordinates
                ranks = torch.arange(entry.numel(), device=entry.device).view(entry.shape)
                probe[i] = ranks < len(coordinates[0])
            else:
                indices.append(entry)
        if all(a is b for a, b in zip(probe, entries)):
            return None
        tensor.detach()[tuple(probe)]  # Raises for a mask of the wrong shape, as a loop would.
        return tensor[tuple(indices)]


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool and value.dim() > 0
