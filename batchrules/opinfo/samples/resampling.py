"""Upsampling, unpooling, fractional pooling and sampling grids."""

from typing import Any

import torch

from . import Distinct, OneOf, Prob, S, T, Table


def _dense(op: Any, *args: Any) -> Any:
    """PyTorch's derivative cannot take strided indices."""
    is_index = lambda a: getattr(a, "dtype", None) == torch.int64
    return op(*(a.clone(memory_format=torch.contiguous_format) if is_index(a) else a for a in args))


SAMPLES: Table = {
    "_upsample_nearest_exact1d": [S(T(2, 2, 4), [6]), S(T(2, 4), [6]).rejected()],
    "_upsample_nearest_exact2d": [S(T(2, 2, 4, 2), [6, 5]), S(T(1, 2, 2, 2), [3, 3], 1.7, 1.7)],
    "_upsample_nearest_exact3d": [S(T(2, 1, 2, 4, 2), [3, 2, 4])],
    "_upsample_nearest_exact1d.vec": [S(T(2, 2, 4), None, [1.5])],
    "_upsample_nearest_exact2d.vec": [S(T(2, 2, 4, 2), [6, 5], None)],
    "_upsample_nearest_exact3d.vec": [S(T(2, 1, 2, 4, 2), None, [1.5, 0.5, 2.0])],
    "_upsample_nearest_exact1d_backward": [S(T(2, 2, 6), [6], [2, 2, 4])],
    "_upsample_nearest_exact2d_backward": [
        S(T(2, 2, 4, 5), [4, 5], [2, 2, 3, 2]),
        S(T(2, 2, 4, 5), [4, 5], [1, 2, 3, 2]).rejected(),
    ],
    "_upsample_nearest_exact3d_backward": [S(T(2, 1, 2, 4, 2), [2, 4, 2], [2, 1, 3, 2, 1])],
    "_upsample_lanczos2d_aa": [S(T(2, 2, 4, 5), [6, 2], False)],
    "_upsample_lanczos2d_aa.vec": [S(T(2, 2, 4, 5), [6, 2], False, None)],
    "_upsample_lanczos2d_aa_backward": [S(T(2, 2, 6, 2), [6, 2], [2, 2, 4, 5], False)],
    "max_unpool2d": [
        S(T(2, 1, 2), Distinct(8, 2, 1, 2, spatial=2), [2, 4]).no_grad(),
        S(T(2, 2, 2, 2), Distinct(20, 2, 2, 2, 2, spatial=2), [4, 5]).via(_dense),
        S(T(2, 1, 2), Distinct(8, 2, 1, 2, spatial=2), [2, 4]).via(_dense),
        S(T(1, 1, 1), OneOf([[[4]]]), [2, 2]).rejected(),
    ],
    "max_unpool3d": [
        S(
            T(2, 2, 1, 2, 1), Distinct(16, 2, 2, 1, 2, 1, spatial=3), [2, 4, 2], [2] * 3, [0] * 3
        ).via(_dense),
        S(T(2, 1, 2, 1), Distinct(16, 2, 1, 2, 1, spatial=3), [2, 4, 2], [2] * 3, [0] * 3).via(
            _dense
        ),
    ],
    "fractional_max_pool2d": [
        S(T(2, 2, 5, 6), [2, 2], [3, 3], Prob(2, 2, 2).no_grad()),
        S(T(2, 5, 6), [2, 2], [3, 3], Prob(2, 2, 2).no_grad()),
    ],
    "fractional_max_pool3d": [
        S(T(2, 1, 4, 4, 6), [2, 2, 2], [2, 2, 3], Prob(2, 1, 3).no_grad()),
        S(T(2, 4, 4, 6), [2, 2, 2], [2, 2, 3], Prob(1, 2, 3).no_grad()),
    ],
    "fractional_max_pool2d_backward": [
        S(T(2, 2, 2), T(2, 4, 4), [2, 2], [2, 2], Distinct(16, 2, 2, 2, spatial=2)).no_grad(),
        S(T(2, 2, 2), T(2, 4, 4), [2, 2], [2, 2], Distinct(16, 2, 2, 2, spatial=2)).via(_dense),
    ],
    "fractional_max_pool3d_backward": [
        S(T(2, 2, 2, 2), T(2, 4, 4, 4), [2] * 3, [2] * 3, Distinct(64, 2, 2, 2, 2, spatial=3)).via(
            _dense
        )
    ],
    "affine_grid_generator": [
        S(T(2, 2, 3), [2, 1, 4, 5], False),
        S(T(1, 3, 4), [1, 2, 2, 4, 2], True),
    ],
    "affine_grid_generator_backward": [
        S(T(2, 4, 5, 2), [2, 1, 4, 5], False),
        S(T(1, 2, 4, 2, 3), [1, 2, 2, 4, 2], True),
    ],
}
