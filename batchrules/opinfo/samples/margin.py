"""Margin losses and the Kullback-Leibler divergence."""

from typing import Any

import torch
from torch import Tensor

from . import Index, OneOf, Pos, Prob, S, Spec, T, Table

NONE, MEAN, SUM = range(3)
LABELS = OneOf([[0, 2, -1, 1], [3, -1, 0, 0]], [[1, -1, -1, -1], [0, 1, 2, 3]], [[-1] * 4] * 2)
ONE_ROW = OneOf([0, 2, -1, 1], [3, -1, 0, 0], [1, 2, 3, -1])
WEIGHT = Pos(4).no_grad()
# PyTorch's meta kernels disagree with its real ones on one row, and on mixed dtypes.
NO_DATA = ["meta", "meta(grad)", "fake cuda"]


def Sign(*shape: int) -> Spec:
    return T(*shape).map(torch.sign).no_grad()


def _multilabel(op: Any, grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Any:
    _, is_target = torch.ops.aten.multilabel_margin_loss_forward(x, target, reduction)
    return op(grad, x, target, reduction, is_target)


SAMPLES: Table = {
    "multi_margin_loss": [
        S(T(2, 4), Index(4, 2), 1, 1, None, MEAN),
        S(T(2, 4), Index(4, 2), 2, 0.5, WEIGHT, NONE),
        S(T(4), Index(4), 1, 1, WEIGHT, NONE).unless(check=NO_DATA),
        S(T(4), Index(4, 1), 1, 1, None, NONE),
        S(T(), Index(1), 1, 1, None, SUM),
        S(T(2, 4), OneOf([0, 4])).rejected(),
        S(T(2, 4), Index(4, 1)).rejected(),
    ],
    "multi_margin_loss_backward": [
        S(T(), T(2, 4), Index(4, 2), 1, 1, None, MEAN),
        S(T(2), T(2, 4), Index(4, 2), 2, 0.5, WEIGHT, NONE),
        S(T(), T(4), Index(4), 1, 1, WEIGHT, SUM),
    ],
    "multilabel_margin_loss multilabel_margin_loss_forward": [
        S(T(2, 4), LABELS, MEAN),
        S(T(2, 4), LABELS, NONE),
        S(T(4), ONE_ROW, NONE).unless(check=NO_DATA),
        S(T(), Index(1), SUM),
        S(T(2), OneOf([2, 0]), SUM).rejected(),
    ],
    "multilabel_margin_loss_backward": [
        S(T(), T(2, 4), LABELS, MEAN).via(_multilabel),
        S(T(2), T(2, 4), LABELS, NONE).via(_multilabel),
        S(T(), T(4), ONE_ROW, NONE).via(_multilabel),
    ],
    "soft_margin_loss": [
        S(T(2, 4), Sign(2, 4), MEAN).unless(check=NO_DATA, dtype="mixed"),
        S(T(2, 4), Sign(4), NONE).unless(check=NO_DATA, dtype="mixed"),
        S(T(), Sign(), SUM).unless(check=NO_DATA, dtype="mixed"),
    ],
    "soft_margin_loss_backward": [
        S(T(), T(2, 4), Sign(2, 4), MEAN).unless(check=NO_DATA, dtype="mixed"),
        S(T(2, 4), T(2, 4), Sign(4), NONE).unless(check=NO_DATA, dtype="mixed"),
    ],
    "margin_ranking_loss": [S(T(4), T(4), Sign(4), 0.5, MEAN), S(T(), T(), Sign(), 0.0, NONE)],
    "triplet_margin_loss": [S(T(2, 4), T(2, 4), T(2, 4)), S(T(4), T(4), T(4), swap=True)],
    "kl_div": [S(T(2, 4), Prob(2, 4), SUM), S(T(2, 4), T(4), NONE, log_target=True)],
}
