"""Runs `flex_attention` as plain operators, for the length of a call.

Its own operator passes no transform. Compiled code runs eagerly during a call, where that
operator holds all the scores too.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._compat.process_wide import ProcessWide, replaced

_local = threading.local()


def _attend(stock: Callable[..., Any], *args: Any) -> Any:
    if not getattr(_local, "on", False):
        return stock(*args)
    query, key, value, score_mod, block_mask, scale = args[:6]
    device, dtype = query.device.type, query.dtype
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    wide, group = torch.promote_types(dtype, torch.float32), query.size(1) // key.size(1)
    key, value = (each.to(dtype).repeat_interleave(group, 1) for each in (key, value))
    with torch.autocast(device, enabled=False):
        scores = query.to(dtype).to(wide) @ key.to(wide).mT * scale
        scores = _modified(scores, score_mod, block_mask[-1])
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


def _rerouted() -> AbstractContextManager[None]:
    module, name = sys.modules[_torch.FLEX_DISPATCH[0]], _torch.FLEX_DISPATCH[1]
    return replaced(module, name, partial(_attend, getattr(module, name)))


_REROUTED = ProcessWide(_rerouted)


@contextmanager
def as_plain_operators() -> Iterator[None]:
    before = getattr(_local, "on", False)
    try:
        _local.on = True
        with _REROUTED if _torch.FLEX_DISPATCH[0] in sys.modules else nullcontext():
            yield
    finally:
        _local.on = before
