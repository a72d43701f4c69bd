"""Keeps our CPU kernels in a traced step, since they are faster than what Inductor would write.

One operator stands for them all. Its text says which kernel to call, with which options, and how
the results are laid out. So the compiler's cache can never meet a kernel that has changed its
layout, and no kernel needs a second implementation for tensors without data.
"""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._loader import library
from batchrules._step.workarounds.scratch import tensors_in

_TENSOR = "<tensor>"
_aten = torch.ops.aten
# Inside Inductor's threads, an index out of range would end the process.
_INDEXING = {_aten.embedding.default, _aten.gather.default, _aten.index_select.default}
_INDEXING |= {_aten.nll_loss_forward.default, _aten.nll_loss2d_forward.default, _aten.index.Tensor}
_INDEXING |= {_aten.scatter.src, _aten.scatter.value, _aten.scatter_add.default, _aten.take.default}


class _Result(NamedTuple):
    shape: list[int]
    strides: list[int]
    dtype: str
    is_shared: bool  # Whether its memory is also another tensor's, so that it has to be copied.


# A result of the kernel is absent, or is the same as that at an earlier place, or is described.
_Layout = None | int | _Result


@functools.cache
def _parsed(text: str) -> tuple[Callable[[list[Tensor]], list[Tensor]], list[_Layout]]:
    name, arguments, options, listed = json.loads(text)
    operator: Any = functools.reduce(getattr, name.split("."), torch.ops)
    layouts = [_Result(*each) if isinstance(each, list) else each for each in listed]
    wanted = [(i, each) for i, each in enumerate(layouts) if isinstance(each, _Result)]

    def call(tensors: list[Tensor]) -> list[Tensor]:
        results = _listed(operator(*_filled(arguments, iter(tensors)), **options))
        return [_laid_out(results[i], layout) for i, layout in wanted]

    return call, layouts


def _filled(values: list[Any], tensors: Iterator[Tensor]) -> list[Any]:
    return [
        next(tensors) if each == _TENSOR else _filled(each, tensors) if type(each) is list else each
        for each in values
    ]


def _listed(results: Any) -> list[Any]:
    return [results] if isinstance(results, Tensor) else list(results)


def _laid_out(result: Tensor, layout: _Result) -> Tensor:
    """Inductor takes a result for memory of its own, which it may use again."""
    if list(result.stride()) == layout.strides and not layout.is_shared:
        return result
    return result.new_empty_strided(result.shape, layout.strides).copy_(result)


def _blanks(text: str, _: list[Tensor]) -> list[Tensor]:
    return [
        torch.empty_strided(
            each.shape, each.strides, dtype=getattr(torch, each.dtype), device="cpu"
        )
        for each in _parsed(text)[1]
        if isinstance(each, _Result)
    ]


library.define(
    "_kernel(str text, Tensor[] tensors) -> Tensor[]",
    lambda text, tensors: _parsed(text)[0](tensors),
)
torch.library.register_fake("batchrules::_kernel", _blanks)
torch.library.register_fake("batchrules::_weighted_product", lambda *_: None)


def _layouts(operator: Any, args: Any, kwargs: Any) -> list[_Layout]:
    """From a run on zeros."""
    with _torch.untraced():
        zeros = _torch.pytree.tree_map_only(Tensor, _zeros_like, args)
        results = _listed(operator(*zeros, **kwargs))
        memories = set(map(_torch.storage_id, tensors_in(zeros)))
        layouts: list[_Layout] = []
        for i, result in enumerate(results):
            same = [j for j in range(i) if _are_same(results[j], result)]
            if result is None or same:
                layouts.append(same[0] if same else None)
                continue
            is_part = result.untyped_storage().nbytes() != result.nbytes
            is_shared = is_part or _torch.storage_id(result) in memories
            memories.add(_torch.storage_id(result))
            strides = (torch.empty_like(result) if is_part else result).stride()
            dtype = str(result.dtype).removeprefix("torch.")
            layouts.append(_Result(list(result.shape), list(strides), dtype, is_shared))
        return layouts


def _are_same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and a.dtype == b.dtype and a.is_set_to(b)


def _zeros_like(tensor: Tensor) -> Tensor:
    extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    memory = torch.zeros(max(extent, 0), dtype=tensor.dtype, device="cpu")
    return memory.as_strided(tensor.shape, tensor.stride())


def _is_pooling_gradient(operator: Any) -> bool:
    """PyTorch's kernels for these are faster than Inductor's too."""
    name = operator.__name__
    return operator.namespace == "aten" and "_pool" in name and name.endswith("_backward.default")


def _is_kept(operator: Any, tensors: list[Tensor]) -> bool:
    if not tensors or not all(each.is_cpu for each in tensors):
        return False
    if operator in _INDEXING:  # What a mask selects has no fixed shape.
        has_mask = operator is _aten.index.Tensor and torch.bool in [t.dtype for t in tensors[1:]]
        return torch.get_num_threads() > 1 and not has_mask
    is_ours = operator.namespace == "batchrules" and not _torch.writes_to_first(operator)
    return is_ours or _is_pooling_gradient(operator)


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
        kwargs = kwargs or {}
        if not _is_kept(func, tensors_in(args)):
            return func(*args, **kwargs)
        if _is_pooling_gradient(func) and args[1].is_contiguous():  # It reads only that shape.
            args = args[0], args[1].new_zeros(()).expand(args[1].shape), *args[2:]
        tensors = tensors_in(args)
        call = [str(func), _torch.pytree.tree_map_only(Tensor, lambda _: _TENSOR, args), kwargs]
        key = repr((call, [(each.shape, each.stride(), each.dtype) for each in tensors]))
        if key not in self._texts:
            self._texts[key] = json.dumps([*call, _layouts(func, args, kwargs)])
        found = iter(torch.ops.batchrules._kernel.default(self._texts[key], tensors))
        results: list[Tensor | None] = []
        for each in _parsed(self._texts[key])[1]:
            results.append(results[each] if isinstance(each, int) else each and next(found))
        return _torch.as_results_of(func, results)
