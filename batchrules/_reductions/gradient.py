"""The gradients of one parameter for B samples: factored terms, and whatever came densely."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, precision
from batchrules._reductions.deferred import Deferred
from batchrules._reductions.experts import Experts
from batchrules._reductions.terms import Lookup, Outer, Patches


@dataclass(frozen=True)
class Layout:
    """A parameter, less its values. A complex one counts as its real and imaginary parts."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(parameter: Tensor) -> "Layout":
        return _layout(parameter.shape, parameter.dtype, parameter.device)

    @functools.cached_property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) > 1 else 1

    @functools.cached_property
    def columns(self) -> int:
        return math.prod(self.shape[len(self.shape) > 1 :]) * (1 + self.dtype.is_complex)

    @functools.cached_property
    def wide(self) -> torch.dtype:
        return precision.wide(self.dtype)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.wide, device=self.device)

    def as_matrices(self, tensors: Tensor) -> Tensor:
        """[N, *shape] -> [N, R, C]"""
        real = torch.view_as_real(tensors.resolve_conj()) if tensors.is_complex() else tensors
        return real.reshape(len(tensors), self.rows, self.columns)

    def as_sum(self, matrix: Tensor) -> Tensor:
        """[*, R, C] -> [*, *shape], in the matrix's precision."""
        shape = (*matrix.shape[:-2], *self.shape)
        if self.dtype.is_complex:
            return torch.view_as_complex(matrix.reshape(*shape, 2).contiguous())
        return matrix if matrix.shape == shape else matrix.reshape(shape)

    def as_parameter(self, matrix: Tensor) -> Tensor:
        """The same in the parameter's dtype."""
        return arithmetic.cast(self.as_sum(matrix), self.dtype)


_layout = functools.lru_cache(maxsize=1024)(Layout)


def widest(layouts: Sequence[Layout]) -> torch.dtype:
    """The dtype of a result that is over all these parameters."""
    return max((layout.wide for layout in layouts), key=lambda dtype: dtype.itemsize)


@dataclass(frozen=True)
class Gradient:
    """Beside terms, a dense part is the same for all samples, as a penalty's is."""

    layout: Layout
    size: int
    dense: Tensor | None = None  # [B, R, C]
    blocks: Sequence[Outer] = ()  # They share no row.
    lookup: Lookup | None = None  # Coalesced, unless it has positions. Its spare rows are zeros.
    deferred: Sequence[Deferred] = ()  # Then there are no blocks.

    @property
    def is_factored(self) -> bool:
        return bool(self.blocks or self.lookup or self.deferred)

    @property
    def experts(self) -> Experts | None:
        """Its only term, if that is of this kind. Other deferred terms are reduced by tiles."""
        if len(self.deferred) != 1 or self.lookup or self.dense is not None:
            return None
        return term if isinstance(term := self.deferred[0], Experts) else None

    @property
    def nbytes(self) -> int:
        """Of what it holds for each sample, in all."""
        return sum(tensor.nbytes for tensor in self.tensors() if not is_shared(tensor))

    def tensors(self) -> list[Tensor]:
        found = [] if self.dense is None else [self.dense]
        for block in self.blocks:
            right = block.right
            found += block.left, right.images if isinstance(right, Patches) else right
        if self.lookup:
            found += self.lookup.indices, self.lookup.rows
        for term in self.deferred:
            found += term.tensors()
        return found

    def map(self, change: Callable[[Tensor], Tensor]) -> "Gradient":
        """With a like tensor for each that came from the backward pass as it is."""

        def changed(factor: Tensor | Patches) -> Tensor | Patches:
            return (
                change(factor)
                if isinstance(factor, Tensor)
                else replace(factor, images=change(factor.images))
            )

        blocks = [replace(b, left=change(b.left), right=changed(b.right)) for b in self.blocks]
        dense = None if self.dense is None else change(self.dense)
        deferred = [term.map(change) for term in self.deferred]
        return replace(self, blocks=blocks, dense=dense, deferred=deferred)

    def of(self, samples: Tensor | slice) -> "Gradient":
        """Some of the samples."""
        size = len(range(self.size)[samples] if isinstance(samples, slice) else samples)
        if isinstance(samples, Tensor):
            samples = samples.to(self.layout.device)
        dense = self.dense
        if dense is not None:
            dense = dense[:1].expand(size, -1, -1) if is_shared(dense) else dense[samples]
        blocks = [block.of(samples) for block in self.blocks]
        lookup, deferred = (
            self.lookup and self.lookup.of(samples),
            [t.of(samples) for t in self.deferred],
        )
        return Gradient(self.layout, size, dense, blocks, lookup, deferred)

    def tiles(self, height: int, dtype: torch.dtype | None = None) -> Iterator[tuple[int, Tensor]]:
        """The gradients, formed some rows at a time: the first row, and a new [B, rows, C]."""
        layout, dtype = self.layout, dtype or self.layout.wide
        opened = [Outer(block.first, *block.operands(dtype)) for block in self.blocks]
        for first in range(0, layout.rows, height):
            yield first, self._tile(opened, first, min(first + height, layout.rows), dtype)

    def _tile(self, blocks: list[Outer], first: int, end: int, dtype: torch.dtype) -> Tensor:
        tile = None
        shape = (self.size, end - first, self.layout.columns)
        zeros = lambda: torch.zeros(shape, dtype=dtype, device=self.layout.device)
        for block in blocks:
            low, high = max(first, block.first), min(end, block.end)
            if low >= high:
                continue
            left, right = block.between(low, high).factors(block.left.dtype)
            formed = arithmetic.product(left.mT, right)
            if high - low == end - first:
                tile = formed
            else:
                tile = zeros() if tile is None else tile
                tile[:, low - first : high - first] = formed
        for term in self.deferred:
            for low, formed in term.formed(first, end, dtype):
                if tile is None and formed.shape == shape:
                    tile = formed
                else:
                    tile = zeros() if tile is None else tile
                    tile[:, low - first : low - first + formed.shape[1]].add_(formed)
        tile = zeros() if tile is None else tile
        if self.lookup:
            indices = self.lookup.indices - first
            inside = (indices >= 0) & (indices < end - first)
            samples = torch.arange(self.size, device=indices.device)[:, None]
            places = (samples * (end - first) + indices * inside).flatten()
            rows = self.lookup.rows.to(dtype).flatten(0, 1)
            if rows.is_cpu:  # Elsewhere, selecting would wait for the device.
                places, rows = places[inside.flatten()], rows[inside.flatten()]
            else:
                rows = rows.where(inside.view(-1, 1), 0)
            tile.view(-1, shape[2]).index_add_(0, places, rows)
        return tile if self.dense is None else tile.add_(self.dense[:, first:end])

    def formed(self, dtype: torch.dtype | None = None) -> Tensor:
        """[B, R, C]. It is the dense part itself if there is no other."""
        layout = self.layout
        if self.is_factored:
            return next(self.tiles(layout.rows, dtype))[1]
        if self.dense is None:
            return layout.zeros(self.size, layout.rows, layout.columns)
        return self.dense

    def of_one_sample(self) -> Tensor:
        """Its only row in the parameter's shape and dtype, or the K rows of a Jacobian."""
        with arithmetic.plain(self.layout.device.type):
            return self.layout.as_parameter(self.formed().squeeze(0))


def is_shared(dense: Tensor) -> bool:
    return dense.stride(0) == 0


def as_shared(dense: Tensor, size: int) -> Tensor:
    """[1, R, C] -> [size, R, C], which counts as shared even for one sample."""
    return dense.as_strided((size, *dense.shape[1:]), (0, *dense.stride()[1:]))
