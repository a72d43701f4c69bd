"""Operators whose results depend on values in shape or as Python objects.

A bare vmap allows them on shared values only. tests/fallback has the values that differ.
"""

from typing import Any

import torch
from torch import Tensor

from ..._loader import library
from . import S, T, Table


def _scaled_by(*values: list[float]) -> Any:
    return lambda op, x: x * (2 + op(*map(torch.tensor, values)))


def _pack(op: Any, x: Tensor, lengths: tuple[int, ...], batch_first: bool) -> Any:
    return op(x, torch.tensor(lengths, dtype=torch.long, device="cpu"), batch_first)[0]


def _pack_backward(op: Any, grad: Tensor, size: Any, batch_sizes: Any, batch_first: bool) -> Any:
    return op(grad, size, torch.tensor(batch_sizes, device="cpu"), batch_first)


def _pad(op: Any, data: Tensor, batch_sizes: tuple[int, ...], *options: Any) -> Any:
    return op(data, torch.tensor(batch_sizes, device="cpu"), *options)[0]


def _through_nested(op: Any, x: Tensor, real: tuple[bool, ...]) -> Tensor:
    """What nn.TransformerEncoder does with a padded sample under per_sample_grad."""
    mask = torch.tensor([real], device="cpu")
    with library.mode(library.Mode.BRANCH_ON_VALUES):
        if not torch._nested_tensor_from_mask_left_aligned(x, mask):
            return x * 2
        return torch._nested_tensor_from_mask(x, mask, False).to_padded_tensor(0.0, x.shape)


SAMPLES: Table = {
    "_nested_tensor_from_mask _nested_tensor_from_mask_left_aligned to_padded_tensor": [
        S(T(1, 3, 2), (True, True, False)).via(_through_nested).no_grad(),
    ],
    "item _local_scalar_dense is_nonzero": [S(T(3)).via(_scaled_by([v])) for v in (0.0, 1.5)],
    "equal allclose": [S(T(3)).via(_scaled_by([1.0, 2.0], [1.0, v])) for v in (2.0, 3.0)],
    "_pack_padded_sequence": [
        S(T(4, 3, 2), (4, 2, 1), False).via(_pack),
        S(T(2, 5), (3, 3), True).via(_pack),
        S(T(4, 2, 2), (2, 3), False).via(_pack).rejected(),
        S(T(4, 2, 2), (2, 0), False).via(_pack).rejected(),
    ],
    "_pack_padded_sequence_backward": [
        S(T(6, 2), (4, 3, 2), (3, 2, 1), False).via(_pack_backward),
        S(T(3), (2, 2), (2, 1), True).via(_pack_backward),
    ],
    "_pad_packed_sequence": [
        S(T(6, 2), (3, 2, 1), False, 0.0, 3).via(_pad),
        S(T(3), (2, 1), True, -1.5, 4).via(_pad),
    ],
}
