"""Squared norms, each with a margin for its rounding.

The squared norm of left^T right is the sum of (left left^T) * (right right^T). Where tokens cancel,
that is a small difference of large terms, and can come out as anything, zero too. The terms add up
to at most reach^2, where reach is the sum over tokens of |left_t| |right_t|. And the squares of
one factor may underflow while the other factor is huge, so the margin covers that too.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, linear
from batchrules._reductions.gradient import Gradient, is_shared
from batchrules._reductions.terms import Lookup, Outer

_DOUBT = 1e-3  # A squared norm whose margin is a larger share of it is computed again.
NEGLIGIBLE = 1e-10  # A smaller norm need be exact only to a share of this, so that zero is quick.


class Squares(NamedTuple):
    """[parameters, B] in float64."""

    values: Tensor
    margins: Tensor


class _Square(NamedTuple):
    """[B] in float64. None stands for zeros."""

    value: Tensor | None
    reach: Tensor | None  # None where nothing can cancel.
    hidden: Tensor | None  # What underflow in one factor may hide, in units of the least float.


def squares(gradients: Sequence[Gradient]) -> Squares:
    device = gradients[0].layout.device
    zeros = torch.zeros(gradients[0].size, dtype=torch.float64, device=device)
    values, reaches, hidden = (
        torch.stack([zeros if row is None else row.to(device) for row in rows])
        for rows in zip(*map(_of_gradient, gradients))
    )
    share, least, count = zeros.new_tensor(list(map(_constants, gradients))).T[:, :, None]
    return Squares(values, hidden.add_(count).mul_(least).addcmul_(reaches.square_(), share))


def _constants(gradient: Gradient) -> tuple[float, float, int]:
    """The share of reach^2 that rounding may take, the least float, and how many may underflow."""
    layout, floats = gradient.layout, torch.finfo(gradient.layout.wide)
    count = layout.rows * layout.columns + sum(block.tokens**2 for block in gradient.blocks)
    # Roundings add up as a random walk over the terms of each inner product.
    return (layout.rows + layout.columns) ** 0.5 * floats.eps, floats.tiny, count


def _total(terms: Iterable[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _of_gradient(gradient: Gradient) -> _Square:
    wide, dense, lookup = gradient.layout.wide, gradient.dense, gradient.lookup
    parts = [_of_outer(*block.factors(wide)) for block in gradient.blocks]
    others = [arithmetic.squared_norms(lookup.rows)] if lookup else []
    if dense is not None and is_shared(dense):
        others.append(arithmetic.squared_norms(dense[:1].to(wide)).expand(gradient.size))
    elif dense is not None:
        others.append(arithmetic.squared_norms(arithmetic.cast(dense, wide)))
    if len(parts) + len(others) == 1:
        return parts[0] if parts else _Square(others[0], None, None)
    values, reaches = [*(part.value for part in parts), *others], [part.reach for part in parts]

    if bool(parts) + len(others) > 1:  # They overlap, and so can cancel.
        plain = (part.value for part in parts if part.reach is None)
        reaches += [value.sqrt() for value in (*plain, *others) if value is not None]
        values += [2 * _across(block, lookup, wide) for block in gradient.blocks if lookup]
        if dense is not None:
            values.append(2 * linear.factored_dot(gradient, dense[:1].to(wide))[:, 0].double())
    return _Square(_total(values), _total(reaches), _total(part.hidden for part in parts))


def _of_outer(left: Tensor, right: Tensor) -> _Square:
    (_, tokens, rows), columns = left.shape, right.shape[2]
    if arithmetic.has_kernels(left):
        value, reach, hidden = torch.ops.batchrules._outer_squares.default(left, right)
        return _Square(value, reach if tokens > 1 else None, hidden)
    if tokens == 1:
        lefts, rights = arithmetic.squared_norms(left), arithmetic.squared_norms(right)
        return _Square(lefts * rights, None, lefts.mul_(columns).add_(rights, alpha=rows))
    lefts, rights = arithmetic.product(left, left.mT), arithmetic.product(right, right.mT)
    hidden = torch.add(lefts.diagonal(0, 1, 2), rights.diagonal(0, 1, 2), alpha=rows / columns)
    terms = lefts.mul_(rights)
    return _Square(
        terms.sum(2).sum(1, dtype=torch.float64),
        terms.diagonal(0, 1, 2).sqrt().sum(1, dtype=torch.float64),
        hidden.sum(1, dtype=torch.float64).mul_(tokens * columns),
    )


def _across(block: Outer, lookup: Lookup, dtype: torch.dtype) -> Tensor:
    """The inner product of a table's rows with the gradient of a head that is tied to it."""
    left, right = block.factors(dtype)
    places = lookup.indices - block.first
    inside = (places >= 0) & (places < left.shape[2])
    picked = left.gather(2, (places * inside)[:, None].expand(-1, left.shape[1], -1))
    terms = picked * arithmetic.product(right, lookup.rows.mT) * inside[:, None]
    return terms.sum((1, 2), dtype=torch.float64)


def in_doubt(values: Tensor, margins: Tensor, negligible: float = NEGLIGIBLE) -> Tensor:
    """Where a square may be far off, or is not finite."""
    return ~(margins <= _DOUBT * values.clamp(min=negligible**2)) | values.isinf()


def settle(
    gradients: Sequence[Gradient],
    found: Squares,
    sample: int,
    negligible: float,
    each: bool = False,
) -> tuple[list[Gradient], Tensor]:
    """One sample's gradients, formed in float64 where they are in doubt, and the norms of these.

    With `each`, that is judged parameter by parameter, and not against the whole.
    """
    values, margins = found.values[:, sample], found.margins[:, sample]
    share = values if each else values.sum().nan_to_num(0, 0) / len(values)
    doubts = ~values.isfinite() | in_doubt(share, margins, negligible / len(values) ** 0.5)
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
            parts = settle(gradients, found, sample, NEGLIGIBLE, each)[1]
            result[:, sample] = parts if each else arithmetic.careful_norm(parts)
    return result if each else result[0]
