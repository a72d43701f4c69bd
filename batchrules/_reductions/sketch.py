"""Random projections, which users store. docs/reductions.md specifies them: change nothing here.

Element (i, j) of a parameter goes to bucket (h[i] + g[j]) mod k, with the sign s[i] t[j]. For an
outer product that is the circular convolution of its factors' own sketches, so all routes agree.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, linear, repeats
from batchrules._reductions.gradient import Gradient, Layout
from batchrules._reductions.terms import Outer


class Hashes(NamedTuple):
    row_buckets: Tensor  # [R]
    row_signs: Tensor
    column_signs: Tensor  # [C]
    column_starts: Tensor  # The first bucket of each run of k columns. Theirs are consecutive.

    def column_buckets(self, dim: int) -> Tensor:
        places = torch.arange(len(self.column_signs), device=self.column_signs.device)
        return (self.column_starts[places // dim] + places) % dim


_CACHE_BYTES = 2**26  # A model of seven billion weights needs a third of this.
_cache: dict[tuple[str, Layout, int, int], Hashes] = {}  # The oldest first.


def _trim_cache() -> None:
    sizes = [
        (key, sum(each.nbytes + 512 for each in hashes)) for key, hashes in list(_cache.items())
    ]
    excess = sum(size for _, size in sizes) - _CACHE_BYTES
    for key, size in sizes:
        if excess > 0:
            _cache.pop(key, None)
            excess -= size


def _hashes_of(name: str, layout: Layout, dim: int, seed: int) -> Hashes:
    rows, columns = layout.rows, layout.columns
    key = f"batchrules.project.1 {seed} {dim} {'x'.join(map(str, layout.shape))} {name}"
    stream = hashlib.shake_256(key.encode()).digest(8 * (rows + columns))
    word = lambda n: int.from_bytes(stream[8 * n : 8 * n + 8], "little")

    # Each run of k rows gets the start of a shuffle, so that no two of them share a bucket.
    buckets: list[int] = []
    for first in range(0, rows, dim):
        moved: dict[int, int] = {}
        for i in range(min(dim, rows - first)):
            other = i + (word(first + i) >> 1) % (dim - i)
            buckets.append(moved.get(other, other))
            moved[other] = moved.get(i, i)

    with torch.inference_mode(False):
        indices = functools.partial(arithmetic.upload, device=layout.device)
        lowest = torch.frombuffer(bytearray(stream[::8]), dtype=torch.uint8)
        signs = 1 - 2 * (lowest & 1).to(layout.device, layout.wide, non_blocking=True)
        starts = indices([(word(n) >> 1) % dim for n in range(rows, rows + columns, dim)])
        return Hashes(indices(buckets), signs[:rows], signs[rows:], starts)


def project(gradients: Mapping[str, Gradient], dim: int, seed: int, dtype: torch.dtype) -> Tensor:
    """[B, k]"""
    first = next(iter(gradients.values()))
    rings = torch.zeros(first.size, dim, dtype=dtype, device=first.layout.device)
    grown = False
    for name, gradient in gradients.items():
        layout = gradient.layout
        own = rings
        if (layout.wide, layout.device) != (dtype, rings.device):
            own = layout.zeros(first.size, dim)
        if layout.rows * layout.columns:
            key = name, layout, dim, seed
            if (hashes := _cache.get(key)) is None:
                hashes = _cache[key] = _hashes_of(*key)
                grown = True
            _add_gradient(own, repeats.spread(gradient), hashes)
        if own is not rings:
            rings += own.to(rings.device)
    if grown:
        _trim_cache()
    return rings


def _add_gradient(rings: Tensor, gradient: Gradient, hashes: Hashes) -> None:
    if gradient.deferred:
        for first, tile in gradient.tiles(linear.tile_height(gradient)):
            _add_rows(rings, tile, slice(first, first + tile.shape[1]), gradient, hashes)
        return
    if gradient.dense is not None:
        _add_rows(rings, gradient.dense, slice(None), gradient, hashes)
    if gradient.lookup:  # Its spare rows are zeros.
        _add_rows(rings, gradient.lookup.rows, gradient.lookup.indices, gradient, hashes)
    for block in gradient.blocks:
        _route(rings, block)(rings, block, gradient, hashes)


def _route(rings: Tensor, block: Outer) -> Callable[[Tensor, Outer, Gradient, Hashes], None]:
    """The cheapest way to add a block, in multiply-adds of a product."""
    dim, tokens, rows, columns = rings.shape[1], *block.left.shape[1:], block.right.shape[2]
    costs = {
        _add_formed: rows * columns * (tokens + (30 if rings.is_cpu else 200)),
        _add_transformed: (2 * tokens + 1) * 30 * dim * math.log2(dim + 1),
    }
    if arithmetic.has_kernels(rings):
        runs = math.ceil(columns / dim)
        costs[_add_convolved] = tokens * (3 * rows * (columns + 128 * runs) + 10 * dim * runs)
    return min(costs, key=costs.__getitem__)


def _add_rows(
    rings: Tensor, values: Tensor, rows: Tensor | slice, gradient: Gradient, hashes: Hashes
) -> None:
    """values [B, n, C] are those rows of the parameter, which are a range or indices [B, n]."""
    values = values.to(rings.dtype)
    buckets, signs = (torch.atleast_2d(each[rows]) for each in hashes[:2])
    if arithmetic.has_kernels(rings):
        torch.ops.batchrules._add_sketch(
            rings, values, buckets, signs, hashes.column_starts, hashes.column_signs
        )
        return
    columns = hashes.column_buckets(rings.shape[1])
    step = max(1, linear.tile_size(gradient) // (len(rings) * values.shape[2]))
    for some, starts, flips in zip(*(each.split(step, 1) for each in (values, buckets, signs))):
        places = (starts[:, :, None] + columns) % rings.shape[1]
        signed = some * (flips[:, :, None] * hashes.column_signs)
        rings.scatter_add_(1, places.flatten(1).expand(len(rings), -1), signed.flatten(1))


def _add_formed(rings: Tensor, block: Outer, gradient: Gradient, hashes: Hashes) -> None:
    opened, height = Outer(block.first, *block.operands(rings.dtype)), linear.tile_height(gradient)
    for first in range(block.first, block.end, height):
        rows = slice(first, min(first + height, block.end))
        left, right = opened.between(rows.start, rows.stop).factors(opened.left.dtype)
        _add_rows(rings, arithmetic.product(left.mT, right), rows, gradient, hashes)


def _add_convolved(rings: Tensor, block: Outer, gradient: Gradient, hashes: Hashes) -> None:
    torch.ops.batchrules._add_sketch_of_product(
        rings,
        *block.factors(rings.dtype),
        *(each[block.first : block.end] for each in hashes[:2]),
        hashes.column_starts,
        hashes.column_signs,
    )


def _add_transformed(rings: Tensor, block: Outer, gradient: Gradient, hashes: Hashes) -> None:
    """The convolution as a product of spectra."""
    dim, rows = rings.shape[1], slice(block.first, block.end)
    columns = hashes.column_buckets(dim)

    def spectrum(factor: Tensor, buckets: Tensor, signs: Tensor) -> Tensor:
        sketch = factor.new_zeros(*factor.shape[:2], dim)
        return torch.fft.rfft(sketch.scatter_add_(2, buckets.expand_as(factor), factor * signs))

    step = max(1, linear.tile_size(gradient) // (4 * block.tokens * dim))
    for start in range(0, len(rings), step):
        samples = slice(start, start + step)
        left, right = block.of(samples).factors(rings.dtype)
        terms = spectrum(left, hashes.row_buckets[rows], hashes.row_signs[rows])
        terms *= spectrum(right, columns, hashes.column_signs)
        rings[samples] += torch.fft.irfft(terms.sum(1), dim)
