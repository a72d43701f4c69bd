"""Runs code for all samples, so that it counts only for those that take it.

Selecting its results is not enough. The other samples compute on values that the code was never
meant for, and a zero gradient times their NaN is NaN. So each tensor that comes from outside, a
captured weight too, passes a gate that lets no gradient of theirs through.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchrules._compat import _torch, scope
from batchrules._compat._torch import pytree

# A gate would give each sample a copy of the weight. With zeros for the other samples' input and
# output, these need none, and the weight's gradient can still be factored.
_PRODUCTS = {"linear", "conv1d", "conv2d", "conv3d", "embedding", "matmul", "__matmul__", "mm"}
# These raise on some values, so the other samples get harmless ones.
_LOOKUPS = {
    *("__getitem__", "__setitem__", "gather", "index_select", "take", "take_along_dim"),
    *("scatter", "scatter_", "scatter_add", "scatter_add_", "index_add", "index_add_"),
    *("index_put", "index_put_", "one_hot", "cross_entropy", "nll_loss", "embedding_bag"),
    *("index_copy", "index_copy_", "index_fill", "index_fill_", "index_reduce", "index_reduce_"),
    *("scatter_reduce", "scatter_reduce_", "put", "put_", "multi_margin_loss"),
}
_DIVISIONS = {
    *("__mod__", "__rmod__", "__floordiv__", "__rfloordiv__"),
    *("remainder", "fmod", "floor_divide", "div"),
    *("remainder_", "fmod_", "floor_divide_", "div_", "__imod__", "__ifloordiv__"),
}
_FACTORISATIONS = {
    *("cholesky", "inverse", "linalg_cholesky", "linalg_inv", "linalg_solve", "linalg_pinv"),
    *("linalg_eigh", "linalg_eigvalsh", "linalg_svd", "linalg_svdvals", "svd", "pinverse"),
    *("linalg_eig", "linalg_eigvals", "linalg_lstsq", "linalg_lu_factor", "linalg_matrix_rank"),
    *("linalg_matrix_norm", "linalg_norm", "linalg_cond", "linalg_matrix_power", "matrix_power"),
    "cholesky_inverse",
}
_OF_PROBABILITIES = {"binary_cross_entropy", "bernoulli", "multinomial", "poisson", "normal"}
_CHECK_THEIR_FIRST = {"one_hot", "embedding_bag", "__rmod__", "__rfloordiv__"}
_CHECK_THEIR_FIRST |= _FACTORISATIONS | _OF_PROBABILITIES
_CHECK_VALUES = _CHECK_THEIR_FIRST | _LOOKUPS | _DIVISIONS
# These ask about the very tensor, or change it, so they must not get its gate.
_OF_THE_TENSOR = {
    *("size", "dim", "numel", "stride", "__len__", "is_floating_point", "is_complex"),
    *("grad", "requires_grad_"),
}
_VIEWS = {"T", "mT", "H", "mH", "real", "imag"}  # The properties that have a gradient.


class Branch(TorchFunctionMode):
    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self.mask = mask  # One boolean for each sample.
        self._inside: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._outside: dict[int, tuple[Tensor, int]] = {}  # Each with its version, gates too.
        self._gates: dict[int, Tensor] = {}

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        with scope.setting("branches", (*scope.thread.branches, self)), self:
            result = function(*args)
        if any(version(tensor) != before for tensor, before in self._outside.values()):
            raise RuntimeError(
                "vmap: a function of cond or while_loop writes in place to a tensor from outside, "
                "although only some samples run it. Return the new value, or write to a clone."
            )
        return result

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_property = name == "__get__" and getattr(func.__self__, "__name__", "") not in _VIEWS  # type: ignore[attr-defined]
        if name == "requires_grad_":
            self._gates.pop(id(args[0]), None)  # An inner grad needs a gate that it has recorded.
        if is_property or name in _OF_THE_TENSOR:
            return func(*args, **kwargs)
        if name in _PRODUCTS and len(args) > 1 and not isinstance(kwargs.get("out"), Tensor):
            place = int(_torch.is_batched(args[1]) and not _torch.is_batched(args[0]))
            if args[place].layout == torch.strided:
                args = *args[:place], self._or(args[place], 0), *args[place + 1 :]
                return self.made(self._or(func(*args, **kwargs), 0))
        args, kwargs = self.gated((args, kwargs))
        if name in _CHECK_VALUES:
            first = 0 if name in _CHECK_THEIR_FIRST else 1
            harmless = lambda tensor: self._harmless(name, tensor)
            rest, kwargs = pytree.tree_map_only(Tensor, harmless, (args[first:], kwargs))
            args = *args[:first], *rest
        return self.made(func(*args, **kwargs))

    def _or(self, tensor: Tensor, other: Any) -> Tensor:
        return torch.where(self.mask, tensor, other)

    def _harmless(self, name: str, tensor: Tensor) -> Tensor:
        if not _torch.is_batched(tensor):
            return tensor
        if name in _FACTORISATIONS and tensor.dim() > 1:
            options: Any = {"dtype": tensor.dtype, "device": tensor.device}
            return self._or(tensor, torch.eye(tensor.size(-2), tensor.size(-1), **options))
        if name in _OF_PROBABILITIES and tensor.is_floating_point():
            return self._or(tensor, 0.5)
        if tensor.dtype in (torch.int32, torch.int64):
            return self._or(tensor, int(name in _DIVISIONS))
        return tensor

    def gated(self, tree: Any) -> Any:
        return pytree.tree_map_only(Tensor, self._gate, tree)

    def _gate(self, tensor: Tensor) -> Tensor:
        key = id(tensor)
        if key not in self._outside:
            if key in self._inside:
                return tensor
            self._outside[key] = tensor, version(tensor)
        if key not in self._gates and _needs_gate(tensor):
            gate = self._gates[key] = self._or(tensor, tensor.detach())
            self._gates[id(gate)], self._outside[id(gate)] = gate, (gate, version(gate))
        return self._gates.get(key, tensor)

    def made(self, result: Any) -> Any:
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._inside[id(leaf)] = leaf
        return result


def _needs_gate(tensor: Tensor) -> bool:
    """One that was made under `no_grad` would cut off the later uses too."""
    with _torch.without_function_modes():
        recorded = torch.is_grad_enabled() and _torch.is_differentiated(tensor)
        return recorded and tensor.layout == torch.strided


def version(tensor: Tensor) -> int:
    with _torch.without_function_modes():
        tensor = _torch.innermost(tensor)
        return 0 if tensor.is_inference() else int(_torch.version_of(tensor))


def as_one_operator(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """For an autograd.Function, whose arguments no function mode sees."""
    for each in scope.thread.branches:
        with _torch.without_function_modes():
            args, kwargs = each.gated((args, kwargs))
    result = function(*args, **kwargs)
    for each in scope.thread.branches:
        each.made(result)
    return result
