"""Squared norms, each with a margin for its rounding.

The squared norm of left^T right is the sum of (left left^T) * (right right^T). Where tokens cancel,
that is a small difference of large terms, and can come out as anything, zero too. The terms add up
to at most reach^2, where reach is the sum over tokens of |left_t| |right_t|.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, linear
from batchrules._reductions.gradient import Gradient, is_shared
from batchrules._reductions.terms import Lookup, Outer

_DOUBT = 1e-3  # A squared norm whose margin is a larger share of it is computed again.
_NEGLIGIBLE = 1e-30  # A margin for squares that vanish, which no float32 gradient need beat.


class Squares(NamedTuple):
    """[parameters, B] in float64."""

    values: Tensor
    margins: Tensor


def squares(gradients: Sequence[Gradient]) -> Squares:
    device = gradients[0].layout.device
    zeros = torch.zeros(gradients[0].size, dtype=torch.float64, device=device)
    values, reaches = zip(*(_square_and_reach(each, zeros) for each in gradients))
    stack = lambda rows: torch.stack([row.to(device) for row in rows])
    # Roundings add up as a random walk over the terms of each inner product.
    shares = [
        (each.layout.rows + each.layout.columns) ** 0.5 * torch.finfo(each.layout.wide).eps
        for each in gradients
    ]
    margins = stack(reaches).square_().mul_(zeros.new_tensor(shares)[:, None])
    return Squares(stack(values), margins)


def _square_and_reach(gradient: Gradient, zeros: Tensor) -> tuple[Tensor, Tensor]:
    """The reach is zero where nothing can cancel."""
    wide, dense, lookup = gradient.layout.wide, gradient.dense, gradient.lookup
    values: list[Tensor] = []
    reaches = []
    for block in gradient.blocks:
        value, reach = _of_outer(*block.factors(wide))
        values.append(value if lookup is None else value + 2 * _across(block, lookup, wide))
        reaches += [] if reach is None else [reach]
    if lookup:
        values.append(arithmetic.squared_norms(lookup.rows.flatten(1)))
    if dense is not None:
        rows = dense[:1] if is_shared(dense) else dense
        values.append(arithmetic.squared_norms(rows.flatten(1).to(wide)).expand(gradient.size))
    if not values:
        return zeros, zeros

    if len(values) > max(len(gradient.blocks), 1):  # The parts overlap, and so can cancel.
        reaches += [value.abs().sqrt() for value in values[len(gradient.blocks) :]]
        reaches += [_of_outer(*b.factors(wide))[0].sqrt() for b in gradient.blocks if b.tokens == 1]
        if dense is not None:
            values.append(2 * linear.factored_dot(gradient, dense[:1].to(wide))[:, 0].double())
    return sum(values[1:], values[0]), sum(reaches[1:], reaches[0]) if reaches else zeros


def _of_outer(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor | None]:
    if left.shape[1] == 1:
        return arithmetic.squared_norms(left[:, 0]) * arithmetic.squared_norms(right[:, 0]), None
    terms = arithmetic.product(left, left.mT).mul_(arithmetic.product(right, right.mT))
    return terms.sum(2).sum(1, dtype=torch.float64), reach_of(terms.diagonal(0, 1, 2))


def reach_of(squares: Tensor) -> Tensor:
    """From each token's squared norm, [B, T]."""
    return squares.sqrt().sum(1, dtype=torch.float64)


def _across(block: Outer, lookup: Lookup, dtype: torch.dtype) -> Tensor:
    """The inner product of a table's rows with the gradient of a head that is tied to it."""
    left, right = block.factors(dtype)
    places = lookup.indices - block.first
    inside = (places >= 0) & (places < left.shape[2])
    picked = left.gather(2, (places * inside)[:, None].expand(-1, left.shape[1], -1))
    terms = picked * arithmetic.product(right, lookup.rows.mT) * inside[:, None]
    return terms.sum((1, 2), dtype=torch.float64)


def in_doubt(values: Tensor, margins: Tensor) -> Tensor:
    """Where a square may be far off, has overflowed, or is so small that its terms may vanish."""
    return ~(margins <= _DOUBT * values) | values.isinf() | ((values > 0) & (values < _NEGLIGIBLE))


def settle(
    gradients: Sequence[Gradient], found: Squares, sample: int, each: bool = False
) -> tuple[list[Gradient], Tensor]:
    """One sample's gradients, formed in float64 where they are in doubt, and the norms of these.

    With `each`, that is judged parameter by parameter, and not against the whole.
    """
    values, margins = found.values[:, sample], found.margins[:, sample]
    share = values if each else values.sum().nan_to_num(0, 0) / len(values)
    doubts = in_doubt(values, margins * 0) | ~(margins <= _DOUBT * share)
    settled, norms = [], values.clamp(min=0).add(margins * (not each)).sqrt()
    for i, (gradient, doubt) in enumerate(zip(gradients, doubts.tolist())):
        one = gradient.of(slice(sample, sample + 1))
        if doubt:
            # The sum gets these very numbers, so their own rounding does not matter.
            formed = one.formed(torch.float64).to(one.layout.wide)
            one, norms[i] = Gradient(one.layout, 1, formed), arithmetic.careful_norm(formed)
        settled.append(one)
    return settled, norms


def norms(gradients: Sequence[Gradient], each: bool) -> Tensor:
    """[parameters, B] in float64 if `each`, else [B]."""
    found = squares(gradients)
    values, margins = found if each else (part.sum(0, keepdim=True) for part in found)
    result = values.clamp(min=0).sqrt()
    if not result.is_meta:
        for sample in in_doubt(values, margins).any(0).nonzero()[:, 0].tolist():
            parts = settle(gradients, found, sample, each)[1]
            result[:, sample] = parts if each else arithmetic.careful_norm(parts)
    return result if each else result[0]
