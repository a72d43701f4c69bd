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
        found: list[Tensor | None] = []

        def present(gradients: tuple[Tensor, ...]) -> list[Tensor]:
            found.extend(function(gradients))
            return [each for each in found if each is not None]

        rows = iter(torch.vmap(present)(gradients))
        return tuple(None if each is None else next(rows) for each in found)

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
