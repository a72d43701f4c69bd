"""Sums of squares over the samples, and inner products between samples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, linear, norms
from batchrules._reductions.gradient import Gradient
from batchrules._reductions.terms import Lookup, Outer


def sum_of_squares(gradient: Gradient) -> Tensor:
    """[R, C]"""
    layout, lookup = gradient.layout, gradient.lookup
    if gradient.dense is None:
        # With one term in each element, the square of the term is a term of the same kind.
        ones = layout.zeros(gradient.size) + 1
        if not gradient.blocks:
            squared = lookup and Lookup(lookup.indices, lookup.rows.square())
            return linear.weighted_sum(Gradient(layout, gradient.size, lookup=squared), ones)
        if not lookup and all(block.tokens == 1 for block in gradient.blocks):
            blocks = [
                Outer(b.first, *map(torch.square, b.factors(layout.wide))) for b in gradient.blocks
            ]
            return linear.weighted_sum(Gradient(layout, gradient.size, blocks=blocks), ones)
    if not gradient.is_factored:
        return _squares_of_columns(gradient.formed().flatten(1), gradient).view(
            layout.rows, layout.columns
        )
    total = torch.empty(layout.rows, layout.columns, dtype=layout.wide, device=layout.device)
    for first, tile in gradient.tiles(linear.tile_height(gradient)):
        torch.sum(tile.square_(), 0, out=total[first : first + tile.shape[1]])
    return total


def _squares_of_columns(rows: Tensor, gradient: Gradient) -> Tensor:
    pieces = rows.split(max(1, linear.tile_size(gradient) // gradient.size), 1)
    return torch.cat([piece.to(gradient.layout.wide).square().sum(0) for piece in pieces])


def gram(ours: Sequence[Gradient], theirs: Sequence[Gradient], dtype: torch.dtype) -> Tensor:
    """[B, B'], over all parameters."""
    device = ours[0].layout.device
    total = torch.zeros(ours[0].size, theirs[0].size, dtype=dtype, device=device)
    for a, b in zip(ours, theirs):
        if (a.is_factored or a.dense is not None) and (b.is_factored or b.dense is not None):
            total += _inner_products(a, b).to(device)
    if theirs is ours and not total.is_meta:
        _mend(total, ours)
    return total


def _mend(total: Tensor, gradients: Sequence[Gradient]) -> None:
    """A sample whose tokens cancel has lost its own norm in the products of the factors."""
    crossed = [each for each in gradients if _crosses(each, each) and each.blocks[0].tokens > 1]
    if crossed:
        found = norms.squares(crossed)
        if norms.in_doubt(total.diagonal(), found.margins.sum(0)).any():
            total.diagonal().copy_(norms.norms(gradients, each=False).square())


def _crosses(a: Gradient, b: Gradient) -> bool:
    """Whether products of all tokens with each other are possible, and cheaper than forming."""
    if not a.blocks or a.lookup or b.lookup or a.dense is not None or b.dense is not None:
        return False
    if [(x.first, x.end) for x in a.blocks] != [(x.first, x.end) for x in b.blocks]:
        return False
    x, y = a.blocks[0], b.blocks[0]
    rows, columns = x.end - x.first, a.layout.columns
    ours, theirs = a.size * x.tokens, b.size * y.tokens
    # Writing and reading a formed element costs about as much as 16 multiply-adds.
    forming = ours + 16 * a.size + (theirs + 16 * b.size) * (a is not b)
    return ours * theirs * (rows + columns) < (forming + a.size * b.size) * rows * columns


def _inner_products(a: Gradient, b: Gradient) -> Tensor:
    wide = a.layout.wide
    if _crosses(a, b):
        return sum((_of_outers(x, y, wide) for x, y in zip(a.blocks, b.blocks)), a.layout.zeros())
    if a.lookup and b.lookup and all(not each.blocks and each.dense is None for each in (a, b)):
        return _of_lookups(a.lookup, b.lookup, linear.tile_size(a))
    if not b.is_factored and a.is_factored:
        return linear.dot(a, b.formed().to(wide))
    if not a.is_factored:
        return linear.dot(b, a.formed().to(wide)).T
    total = a.layout.zeros(a.size, b.size)
    height = linear.tile_height(a, max(a.size, b.size))
    others = None if a is b else b.tiles(height)
    for _, tile in a.tiles(height):
        other = tile if others is None else next(others)[1]
        arithmetic.add_product(total, tile.flatten(1), other.flatten(1).T)
    return total


def _of_outers(a: Outer, b: Outer, dtype: torch.dtype) -> Tensor:
    ours = [factor.flatten(0, 1) for factor in a.factors(dtype)]
    theirs = ours if a is b else [factor.flatten(0, 1) for factor in b.factors(dtype)]
    lefts, rights = (arithmetic.matrix_product(x, y.T) for x, y in zip(ours, theirs))
    terms = lefts.mul_(rights).view(len(a.left), a.tokens, len(b.left), b.tokens)
    return terms.sum(1).sum(2)


def _of_lookups(a: Lookup, b: Lookup, most: int) -> Tensor:
    if arithmetic.has_kernels(a.rows):
        return torch.ops.batchrules._table_products(a.indices, a.rows, b.indices, b.rows)
    step = max(1, most // (a.indices.shape[1] * b.indices.numel()))
    results = []
    for indices, rows in zip(a.indices.split(step), a.rows.split(step)):
        products = arithmetic.matrix_product(rows.flatten(0, 1), b.rows.flatten(0, 1).T)
        terms = products.where(indices.reshape(-1, 1) == b.indices.flatten(), 0)
        results.append(terms.view(*indices.shape, *b.indices.shape).sum((1, 3)))
    return torch.cat(results)
