"""Sums of squares over the samples, and inner products between samples."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, assembly, linear, norms, repeats
from batchrules._reductions.doubts import AtOnce
from batchrules._reductions.gradient import Gradient, Layout
from batchrules._reductions.terms import RIGHT, Lookup, Outer


def sum_of_squares(gradient: Gradient) -> Tensor:
    """[R, C]. The gradient may be compact, as it may be in `gram`."""
    gradient = assembly.opened(gradient)
    layout, lookup = gradient.layout, gradient.lookup
    if gradient.dense is None and not gradient.deferred:
        # With one term in each element, the square of the term is a term of the same kind.
        if not gradient.blocks:
            squared = lookup and Lookup(lookup.indices, lookup.rows.square())
            return linear.weighted_sum(Gradient(layout, gradient.size, lookup=squared), None)
        if not lookup and all(block.tokens == 1 for block in gradient.blocks):
            pairs = [(block.first, *block.factors(layout.wide)) for block in gradient.blocks]
            blocks = [Outer(first, left.square(), right.square()) for first, left, right in pairs]
            return linear.weighted_sum(Gradient(layout, gradient.size, blocks=blocks), None)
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
    if not total.numel():
        return total
    crossed = [i for i, pair in enumerate(zip(ours, theirs)) if _crosses(*pair)]
    sides = [ours] if theirs is ours else [ours, theirs]
    cancels = any(_cancel({i: side[i] for i in crossed}) for side in sides)
    for i, (a, b) in enumerate(zip(ours, theirs)):
        if i in crossed and not cancels:
            for x, y in zip(a.blocks, b.blocks):
                _add_outers(total, x, y, a.layout)
        elif (a.is_factored or a.dense is not None) and (b.is_factored or b.dense is not None):
            opened = assembly.opened(a)
            total += _inner_products(opened, opened if a is b else assembly.opened(b)).to(device)
    if cancels and theirs is ours:
        total.diagonal().copy_(
            norms.norms([dict(enumerate(map(assembly.opened, ours)))])[0].square()
        )
    return total


def _cancel(gradients: dict[int, Gradient]) -> bool:
    """Whether some sample's tokens do. That magnifies the error of their products twice over."""
    several = {
        i: repeats.spread(each)
        for i, each in gradients.items()
        if any(b.tokens > 1 for b in each.blocks)
    }
    return bool(several) and bool(AtOnce().places(norms.Squares([several]).doubts()))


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
    inputs = rows if x.sides == RIGHT else columns  # Rows that share them multiply them once.
    depth = rows + columns - inputs + inputs / (repeats.count(a) * repeats.count(b))
    return ours * theirs * depth < (forming + a.size * b.size) * rows * columns


def _inner_products(a: Gradient, b: Gradient) -> Tensor:
    wide = a.layout.wide
    if (
        a.lookup
        and b.lookup
        and all(not (g.blocks or g.deferred) and g.dense is None for g in (a, b))
    ):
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


def _add_outers(total: Tensor, a: Outer, b: Outer, layout: Layout) -> None:
    """A tile of all tokens by all tokens at a time. Of a symmetric result, half is computed."""
    ours = _by_sample(a, layout.wide)
    theirs = ours if a is b else _by_sample(b, layout.wide)
    side = math.isqrt(4 * arithmetic.tile_size(layout.device))
    height, width = (max(1, side // (x.tokens * repeats.of_block(x))) for x in (a, b))
    total = total.view(len(ours[0]), -1, len(theirs[0]), total.shape[1] // len(theirs[0]))
    for top in range(0, len(ours[0]), height):
        rows = slice(top, top + height)
        for first in range(top if a is b else 0, len(theirs[0]), width):
            columns = slice(first, first + width)
            pair = (_token_products(x[rows], y[columns]) for x, y in zip(ours, theirs))
            small, large = sorted(pair, key=Tensor.numel)
            fits = torch.broadcast_shapes(small.shape, large.shape) == large.shape
            terms = large.mul_(small) if fits else large * small
            tile = terms[:, :, 0, :, :, 0] if a.tokens == b.tokens == 1 else terms.sum(2).sum(4)
            tile = tile.to(total.device)
            total[rows, :, columns].add_(tile)
            if a is b and first > top:
                total[columns, :, rows].add_(tile.permute(2, 3, 0, 1))


def _by_sample(block: Outer, wide: torch.dtype) -> list[Tensor]:
    """Its factors as [B, K or 1, T, *]."""
    factors = block.operands(wide)
    return [each.unflatten(0, (min(map(len, factors)), -1)) for each in factors]


def _token_products(x: Tensor, y: Tensor) -> Tensor:
    """[B, K, T, D] and [B', K', T', D] -> [B, K, T, B', K', T']"""
    products = arithmetic.matrix_product(x.flatten(0, 2), y.flatten(0, 2).T)
    return products.view(*x.shape[:3], *y.shape[:3])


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
