"""Pointwise operators of several tensors: broadcasting, and promotion without dimensions."""

import torch

from . import Index, Mask, Pos, S, T, Table

F16, F32, F64 = torch.float16, torch.float32, torch.float64
HALVES = T(2, 3).map(lambda x: x.mul(2).round().div(2))  # so that some elements are equal

BINARY = [S(Pos(2, 1), Pos(3)), S(Pos(3).to(F32), Pos().to(F64)), S(Pos().to(F32), Pos().to(F64))]
IN_PLACE = [S(Pos(2, 3), Pos(3)), S(Pos(3).to(F32), Pos().to(F64)), S(Pos(3), Pos(1, 3)).rejected()]
SMALL = Index(5, 3, low=1).to(torch.int16)
INTEGER = [S(Index(9, 2, 3, low=1), Index(4, 3, low=1)), S(SMALL, Index(4, low=1))]
# In half, the second factor alone is infinite.
PRECISE = S(Pos(3).map(lambda x: x / 8).to(F16), Pos().map(lambda x: x + 1e5).to(F32)).no_grad()
# In uint8, the divisor would wrap.
UNWRAPPED = S(Index(200, 3).to(torch.uint8), Index(400, low=300))

SAMPLES: Table = {
    "add.Tensor sub.Tensor rsub.Tensor": [*BINARY, S(T(), T(2, 3), alpha=2)],
    "add.Tensor mul.Tensor": [S(T(), 2.5), S(Index(5), T(3)), S(T(2), T(3)).rejected()],
    "mul.Tensor div.Tensor floor_divide pow.Tensor_Tensor": BINARY,
    "mul.Tensor mul_.Tensor div.Tensor div_.Tensor": [PRECISE],
    "div.Tensor atan2": [UNWRAPPED],
    "remainder.Tensor fmod.Tensor maximum minimum fmax fmin atan2 hypot copysign.Tensor": BINARY,
    "xlogy.Tensor special_xlog1py logaddexp logaddexp2 igamma igammac nextafter": BINARY,
    "special_zeta": [S(Pos(3).map(lambda x: x + 1), Pos().to(F64))],
    "heaviside complex polar": [
        S(Pos(2, 1), T(3)).only(dtype=["float64", "float32"]),
        S(Pos(3).to(F32), T().to(F64)).rejected(),
    ],
    "add_.Tensor sub_.Tensor mul_.Tensor div_.Tensor atan2_ copysign_.Tensor copy_": IN_PLACE,
    "add_.Tensor": [S(T().to(F32), T().to(F64)), S(Index(5, 3), T()).rejected()],
    "div.Tensor_mode div_.Tensor_mode": [
        S(T(2, 3), Pos(3), rounding_mode="floor"),
        S(T(3).to(F32), Pos().to(F64), rounding_mode=None),
    ],
    "addcmul addcdiv": [
        S(T(2, 1), T(3), Pos(), value=0.5),
        S(T().to(F64), T(3).to(F32), Pos().to(F64)),
    ],
    "lerp.Scalar": [S(T(2, 1), T(3), 0.25), S(T(), T(), 0.25)],
    "lerp.Tensor": [
        S(T(2, 1), T(3), T()),
        S(T(3).to(F32), T(3).to(F32), T().to(F64)),
        S(T(3).to(F32), T().to(F64), T(3).to(F32)).rejected(),
    ],
    "lerp_.Tensor": [S(T().to(F16), T().to(F16), T().to(F32)).no_grad()],
    "clamp clamp_": [S(T(2, 3), -0.5, 0.5), S(T(), None, 0.5), S(T(2)).rejected()],
    "clamp_min clamp_min_ clamp_max clamp_max_": [S(T(2, 3), 0.25), S(T(), 0.25)],
    "clamp.Tensor clamp_.Tensor": [
        S(T(2, 3), T(3), T()),
        S(T(3).to(F32), None, T().to(F64).no_grad()),
        S(T(3).to(F32), T().to(F64), T(3).to(F32)),
    ],
    "clamp_min.Tensor clamp_max.Tensor": BINARY,
    "clamp_min_.Tensor clamp_max_.Tensor": IN_PLACE,
    "where.self": [
        S(Mask(2, 1), T(3), T()),
        S(Mask(), T(3).to(F32), T().to(F64)),
        S(Mask(3), T().to(F32), T().to(F64)),
        S(T(), T(3), T(3)).rejected(),
    ],
    "masked_fill.Scalar masked_fill_.Scalar": [S(T(2, 3), Mask(3), 0.5), S(T(), Mask(), 0.5)],
    "masked_fill.Scalar": [S(T(3), Mask(2, 1), 0.5)],
    "masked_fill.Tensor masked_fill_.Tensor": [
        S(T(2, 3), Mask(3), T()),
        S(T().to(F32), Mask(), T().to(F64)).no_grad(),
        S(T(3), Mask(3), T(3)).rejected(),
    ],
    "masked_fill_.Tensor": [S(T(3), Mask(1, 3), T()).rejected()],
    "fill_.Tensor": [
        S(T(2, 3), T()),
        S(T(3)).via(lambda op, x: op(x, x[1])),
        S(T().to(F32), T().to(F64)).no_grad(),
        S(T(3), T(3)).rejected(),
    ],
    "eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor": [
        S(HALVES, HALVES.map(lambda x: x[0])),
        # Equal once the second is rounded to float32, as in the loop.
        S(Pos(3).map(lambda x: x * 0 + 0.1).to(F32), Pos().map(lambda x: x * 0 + 0.1).to(F64)),
    ],
    "logical_and logical_or logical_xor logical_and_ logical_or_ logical_xor_": [
        S(Mask(2, 3), Mask(3)),
        S(Mask(3), T()),
    ],
    "bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor": INTEGER,
    "bitwise_and_.Tensor bitwise_or_.Tensor bitwise_xor_.Tensor gcd gcd_ lcm lcm_": INTEGER,
    "bitwise_left_shift.Tensor bitwise_right_shift.Tensor": INTEGER,
    "bitwise_left_shift_.Tensor bitwise_right_shift_.Tensor": INTEGER,
    "__lshift__.Tensor __rshift__.Tensor __ilshift__.Tensor __irshift__.Tensor": INTEGER,
    "_foreach_add.List _foreach_add_.List": [
        S([T(2, 3), T()], [T(3), T()], alpha=2),
        S([T(3)], [T(3), T(3)]).rejected(),
    ],
    "_foreach_add.Scalar _foreach_add_.Scalar": [S([T(2, 3), T()], 0.5)],
    "_foreach_add.Tensor _foreach_add_.Tensor": [
        S([T(2, 3), T()], T(), alpha=2),
        S([T(3)], T(3)).rejected(),
    ],
}
