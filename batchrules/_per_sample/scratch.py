"""Gives each sample its own copy of the tensors that a model makes in order to write to them.

vmap sees `torch.empty(n)` as one tensor that all samples share, and so refuses `.bernoulli_()`
or `out[0] = x` on it. It also refuses `penalty += loss`, where the penalty comes from the
parameters alone. Such a result is copied only once a run has failed on it.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchrules._per_sample.branches import Branches, physical
from batchrules._per_sample.causes import INTERNAL
from batchrules._per_sample.needs import Needs, Notes

_FILLS = ("empty", "zeros", "ones", "full")
_FACTORIES = {
    *(getattr(torch, name) for name in (*_FILLS, "eye", "tensor", "clone")),
    *(getattr(torch, f"{name}_like") for name in _FILLS),
    *(getattr(Tensor, f"new_{name}") for name in (*_FILLS, "tensor")),
    Tensor.clone,
    Tensor.repeat,
}


class OwnScratch(TorchFunctionMode):
    """It slows every call a little, so it is used only for a model that has failed without it."""

    def __init__(self, batched: Tensor, branches: Branches, needs: Needs, notes: Notes) -> None:
        super().__init__()
        self._batched = batched
        self._branches = branches
        self._written = needs.written
        self._notes = notes
        self._origins: dict[int, Any] = {}  # The call that made each shared tensor, by its id.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        level = self._branches.level
        # tolist() is a branch on values too, but does not pass through the dispatcher.
        if func is Tensor.tolist and (values := physical(args[0], level)) is not None:
            self._branches.agree(values)
            with torch._C._DisableFuncTorch():
                return values[0].tolist()
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if "inplace" in str(error) and args and isinstance(args[0], Tensor):
                target = args[0] if args[0]._base is None else args[0]._base
                if id(target) in self._origins:
                    self._notes.written.add(self._origins[id(target)])
            raise
        if not isinstance(result, Tensor) or physical(result, level) is not None:
            return result
        if func not in _FACTORIES:
            if not is_new(result, func, [*args, *(kwargs or {}).values()]):
                return result
            origin = self._origins[id(result)] = (func, _caller())
            if origin not in self._written:
                return result
        own = self._batched.new_empty(result.shape, dtype=result.dtype, device=result.device)
        return own.copy_(result)


def is_new(result: Tensor, func: Callable[..., Any], arguments: list[Any]) -> bool:
    """Whether no other tensor has this memory, so that a copy can take its place."""
    if result._base is not None or any(result is argument for argument in arguments):
        return False
    return getattr(func, "__name__", "") not in ("detach", "__get__")


def _caller() -> tuple[Any, int] | None:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(INTERNAL):
        frame = frame.f_back
    return frame and (frame.f_code, frame.f_lineno)
