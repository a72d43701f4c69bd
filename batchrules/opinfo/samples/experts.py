"""The grouped matrix product of mixture-of-experts layers."""

from typing import Any

import torch
from torch import Tensor

from . import OneOf, S, T, Table

ENDS = OneOf([2, 5, 8], [0, 8, 8], [4, 4, 8]).to(torch.int32)
SHORT = OneOf([2, 4, 5], [0, 6, 6], [4, 4, 8]).to(torch.int32)


def _aligned(op: Any, a: Tensor, b: Tensor, *ends: Tensor) -> Tensor:
    """The kernel refuses some strides, in its arguments and in the gradient that it is given."""
    result = op(a.contiguous(), b.contiguous(), *(each.contiguous() for each in ends))
    return result * torch.ones(result.shape, dtype=result.dtype, device=result.device)


def _used_rows(op: Any, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Rows past the last group have no specified value, and neither have their gradients."""
    return _aligned(op, torch.cat([a[:5], a[5:].detach()]), b, ends)[:5]


SAMPLES: Table = {
    "_grouped_mm": [
        sample.only(dtype=["float32", "bfloat16", "float16"])
        for sample in (
            S(T(8, 8), T(3, 8, 16), ENDS).via(_aligned),
            S(T(3, 16, 8), T(8, 8), ENDS).via(_aligned),
            S(T(8, 8), T(8, 16), ENDS).via(_aligned),
            S(T(2, 8, 8), T(2, 8, 8)).via(_aligned),
            S(T(8, 8), T(3, 8, 8), SHORT).via(_used_rows),
            S(T(8, 24), T(3, 24, 32).shared(), ENDS).via(_aligned),
            S(T(8, 8), T(2, 8, 8), ENDS).rejected(),
        )
    ],
}
