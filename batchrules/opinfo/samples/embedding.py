"""Embeddings and embedding bags."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import Index, OneOf, S, Sample, Spec, T, Table

aten = torch.ops.aten
SUM, MEAN, MAX = range(3)
TABLE, IDS = T(4, 2), Index(4, 5)
OFFSETS = OneOf([0, 2, 2], [0, 1, 4], [0, 0, 5])
ENDED = OneOf([0, 2, 5], [0, 0, 5], [0, 5, 5])  # with the last offset
BAD_IDS = OneOf([4, 0], [0, -1])
Operator = Callable[..., Any]


def _bag(*args: Any) -> Sample:
    return S(*args).outputs(0)


def _table_gradient(mode: int, padding: int = -1, scales: Spec | None = None) -> Sample:
    def call(op: Operator, grad: Tensor, ids: Tensor, offsets: Tensor, scales: Tensor) -> Tensor:
        ids, offsets = ids.contiguous(), offsets.contiguous()  # the eager kernels assume it
        table = torch.arange(8, device=grad.device).view(4, 2).to(grad.dtype)
        saved = aten._embedding_bag(table, ids, offsets, False, mode, False, scales, False, padding)
        if op is aten._embedding_bag_dense_backward.default:
            return op(grad, ids, *saved[1:], 4, False, mode, scales, padding)
        return op(grad, ids, offsets, *saved[1:], 4, False, mode, False, scales, padding)

    return S(T(3, 2), IDS, OFFSETS, scales).via(call).no_grad()


def _scales_gradient(op: Operator, grad: Tensor, table: Tensor, ids: Tensor, at: Tensor) -> Tensor:
    ids, at = ids.contiguous(), at.contiguous()
    return op(grad, table, ids, at, aten._embedding_bag(table, ids, at)[1], SUM, 1)


def _renorm_own_table(op: Operator, table: Tensor, ids: Tensor) -> Tensor:
    return op(table + ids.sum() * 0, ids, 0.75, 1.5)


SAMPLES: Table = {
    "embedding": [
        S(TABLE, Index(4, 2, 3)),
        S(TABLE, Index(4).to(torch.int32)),
        S(TABLE, IDS, 1),
        # PyTorch's second derivative leaves the frequencies out.
        S(TABLE, IDS, 1, True).only(
            check=["vmap(grad)", "vjp(vmap)", "backward(vmap)", "vmap(jvp)", "nested(grad)"]
        ),
        S(TABLE, Index(4, 0)),
        S(TABLE, BAD_IDS).rejected(),
        S(TABLE, T(2)).rejected(),
        S(T(4), IDS).rejected(),
    ],
    "embedding_dense_backward": [
        S(T(2, 3, 2), Index(4, 2, 3), 4, 1, False).reaches("TableGradient"),
        S(T(2), Index(4).to(torch.int32), 4, -1, False),
        S(T(5, 2), IDS, 4, -1, True).no_grad(),
        S(T(2, 2), BAD_IDS, 4, -1, False).no_grad().only(device="cpu"),
        S(T(4, 2), IDS, 4, -1, False).rejected(),
    ],
    "embedding_backward": [
        S(T(5, 2), IDS, 4, 1, False, False),
        S(T(5, 2), IDS, 4, 1, False, True)
        .against(lambda *args: aten.embedding_dense_backward(*args[:-1]))
        .only(check=["vmap", "ran", "nested", "vmap(grad)"]),
    ],
    "embedding_renorm_": [
        S(TABLE, Index(4, 3).shared(), 0.75, 2.0).no_grad(),
        S(TABLE, Index(4, 2, 2)).via(_renorm_own_table).no_grad(),
    ],
    "embedding_bag": [
        _bag(TABLE, IDS, OFFSETS, False, MEAN),
        _bag(TABLE, IDS.to(torch.int32), ENDED, False, SUM, False, T(5), True),
        _bag(TABLE, BAD_IDS, OneOf([0])).rejected(),
        _bag(TABLE, IDS, OneOf([1, 2])).rejected(),
        _bag(TABLE, IDS, OneOf([0, 6])).rejected(),
        _bag(TABLE, IDS, OFFSETS, False, SUM, False, T(4)).rejected(),
    ],
    "embedding_bag.padding_idx": [
        _bag(TABLE, IDS, OFFSETS, False, SUM, False, T(5), False, -1),
        _bag(TABLE, IDS, ENDED, False, MEAN, False, None, True, 1),
        _bag(TABLE, IDS, OFFSETS, False, MAX, False, None, False, 0),
    ],
    "_embedding_bag": [
        _bag(TABLE, IDS, OFFSETS),
        _bag(TABLE, IDS, ENDED, False, MAX, False, None, True),
        _bag(TABLE, Index(4, 0), OneOf([0, 0])),
    ],
    "_embedding_bag_forward_only": [_bag(TABLE, IDS, OFFSETS, False, MEAN).no_grad()],
    "_embedding_bag_backward": [_table_gradient(SUM, scales=T(5)), _table_gradient(MAX, 1)],
    "_embedding_bag_dense_backward": [_table_gradient(MEAN, 1)],
    "_embedding_bag_per_sample_weights_backward": [
        S(T(3, 2), TABLE, IDS, OFFSETS).via(_scales_gradient).no_grad()
    ],
}
