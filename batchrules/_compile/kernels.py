"""Keeps our CPU kernels in a traced step, since they are faster than what Inductor would write.

One operator stands for them all. Its text says which kernel to call, with which options, and how
the results are laid out. So the compiler's cache can never meet a kernel that has changed its
layout, and no kernel needs a second implementation for tensors without data.
"""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._loader import library

_TENSOR = "<tensor>"
_aten = torch.ops.aten
# Inside Inductor's threads, an index out of range would end the process.
_INDEXING = {_aten.embedding.default, _aten.gather.default, _aten.index_select.default}
_INDEXING |= {_aten.nll_loss_forward.default, _aten.nll_loss2d_forward.default, _aten.index.Tensor}
_INDEXING |= {_aten.scatter.src, _aten.scatter.value, _aten.scatter_add.default, _aten.take.default}


@functools.cache
def _parsed(text: str) -> tuple[Callable[[list[Tensor]], list[Tensor]], list[Any]]:
    name, arguments, options, layouts = json.loads(text)
    space, base, overload = name.split(".")
    operator = getattr(getattr(getattr(torch.ops, space), base), overload)
    wanted = [(i, tuple(each[1]), each[3]) for i, each in enumerate(layouts) if each]

    def call(tensors: list[Tensor]) -> list[Tensor]:
        results = _listed(operator(*_filled(arguments, iter(tensors)), **options))
        return [_laid_out(results[i], strides, is_shared) for i, strides, is_shared in wanted]

    return call, layouts


def _filled(values: list[Any], tensors: Iterator[Tensor]) -> list[Any]:
    return [
        next(tensors) if each == _TENSOR else _filled(each, tensors) if type(each) is list else each
        for each in values
    ]


def _listed(results: Any) -> list[Any]:
    return [results] if isinstance(results, Tensor) else list(results)


def _laid_out(result: Tensor, strides: tuple[int, ...], is_shared: bool) -> Tensor:
    """Inductor takes a result for memory of its own, which it may use again."""
    if result.stride() == strides and not is_shared:
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)


def _blanks(text: str, _: list[Tensor]) -> list[Tensor]:
    return [
        torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
        for shape, strides, dtype, _ in filter(None, _parsed(text)[1])
    ]


library.define(
    "_kernel(str text, Tensor[] tensors) -> Tensor[]",
    lambda text, tensors: _parsed(text)[0](tensors),
)
torch.library.register_fake("batchrules::_kernel", _blanks)
torch.library.register_fake("batchrules::_weighted_product", lambda *_: None)


def _layouts(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """Of each result, from a run on zeros: the shape, strides and dtype, and if it needs a copy."""
    with _torch.untraced():
        zeros = _torch.pytree.tree_map_only(Tensor, _zeros_like, args)
        results = _listed(operator(*zeros, **kwargs))
        given = _torch.pytree.tree_leaves(zeros)
        memories = {_torch.storage_id(each) for each in given if isinstance(each, Tensor)}
        layouts: list[Any] = [None] * len(results)
        for i, result in enumerate(results):
            if result is not None:
                is_part = result.untyped_storage().nbytes() != result.nbytes
                is_shared = is_part or _torch.storage_id(result) in memories
                memories.add(_torch.storage_id(result))
                strides = (torch.empty_like(result) if is_part else result).stride()
                dtype = str(result.dtype).removeprefix("torch.")
                layouts[i] = result.shape, strides, dtype, is_shared
        return layouts


def _zeros_like(tensor: Tensor) -> Tensor:
    extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    memory = torch.zeros(max(extent, 0), dtype=tensor.dtype, device="cpu")
    return memory.as_strided(tensor.shape, tensor.stride())


class Kept(_torch.TorchDispatchMode):
    """While a step is traced, above the tracer."""

    def __init__(self) -> None:
        super().__init__()
        self._texts: dict[str, str] = {}

    def __enter__(self) -> Any:
        library.load().batchrules_keep_kernels(True)
        return super().__enter__()

    def __exit__(self, *error: Any) -> Any:
        library.load().batchrules_keep_kernels(False)
        return super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, leaves = kwargs or {}, _torch.pytree.tree_leaves(args)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_ours = func.namespace == "batchrules" and not _torch.writes_to_first(func)
        may_crash = func in _INDEXING and torch.get_num_threads() > 1
        is_faster = "pool" in func.__name__ and "_backward" in func.__name__  # Than Inductor's.
        if not (
            (is_ours or may_crash or is_faster) and tensors and all(each.is_cpu for each in tensors)
        ):
            return func(*args, **kwargs)
        if func is _aten.index.Tensor and any(each.dtype == torch.bool for each in tensors[1:]):
            return func(*args, **kwargs)
        call = [str(func), _torch.pytree.tree_map_only(Tensor, lambda _: _TENSOR, args), kwargs]
        key = repr((call, [(each.shape, each.stride(), each.dtype) for each in tensors]))
        if key not in self._texts:
            self._texts[key] = json.dumps([*call, _layouts(func, args, kwargs)])
        found = iter(torch.ops.batchrules._kernel.default(self._texts[key], tensors))
        results = [each and next(found) for each in _parsed(self._texts[key])[1]]
        return _torch.as_results_of(func, results)
