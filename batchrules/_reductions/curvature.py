"""What Kronecker-factored curvature needs: the factors' covariances, and maps of their sides."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, assembly, linear, precision
from batchrules._reductions.gradient import Gradient, Layout, as_shared, is_shared
from batchrules._reductions.terms import LEFT, RIGHT, Outer, Patches

_STRIP = 192  # Fewer columns or tokens than this do not repay a product of their own.


def covariances(gradient: Gradient) -> tuple[Tensor, Tensor]:
    """[R, R] and [C, C], of its blocks. Each block of rows counts as a layer of its own."""
    layout, size = gradient.layout, gradient.size
    count = size * max(block.tokens for block in gradient.blocks)
    in_strips = layout.device.type == "cpu" and count >= _STRIP
    lefts, right = [], _Square(in_strips)
    for block in gradient.blocks:
        left, step = _Square(in_strips), size
        if isinstance(block.right, Patches):  # They are many times the size of their images.
            step = max(1, 8 * linear.tile_size(gradient) // block.held)
        for start in range(0, size, step):
            some = block if step >= size else block.of(slice(start, start + step))
            for square, factor in zip((left, right), _without_padding(some, layout.wide)):
                square.add(factor)
        lefts.append(left.finish())
    if len(lefts[0]) == layout.rows:
        return lefts[0], right.finish()
    whole = layout.zeros(layout.rows, layout.rows)
    for block, own in zip(gradient.blocks, lefts):
        whole[block.first : block.end, block.first : block.end] = own
    return whole, right.finish()


def _without_padding(block: Outer, wide: torch.dtype) -> list[Tensor]:
    """[N, P] and [N, C]. Padding has inputs like any token's, and is known by its zero gradient."""
    left, right = (factor.flatten(0, 1) for factor in block.operands(wide))
    gradients = [each for each, side in ((left, LEFT), (right, RIGHT)) if block.sides & side]
    if left.is_cpu and all(each[:, 0].all() for each in gradients):
        return [left, right]
    nonzero = ((each.amax(1) != 0) | (each.amin(1) != 0) for each in gradients)
    counts = functools.reduce(torch.logical_and, nonzero)
    if not counts.is_cpu:  # Selecting would wait for the device.
        return [each.where(counts[:, None], 0) for each in (left, right)]
    places = counts.nonzero()[:, 0]
    if len(places) == len(counts):
        return [left, right]
    return [each.index_select(0, places) for each in (left, right)]


class _Square:
    """A sum of factor^T factor. In strips, the part below the diagonal is only copied."""

    def __init__(self, in_strips: bool) -> None:
        self._in_strips = in_strips
        self._total: Tensor | None = None
        self._strips = [slice(0, None)]

    def add(self, factor: Tensor) -> None:
        side, is_first = factor.shape[1], self._total is None
        if self._total is None:
            self._total = factor.new_empty(side, side, dtype=precision.wide(factor.dtype))
            if self._in_strips and (count := min(8, side // _STRIP)) > 1:
                width = -(-side // (32 * count)) * 32
                self._strips = [slice(start, start + width) for start in range(0, side, width)]
        if not len(factor):
            factor = factor.new_zeros(1, side)
        for strip in self._strips:
            rest = slice(strip.start, None)
            total, a, b = self._total[strip, rest], factor[:, strip].T, factor[:, rest]
            if not is_first:
                arithmetic.add_product(total, a, b)
            elif factor.dtype == total.dtype:
                total.addmm_(a, b, beta=0)
            else:
                total.copy_(arithmetic.matrix_product(a, b))

    def finish(self) -> Tensor:
        assert self._total is not None
        for strip in self._strips[:-1]:
            self._total[strip.stop :, strip] = self._total[strip, strip.stop :].T
        return self._total


def transformed(
    gradient: Gradient, left: Tensor | None, right: Tensor | None, keep: bool
) -> Gradient:
    """left G right^T, for [R', R] and [C', C] on its device. None stands for the identity."""
    old, size = gradient.layout, gradient.size
    layout = _resized(
        old, old.rows if left is None else len(left), old.columns if right is None else len(right)
    )
    if not size or not old.shape.numel() or (gradient.dense is None and not gradient.is_factored):
        return Gradient(layout, size)
    # `left` spreads each block over all rows, which for many groups is far more than the gradient.
    tokens = sum(block.tokens for block in gradient.blocks)
    swells = left is not None and len(gradient.blocks) > 1
    swells &= tokens * (layout.rows + layout.columns) > old.rows * old.columns
    dense = gradient.dense
    if gradient.deferred or (swells and not keep) or (dense is not None and not is_shared(dense)):
        return Gradient(layout, size, _by_tiles(gradient, layout, left, right))

    if dense is not None:
        dense = as_shared(_by_tiles(Gradient(old, 1, dense[:1]), layout, left, right), size)
    blocks = [_of_block(block, old.wide, left, right) for block in gradient.blocks]
    if lookup := gradient.lookup:
        lookup = replace(lookup, rows=_times(lookup.rows, right, old.wide))
        if left is not None:  # The rows of index -1 are zeros.
            columns = left.T[lookup.indices.clamp(min=0)].to(old.wide)
            blocks.append(Outer(0, columns, lookup.rows, RIGHT, lookup.positions))
            lookup = None
    return Gradient(layout, size, dense, assembly.disjoint(blocks, layout), lookup)


def _resized(layout: Layout, rows: int, columns: int) -> Layout:
    """A matrix, unless the parameter's other dimensions still mean what they did."""
    if (rows, columns) == (layout.rows, layout.columns):
        return layout
    if len(layout.shape) > 1 and columns == layout.columns:
        return replace(layout, shape=torch.Size([rows, *layout.shape[1:]]))
    shape = [columns] if len(layout.shape) < 2 and rows == 1 else [rows, columns]
    return Layout(torch.Size(shape), layout.dtype.to_real(), layout.device)


def _of_block(block: Outer, wide: torch.dtype, left: Tensor | None, right: Tensor | None) -> Outer:
    if right is not None:
        factor = block.right
        factor = factor.to(factor.images.dtype) if isinstance(factor, Patches) else factor
        block = replace(block, right=_times(factor, right, wide))
    if left is not None:
        own = left[:, block.first : block.end]
        block = replace(block, first=0, left=_times(block.left, own, wide))
    return block


def _times(factor: Tensor, matrix: Tensor | None, wide: torch.dtype) -> Tensor:
    """[B, T, N] and [N', N] -> [B, T, N']. The range of float16 is too small for an inverse."""
    if matrix is None:
        return factor
    given = wide if factor.dtype == torch.float16 else factor.dtype
    dtype = precision.operand_dtype(given, wide, factor.device)
    rows, matrix = (arithmetic.cast(each, dtype) for each in (factor.flatten(0, 1), matrix))
    return arithmetic.matrix_product(rows, matrix.T).unflatten(0, factor.shape[:2])


def _by_tiles(
    gradient: Gradient, layout: Layout, left: Tensor | None, right: Tensor | None
) -> Tensor:
    """[B, R', C'], for which the gradients themselves are formed only some rows at a time."""
    total = layout.zeros(gradient.size, layout.rows, layout.columns)
    right = None if right is None else right.to(layout.wide)
    for first, tile in gradient.tiles(max(linear.tile_height(gradient), _STRIP)):
        rows, tile = slice(first, first + tile.shape[1]), _times(tile, right, layout.wide)
        if left is None:
            total[:, rows] = tile
        else:
            total.baddbmm_(left[:, rows].to(layout.wide).expand(gradient.size, -1, -1), tile)
    return total
