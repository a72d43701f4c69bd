"""Histograms, membership, quantiles, hashes and assertions."""

from typing import Any

import torch
from torch import Tensor

from . import Index, Mask, OneOf, Pos, Prob, S, T, Table

NAN, INF = float("nan"), float("inf")
EDGES = T(4).map(lambda x: x.sort().values)
RANGES = [-1.0, 1.0, -2.0, 0.5]
GRIDS = [S(T(6, 2), [2, 3]), S(T(2, 4, 2), [2, 3], range=RANGES, weight=Pos(2, 4))]


def _passes(op: Any, condition: Tensor, *message: str) -> Tensor:
    op(condition, *message)
    return condition


SAMPLES: Table = {
    "histc": [
        S(T(2, 5), 4),
        S(T(8), 5, -1, 1),
        S(Index(7, 12).map(torch.Tensor.double), 7, 0, 6),
        S(T(), 3),
        S(T(4), 3, 1, -1).rejected(),
    ],
    "bincount": [
        S(Index(4, 6), None, 4),
        S(OneOf([0, 2, 2], [2, 1, 0]), T(3)).only(sizes=[(1,), (2,), (3,), (2, 3)]),
        S(OneOf([0, -1])).rejected(),
    ],
    "histogram.bin_ct": [
        S(T(2, 5), 4, density=True),
        S(T(8), 3, range=[-1.0, 1.0], weight=Pos(8)),
        S(T(), 3),
    ],
    "histogram.bins_tensor": [S(T(2, 5), EDGES, weight=Pos(2, 5))],
    "histogramdd _histogramdd_bin_edges _histogramdd_from_bin_cts": GRIDS,
    "histogramdd.int_bins": [S(T(6, 2), 2, density=True)],
    "histogramdd.TensorList_bins _histogramdd_from_bin_tensors": [S(T(6, 2), [EDGES, EDGES])],
    "isin.Tensor_Tensor": [
        S(Index(6, 2, 4), Index(6, 2, 2)),
        S(Index(3), Index(3, 2).to(torch.int32), invert=True),
        S(OneOf([1.0, NAN, INF], [2.0, 1.0, -INF]), OneOf([NAN, 1.0, NAN], [INF, 2.0, NAN])),
        S(Index(3, 4), Index(3, 0)),
    ],
    "isin.Tensor_Scalar": [S(Index(3, 2, 4), 1), S(Index(3, 4), 1, invert=True)],
    "isin.Scalar_Tensor": [S(1, Index(5, 2, 2)), S(1, Index(5, 4), invert=True)],
    "all.dims any.dims": [S(Mask(2, 4), []), S(Mask(2, 4), [0], True), S(Mask(2, 2))],
    "searchsorted.Tensor": [S(EDGES, T(2, 5)), S(T(), T(4)).rejected()],
    "_assert_async": [S(Pos(1)).via(_passes), S(OneOf(False)).via(_passes).rejected()],
    "_assert_async.msg": [S(Pos(), "positive").via(_passes), S(Pos(2), "").via(_passes).rejected()],
    "isclose": [S(T(2, 4), T(4), 0.5, 0.5), S(T(4), T(), 0.5, 0.5, True)],
    "hash_tensor": [S(Index(99, 2, 4)), S(Index(99, 2, 4), [-1], keepdim=True), S(Index(99))],
    "quantile.scalar nanquantile.scalar": [
        S(T(2, 5), 0.3),
        S(T(2, 5), 0.6, 1, True, interpolation="nearest"),
    ],
    # Ordinary autograd refuses a q that is NaN, as we do. Under a transform the loop does not look.
    "quantile nanquantile": [
        sample.unless(check="nan(grad)") for sample in (S(T(2, 5), Prob(2), 1), S(T(5), Prob()))
    ],
}
