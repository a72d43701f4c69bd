"""The reductions that are linear in each gradient: weighted sums, and products with queries."""

from collections.abc import Iterator

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, repeats
from batchrules._reductions.gradient import Gradient, is_shared
from batchrules._reductions.terms import table_sums


def tile_size(gradient: Gradient) -> int:
    return arithmetic.tile_size(gradient.layout.device)


def tile_height(gradient: Gradient, samples: int | None = None) -> int:
    """Enough rows to repay packing the right factors, which each tile does anew."""
    row = (samples or gradient.size) * gradient.layout.columns
    tokens = max((block.tokens for block in gradient.blocks), default=0)
    least = max((term.least_rows for term in gradient.deferred), default=1)
    return max(tile_size(gradient) // max(row, 1), min(tokens, 48), least)


def sum_of_blocks(
    gradient: Gradient, weights: Tensor | None, total: Tensor | None
) -> Tensor | None:
    layout = gradient.layout
    for block in gradient.blocks:
        operands = block.operands(layout.wide)
        if total is None and block.end - block.first == layout.rows:
            total = arithmetic.weighted_product(*operands, weights)
        else:
            total = layout.zeros(layout.rows, layout.columns) if total is None else total
            arithmetic.weighted_product(*operands, weights, total[block.first : block.end])
    return total


def deferred_sum(
    gradient: Gradient, weights: Tensor | None, total: Tensor | None, samples: Tensor | None = None
) -> Tensor:
    """As `weighted_sum`, of these samples alone.

    Tiles are formed for all, since a product of other sizes rounds in another way, and a clipped
    sum must get the very numbers that were measured.
    """
    layout = gradient.layout
    is_blank = total is None
    if total is None:
        total = torch.empty(layout.rows, layout.columns, dtype=layout.wide, device=layout.device)
    if experts := gradient.experts:
        (experts if samples is None else experts.of(samples)).add_weighted(total, weights, is_blank)
        return total
    total = total.zero_() if is_blank else total
    for first, tile in gradient.tiles(tile_height(gradient)):
        tile = tile if samples is None else tile[samples]
        tile = tile if weights is None else tile.mul_(weights[:, None, None])
        total[first : first + tile.shape[1]].add_(tile.sum(0))
        del tile  # Before the next is formed.
    return total


def weighted_sum(gradient: Gradient, weights: Tensor | None, total: Tensor | None = None) -> Tensor:
    """[R, C] for weights [B] on its device, or ones. It is added to `total` in place, if given."""
    if gradient.deferred:
        return deferred_sum(gradient, weights, total)
    layout = gradient.layout
    total = sum_of_blocks(gradient, weights, total)
    if lookup := gradient.lookup:
        indices, rows = lookup.indices.flatten(), lookup.rows.flatten(0, 1)
        scales = (
            None if weights is None else weights[:, None].expand_as(lookup.indices).reshape(1, -1)
        )
        if total is None:
            total = table_sums(rows[None], indices[None], scales, layout.rows)[0]
        else:
            total.index_add_(0, indices.clamp(min=0), rows if scales is None else rows * scales.T)
    if (dense := gradient.dense) is not None:
        if is_shared(dense) and len(dense):
            summed = dense[0].to(layout.wide) * (len(dense) if weights is None else weights.sum())
        elif weights is None:
            summed = dense.sum(0, dtype=layout.wide)
        else:
            summed = arithmetic.weighted_rows(dense.flatten(1), weights).view(dense.shape[1:])
        total = arithmetic.cast(summed, layout.wide) if total is None else total.add_(summed)
    return layout.zeros(layout.rows, layout.columns) if total is None else total


def weighted_sums(gradient: Gradient, weights: Tensor) -> Tensor:
    """[Q, R, C] for weights [B, Q] on its device. The gradient may be compact."""
    layout, count = gradient.layout, weights.shape[1]
    total = layout.zeros(count, layout.rows, layout.columns)
    if not gradient.size or not total.numel():
        return total
    if _forming_pays(gradient, count):
        for first, tile in repeats.spread(gradient).tiles(tile_height(gradient)):
            sums = arithmetic.matrix_product(weights.T, tile.flatten(1))
            total[:, first : first + tile.shape[1]] = sums.view(count, *tile.shape[1:])
        return total
    if (dense := gradient.dense) is not None:
        rows, own = (dense[:1], weights.sum(0)[None]) if is_shared(dense) else (dense, weights)
        arithmetic.add_product(total.flatten(1), own.T, rows.flatten(1))
    columns = weights.T.contiguous()
    for block in gradient.blocks:
        left, right = block.operands(layout.wide)
        for matrix, column in zip(total[:, block.first : block.end], columns):
            _add_weighted(matrix, left, right, column)
    for matrix, column in zip(total, columns) if gradient.lookup else ():
        weighted_sum(Gradient(layout, gradient.size, lookup=gradient.lookup), column, matrix)
    return total


def _add_weighted(total: Tensor, left: Tensor, right: Tensor, weights: Tensor) -> None:
    """Rows that share a factor are summed first, so that they need one product for all."""
    if len(left) == len(right):
        arithmetic.weighted_product(left, right, weights, total)
        return
    weights = weights.view(min(len(left), len(right)), 1, -1)

    def summed(factor: Tensor) -> Tensor:
        if len(factor) == len(weights):
            return factor
        rows = factor.reshape(len(weights), weights.shape[2], -1)
        return arithmetic.product(weights, rows).view(len(weights), *factor.shape[1:])

    arithmetic.add_product(total, summed(left).flatten(0, 1).T, summed(right).flatten(0, 1))


def _forming_pays(gradient: Gradient, count: int) -> bool:
    """A query costs T products from the factors. Forming costs T for all, and then one each."""
    tokens = max((block.tokens for block in gradient.blocks), default=0)
    from_factors = count * tokens // repeats.count(gradient)
    return bool(gradient.deferred) or from_factors > 2 * (count + tokens)


def dot(gradient: Gradient, queries: Tensor) -> Tensor:
    """[Q, R, C] -> [B, Q]. The gradient may be compact."""
    if _forming_pays(gradient, len(queries)):
        products = gradient.layout.zeros(gradient.size, len(queries))
        for first, tile in repeats.spread(gradient).tiles(tile_height(gradient)):
            rows = queries[:, first : first + tile.shape[1]]
            arithmetic.add_product(products, tile.flatten(1), rows.flatten(1).T)
        return products
    products = factored_dot(gradient, queries, exact=False)
    if gradient.dense is not None:
        rows = gradient.dense[:1] if is_shared(gradient.dense) else gradient.dense
        rows = rows.flatten(1).to(queries.dtype)
        products += arithmetic.matrix_product(rows, queries.flatten(1).T)
    return products


def factored_dot(gradient: Gradient, queries: Tensor, exact: bool = True) -> Tensor:
    """Of its terms alone. Unless `exact`, the queries meet bfloat16 factors in that dtype."""
    products = gradient.layout.zeros(len(queries), gradient.size)
    for some, scores in token_scores(gradient, queries, exact):
        products[some].add_(scores.sum(2))
    return products.T


def token_scores(
    gradient: Gradient, queries: Tensor, exact: bool
) -> Iterator[tuple[slice, Tensor]]:
    """For each block and the table's rows, a few queries at a time: which, and [q, B, tokens]."""
    size, count = gradient.size, len(queries)
    for block in gradient.blocks:
        rounded = not exact and block.operand_dtype(queries.dtype) == torch.bfloat16
        left, right = block.factors(torch.bfloat16 if rounded else queries.dtype)
        matrices = queries[:, block.first : block.end].to(left.dtype)
        # The queries multiply the factor that rows share, or else the wider one.
        if (len(right), left.shape[2]) < (len(left), right.shape[2]):
            left, right, matrices = right, left, matrices.mT
        step = max(1, tile_size(gradient) // right.numel())
        rows, right = left.flatten(0, 1)[None], right.unflatten(0, (len(left), -1))
        for start in range(0, count, step):
            some = slice(start, start + step)
            terms = arithmetic.product(rows, matrices[some]).unflatten(1, (len(left), 1, -1))
            terms = terms.mul_(right) if len(left) == size else terms * right
            yield some, terms.sum(4).flatten(1, 2)
    if lookup := gradient.lookup:
        indices = lookup.indices.flatten()
        step = max(1, tile_size(gradient) // lookup.rows.numel())
        for start in range(0, count, step):
            some = slice(start, start + step)
            terms = queries[some].index_select(1, indices.clamp(min=0))
            scores = terms.mul_(lookup.rows.flatten(0, 1)).sum(2).where(indices >= 0, 0)
            yield some, scores.unflatten(1, (size, -1))
