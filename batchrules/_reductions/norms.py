"""Squared norms, each with a margin for its rounding.

Where tokens cancel, a squared norm from the factors is a small difference of large terms, and can
come out as anything, zero too. The errors of unlike pairs of tokens are independent, so they follow
the terms' absolute sum. A little is added for errors that all lean one way, which follow the reach.
And the squares of one factor may underflow while the other is huge, so the margin covers that too.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, linear, precision, token_products
from batchrules._reductions.gradient import Gradient, Layout, is_shared, widest
from batchrules._reductions.terms import Lookup, Outer
from batchrules._reductions.token_products import DIAGONAL, SUMS, VALUE, Bunch

NEGLIGIBLE = 1e-10  # A smaller norm need be exact only to a share of this, so that zero is quick.
# A sample is in doubt if its margin is a larger share of its square: in full precision, and else.
_DOUBT, _COARSE_DOUBT = 4e-3, 1.4e-2
_BLUR = 0.025**2  # Or if rounding each element of a factor may change its gradient by this share.

Group = Mapping[int, Gradient]  # Parameters that have one norm, by their numbers.


class Squares:
    """The squared norms of G groups. `values`, `margins` and all results are [G, B]."""

    def __init__(self, groups: Sequence[Group], scaled: bool = False) -> None:
        """If `scaled`, the factors are about to be scaled, rounded and measured again."""
        gradients = [each for group in groups for each in group.values()]
        self._count, self._size = len(groups), gradients[0].size
        self._dtype = widest([each.layout for each in gradients])
        self._device, self._scaled = gradients[0].layout.device, scaled
        self._rows: list[Tensor] = []  # Each [n, 5, B], for n parts of the squares.
        self._owners: list[int] = []  # The group of each part.
        self._weights: list[tuple[float, ...]] = []  # Of its sums in the margin, and three more.
        self._coarse, self._blurred = scaled, False
        self.bunches: list[
            tuple[Bunch, list[tuple[int, int, int]]]
        ] = []  # Group, parameter, block.
        self._measure(groups)

        self._sums = self._joined(self._rows)
        constants = arithmetic.constant(tuple(self._weights), self._device, self._dtype)
        self._constants = constants[:, :, None]
        margins = self._sums.abs().mul_(self._constants[:, : len(SUMS)]).sum(1)
        self._places = None if self._count == 1 else arithmetic.upload(self._owners, self._device)
        self.values = self._by_group(self._sums[:, VALUE], self._places)
        self.margins = self._by_group(margins.add_(self._constants[:, -3]), self._places)

    def _measure(self, groups: Sequence[Group]) -> None:
        places, blocks = [], []
        for owner, group in enumerate(groups):
            for number, gradient in group.items():
                self._add_others(owner, gradient)
                for i, block in enumerate(gradient.blocks):
                    layout = gradient.layout
                    if self._scaled or not _has_kernel(layout, block):
                        places.append((owner, number, i))
                        blocks.append((layout, block))
                        continue
                    sums = torch.ops.batchrules._outer_squares.default(*block.factors(layout.wide))
                    self._rows.append(sums[None])
                    self._note_block(owner, layout, block)
        for numbers in token_products.bunches(blocks):
            bunch = Bunch([blocks[i] for i in numbers])
            self._rows.append(bunch.sums)
            for i in numbers:
                self._note_block(places[i][0], *blocks[i])
            if self._scaled:
                self.bunches.append((bunch, [places[i] for i in numbers]))

    def _note_block(self, owner: int, layout: Layout, block: Outer) -> None:
        depth = block.end - block.first + layout.columns
        self._note(
            owner, layout, block.operand_dtype(layout.wide), depth, block.tokens, self._scaled
        )

    def _note(
        self, owner: int, layout: Layout, dtype: torch.dtype, depth: int, tokens: int, scaled: bool
    ) -> None:
        """For the five sums of products of tokens."""
        floats = torch.finfo(layout.wide)
        rounding = precision.rounding(dtype, layout.device)
        self._coarse |= rounding > 0
        rounding *= scaled or dtype.itemsize > 2  # 16 bits are multiplied as they are.
        self._blurred |= rounding > 0
        error = precision.summing_error(depth, dtype, layout.device)
        hidden = floats.tiny * tokens * depth
        self._owners.append(owner)
        self._weights.append(
            (0, error, 2 * floats.eps, 0, hidden, floats.tiny * tokens**2, rounding**2, not scaled)
        )

    def _add_others(self, owner: int, gradient: Gradient) -> None:
        layout, dense, lookup = gradient.layout, gradient.dense, gradient.lookup
        if experts := gradient.experts:  # They are scaled without rounding.
            self._rows.append(experts.sums(layout.wide)[None])
            dtype, tokens = experts.operand_dtype(layout.wide), experts.tokens[2].shape[1]
            return self._note(owner, layout, dtype, experts.depth, tokens, scaled=False)
        error = 0.0
        if gradient.deferred:  # Its tiles have all parts, and are summed as they are measured.
            dense = lookup = None
        elif bool(gradient.blocks) + bool(lookup) + (dense is not None) > 1:  # They can cancel.
            error = 2 * precision.summing_error(
                layout.rows + layout.columns, layout.wide, layout.device
            )
        elif (
            self._scaled
            and dense is not None
            and precision.rounds_by_itself(dense.dtype, layout.device)
        ):
            error = 2 * precision.rounding(dense.dtype, layout.device)  # The sum rounds them.
        floor = torch.finfo(layout.wide).tiny * max(layout.rows * layout.columns, 1)

        def add(values: Tensor, of_blocks: bool = False) -> None:
            self._rows.append(values.expand(1, len(SUMS), self._size))
            self._owners.append(owner)
            self._weights.append((error, 0, 0, 0, 0, floor, 0, not of_blocks))

        if gradient.deferred:
            tiles = gradient.tiles(linear.tile_height(gradient))
            add(torch.stack([arithmetic.squared_norms(tile) for _, tile in tiles]).sum(0))
        if lookup:
            add(arithmetic.squared_norms(lookup.rows))
        if dense is not None:
            add(arithmetic.squared_norms(dense[:1] if is_shared(dense) else dense))
            if lookup:
                add(_with_dense(replace(gradient, blocks=())))
        for values in crossings(gradient):
            add(values, of_blocks=True)
        if dense is None and not gradient.is_factored:
            add(layout.zeros(1))

    def _joined(self, rows: Sequence[Tensor]) -> Tensor:
        alike = lambda row: row if row.device == self._device else row.to(self._device)
        return arithmetic.cast(torch.cat(list(map(alike, rows))), self._dtype)

    def _by_group(self, rows: Tensor, owners: Tensor | None) -> Tensor:
        if owners is None:
            return rows.sum(0, keepdim=True)
        return rows.new_zeros(self._count, self._size).index_add_(0, owners, rows)

    def by_group(self, rows: Sequence[Tensor], owners: Sequence[int]) -> Tensor:
        """The sums of rows, each [n, B], that belong to these groups."""
        places = None if self._count == 1 else arithmetic.upload(owners, self._device)
        return self._by_group(self._joined(rows), places)

    def without_blocks(self) -> Tensor:
        """The part of `values` that does not depend on any block."""
        return self._by_group(self._sums[:, VALUE] * self._constants[:, -1], self._places)

    def doubts(self, negligible: float = NEGLIGIBLE, blur: Tensor | None = None) -> Tensor:
        """Where a square may be far off, or is not finite. `blur` is a further squared error."""
        values = self.values.clamp(min=negligible**2)
        sure = self.margins <= (_COARSE_DOUBT if self._coarse else _DOUBT) * values
        if self._blurred:
            own = self._by_group(self._sums[:, DIAGONAL] * self._constants[:, -2], self._places)
            sure &= (own if blur is None else own + blur) <= _BLUR * values
        return ~(sure & (values < math.inf))


def _has_kernel(layout: Layout, block: Outer) -> bool:
    return block.operand_dtype(layout.wide) == torch.float32 and precision.is_fused(layout.device)


def crossings(gradient: Gradient) -> Iterator[Tensor]:
    """[B] each: twice the inner products of its blocks with its other parts."""
    for block in gradient.blocks if gradient.lookup else ():
        assert gradient.lookup
        yield 2 * _across(block, gradient.lookup, gradient.layout.wide)
    if gradient.blocks and gradient.dense is not None:
        yield _with_dense(replace(gradient, lookup=None))


def _with_dense(gradient: Gradient) -> Tensor:
    assert gradient.dense is not None
    shared = gradient.dense[:1].to(gradient.layout.wide)
    return 2 * linear.factored_dot(gradient, shared)[:, 0]


def _across(block: Outer, lookup: Lookup, wide: torch.dtype) -> Tensor:
    """The inner product of a table's rows with the gradient of a head that is tied to it."""
    left, right = block.operands(wide)
    places = lookup.indices - block.first
    inside = (places >= 0) & (places < left.shape[2])
    picked = left.gather(2, (places * inside)[:, None].expand(-1, left.shape[1], -1))
    return arithmetic.product(right, lookup.rows.mT).mul_(picked * inside[:, None]).sum((1, 2))


def settle(one: Group) -> tuple[dict[int, Gradient], Tensor]:
    """One sample's gradients, formed wherever they can cancel, and their norm in float64.

    A sum gets these very numbers, so their own rounding does not matter. It stops at the first
    that is not finite.
    """
    settled, parts = {}, []
    for number, gradient in one.items():
        layout = gradient.layout
        if gradient.blocks or gradient.deferred or (gradient.lookup and gradient.dense is not None):
            lefts = [b.left for b in gradient.blocks] + [t.tokens[0] for t in gradient.deferred]
            narrow = all(left.itemsize == 2 for left in lefts)
            formed = gradient.formed(None if narrow else torch.float64)
            gradient = Gradient(layout, 1, arithmetic.cast(formed, layout.wide))
        settled[number] = gradient
        numbers = gradient.lookup.rows if gradient.lookup else gradient.dense
        if numbers is not None:
            parts.append(arithmetic.careful_norms(numbers.flatten()).cpu())
            if not parts[-1].isfinite():
                break
    nothing = torch.zeros((), dtype=torch.float64, device="cpu")
    return settled, arithmetic.careful_norms(torch.stack([nothing, *parts]))


def places_of(doubts: Tensor) -> list[list[int]]:
    """The group and the sample of each. This is the one wait for the device."""
    return [] if doubts.is_meta else doubts.cpu().nonzero().tolist()


def norms(groups: Sequence[Group], upper: bool = False) -> Tensor:
    """[G, B], with their margins if `upper`. They are float64 if any had to be settled."""
    found = Squares(groups)
    result = (found.values + found.margins if upper else found.values.clamp(min=0)).sqrt()
    for owner, sample in places_of(found.doubts()):
        one = {i: each.of(slice(sample, sample + 1)) for i, each in groups[owner].items()}
        result = result.double()
        result[owner, sample] = settle(one)[1]
    return result


def combined(norms: Tensor) -> Tensor:
    """[G, B] -> [B]"""
    if len(norms) == 1:
        return norms[0]
    if norms.dtype == torch.float64:
        return arithmetic.careful_norms(norms.T)
    return torch.linalg.vector_norm(norms, dim=0)
