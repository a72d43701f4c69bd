"""The reductions that are linear in each gradient: weighted sums, and products with queries."""

import torch
from torch import Tensor

from batchrules._reductions import arithmetic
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


def dot(gradient: Gradient, queries: Tensor) -> Tensor:
    """[Q, R, C] -> [B, Q]"""
    tokens = max((block.tokens for block in gradient.blocks), default=0)
    # A query costs T products from the factors. Forming costs T for all, and then one each.
    if gradient.deferred or len(queries) * tokens > 2 * (len(queries) + tokens):
        products = gradient.layout.zeros(gradient.size, len(queries))
        for first, tile in gradient.tiles(tile_height(gradient)):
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
    size, columns = gradient.size, gradient.layout.columns
    products = gradient.layout.zeros(len(queries), size)
    for block in gradient.blocks:
        rounded = not exact and block.operand_dtype(queries.dtype) == torch.bfloat16
        left, right = block.factors(torch.bfloat16 if rounded else queries.dtype)
        matrices = queries[:, block.first : block.end].to(left.dtype)
        if left.shape[2] < columns:  # The product is as wide as the narrower factor.
            left, right, matrices = right, left, matrices.mT
        step = max(1, tile_size(gradient) // right.numel())
        left, right = left.flatten(0, 1)[None], right.flatten(0, 1)
        for total, some in zip(products.split(step), matrices.split(step)):
            total += arithmetic.product(left, some).mul_(right).view(len(some), size, -1).sum(2)
    if lookup := gradient.lookup:
        indices = lookup.indices.flatten()
        step = max(1, tile_size(gradient) // lookup.rows.numel())
        for total, some in zip(products.split(step), queries.split(step)):
            terms = some.index_select(1, indices.clamp(min=0)).mul_(lookup.rows.flatten(0, 1))
            total += torch.where(indices >= 0, terms.sum(2), 0).view(len(some), size, -1).sum(2)
    return products.T
