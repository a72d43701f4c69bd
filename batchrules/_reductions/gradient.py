"""The gradients of one parameter for B samples: factored terms, and whatever came densely."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchrules._reductions import arithmetic
from batchrules._reductions.terms import Lookup, Outer, Patches, Term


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
        return arithmetic.wide(self.dtype)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.wide, device=self.device)

    def as_matrices(self, tensors: Tensor) -> Tensor:
        """[N, *shape] -> [N, R, C]"""
        real = torch.view_as_real(tensors.resolve_conj()) if tensors.is_complex() else tensors
        return real.reshape(len(tensors), self.rows, self.columns)

    def as_parameter(self, matrix: Tensor) -> Tensor:
        """[*, R, C] -> [*, *shape], in the parameter's dtype."""
        shape = (*matrix.shape[:-2], *self.shape)
        if self.dtype.is_complex:
            return torch.view_as_complex(matrix.reshape(*shape, 2).contiguous()).to(self.dtype)
        return arithmetic.cast(
            matrix if matrix.shape == shape else matrix.reshape(shape), self.dtype
        )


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
    lookup: Lookup | None = None  # Coalesced.

    @property
    def is_factored(self) -> bool:
        return bool(self.blocks or self.lookup)

    @property
    def terms(self) -> list[Term]:
        return [*self.blocks, *([self.lookup] if self.lookup else [])]

    def tensors(self) -> Iterator[Tensor]:
        if self.dense is not None:
            yield self.dense
        for block in self.blocks:
            yield block.left
            yield block.right if isinstance(block.right, Tensor) else block.right.images
        if self.lookup:
            yield from (self.lookup.indices, self.lookup.rows)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Gradient":
        """With a like tensor for each that came from the backward pass as it is."""

        def changed(factor: Tensor | Patches) -> Tensor | Patches:
            return (
                change(factor)
                if isinstance(factor, Tensor)
                else replace(factor, images=change(factor.images))
            )

        blocks = [Outer(each.first, change(each.left), changed(each.right)) for each in self.blocks]
        return replace(
            self, blocks=blocks, dense=None if self.dense is None else change(self.dense)
        )

    def of(self, samples: Tensor | slice) -> "Gradient":
        """Some of the samples."""
        size = len(range(self.size)[samples] if isinstance(samples, slice) else samples)
        dense = self.dense
        if dense is not None:
            dense = dense[:1].expand(size, -1, -1) if is_shared(dense) else dense[samples]
        blocks = [block.of(samples) for block in self.blocks]
        return Gradient(self.layout, size, dense, blocks, self.lookup and self.lookup.of(samples))

    def tiles(self, height: int, dtype: torch.dtype | None = None) -> Iterator[tuple[int, Tensor]]:
        """The gradients, formed some rows at a time: the first row, and a new [B, rows, C]."""
        layout, dtype = self.layout, dtype or self.layout.wide
        opened = [Outer(block.first, *block.factors(dtype)) for block in self.blocks]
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
            left, right = block.between(low, high).factors(dtype)
            formed = arithmetic.product(left.mT, right)
            if high - low == end - first:
                tile = formed
            else:
                tile = zeros() if tile is None else tile
                tile[:, low - first : high - first] = formed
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

    def stored(self) -> "Gradient":
        return Gradient(self.layout, self.size, self.formed())


def is_shared(dense: Tensor) -> bool:
    return dense.stride(0) == 0


def assemble(layout: Layout, size: int, dense: Tensor | None, terms: Sequence[Term]) -> Gradient:
    """From [B, R, C] and any terms. Uses of the same rows are joined along T."""
    blocks = _disjoint([term for term in terms if isinstance(term, Outer)], layout)
    lookup = None
    if lookups := [term for term in terms if isinstance(term, Lookup)]:
        indices, rows = zip(*((each.indices, each.rows) for each in lookups))
        lookup = Lookup(_joined(indices), _joined(rows)).coalesced(layout.wide)
    gradient = Gradient(layout, size, dense, blocks, lookup)
    held = sum(block.tokens * (block.end - block.first + layout.columns) for block in blocks)
    held += math.prod(lookup.rows.shape[1:]) if lookup else 0
    if terms and (held > layout.rows * layout.columns or not (dense is None or is_shared(dense))):
        return gradient.stored()
    return gradient


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors), 1) if len(tensors) > 1 else tensors[0]


def _disjoint(terms: list[Outer], layout: Layout) -> list[Outer]:
    if len(terms) < 2:
        return terms
    edges = sorted({edge for term in terms for edge in (term.first, term.end)})
    blocks = []
    for first, end in itertools.pairwise(edges):
        uses = [term.between(first, end) for term in terms if term.first <= first < term.end]
        if len(uses) > 1:
            lefts, rights = zip(*(use.factors(layout.wide) for use in uses))
            uses = [Outer(first, _joined(lefts), _joined(rights))]
        blocks += uses
    return blocks


def of(parameter: Tensor, dense: Tensor | None, terms: Sequence[Term], row: int) -> Tensor | None:
    """One sample's gradient, in the parameter's shape."""
    if not terms:
        return None if dense is None else dense[row]
    layout, one = Layout.of(parameter), slice(row, row + 1)
    with arithmetic.plain(parameter.device.type):
        matrix = None if dense is None else layout.as_matrices(dense[one])
        gradient = assemble(layout, 1, matrix, [term.of(one) for term in terms])
        return layout.as_parameter(gradient.formed()[0])


def concatenate(parts: Sequence[Gradient]) -> Gradient:
    """The samples of all parts, which may have used the parameter in different ways."""
    layout, size = parts[0].layout, sum(part.size for part in parts)
    if len(parts) == 1:
        return parts[0]
    if any(part.dense is not None for part in parts):
        return Gradient(layout, size, torch.cat([part.formed() for part in parts]))

    starts = [0, *itertools.accumulate(part.size for part in parts)]

    def padded(pieces: dict[int, Tensor], fill: int = 0) -> Tensor:
        """By the part's number -> [B, longest T, *]"""
        like, longest = next(iter(pieces.values())), max(p.shape[1] for p in pieces.values())
        if len(pieces) == len(parts) and all(p.shape[1] == longest for p in pieces.values()):
            return torch.cat(list(pieces.values()))
        whole = like.new_full((size, longest, *like.shape[2:]), fill)
        for i, piece in pieces.items():
            whole[starts[i] : starts[i + 1], : piece.shape[1]] = piece
        return whole

    by_rows: dict[tuple[int, int], dict[int, tuple[Tensor, Tensor]]] = {}
    for i, part in enumerate(parts):
        for block in part.blocks:
            by_rows.setdefault((block.first, block.end), {})[i] = block.factors(layout.wide)
    blocks = [
        Outer(first, *(padded({i: pair[side] for i, pair in pairs.items()}) for side in (0, 1)))
        for (first, _), pairs in by_rows.items()
    ]
    lookup = None
    if lookups := {i: part.lookup for i, part in enumerate(parts) if part.lookup}:
        indices = padded({i: each.indices for i, each in lookups.items()}, -1)
        lookup = Lookup(indices, padded({i: each.rows for i, each in lookups.items()}))
    return Gradient(layout, size, None, _disjoint(blocks, layout), lookup)


def summed(gradient: Gradient, count: int) -> Gradient:
    """Each run of `count` samples as one."""
    if count == 1:
        return gradient
    layout, size = gradient.layout, gradient.size // count
    merge = lambda tensor: tensor.reshape(size, -1, *tensor.shape[2:])
    terms: list[Term] = [
        Outer(b.first, *map(merge, b.factors(layout.wide))) for b in gradient.blocks
    ]
    if gradient.lookup:
        terms.append(Lookup(merge(gradient.lookup.indices), merge(gradient.lookup.rows)))
    dense = gradient.dense
    if dense is not None and is_shared(dense):
        dense = (dense[:1].to(layout.wide) * count).expand(size, -1, -1)
    elif dense is not None:
        dense = dense.unflatten(0, (size, count)).sum(1, dtype=layout.wide)
    return assemble(layout, size, dense, terms)
