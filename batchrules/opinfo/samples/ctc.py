"""Connectionist temporal classification."""

from typing import Any

import torch
from torch import Tensor

from . import Index, OneOf, S, T, Table

aten = torch.ops.aten
LOG_PROBS = T(6, 2, 4).map(lambda x: x.log_softmax(-1))
PADDED, JOINED = Index(4, 2, 3, low=1), Index(4, 4, low=1)
STEPS = OneOf([6, 5], [5, 6], [6, 6])
RAGGED, FOUR_IN_ALL = OneOf([3, 1], [0, 2], [2, 2]), OneOf([3, 1], [2, 2], [1, 3])

AS_LISTS = [S(LOG_PROBS, PADDED, [6, 5], [3, 1]), S(LOG_PROBS, JOINED, [6, 5], [3, 1])]
AS_TENSORS = [S(LOG_PROBS, PADDED, STEPS, RAGGED), S(LOG_PROBS, JOINED, STEPS, FOUR_IN_ALL)]


def _normalised(op: Any, scores: Tensor, *args: Any) -> Any:
    """The derivative is right only for scores that went through log_softmax."""
    return op(scores.log_softmax(-1), *args)


def _backward(op: Any, log_probs: Tensor, *labels: Any) -> Any:
    forward = aten._ctc_loss.Tensor if isinstance(labels[1], Tensor) else aten._ctc_loss.default
    loss, log_alpha = forward(log_probs, *labels)
    return op(loss.cos(), log_probs, *labels, loss, log_alpha, 0)


def _answer(op: Any, *args: Any) -> Tensor:
    return torch.tensor(op(*args, 0))


SAMPLES: Table = {
    "_ctc_loss": [sample.via(_normalised).outputs(0) for sample in AS_LISTS],
    "_ctc_loss.Tensor": [
        *(sample.via(_normalised).outputs(0) for sample in AS_TENSORS),
        S(LOG_PROBS, JOINED, STEPS, OneOf([3, 2], [2, 1], [3, 3])).rejected(),
        S(LOG_PROBS, PADDED, STEPS, OneOf([4, 1])).rejected(),
    ],
    "ctc_loss.IntList": [sample.via(_normalised) for sample in AS_LISTS],
    "ctc_loss.Tensor": [
        *(sample.via(_normalised) for sample in AS_TENSORS),
        S(T(6, 4), Index(4, 1, 3, low=1), OneOf(6, 5), OneOf(1, 3, 2)).via(_normalised),
        S(T(2, 2, 4), PADDED, OneOf([2, 1]), RAGGED, 0, 0, True).via(_normalised),
    ],
    "_ctc_loss_backward": [sample.via(_backward).no_grad() for sample in AS_LISTS],
    "_ctc_loss_backward.Tensor": [sample.via(_backward).no_grad() for sample in AS_TENSORS],
    "_use_cudnn_ctc_loss _use_miopen_ctc_loss": [
        AS_LISTS[0].via(_answer).against(lambda *_: False)
    ],
    "_use_cudnn_ctc_loss.Tensor _use_miopen_ctc_loss.Tensor": [
        AS_TENSORS[0].via(_answer).against(lambda *_: False)
    ],
}
