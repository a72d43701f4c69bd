"""`is_grads_batched=True` and `vectorize=True` use an older vmap, which has few rules.

They get `torch.vmap` instead. The older one is still tried if that fails, since it takes a few
things that `torch.func` refuses, such as a write to a captured tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchrules._compat import _torch

Function = Callable[..., Any]


def for_backward(stock: Function, function: Function, *args: Any, **options: Any) -> Function:
    """Only `autograd.grad` lets None through. `gradcheck` still checks the older vmap itself."""
    old = stock(function, *args, **options)
    if not options.get("allow_none_pass_through"):
        return old

    def batched(gradients: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
        sizes = {len(each) if isinstance(each, Tensor) and each.dim() else 0 for each in gradients}
        size = sizes.pop() if len(sizes) == 1 else 0
        if not size:  # PyTorch says what is wrong with them.
            return tuple(old(gradients))
        with (
            _torch.vmap_increment_nesting(size, "error") as level,
            _torch.enable_inplace_requires_grad(True),  # A backward method may recompute.
        ):
            found = function(tuple(_torch.batched(each, level) for each in gradients))
            return tuple(g if g is None else _torch.unbatched(g, level, size) for g in found)

    return _or_else(batched, old)


def for_tangents(stock: Function, function: Function) -> Function:
    """A plain tensor cannot have a batched tangent, so duals are made at a level inside vmap."""

    def one(tangents: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        with _torch.grad_increment_nesting() as level:
            return tuple(_torch.untracked(each, level) for each in function(tangents))

    return _or_else(torch.vmap(one), stock(function))


def _or_else(new: Function, old: Function) -> Function:
    def run(tensors: tuple[Tensor, ...]) -> Any:
        try:
            return new(tensors)
        except (RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError) or not _torch.is_fallback_allowed():
                raise
            try:
                return old(tensors)
            except RuntimeError as second:  # The first pass may have freed the graph.
                if "second time" not in str(second):
                    raise second from None
            raise

    return run
