"""A stack of matrices, of which each token has used one: the experts of a mixture.

Tokens of different experts are orthogonal, so a squared norm needs the pairs within each alone. A
weighted sum sorts all samples' tokens by expert, and is then the products of a plain step.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, precision
from batchrules._reductions.deferred import Deferred

_LEAST_STRIP = 128  # A product with fewer rows is slow.


@dataclass(frozen=True)
class Experts(Deferred):
    """Each token adds left^T right, of R x C, to the matrix of its expert.

    Its tokens are left [B, T, R], right [B, T, C] and the experts [B, T]. One whose expert is
    `count` has none, and its factors may hold anything.
    """

    count: int
    height: int  # The parameter's rows that each matrix takes: 1 if the stack is its first dim.

    @property
    def blank(self) -> tuple[float, ...]:
        return 0, 0, self.count

    def is_like(self, other: Deferred) -> bool:
        form = lambda it: (it.first, it.count, it.height, it.tokens[0].shape[2], it.tokens[0].dtype)
        return isinstance(other, Experts) and form(self) == form(other)

    @property
    def depth(self) -> int:
        return self.tokens[0].shape[2] + self.tokens[1].shape[2]

    def operand_dtype(self, wide: torch.dtype) -> torch.dtype:
        """The range of float16 is too small for any weights."""
        left, right = self.tokens[:2]
        given = left.dtype if left.dtype == right.dtype != torch.float16 else wide
        return precision.operand_dtype(given, wide, left.device)

    def _operands(self, left: Tensor, right: Tensor, wide: torch.dtype) -> list[Tensor]:
        dtype = self.operand_dtype(wide)
        return [precision.as_operand(arithmetic.cast(each, dtype)) for each in (left, right)]

    @functools.cached_property
    def _rows(self) -> list[Tensor]:
        """Both factors, [B * T, *]."""
        return [each.flatten(0, 1) for each in self.tokens[:2]]

    # Each sample's tokens by expert. This waits for the device.

    @functools.cached_property
    def _sorted(self) -> tuple[Tensor, Tensor, Tensor, list[int]]:
        """The order [B, T], the starts and the counts [B, E], and each expert's largest count."""
        experts = self.tokens[2]
        counts = _counts(experts, self.count)
        order = experts.argsort(dim=1, stable=True)
        return order, counts.cumsum(1) - counts, counts, counts.amax(0).tolist()

    def _padded(self, some: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Both factors, [B * n, the largest count, *], and which of their rows are padding."""
        order, starts, counts, largest = self._sorted
        (size, length), numbers = order.shape, arithmetic.upload(some, order.device)
        ranks = torch.arange(max(largest[i] for i in some), device=order.device)
        places = order.gather(
            1, (starts[:, numbers, None] + ranks).flatten(1).clamp_(max=length - 1)
        )
        places += torch.arange(0, size * length, length, device=order.device)[:, None]
        left, right = (
            each.index_select(0, places.flatten()).view(size * len(some), len(ranks), -1)
            for each in self._rows
        )
        return left, right, (ranks >= counts[:, numbers, None]).flatten(0, 1)

    def formed(self, first: int, end: int, dtype: torch.dtype) -> Iterator[tuple[int, Tensor]]:
        size, rows = len(self.tokens[0]), self.tokens[0].shape[2] // self.height
        for expert, largest in enumerate(self._sorted[3]):
            start = self.first + expert * self.height
            low, high = max(first - start, 0), min(end - start, self.height)
            if low < high and largest:
                left, right, padding = self._padded([expert])
                left = left[:, :, low * rows : high * rows]
                factors = (each.masked_fill_(padding[:, :, None], 0) for each in (left, right))
                left, right = (arithmetic.cast(each, self.operand_dtype(dtype)) for each in factors)
                yield start + low, arithmetic.product(left.mT, right).reshape(size, high - low, -1)

    # Norms.

    def sums(self, wide: torch.dtype) -> Tensor:
        """[5, B], as in `token_products.py`."""
        left, right, experts = self.tokens
        size, length = experts.shape
        if self.operand_dtype(wide) == torch.float32 and precision.is_fused(left.device):
            groups = experts.masked_fill(experts == self.count, -1)
            return torch.ops.batchrules._outer_squares(*self._operands(left, right, wide), groups)
        # The products of all pairs of tokens, as a multiple of the weights' own product.
        cost = length * self.depth / (left.shape[2] * right.shape[2])
        if left.is_meta or cost < (1 if left.is_cpu else 4):
            step = max(1, arithmetic.tile_size(left.device) // length**2)
            pieces = zip(*(each.split(step) for each in self.tokens))
            return torch.cat([self._pairs(a, b, own, wide) for a, b, own in pieces], 1)
        total = left.new_zeros(5, size, dtype=wide)
        for some in self._alike():
            left, right, padding = self._padded(some)
            total += self._pairs(left, right, padding * self.count, wide).view(5, size, -1).sum(2)
        return total

    def _alike(self) -> Iterator[list[int]]:
        """Experts that are padded to one count, which is at most twice their own."""
        largest, left = self._sorted[3], self.tokens[0]
        waiting = sorted(filter(largest.__getitem__, range(self.count)), key=largest.__getitem__)
        while waiting:
            most = largest[waiting[-1]]
            fit = 2 * arithmetic.tile_size(left.device) // (len(left) * most * (most + self.depth))
            some = [i for i in waiting[-max(fit, 1) :] if 2 * largest[i] >= most]
            del waiting[-len(some) :]
            yield some

    def _pairs(self, left: Tensor, right: Tensor, experts: Tensor, wide: torch.dtype) -> Tensor:
        """[5, n] for n rows of T tokens. The T x T products are made a strip at a time."""
        factors, unused = self._operands(left, right, wide), experts == self.count
        ids = experts.int()
        others = ids.masked_fill(unused, -1)[:, None]
        height = max(_LEAST_STRIP, 2 * arithmetic.tile_size(left.device) // experts.numel())

        def strip(top: int) -> Tensor:
            """[4, n, height]: each token's sum, absolute sum, own term and energy."""
            some = slice(top, top + height)
            lefts, rights = (arithmetic.product(a[:, some], a.mT) for a in factors)
            energy = lefts.diagonal(top, 1, 2) + rights.diagonal(top, 1, 2)
            terms = lefts.mul_(rights).masked_fill_(ids[:, some, None] != others, 0)
            sums = terms.sum(2), terms.abs_().sum(2), terms.diagonal(top, 1, 2)
            return torch.stack([*sums, energy.masked_fill_(unused[:, some], 0)])

        strips = [strip(top) for top in range(0, experts.shape[1], height)]
        tokens = torch.cat(strips, 2) if len(strips) > 1 else strips[0]
        reaches = tokens.new_zeros(len(experts), self.count + 1)
        reaches.scatter_add_(1, experts, tokens[2].sqrt())
        value, absolute, diagonal, energy = tokens.sum(2)
        return torch.stack([value, absolute, reaches.square_().sum(1), diagonal, energy])

    # Weighted sums.

    def add_weighted(self, total: Tensor, weights: Tensor | None, is_blank: bool) -> None:
        """To the parameter's [rows, columns], in place. If it `is_blank`, it may hold anything."""
        (left, right), experts = self._rows, self.tokens[2]
        rows = total[self.first : self.first + self.count * self.height]
        matrices = rows.view(self.count, left.shape[1], right.shape[1])
        weights = None if weights is None else weights[:, None].expand_as(experts).flatten()
        order = experts.flatten().argsort(stable=True)
        counts = _counts(experts.reshape(1, -1), self.count)[0]
        fused = weights is not None and left.dtype == right.dtype == total.dtype
        fused = (
            fused
            and arithmetic.has_kernels(total)
            and not precision.rounding(left.dtype, left.device)
        )
        if is_blank and not (fused and len(rows) == len(total)):
            total.zero_()

        def pieces(places: Tensor, padding: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
            a, b = (each.index_select(0, places) for each in (left, right))
            if padding is not None:
                a, b = (each.masked_fill_(padding[:, None], 0) for each in (a, b))
            a, b = self._operands(a, b, total.dtype)
            if weights is None:
                return iter([(a, b)])
            if a.shape[1] < b.shape[1]:
                return ((each, b) for each in _scaled(a, weights[places]))
            return ((a, each) for each in _scaled(b, weights[places]))

        if precision.is_fused(total.device):  # There is no device to wait for.
            sizes = counts.tolist()
            for matrix, places in zip(matrices, order[: sum(sizes)].split(sizes)):
                if fused and weights is not None and len(places):
                    a, b = (each.index_select(0, places)[:, None] for each in (left, right))
                    product = torch.ops.batchrules._weighted_product.default
                    product(matrix, a, b, weights[places], not is_blank)
                elif len(places):
                    for a, b in pieces(places, None):
                        arithmetic.add_product(matrix, a.T, b)
                elif is_blank:
                    matrix.zero_()
            return
        owners, slots, padding = _tiles(counts, len(order))
        step = max(1, 4 * arithmetic.tile_size(total.device) // matrices[0].numel())
        for own, *some in zip(*(each.split(step) for each in (owners, order[slots], padding))):
            for pair in pieces(*(each.flatten() for each in some)):
                a, b = (each.unflatten(0, (len(own), -1)) for each in pair)
                matrices.index_add_(0, own, arithmetic.product(a.mT, b))


def _counts(experts: Tensor, count: int) -> Tensor:
    """[B, T] -> [B, count]"""
    counts = experts.new_zeros(len(experts), count + 1)
    return counts.scatter_add_(1, experts, torch.ones_like(experts))[:, :count]


def _scaled(factor: Tensor, weights: Tensor) -> list[Tensor]:
    """Operands whose sum is the scaled factor. It may be overwritten.

    Where products round their operands, a clipped sum's weights have 8 bits. The rounded value and
    its remainder are then exact, so that tokens cancel in the sum as they did in the norm.
    """
    if not precision.rounding(factor.dtype, factor.device):
        return [factor.mul_(weights[:, None])]
    exact = factor * weights[:, None]
    rounded = precision.as_operand(exact.to(factor.dtype))
    return [rounded, (exact - rounded).to(factor.dtype)]


def _tiles(counts: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts sorted tokens into tiles of one expert each, whose number does not depend on `counts`.

    Returns each tile's expert [n], its tokens [n, side], and which of those are padding.
    """
    side = 8 * -(-length // (16 * len(counts)))
    tiles = torch.arange(length // side + len(counts), device=counts.device)
    taken = (counts + side - 1) // side
    ends, lasts = taken.cumsum(0), counts.cumsum(0)
    owners = torch.searchsorted(ends, tiles, right=True).clamp_(max=len(counts) - 1)
    starts = tiles * side + (lasts - counts - (ends - taken) * side)[owners]
    slots = starts[:, None] + torch.arange(side, device=counts.device)
    return owners, slots.clamp(max=length - 1), slots >= lasts[owners, None]
