"""The weight of a chunked cross entropy. Its left factor would be as large as the logits."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, precision
from batchrules._reductions.deferred import Deferred


@dataclass(frozen=True)
class Head(Deferred):
    """errors^T (seeds * x), where the errors are computed anew for each tile of classes.

    Its tokens are x [B, T, H] and, each [B, T]: the seed of its loss, its target, the logsumexp of
    its logits, and the error at its target.
    """

    weight: Tensor  # [V, H]
    bias: Tensor | None  # [B or 1, V]

    least_rows = 48
    blank = 0, 0, 0, math.inf, 0

    @property
    def pays(self) -> bool:
        """Unless the errors are small beside the weight, or tiles of so few tokens are slow."""
        size, tokens, width = self.tokens[0].shape
        return tokens >= 16 and 4 * size * tokens > width

    def is_like(self, other: Deferred) -> bool:
        form = lambda head: (head.first, head.weight.shape, head.weight.dtype)
        if not isinstance(other, Head) or form(self) != form(other):
            return False
        if self.bias is None or other.bias is None:
            return self.bias is other.bias
        return torch.equal(self.bias, other.bias)

    def tensors(self) -> Iterator[Tensor]:
        yield from self.tokens
        for each in self.weight, self.bias:
            if each is not None:
                yield each.expand(2, *each.shape)  # The samples share it.

    def map(self, change: Callable[[Tensor], Tensor]) -> "Head":
        bias = None if self.bias is None else change(self.bias)
        return replace(super().map(change), weight=change(self.weight), bias=bias)

    @functools.cached_property
    def _x(self) -> Tensor:
        x = self.tokens[0]
        dtype = precision.operand_dtype(x.dtype, precision.wide(x.dtype), x.device)
        return x.to(dtype).contiguous()

    @functools.cached_property
    def right(self) -> Tensor:
        return torch.mul(self._x, self.tokens[1][:, :, None], out=torch.empty_like(self._x))

    def left(self, classes: slice) -> Tensor:
        """[B, T, classes]"""
        x, (targets, totals, misses) = self._x, (each[:, :, None] for each in self.tokens[2:])
        logits = arithmetic.product(x, arithmetic.cast(self.weight[None, classes], x.dtype).mT)
        if self.bias is not None:
            logits += self.bias[:, None, classes]
        errors, places = logits.sub_(totals).exp_(), targets - classes.start
        inside = places.clamp(0, errors.shape[2] - 1)
        errors.scatter_(2, inside, misses.where(inside == places, errors.gather(2, inside)))
        return arithmetic.cast(errors, x.dtype)

    def formed(self, first: int, end: int, dtype: torch.dtype) -> Iterator[tuple[int, Tensor]]:
        low, high = max(first, self.first), min(end, self.first + len(self.weight))
        if low < high:
            left, right = self.left(slice(low - self.first, high - self.first)), self.right
            kind = precision.operand_dtype(left.dtype, dtype, left.device)
            yield low, arithmetic.product(left.to(kind).mT, right.to(kind))
