"""`split_by_value`: the model runner's branches, for a vmap that someone else calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._compat import _torch, scope, tensor_dicts
from batchrules._fallback import splitting
from batchrules._isolation.random_state import TorchRandomState
from batchrules._loader import library
from batchrules._step.batch import Rows
from batchrules._step.plan import Notes
from batchrules._step.workarounds.branches import Branches, Disagreement
from batchrules._step.workarounds.python_values import PythonValues


class _Call(NamedTuple):
    """One vmap, with its arguments flattened."""

    function: Callable[..., Any]
    size: int
    in_dims: list[int | None]
    args: list[Any]
    structure: Any
    out_dims: Any
    randomness: str


class _Split:
    def __init__(self, stock: Callable[..., Any], call: _Call, kwargs: dict[str, Any]) -> None:
        self._stock, self._call, self._kwargs = stock, call, kwargs
        self._start = TorchRandomState()
        self._aided = False  # Its function mode slows every call, so a failure comes first.
        self._parts: list[tuple[Rows, Any]] = []

    def result(self) -> Any:
        splitting.divide(range(self._call.size), self._attempt, self._alone)
        return self._parts[0][1] if len(self._parts) == 1 else self._joined()

    def _alone(self, rows: Rows) -> None:
        for row in rows:
            self._attempt([row], Branches())

    def _attempt(self, rows: Rows, branches: Branches) -> bool:
        call = self._call
        if call.randomness == "same":
            self._start.rewind()
        noise, args = TorchRandomState(), list(call.args)
        mapped = [i for i, dim in enumerate(call.in_dims) if dim is not None]
        whole = len(rows) == call.size
        for i in () if whole else mapped:
            args[i] = _take(args[i], call.in_dims[i], rows)
        versions = [_version(arg) for arg in args]
        written = lambda: [i for i, arg in enumerate(args) if _version(arg) != versions[i]]

        try:
            watched = wraps(call.function)(partial(self._watched, branches))
            output = self._stock(
                *call._replace(function=watched, size=len(rows), args=args), **self._kwargs
            )
        except (Disagreement, Exception) as error:
            if not branches.ended:
                if isinstance(error, Disagreement) or self._aided or written():
                    raise  # An outer vmap's signal, or the function's own error.
                self._aided = True
                branches.taken.clear()
                return self._attempt(rows, branches)
        if not branches.ended:
            for i in [i for i in written() if i in mapped and not whole]:
                _put(call.args[i], call.in_dims[i], rows, args[i])
            self._parts.append((rows, output))
        elif any(whole or i not in mapped for i in written()):
            raise RuntimeError(
                "split_by_value: the function writes to an argument before its samples take "
                "different branches, so it cannot be run again. Let it write to a clone."
            )
        return noise.was_drawn()

    def _watched(self, branches: Branches, /, *args: Any, **kwargs: Any) -> Any:
        with (
            branches.watching(_torch.current_level()),
            torch.autograd.set_multithreading_enabled(False),  # Backward may branch too.
            PythonValues(Notes()) if self._aided else nullcontext(),
        ):
            return self._call.function(*args, **kwargs)

    def _joined(self) -> Any:
        flatten = partial(_torch.pytree.tree_flatten, is_leaf=tensor_dicts.is_collection)
        flat, structures = zip(*(flatten(output) for _, output in self._parts))
        if any(structure != structures[0] for structure in structures):
            raise _mismatch(
                f"structures: {structures[0]} and "
                f"{next(s for s in structures if s != structures[0])}"
            )
        rows = [row for some, _ in self._parts for row in some]
        order = sorted(range(len(rows)), key=rows.__getitem__)
        dims = _torch.out_dims_by_leaf(self._call.out_dims, structures[0])
        return structures[0].unflatten(
            [_join(column, dim, order) for column, dim in zip(zip(*flat), dims)]
        )


def _take(value: Any, dim: Any, rows: Rows) -> Any:
    """A copy of these rows of a tensor, or of a TensorDict, which vmap also maps as a whole."""
    if tensor_dicts.is_unbatched(value) and value.batch_size:
        return tensor_dicts.resized(value, dim, len(rows))
    places = torch.tensor(rows, device=value.device or "cpu")
    if isinstance(value, Tensor):
        return value.index_select(dim, places)
    return value[(slice(None),) * (dim % value.ndim) + (places,)].clone()


def _put(value: Any, dim: Any, rows: Rows, source: Any) -> None:
    places = torch.tensor(rows, device=value.device or "cpu")
    if isinstance(value, Tensor):
        value.index_copy_(dim, places, source)
    else:
        value[(slice(None),) * (dim % value.ndim) + (places,)] = source


def _version(value: Any) -> list[int]:
    tensors = (each for each in _torch.pytree.tree_leaves(value) if isinstance(each, Tensor))
    return [_torch.version_of(tensor) for tensor in tensors if not tensor.is_inference()]


def _mismatch(what: str) -> RuntimeError:
    return RuntimeError(
        f"split_by_value: samples that took different branches give results of different {what}. "
        "vmap needs one result for all."
    )


def _join(pieces: tuple[Any, ...], dim: int | None, order: list[int]) -> Any:
    first = pieces[0]
    if dim is None:
        if not all(_equal(first, each) for each in pieces):
            raise _mismatch("values where out_dims is None")
        return first
    dim %= first.ndim
    shapes = list(dict.fromkeys((*each.shape[:dim], *each.shape[dim + 1 :]) for each in pieces))
    if len(shapes) > 1:
        raise _mismatch(f"shapes: {list(shapes[0])} and {list(shapes[1])}")
    return _take(torch.cat(pieces, dim), dim, order)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return torch.equal(a, b)
    return bool((a == b).all()) if tensor_dicts.is_collection(a) else a == b


def _run_vmap(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or args[1] == 0:
        return stock(*args, **kwargs)
    return _Split(stock, _Call(*args), kwargs).result()


@contextmanager
def split_by_value() -> Iterator[None]:
    """Lets every vmap that this thread starts in the block branch on values.

    `if t:`, `.item()`, `.tolist()` and `torch.equal` go on where the samples agree. Otherwise the
    function runs again on each part, and the results are joined in order.
    """
    library.load()
    with scope.setting("run_vmap", _run_vmap):
        yield
