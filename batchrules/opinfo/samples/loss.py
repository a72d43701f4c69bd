"""Losses over classes, and losses that compare element with element."""

import torch

from . import Index, OneOf, Pos, Prob, S, Sample, Spec, T, Table

NONE, MEAN, SUM = range(3)
F32, F64 = torch.float32, torch.float64
WITH_DATA = ["vmap", "nested"]  # where the meta kernel differs from the real ones
UNMIXED = ["float64", "float32", "bfloat16", "float16"]
WEIGHT = Pos(3).no_grad()
SOME_IGNORED = OneOf([0, 1, 2, 2], [2, 0, 1, 1], [1, 1, 1, 0])  # with ignore_index=1


def _backward(grad: Spec, x: Spec, target: Spec, weight: Spec | None, reduction: int) -> Sample:
    return S(grad, x, target, weight, reduction, 1, Pos().no_grad()).no_grad()


SAMPLES: Table = {
    "nll_loss_forward": [
        S(T(4, 3), SOME_IGNORED, WEIGHT, MEAN, 1).outputs(0),
        S(T(4, 3), SOME_IGNORED, WEIGHT, SUM, 1).no_grad(),
        S(T(2, 3), Index(3, 2).to(torch.uint8), None, MEAN, -100).outputs(0),
        S(T(2, 3), Index(3, 2), WEIGHT, NONE, 1).outputs(0),
        S(T(3), Index(3), WEIGHT, NONE, 1).outputs(0),
        S(T(3), Index(3, 1), None, SUM, -100).outputs(0),
        S(T(0, 3), Index(3, 0), None, SUM, -100).outputs(0),
        S(T(2, 3), OneOf([0, 3], [-1, 0]), None, SUM, -100).rejected(),
        S(T(2, 3), Index(3, 2).to(torch.int32), None, SUM, -100).rejected(),
        S(T(2, 3), Index(3, 1), None, SUM, -100).rejected(),
        S(T(2, 3), Index(2, 2), Pos(2), SUM, -100).rejected(),
    ],
    "nll_loss2d_forward": [
        S(T(2, 3, 2, 2), Index(3, 2, 2, 2), WEIGHT, MEAN, -100).outputs(0),
        S(T(2, 3, 1, 2), Index(3, 2, 1, 2), None, NONE, 1).outputs(0),
        S(T(2, 3, 2, 1), Index(3, 2, 2, 1), None, SUM, 1).no_grad(),
        S(T(3, 2, 2), Index(2, 2, 2), None, SUM, 1).rejected(),
    ],
    "nll_loss_backward": [
        _backward(T(), T(4, 3), SOME_IGNORED, WEIGHT, MEAN),
        _backward(T(2), T(2, 3), Index(3, 2), None, NONE),
        _backward(T(), T(3), Index(3), None, SUM),
        _backward(T(2), T(2, 3), Index(3, 2), None, SUM).rejected(),
    ],
    "nll_loss2d_backward": [
        _backward(T(), T(2, 3, 1, 2), Index(3, 2, 1, 2), WEIGHT, MEAN),
        _backward(T(2, 2, 1), T(2, 3, 2, 1), Index(3, 2, 2, 1), None, NONE),
    ],
    "cross_entropy_loss": [
        S(T(2, 3), Index(3, 2)),
        S(T(2, 3, 2), Index(3, 2, 2), WEIGHT, NONE),
        S(T(1, 3, 2, 1, 2), Index(3, 1, 2, 1, 2), None, SUM, 1),
        S(T(2, 3), Prob(2, 3), WEIGHT, MEAN, -100, 0.1),
        S(T(4, 3), SOME_IGNORED, WEIGHT, MEAN, 1, 0.1),
        S(T(4, 3), SOME_IGNORED.to(torch.uint8), None, MEAN, 1, 0.1),
        S(T(2, 3, 2), Index(3, 2, 2), WEIGHT, NONE, 1, 0.2),
        S(T(3), Index(3), None, SUM, -100, 0.2),
        S(T(2, 3), Index(3, 2), None, SUM, -100, 1.5).rejected(),
    ],
    "mse_loss huber_loss smooth_l1_loss": [
        S(T(2, 3), T(2, 3), MEAN),
        S(T(2, 3), T(3), NONE),
        S(T(2, 3), T(2, 1), SUM),
        S(T(), T(), MEAN).only(dtype=UNMIXED),
        S(T().to(F32), T().to(F64), SUM).only(check=WITH_DATA),
        S(T(3).to(F32), T().to(F64), MEAN).no_grad(),
        S(T(2, 3), T(3, 2), MEAN).rejected(),
    ],
    "mse_loss": [S(T(3, 1), T(3), MEAN).no_grad()],
    "mse_loss_backward": [
        S(T(), T(2, 3), T(3).no_grad(), MEAN),
        S(T(3), T(3), T(3), NONE).only(dtype=UNMIXED),
    ],
    "huber_loss_backward smooth_l1_loss_backward": [
        S(T(), T(2, 3), T(2, 3), MEAN, 0.5),
        S(T(3), T(3), T(), NONE, 0.5),
    ],
    "binary_cross_entropy": [
        S(Prob(2, 3), Prob(2, 3), Pos(3).no_grad(), MEAN),
        S(Prob(), Prob(), None, SUM),
        S(Prob(3, 1), Prob(3), None, NONE).only(check=WITH_DATA),
        S(Prob(3).to(F32), Prob(3).to(F32), Pos(3).to(F64), NONE).only(check=WITH_DATA),
        S(Prob(3), Prob(3), Pos(2, 3), MEAN).rejected(),
        S(Prob(3), Prob(2), None, MEAN).rejected(),
    ],
    "binary_cross_entropy_with_logits": [
        S(T(2, 3), Prob(2, 3), Pos(3).no_grad(), Pos(3).no_grad(), MEAN).only(dtype=UNMIXED),
        S(T(3).to(F64), Prob(3).to(F32), None, None, NONE).only(check=WITH_DATA),
        S(T(3), Prob(3), Pos(2, 3)).rejected(),
    ],
    "binary_cross_entropy_backward": [
        S(T(), Prob(2, 3), Prob(2, 3), Pos(3).no_grad(), MEAN),
        S(T(3), Prob(3), Prob(3), None, NONE),
    ],
}
