"""In-place forms of arithmetic, comparisons and matrix products."""

import torch

from . import Index, Pos, S, T, Table

COMPARISONS = [
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "not_equal",
]
WHOLE = Index(3, 2, 4).map(torch.Tensor.double)


def _each(names: list[str], overload: str) -> str:
    return " ".join(f"{name}_.{overload}" for name in names)


SAMPLES: Table = {
    "addmm_": [
        S(T(2, 4), T(2, 5), T(5, 4), beta=0.5, alpha=2),
        S(T(4), T(2, 5), T(5, 4)).rejected(),
    ],
    "addmv_": [S(T(2), T(2, 5), T(5))],
    "addr_": [S(T(2, 4), T(2), T(4), alpha=2)],
    "addbmm_": [S(T(2, 4), T(2, 2, 5), T(2, 5, 4))],
    "baddbmm_": [S(T(2, 2, 4), T(2, 2, 5), T(2, 5, 4), beta=2)],
    "tril_ triu_": [S(T(4, 5)), S(T(2, 4, 2), -1), S(T(4)).rejected()],
    "cumsum_ cumprod_": [S(T(2, 4), 0), S(T(), -1), S(T(4), 1).rejected()],
    "fill_diagonal_": [S(T(4, 5), 2.0), S(T(5, 2), 2.0, True), S(T(4), 2.0).rejected()],
    "addcmul_ addcdiv_": [
        S(T(2, 4), T(4), Pos(), value=0.5),
        S(T(4), T(2, 4), Pos(4)).rejected(),
    ],
    "lerp_.Scalar": [S(T(2, 4), T(4), 0.25)],
    "lerp_.Tensor clip_.Tensor": [S(T(2, 4), T(4), Pos())],
    "clip_": [S(T(2, 4), -0.5, 0.5)],
    "pow_.Tensor floor_divide_.Tensor fmod_.Tensor remainder_.Tensor xlogy_.Tensor heaviside_ "
    "hypot_ igamma_ igammac_ nextafter_ subtract_.Tensor float_power_.Tensor": [
        S(Pos(2, 4), Pos(4)),
        S(Pos(4), Pos()),
    ],
    "floor_divide_.Scalar fmod_.Scalar remainder_.Scalar xlogy_.Scalar_Other subtract_.Scalar "
    "subtract.Scalar divide_.Scalar float_power_.Scalar": [S(Pos(2, 4), 0.75)],
    "div_.Scalar_mode": [S(T(2, 4), 0.75, rounding_mode="floor")],
    "ldexp_": [S(T(2, 4), Index(4, 4))],
    "polygamma_": [S(Pos(2, 4), 1)],
    "square_ negative_ fix_": [S(T(2, 4))],
    "conj_physical_": [S(T(4, 2).map(torch.view_as_complex))],
    _each(COMPARISONS, "Scalar"): [S(WHOLE, 1)],
    _each(COMPARISONS, "Tensor"): [S(WHOLE, Index(3, 4))],
}
