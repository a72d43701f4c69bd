"""Operators that only cut, join or rearrange tensors."""

import torch

from . import Index, OneOf, S, T, Table

COMPLEX = T(4, 2).map(torch.view_as_complex)

SAMPLES: Table = {
    "block_diag": [
        S([T(2, 4), T(2), T()]),
        S([T(2, 2), Index(4, 1, 2)]),
        S([T(2, 2, 2), T(2)]).rejected(),
    ],
    "pad_sequence": [S([T(2, 4), T(5, 4)]), S([T(4), T(1), T(2)], True, -1.0, "left")],
    "squeeze.dim": [S(T(), -1), S(T(2, 1), 1), S(T(), 1).rejected()],
    "squeeze.dims": [S(T(), [-1]), S(T(1, 2, 1), [0, -1])],
    "expand": [
        S(T(1, 4), [2, 5, -1]),
        S(T(), [2]),
        S(T(4), [-1, 4]).rejected(),
    ],
    "expand_copy": [S(T(1, 4), [2, 5, -1]), S(T(4), [-1, 4]).rejected()],
    "copy": [S(T(2, 4), T(4)).no_grad(), S(T(4), Index(4)).no_grad(), S(T(4), T(2, 4)).rejected()],
    # Under PyTorch's own jvp, the tangent is lost.
    "to_dense": [each.unless(check="vmap(jvp)") for each in (S(T(2, 4)), S(T(4), torch.float64))],
    "zero": [S(T(2, 4)).no_grad()],
    "column_stack": [S([T(4), T(4, 2)])],
    "_chunk_cat": [S([T(2, 5), T(2, 4, 2)], 1, 2)],
    "diagflat": [S(T(2, 2), 1)],
    "moveaxis.int": [S(T(2, 4, 5), 0, -1)],
    "narrow.Tensor": [S(T(2, 5), 1, OneOf(1).shared(), 2)],
    "tensor_split.tensor_indices_or_sections": [
        S(T(2, 5), OneOf(2).shared(), 1),
        S(T(5, 2), OneOf([1, 3]).shared()).no_grad(),
    ],
    "unsafe_split_with_sizes": [S(T(2, 5), [1, 4], 1)],
    "native_channel_shuffle": [S(T(2, 4, 2), 2)],
    "_pad_enum": [S(T(2, 4), [1, 2], 0), S(T(2, 4), [1, 2], 3, 0.5)],
    "flatten_dense_tensors": [S([T(2, 4), T(5)])],
    "unflatten_dense_tensors": [S(T(9), [T(2, 2), T(5)])],
    "_shape_as_tensor detach_copy": [S(T(2, 4))],
    "_dim_arange": [S(T(2, 4), 1)],
    "chalf": [S(T(2, 4)).via(lambda op, x: torch.view_as_real(op(x))).no_grad()],
    "select_copy.int": [S(T(2, 4), 1, -1)],
    "slice_copy.Tensor": [S(T(2, 5), 1, 1, None, 2)],
    "split_copy.Tensor": [S(T(2, 5), 2, 1)],
    "view_as_real_copy _conj_copy": [S(COMPLEX)],
    "view_as_complex_copy": [
        S(T(4, 2)).via(lambda op, x: op(x.contiguous())).no_grad().only(dtype="float32")
    ],
    "view_copy.dtype": [
        S(T(4).to(torch.float32), torch.int32),
        S(T().to(torch.float32), torch.int16).rejected(),
    ],
    "unfold_backward": [
        S(T(2, 2, 3), [2, 5], -1, 3, 2),
        S(T(4, 2, 2), [5, 2], 0, 2, 1),
        S(T(1), [], 0, 1, 1),
    ],
    "cummaxmin_backward": [
        S(T(2, 4), T(2, 4), Index(4, 2, 4), 1).only(dtype=["float64", "bfloat16"])
    ],
}
