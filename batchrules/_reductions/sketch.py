"""Random projections, which users store. docs/reductions.md specifies them: change nothing here.

Element (i, j) of a parameter goes to bucket (h[i] + g[j]) mod k, with the sign s[i] t[j]. For an
outer product that is the circular convolution of its factors' own sketches, so both routes agree.
"""

import functools
import hashlib
import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, linear
from batchrules._reductions.gradient import Gradient, Layout
from batchrules._reductions.terms import Outer


class Hashes(NamedTuple):
    row_buckets: Tensor  # [R]
    row_signs: Tensor
    column_buckets: Tensor  # [C]. They are consecutive, in runs of k.
    column_signs: Tensor
    column_starts: Tensor  # The first bucket of each run.


@functools.lru_cache(maxsize=4096)
def hashes_of(name: str, layout: Layout, dim: int, seed: int) -> Hashes:
    rows, columns = layout.rows, layout.columns
    key = f"batchrules.project.1 {seed} {dim} {'x'.join(map(str, layout.shape))} {name}"
    stream = hashlib.shake_256(key.encode()).digest(8 * (rows + columns))
    words = struct.unpack(f"<{rows + columns}Q", stream)

    # Each run of k rows gets the start of a shuffle, so that no two of them share a bucket.
    buckets: list[int] = []
    for first in range(0, rows, dim):
        moved: dict[int, int] = {}
        for i, word in enumerate(words[first : min(first + dim, rows)]):
            other = i + (word >> 1) % (dim - i)
            buckets.append(moved.get(other, other))
            moved[other] = moved.get(i, i)

    with torch.inference_mode(False):
        indices = functools.partial(torch.tensor, dtype=torch.int64, device=layout.device)
        signs = indices([1 - 2 * (word & 1) for word in words]).to(layout.wide)
        starts = indices([(word >> 1) % dim for word in words[rows::dim]])
        places = torch.arange(columns, device=layout.device)
        runs = (starts[places // dim] + places) % dim
        return Hashes(indices(buckets), signs[:rows], runs, signs[rows:], starts)


def project(gradients: Mapping[str, Gradient], dim: int, seed: int, dtype: torch.dtype) -> Tensor:
    """[B, k]"""
    first = next(iter(gradients.values()))
    rings = torch.zeros(first.size, dim, dtype=dtype, device=first.layout.device)
    for name, gradient in gradients.items():
        layout = gradient.layout
        own = rings
        if (layout.wide, layout.device) != (dtype, rings.device):
            own = layout.zeros(first.size, dim)
        if layout.rows * layout.columns:
            _add_gradient(own, gradient, hashes_of(name, layout, dim, seed))
        if own is not rings:
            rings += own.to(rings.device)
    return rings


def _add_gradient(rings: Tensor, gradient: Gradient, hashes: Hashes) -> None:
    def add_rows(values: Tensor, rows: Tensor | slice) -> None:
        buckets, signs = (torch.atleast_2d(each[rows]) for each in hashes[:2])
        _add(rings, values.to(rings.dtype), buckets, signs, hashes, linear.tile_size(gradient))

    if gradient.dense is not None:
        add_rows(gradient.dense, slice(None))
    if gradient.lookup:  # Its spare rows are zeros.
        add_rows(gradient.lookup.rows, gradient.lookup.indices)
    for block in gradient.blocks:
        if _convolves(block, gradient, rings.shape[1]):
            _add_convolved(rings, block, hashes, linear.tile_size(gradient))
            continue
        opened, height = (
            Outer(block.first, *block.factors(rings.dtype)),
            linear.tile_height(gradient),
        )
        for first in range(block.first, block.end, height):
            rows = slice(first, min(first + height, block.end))
            left, right = opened.between(rows.start, rows.stop).factors(rings.dtype)
            add_rows(arithmetic.product(left.mT, right), rows)


def _convolves(block: Outer, gradient: Gradient, dim: int) -> bool:
    """Whether that is cheaper than forming, in multiply-adds of a product."""
    transform = 30 * dim * math.log2(dim + 1)
    scatter = 12 if gradient.layout.device.type == "cpu" else 200
    elements = (block.end - block.first) * gradient.layout.columns
    return (2 * block.tokens + 1) * transform < elements * (block.tokens + scatter)


def _add(
    rings: Tensor, values: Tensor, buckets: Tensor, signs: Tensor, hashes: Hashes, most: int
) -> None:
    """values [B, n, C], whose rows have the buckets and signs [B or 1, n]."""
    if arithmetic.has_kernels(rings):
        torch.ops.batchrules._add_sketch(
            rings, values, buckets, signs, hashes.column_starts, hashes.column_signs
        )
        return
    step = max(1, most // (len(rings) * values.shape[2]))
    for some, starts, flips in zip(*(each.split(step, 1) for each in (values, buckets, signs))):
        places = (starts[:, :, None] + hashes.column_buckets) % rings.shape[1]
        signed = some * (flips[:, :, None] * hashes.column_signs)
        rings.scatter_add_(1, places.flatten(1).expand(len(rings), -1), signed.flatten(1))


def _add_convolved(rings: Tensor, block: Outer, hashes: Hashes, most: int) -> None:
    dim, rows = rings.shape[1], slice(block.first, block.end)

    def spectrum(factor: Tensor, buckets: Tensor, signs: Tensor) -> Tensor:
        sketch = factor.new_zeros(*factor.shape[:2], dim)
        return torch.fft.rfft(sketch.scatter_add_(2, buckets.expand_as(factor), factor * signs))

    step = max(1, most // (4 * block.tokens * dim))
    for start in range(0, len(rings), step):
        samples = slice(start, start + step)
        left, right = block.of(samples).factors(rings.dtype)
        terms = spectrum(left, hashes.row_buckets[rows], hashes.row_signs[rows])
        terms *= spectrum(right, hashes.column_buckets, hashes.column_signs)
        rings[samples] += torch.fft.irfft(terms.sum(1), dim)
