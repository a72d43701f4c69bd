"""Special functions, and the rounding of quantisation-aware training."""

import torch

from . import Index, Mask, OneOf, Pos, Prob, S, Spec, T, Table, Uniform

POLYNOMIALS = [
    *(f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"),
    "hermite_polynomial_h",
    "hermite_polynomial_he",
    "laguerre_polynomial_l",
    "legendre_polynomial_p",
]
ZERO_POINT = Index(3).to(torch.int32)


def _polynomials(overload: str) -> str:
    return " ".join(f"special_{name}{overload}" for name in POLYNOMIALS)


def Scale(*shape: int) -> Spec:
    return Uniform(0.1, 0.5, *shape).to(torch.float32).no_grad()


CHANNELS = [S(T(2, 4), Scale(4), Index(3, 4).to(torch.int32), 1, -4, 3)]

SAMPLES: Table = {
    "special_airy_ai special_log_ndtr": [S(T(2, 4)), S(T())],
    "_conj_physical": [S(T(4, 2).map(torch.view_as_complex))],
    "_standard_gamma_grad": [S(Pos(2, 4), Pos(2, 4)).no_grad()],
    "_dirichlet_grad": [S(Prob(2, 4), Pos(2, 4), Uniform(3, 4, 2, 4)).no_grad()],
    _polynomials(""): [S(Prob(2, 4), Index(5, 4))],
    _polynomials(".x_scalar"): [S(0.3, Index(5, 4))],
    _polynomials(".n_scalar"): [S(Prob(2, 4), 3)],
    "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask": [
        S(T(2, 4), 0.25, 1, -4, 3)
    ],
    "fake_quantize_per_tensor_affine.tensor_qparams": [S(T(2, 4), Scale(), ZERO_POINT, -4, 3)],
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": [
        S(T(2, 4), Scale(1), ZERO_POINT, OneOf([1], [0], [1]), -4, 3)
    ],
    "fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask": CHANNELS,
    "fake_quantize_per_tensor_affine_cachemask_backward "
    "fake_quantize_per_channel_affine_cachemask_backward": [S(T(2, 4), Mask(2, 4))],
}
