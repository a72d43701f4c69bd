"""Lists of index tensors, slices, and operators whose shape checks the batch could defeat."""

import torch

from . import Index, Mask, OneOf, S, Sample, T, Table

CUBE = T(3, 3, 3)  # equal sizes, so that dimensions in the wrong order go unnoticed by shape
DISTINCT = OneOf([0, 2], [-1, 1], [1, 0])
EYE = OneOf(torch.eye(3, dtype=torch.bool)).shared()
BAD = OneOf([0, 3], [-4, 0])


def _upsampling(rank: int, *options: bool) -> list[Sample]:
    grad, large, small = T(2, 1, *[3] * rank), [3] * rank, [2] * rank
    return [
        S(grad, large, [2, 1, *small], *options),
        S(grad, large, [1, 1, *small], *options).rejected(),
    ]


SAMPLES: Table = {
    "index.Tensor _unsafe_index.Tensor": [
        S(CUBE, [None, Index(3, 2, low=-3), Index(3, 2, 1)]),
        S(CUBE, [Index(3, 2), None, Index(3)]),
    ],
    "index.Tensor": [
        S(T(3, 2), [Index(3, 2).to(torch.int32)]),
        S(T(3, 3, 2, 3), [EYE, None, Index(3, 3)]),
        S(T(3), [Index(3, 0, 2)]).no_grad(),
        S(T(3), [BAD]).rejected(),
        S(T(3), [Index(3, 2), Index(3, 2)]).rejected(),
    ],
    "_index_put_impl_": [S(T(2, 3), [None, DISTINCT], T(2, 2))],
    "index_put index_put_ _unsafe_index_put": [
        S(T(2, 3), [None, DISTINCT], T(2, 2)),
        S(T(3, 2, 3), [Index(3, 2), None, Index(3, 2)], T(2, 2), True),
    ],
    "index_put index_put_": [
        S(T(3), [DISTINCT], T()),
        S(T(3, 3, 2), [EYE], T(3, 1)),
        S(T(2, 3, 2), [None, Mask(3)], T(2).no_grad()),
        S(T(2, 3), [Mask(2, 3)], T(), True).no_grad(),
        S(T(3), [BAD], T(2)).rejected(),
        S(T(3), [DISTINCT], T(3, 2)).rejected(),
    ],
    "index_select": [
        S(T(2, 3, 2), 1, Index(3, 4)),
        S(T(3, 2), -2, Index(3).to(torch.int32)),
        S(T(), 0, Index(1, 1)),
        S(T(3), 0, BAD).rejected(),
        S(T(3, 3), 0, Index(3, 1, 3)).rejected(),
    ],
    "slice_scatter": [
        S(T(2, 4), T(2, 2), -1, -2),
        S(T(4, 2), T(2, 2), 0, 1, 99, 2),
        S(T(3), T(3), 0, 1).rejected(),
    ],
    "select_scatter": [S(T(2, 3), T(2), -1, -1), S(T(2, 3), T(1), 0, 0).rejected()],
    "slice_backward": [S(T(2, 2), [2, 4], 1, 1, 4, 2), S(T(), [4], 0, 1, 4, 1).no_grad()],
    "select_backward": [S(T(2), [2, 3], 1, -1), S(T(), [3, 2], 1, 0).no_grad()],
    "diagonal_backward": [S(T(2), [2, 3], 1, 0, 1), S(T(), [3, 3], 0, 0, 1).no_grad()],
    "tril triu": [S(T(2, 3), 1), S(T(3)).rejected()],
    "constant_pad_nd": [S(T(2, 3), [1, -1, 0, 1], 0.5), S(T(3), [0, 0, 1, -1]).rejected()],
    "roll": [S(T(2, 3), [1], [-1]), S(T(2, 3), [2]), S(T(), [1])],
    "flip": [S(T(2, 3), [0]), S(T(), [0]), S(T(), [1]).rejected()],
    "upsample_nearest1d_backward": _upsampling(1),
    "upsample_nearest2d_backward": _upsampling(2),
    "upsample_nearest3d_backward": _upsampling(3),
    "upsample_linear1d_backward": _upsampling(1, False),
    "upsample_bilinear2d_backward upsample_bicubic2d_backward": _upsampling(2, False),
    "_upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward": _upsampling(2, False),
    "upsample_trilinear3d_backward": _upsampling(3, True),
}
