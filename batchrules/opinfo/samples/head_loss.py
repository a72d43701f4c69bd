"""The chunked `linear_cross_entropy`. Its operators are defined when it is first called."""

import importlib
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import Index, OneOf, Pos, Prob, S, Sample, T, Table

with suppress(ImportError):  # Older releases lack it.
    importlib.import_module("torch.nn.modules.linear_cross_entropy")

_NAME = "torch_nn::_linear_cross_entropy_batch_chunked"


def _chunked(x: Tensor, head: Tensor, target: Tensor, **options: Any) -> Tensor:
    chunks = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    return F.linear_cross_entropy(x, head, target, options=chunks, **options)


def _whole(x: Tensor, head: Tensor, target: Tensor, **options: Any) -> Tensor:
    """With every derivative. The chunked form has the first alone, and under no transform."""
    wide = torch.promote_types(x.dtype, torch.float32)
    widened = lambda t: t.to(wide) if isinstance(t, Tensor) and t.is_floating_point() else t
    options = {name: widened(value) for name, value in options.items()}
    return F.linear_cross_entropy(*map(widened, (x, head, target)), **options).to(x.dtype)


def _call(op: Any, *args: Any, **options: Any) -> Tensor:
    return (_whole if op is _whole else _chunked)(*args, **options)


def _samples(reduction: str) -> list[Sample]:
    x, head, classes = T(5, 2), T(9, 2), Pos(9).no_grad()
    some_ignored = OneOf([0, 3, -100, 8, 3], [-100, -100, 2, 2, 1], [4, 5, 6, 7, 8])
    samples = [
        S(x, head, Index(9, 5), reduction=reduction),
        S(x, head, some_ignored, linear_bias=T(9), weight=classes, reduction=reduction),
        S(T(4), T(3, 4), Index(3), linear_bias=T(3), reduction=reduction),
        S(x, head, OneOf([0, 1, 2, 1, 0], [2, 1, 1, 1, 8]), ignore_index=1, reduction=reduction),
        S(x, head, Prob(5, 9).no_grad(), weight=classes, reduction=reduction),
        S(x, head, OneOf([0, 1, 2, 3, 9]), reduction=reduction).rejected(),
        S(x, head, Index(9, 4), reduction=reduction).rejected(),
    ]
    dtypes = ["float64", "float32", "bfloat16", "float16"]
    # Outside every transform the operator is PyTorch's, whose backward pass cannot be batched.
    return [
        sample.via(_call).against(_whole).only(dtype=dtypes).unless(check="vmap(backward)")
        for sample in samples
    ]


SAMPLES: Table = {
    _NAME: _samples("mean") + _samples("sum")[:2],
    f"{_NAME}_no_reduction": _samples("none"),
}
