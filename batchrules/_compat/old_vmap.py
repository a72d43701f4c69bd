"""`is_grads_batched=True` and `vectorize=True` use an older vmap, which has few rules.

They get `torch.vmap` instead. The older one is still tried if that fails, since it takes a few
things that `torch.func` refuses, such as a write to a captured tensor.
"""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from batchrules._compat import _torch, scope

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
        with _torch.vmap_increment_nesting(size, "error") as level:
            found = function(tuple(_torch.batched(each, level) for each in gradients))
            return tuple(g if g is None else _torch.unbatched(g, level, size) for g in found)

    return _or_else(batched, old)


def in_backward() -> bool:
    return scope.transformed() and _torch.transforms() == [_torch.Transform.Vmap]


def backward_method(stock: Function, node: Any, *gradients: Any) -> Any:
    """Of an autograd.Function whose forward pass was ordinary. It loops if vmap refuses it.

    By then the graph may be half freed, so the whole pass could not be tried again.
    """
    if not issubclass(_torch.function_of(node), torch.autograd.Function):
        return stock(node, *gradients)
    rows = {i: _torch.unwrapped(g) for i, g in enumerate(gradients) if _torch.is_batched(g)}
    versions = lambda: [_torch.version_of(whole) for whole, _ in rows.values()]
    before = versions()
    try:
        with _torch.enable_inplace_requires_grad(True):  # It may take a gradient of its own.
            return stock(node, *gradients)
    except RuntimeError as error:
        if not (rows and _may_loop(error) and versions() == before):
            raise
    level = _torch.current_level()
    with _torch.without_levels():
        results = []
        for row in zip(*(whole.unbind(dim) for whole, dim in rows.values())):  # type: ignore[arg-type]
            given = {i: each.clone() for i, each in zip(rows, row)}
            result = stock(node, *(given.get(i, each) for i, each in enumerate(gradients)))
            results.append(result if isinstance(result, tuple) else (result,))
        stacked = [_stacked(column) for column in zip(*results)]
    return tuple(each if each is None else _torch.batched(each, level) for each in stacked)


def _stacked(column: tuple[Tensor | None, ...]) -> Tensor | None:
    some = next((each for each in column if each is not None), None)
    if some is None:
        return None
    return torch.stack([torch.zeros_like(some) if each is None else each for each in column])


def _may_loop(error: Exception) -> bool:
    return _torch.is_fallback_allowed() and not isinstance(error, torch.OutOfMemoryError)


def for_tangents(stock: Function, function: Function) -> Function:
    """A plain tensor cannot have a batched tangent, so duals are made at a level inside vmap."""

    def one(tangents: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        with _torch.grad_increment_nesting() as level:
            found = _with_tracked_inputs(function, level)(tangents)
            return tuple(_torch.untracked(each, level) for each in found)

    return _or_else(torch.vmap(one), stock(function))


def _with_tracked_inputs(function: Function, level: int) -> Function:
    """An input that requires grad must do so at this level too, or an inner Jacobian drops it."""
    track = lambda t: _torch.tracked(t, level).requires_grad_() if t.requires_grad else t
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    cells["inputs"] = CellType(tuple(map(track, cells["inputs"].cell_contents)))
    return FunctionType(function.__code__, function.__globals__, closure=tuple(cells.values()))


def _or_else(new: Function, old: Function) -> Function:
    def run(tensors: tuple[Tensor, ...]) -> Any:
        try:
            return new(tensors)
        except (RuntimeError, ValueError) as error:
            if not _may_loop(error):
                raise
            try:
                return old(tensors)
            except RuntimeError as second:  # The first pass may have freed the graph.
                if "second time" not in str(second):
                    raise second from None
            raise

    return run
