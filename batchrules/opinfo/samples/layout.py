"""Memory formats and strides."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import S, Sample, T, Table

LAST, LAST_3D, PLAIN = torch.channels_last, torch.channels_last_3d, torch.contiguous_format


def _with_dim_order(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    result = op(x, *args, **kwargs)
    return result, torch.tensor(result.stride()).argsort()


def _formats(*args: Any) -> list[Sample]:
    return [
        S(T(2, 4, 2, 5), *args, memory_format=LAST).via(_with_dim_order),
        S(T(2, 2, 4, 2, 2), *args, memory_format=LAST_3D).via(_with_dim_order),
        S(T(2, 4), *args, memory_format=PLAIN).via(_with_dim_order),
        S(T(2, 4), *args),
        S(T(2, 4, 5), *args, memory_format=LAST).rejected(),
    ]


def _restride(op: Any, x: Tensor, *geometry: Any) -> Tensor:
    copy = x.clone(memory_format=PLAIN)
    op(copy, *geometry)
    return copy


def _pool(_: Any, x: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(x.to(memory_format=LAST), 1)


SAMPLES: Table = {
    "clone _to_copy zeros_like ones_like": _formats(),
    "full_like": _formats(2.5),
    "_to_copy": [S(T(1, 2, 4, 2), dtype=torch.float64, memory_format=LAST)],
    "empty_like": [sample.outputs(1) for sample in _formats()[:3]],
    # Under two of torch.func's derivatives, PyTorch detaches from the inner one alone.
    "detach_": [S(T(2, 4)).via(lambda op, x: op(x * 2) * x).unless(check="grad(grad)")],
    "_neg_view": [
        S(T(2, 4)).via(lambda op, x: op(x) * 2),
        S(T(4), T(4))
        .via(lambda _, a, b: torch.complex(a, b).conj().imag * 2)
        .only(dtype="float64"),
    ],
    "squeeze_": [S(T(1, 4, 1)).via(_restride), S(T()).via(_restride)],
    "squeeze_.dim unsqueeze_": [
        S(T(2, 1), -1).via(_restride),
        S(T(), -1).via(_restride),
        S(T(1), 2).via(_restride).rejected(),
    ],
    "squeeze_.dims": [S(T(1, 2, 1), [0, -1]).via(_restride)],
    "transpose_": [S(T(2, 4, 5), 0, -1).via(_restride), S(T(4), 0, 1).via(_restride).rejected()],
    "t_": [S(T(2, 4)).via(_restride), S(T(2, 4, 5)).via(_restride).rejected()],
    "resize_": [
        S(T(2, 4), [3, 2]).via(_restride).no_grad(),
        S(T(4), [2, 5]).via(lambda *args: _restride(*args)[0, :4]).no_grad(),
        S(T(4), [-1]).via(_restride).rejected(),
    ],
    "resize_as_": [S(T(2, 4), T(5)).via(_restride).no_grad()],
    "as_strided": [
        S(T(2, 4), [3, 2], [2, 1]).via(
            lambda op, x, *view: op(x.clone(memory_format=PLAIN), *view)
        ),
        S(T(2, 4)).via(lambda op, x: op(x, [4, 2], x.stride()[::-1])).no_grad(),
    ],
    "as_strided_": [
        S(T(2, 4), [4, 2], [1, 4]).via(_restride),
        S(T(6), [2, 2], [2, 1], 1).via(_restride),
        S(T(2, 2), [], []).via(_restride),
        S(T(2, 2), [5], [1]).via(_restride).rejected(),
        S(T(2, 4, 2, 5)).via(_pool),
    ],
}
