"""Gives each sample its own copy of the tensors that a model makes in order to write to them.

vmap sees `torch.empty(n)` as one tensor that all samples share, and so refuses `.bernoulli_()`
or `out[0] = x` on it. It also refuses `penalty += loss`, where the penalty comes from the
parameters alone. The result of such a call is copied only once a run has failed on it.
vmap refuses `out=` on any tensor, so that becomes a copy of the result.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from batchrules._compat import _torch
from batchrules._step.plan import SCRATCH, Notes, Plan
from batchrules._step.workarounds.branches import physical


class OwnScratch(TorchFunctionMode):
    def __init__(self, batched: Tensor, level: int, plan: Plan, notes: Notes) -> None:
        super().__init__()
        self._batched, self._level = batched, level
        self._written, self._notes = plan.calls, notes
        self._origins = WeakIdKeyDictionary()  # The call that made each shared tensor.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("out") is not None and self._fill(func, args, kwargs):
            return kwargs["out"]
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            # What a call writes to is its first argument.
            self._blame(args[0] if args else next(iter(kwargs.values()), None))
            raise
        if not isinstance(result, Tensor) or physical(result, self._level) is not None:
            return result
        inputs = [*args, *kwargs.values()]
        if not is_new(result, func, inputs):
            if args and isinstance(args[0], Tensor) and args[0] in self._origins:
                self._origins[result] = self._origins[args[0]]
            return result
        origin = self._origins[result] = (func, self.caller())
        if origin not in self._written:
            return result
        self._notes.used.add(SCRATCH)
        own = self._batched.new_empty(result.shape, dtype=result.dtype, device=result.device)
        return own.copy_(result)

    def caller(self) -> Any:
        """The place in the user's code of the call that is running."""
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename.startswith(_torch.INTERNAL):
            frame = frame.f_back
        return frame and (frame.f_code, frame.f_lasti)

    def _blame(self, target: Any) -> None:
        if isinstance(target, Tensor) and (origin := self._origins.get(_torch.base_of(target))):
            wishes = self._notes.wishes
            self._notes.wishes = replace(wishes, calls=wishes.calls | {origin})

    def _fill(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        """Leaves to PyTorch what `out=` would refuse, or compute in another dtype."""
        targets = tensors_in(kwargs["out"])
        recorded = any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
        if not targets or (recorded and torch.is_grad_enabled()):
            return False
        with torch.autocast(targets[0].device.type, enabled=False):  # It passes over `out=`.
            results = tensors_in(func(*args, **{k: v for k, v in kwargs.items() if k != "out"}))
        fits = lambda a, b: (
            (a.dtype, a.device) == (b.dtype, b.device) and (a.shape == b.shape or a.numel() == 0)
        )
        if len(results) != len(targets) or not all(map(fits, targets, results)):
            return False
        self._notes.used.add(SCRATCH)
        for target, result in zip(targets, results):
            if physical(result, self._level) is not None and physical(target, self._level) is None:
                self._blame(target)
        for target, result in zip(targets, results):
            (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
        return True


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _torch.pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_new(result: Tensor, func: Callable[..., Any], arguments: list[Any]) -> bool:
    """Whether no other tensor has this memory, so that a copy can take its place."""
    if _torch.base_of(result) is not result or any(result is argument for argument in arguments):
        return False
    return getattr(func, "__name__", "") not in ("detach", "__get__")
