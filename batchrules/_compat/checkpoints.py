"""Activation checkpointing under a transform.

PyTorch's non-reentrant kind drops what autograd saves, by a hook, and runs the function again when
the backward pass asks for it. That works at every level of a transform, given three things: the
hooks are allowed, the second run finds the transforms and the weights of the first, and a
recomputed tensor keeps the history that outer levels have recorded.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from batchrules._compat import _torch, modules, scope
from batchrules._loader import library


class _Loan:
    """The tensors that a module had when a `functional_call` with a checkpoint in it ended."""

    is_needed = False
    entries: Sequence[modules.Entry] = ()


class _Surroundings(NamedTuple):
    """Of a checkpoint's forward pass."""

    levels: list[Any]
    loans: tuple[_Loan, ...]


def reentrant(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """It calls `backward()`, which no transform allows. The other kind gives the same values."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if any(_torch.requires_grad_below(tensor, 0) for tensor in tensors) or _torch.in_forward_mode():
        return checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )
    if torch.is_grad_enabled():
        warnings.warn(
            "No input of this reentrant checkpoint requires grad, so the weights in it get no "
            "gradient, as in a loop. Pass use_reentrant=False.",
            stacklevel=2,
        )
    with torch.no_grad():
        return function(*args)


@contextmanager
def lend_weights(
    stock: Callable[..., Any], module: nn.Module, weights: Any, *args: Any, **kwargs: Any
) -> Iterator[None]:
    """`functional_call` puts the old weights back, so this notes those that the module ran on."""
    loan = _Loan()
    with (
        stock(module, weights, *args, **kwargs),
        scope.setting("loans", (*scope.thread.loans, loan)),
    ):
        yield
        entries = list(_tensors_of(module)) if loan.is_needed else []
    lent = set(map(id, weights.values())) if entries else ()
    loan.entries = [(d, name, t) for d, name, t in entries if id(t) in lent or d.get(name) is not t]


def _tensors_of(module: nn.Module) -> Iterator[modules.Entry]:
    for each in module.modules():
        for held in _torch.own_parameters(each), _torch.own_buffers(each):
            yield from ((held, *pair) for pair in held.items())
        yield from (
            (vars(each), *pair) for pair in vars(each).items() if isinstance(pair[1], Tensor)
        )


@contextmanager
def forward_hooks(stock: Callable[..., Any], frame: Any) -> Iterator[None]:
    # Tangents and a branch's gates may be gone at the second run. An outer checkpoint could not
    # give this one its inputs back from vmap's own wrappers. In these cases everything is saved.
    is_nested_in_vmap = (
        _torch.saved_tensor_hooks() and _torch.transforms()[-1] == _torch.Transform.Vmap
    )
    if _torch.in_forward_mode() or scope.thread.branches or is_nested_in_vmap:
        yield
        return
    frame.surroundings = _Surroundings(_torch.levels(), scope.thread.loans)
    scope.thread.checkpointed = True
    for loan in scope.thread.loans:
        loan.is_needed = True
    with _torch.saved_tensor_hooks_allowed(), stock(frame):
        yield


def recomputation_hooks(stock: Callable[..., Any], frame: Any, *args: Any) -> Any:
    """A forward pass without a transform gets none here either, in a batched backward pass too."""
    surroundings = getattr(frame(), "surroundings", None)
    if surroundings is None and not scope.transformed():
        return stock(frame, *args)
    return _recomputing(stock(frame, *args), surroundings or _Surroundings([], ()))


@contextmanager
def _recomputing(hooks: Any, surroundings: _Surroundings) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_torch.saved_tensor_hooks_allowed())
        stack.enter_context(_torch.at_levels(surroundings.levels))
        for level in range(1, len(surroundings.levels) + 1):
            stack.enter_context(library.revived(level))  # That of `vjp` has ended by now.
        stack.enter_context(scope.setting("loans", surroundings.loans))
        stack.enter_context(scope.setting("branches", ()))
        for loan in surroundings.loans:
            stack.callback(modules.assign, modules.assign(loan.entries))
        stack.enter_context(_torch.enable_inplace_requires_grad(True))
        stack.enter_context(hooks)
        # PyTorch's hook detaches a tensor that requires grad, and would do so at every level.
        pack = lambda tensor: hooks.pack_hook(_torch.without_own_history(tensor))
        functools.update_wrapper(pack, hooks.pack_hook)  # A nested checkpoint reads its attributes.
        stack.enter_context(saved_tensors_hooks(pack, hooks.unpack_hook))
        yield


def transform(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Models call `requires_grad_()` on a checkpoint's input, as transformers' embeddings do."""
    before = _torch.is_requires_grad_allowed()
    if not _torch.any_transform():
        scope.thread.checkpointed = False
    try:
        _torch.allow_requires_grad(True)
        return stock(*args, **kwargs)
    finally:
        _torch.allow_requires_grad(before)


def reverse_transform(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inside a checkpoint it saves its own tensors, since its backward pass needs them at once."""
    if not _torch.saved_tensor_hooks():
        return transform(stock, *args, **kwargs)
    with _torch.without_checkpoint_hooks():
        return transform(stock, *args, **kwargs)


def any_ran() -> bool:
    return scope.thread.checkpointed and scope.transformed()


def last_backward(
    stock: Callable[..., Any], outputs: Any, inputs: Any, *seeds: Any, **options: Any
) -> Any:
    """`torch.func.grad` records its backward pass, which would keep every recomputed tensor.

    Only an outer level could use that graph, so it is left out if there is none.
    """
    outer, level = set(_torch.transforms()[:-1]), _torch.current_level()
    is_used = outer - {_torch.Transform.Vmap} or _torch.in_forward_mode()
    if not (seeds or is_used or any(_torch.requires_grad_below(t, level) for t in outputs)):
        options["create_graph"] = False
    return stock(outputs, inputs, *seeds, **options)
