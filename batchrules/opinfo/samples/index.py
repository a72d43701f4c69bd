"""Operators that read or write at indices or under a mask."""

import torch

from . import Distinct, Index, Mask, OneOf, S, Sample, T, Table


def _slices(*options: object, **keywords: object) -> list[Sample]:
    return [
        S(T(2, 5), -1, Distinct(5, 4), T(2, 4), *options, **keywords),
        S(T(4, 2), 0, Index(4), T(1, 2), *options, **keywords),
        S(T(), 0, Index(1, 1), T(), *options, **keywords),
        S(T(4, 2), 0, OneOf([4]), T(1, 2), *options, **keywords).rejected(),
        S(T(4, 2), 0, Index(4, 2), T(2, 1), *options, **keywords).rejected(),
    ]


def _fills(value: object) -> list[Sample]:
    return [
        S(T(2, 4), 1, Index(4, 2, low=-4), value),
        S(T(4, 2), -2, Index(4), value),
        S(T(), 0, Index(1, 1), value),
        S(T(4), 0, OneOf([4]), value).rejected(),
        S(T(4), 0, OneOf([-5]), value).rejected(),
    ]


NOT_EMPTY = [(1,), (3,), (2, 3)]  # for results whose size comes from the values
TWO_OF_FOUR = Distinct(4, 4).map(lambda order: order < 2)
WITH_ZEROS = OneOf([0.0, 2.0, -3.0, 0.5], [0.0, 0.0, 1.5, 2.0], [1.5, -1.0, 0.0, 2.0])
PRODUCTS = [
    S(T(2, 4), 1, Index(4, 2, 5), T(2, 5), "prod"),
    S(T(4), 0, Index(4, 5), T(5), "prod", include_self=False),
    S(T(2), 0, Index(2, 4), WITH_ZEROS, "prod"),
    S(T(2), 0, Index(2, 4), T(4), "amax"),
]

SAMPLES: Table = {
    "one_hot": [
        S(Index(4, 2, 5), 4),
        S(Index(4), 4),
        S(OneOf([0, 3], [3, 1])).only(sizes=NOT_EMPTY),
        S(OneOf([0, 4]), 4).rejected(),
        S(OneOf([-1, 0]), 4).rejected(),
        S(Index(4, 2).to(torch.int32), 4).rejected(),
        S(T(2, 4), Index(4, 2)).via(lambda op, x, classes: x * op(classes, 4)),
    ],
    "take": [
        S(T(2, 4), Index(8, 2, 2, low=-8)),
        S(T(), Index(1)),
        S(T(2, 2), OneOf([4])).rejected(),
        S(T(2, 2), OneOf([-5])).rejected(),
    ],
    "put put_": [
        S(T(2, 4), Distinct(8, 4), T(2, 2)),
        S(T(2, 2), Index(4, 5, low=-4), T(5), True),
        S(T(), Index(1), T()),
        S(T(2, 2), OneOf([4]), T(1)).rejected(),
    ],
    "masked_scatter masked_scatter_": [
        S(T(2, 4), Mask(2, 4), T(2, 5)),
        S(T(2, 4), Mask(4), T(8)),
        S(T(), Mask(), T()),
        S(T(4), OneOf([True, True, False, True]), T(2)).rejected(),
    ],
    "masked_scatter": [S(T(4), Mask(2, 4), T(8))],
    "masked_scatter_backward": [S(T(2, 4), Mask(2, 4), [2, 5]), S(T(2, 4), Mask(4), [8])],
    "index_put index_put_": [
        S(T(4, 2), [TWO_OF_FOUR], T(2, 2)),
        S(T(2, 4), [None, TWO_OF_FOUR], T(2), True),
        S(T(2, 4, 5), [Mask(2, 4)], T(5)),
        S(T(2, 4), [None, Mask(4)], T(2, 1)),
        S(T(4), [TWO_OF_FOUR], T(3)).rejected(),
    ],
    "nonzero_static": [
        S(Mask(2, 4), size=4),
        S(T(4).map(torch.relu), size=5, fill_value=7),
        S(Mask(), size=1),
    ],
    "scatter_.src scatter_add_": [
        S(T(2, 5), -1, Distinct(5, 2, 4), T(2, 4)),
        S(T(), 0, Index(1), T()),
        S(T(4), 0, OneOf([4]), T(1)).rejected(),
    ],
    "scatter_.value": [S(T(4, 2), 0, Index(4, 2, 2), 1.5), S(T(4), 1, Index(4, 2), 1).rejected()],
    "scatter_.reduce": [S(T(4), 0, Index(4, 5), T(5), reduce="add")],
    "scatter_.value_reduce": [S(T(4), 0, Index(4, 5), 2.0, reduce="multiply")],
    "scatter_reduce.two scatter_reduce_.two": PRODUCTS,
    "scatter_reduce_.two": [
        S(T(2, 4), 1, Index(4, 2, 5), T(2, 5), "mean", include_self=False),
        S(T(4), 0, OneOf([4]), T(1), "amax").rejected(),
    ],
    "index_copy index_copy_": _slices(),
    "index_add index_add_": [
        *_slices(),
        S(T(2, 2), 1, Index(2, 4).to(torch.int32), T(2, 4), alpha=0.5),
    ],
    "index_reduce index_reduce_": [
        *_slices("amax")[:4],
        S(T(2, 2), 1, Index(2, 4), T(2, 4), "prod"),
        S(T(4, 2), 0, Index(4, 4), T(4, 2), "mean", include_self=False),
    ],
    "index_fill.int_Scalar index_fill_.int_Scalar": _fills(1.5),
    "index_fill.int_Tensor index_fill_.int_Tensor": _fills(T()),
    "segment_reduce": [
        S(T(5, 2), "sum", lengths=OneOf([2, 3], [5, 0], [1, 4])),
        S(T(2, 4), "max", offsets=OneOf([[0, 1, 4], [0, 2, 4]], [[0, 3, 4]] * 2), axis=1),
        S(T(5), "mean", lengths=OneOf([2, 2])).rejected(),
    ],
    "_segment_reduce_backward": [
        S(T(2, 2), T(2, 2), T(5, 2), "mean", lengths=OneOf([2, 3], [1, 4]))
    ],
    "repeat_interleave.Tensor": [
        S(OneOf([1, 0, 3], [2, 2, 0], [0, 0, 4])).only(sizes=NOT_EMPTY),
        S(OneOf([1, 3], [2, 2]).to(torch.int32), output_size=4),
        S(OneOf([1, 2]), output_size=4).rejected(),
        S(OneOf([-1, 2])).rejected(),
    ],
}
