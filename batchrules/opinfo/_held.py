"""Tensors that a function holds, as a closure or a module does, or makes on a fixed device."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._compat._torch import TorchDispatchMode


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Strangers(TorchDispatchMode):
    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()
        self._known, self._device = set(given), given[0].device
        self.met = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.lift_fresh.default:  # as for x[0] = 1
            for tensor in tensors_in((args, kwargs)):
                elsewhere = tensor.device != self._device and tensor.dim() > 0
                self.met |= elsewhere or tensor not in self._known
        result = func(*args, **(kwargs or {}))
        self._known.update(tensors_in(result))
        return result


def holds_tensors(fn: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Those would not follow the arguments to another dtype or device."""
    for copy in (lambda t: t.detach().clone(), lambda t: t.detach().to("meta")):
        given = tree_map_only(Tensor, copy, (args, kwargs))
        with suppress(Exception), (strangers := _Strangers(tensors_in(given))):
            fn(*given[0], **given[1])
        if strangers.met:
            return True
    return False


class InFloat64(TorchFunctionMode):
    """Widens the tensors that a function holds too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        widen = lambda t: t.double() if t.is_floating_point() else t
        args, kwargs = tree_map_only(Tensor, widen, (args, kwargs or {}))
        return func(*args, **kwargs)
