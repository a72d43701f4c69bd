"""Weight norm, renorm and bilinear layers."""

from typing import Any

import torch
from torch import Tensor

from . import S, T, Table

SLICES = [(T(2, 4, 2), T(2, 1, 1), 0), (T(4, 5), T(1, 5), 1)]


def _forward(op: Any, v: Tensor, g: Tensor, dim: int) -> Any:
    weight, norms = op(v.contiguous(), g.contiguous(), dim)
    return weight, norms.detach()


def _backward(op: Any, grad: Tensor, v: Tensor, g: Tensor, dim: int) -> Any:
    v, g = v.contiguous(), g.contiguous()
    return op(grad.contiguous(), v, g, torch._weight_norm_interface(v, g, dim)[1].detach(), dim)


SAMPLES: Table = {
    "_weight_norm": [
        *(S(*each) for each in SLICES),
        S(T(2, 4, 2), T(1, 4, 1), 1),
        S(T(2, 4), T(), -1),
    ],
    "_weight_norm_interface": [
        # PyTorch's CPU and meta kernels disagree on the dtype of the norms of float16.
        *(S(*each).via(_forward).outputs(0) for each in SLICES),
        S(*SLICES[0]).via(_forward).only(dtype=["float64", "bfloat16"]),
    ],
    "_weight_norm_interface_backward _weight_norm_differentiable_backward": [
        S(v, v, g, dim).via(_backward).no_grad() for v, g, dim in SLICES
    ],
    "norm_except_dim": [S(T(2, 4, 5), 2, 1), S(T(2, 4), 1, 0), S(T(2, 4), 2, -1)],
    "renorm renorm_": [
        S(T(2, 4, 2), 2, 1, 1.5),
        S(T(4, 5), 1, -2, 4),
        S(T(4), 2, 0, 1).rejected(),
    ],
    "bilinear": [
        S(T(2, 4), T(2, 5), T(2, 4, 5), T(2)),
        S(T(4), T(2), T(5, 4, 2)),
        S(T(2, 4), T(2, 4), T(2, 4, 5)).rejected(),
    ],
    "_trilinear": [
        S(T(2, 4), T(5, 4, 2), T(2, 2), [1, 3], [0], [1, 2], [2, 3]),
        S(T(2, 4), T(2, 4), T(4), [], [], [0], [1], 0),
    ],
}
