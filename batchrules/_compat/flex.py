"""Runs `flex_attention` as plain operators, since its own operator passes no transform.

Uncompiled, that operator holds all the scores too.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchrules._compat import _torch


def attend(_: Any, op: Any, *args: Any) -> Any:
    query, key, value, score_mod, block_mask, scale = args[:6]
    # A graph that Dynamo has captured passes the functions what they had captured.
    for_scores, for_mask = args[7:9] or ((), ())
    modify = lambda *each: score_mod(*each, *for_scores)
    is_seen = lambda *place: block_mask[-1](*place, *for_mask)
    device, dtype = query.device.type, query.dtype
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    wide, group = torch.promote_types(dtype, torch.float32), query.size(1) // key.size(1)
    key, value = (each.to(dtype).repeat_interleave(group, 1) for each in (key, value))
    with torch.autocast(device, enabled=False):
        scores = query.to(dtype).to(wide) @ key.to(wide).mT * scale
        scores = _modified(scores, modify, is_seen)
        output = _torch.safe_softmax(scores, -1).to(dtype) @ value
    if query.stride(1) < query.stride(2):  # It is laid out as the query, and users view it.
        output = output.transpose(1, 2).contiguous().transpose(1, 2)
    # The statistics are to the base 2. A row that sees nothing sends no gradient through them.
    largest = scores.detach().amax(-1)
    blind = largest.isneginf()
    total = scores.masked_fill(blind[..., None], 0).logsumexp(-1).masked_fill(blind, -math.inf)
    return output, total / math.log(2), largest / math.log(2)


def _modified(
    scores: Tensor, score_mod: Callable[..., Any], mask_mod: Callable[..., Any]
) -> Tensor:
    """[N, H, T, S]. PyTorch's own formula would add up the samples' gradients of a held tensor."""

    def one(score: Tensor, *place: Tensor) -> Tensor:
        return torch.where(mask_mod(*place), score_mod(score, *place), -math.inf)

    for dim in reversed(range(4)):
        one = torch.vmap(one, (0, *(0 if i == dim else None for i in range(4))))
    return one(scores, *(torch.arange(size, device=scores.device) for size in scores.shape))
