"""Reductions of a whole sample, and ranges between two values."""

import torch

from . import Index, OneOf, S, T, Table

TIES = OneOf([1.0, 2.0, 2.0, 1.0, 1.0], [3.0, 0.5, 0.5, 0.5, 3.0], [-1.0, 0.0, 0.0, 0.0, 1.0])
END = T().no_grad()

SAMPLES: Table = {
    "max min median nanmedian": [
        S(T(2, 4)),
        S(T()),
        S(TIES),
        S(T(4).map(lambda x: x - torch.inf)),
    ],
    "argmax argmin aminmax": [
        S(T(2, 4), keepdim=True),
        S(T(), keepdim=True),
        S(T(2, 4), dim=-1, keepdim=True),
        S(T(2, 4)),
    ],
    "quantile nanquantile": [S(T(1), OneOf(1.5)).rejected()],
    "linspace.Tensor_Tensor logspace.Tensor_Tensor": [
        S(END, END, 4),
        S(END, END, 1),
        S(END, END, 0),
        S(T(2), END, 2).rejected(),
    ],
    "linspace.Tensor_Tensor": [S(Index(9), Index(9, low=-9), 5, dtype=torch.int64)],
    "linspace.Tensor_Scalar logspace.Tensor_Scalar": [S(END, 1.0, 4)],
    "linspace.Scalar_Tensor logspace.Scalar_Tensor": [S(0, END, 4, dtype=torch.float64)],
}
