"""Squared norms, each with a margin for its rounding.

Where tokens cancel, a squared norm from the factors is a small difference of large terms, and can
come out as anything, zero too. docs/contributing/margin.md derives the margin that covers this.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, bundles, linear, precision, token_products
from batchrules._reductions.bundles import Key
from batchrules._reductions.doubts import AtOnce
from batchrules._reductions.gradient import Gradient, Layout, is_shared, widest
from batchrules._reductions.terms import Lookup, Outer
from batchrules._reductions.token_products import DIAGONAL, SUMS, VALUE, Bunch

NEGLIGIBLE = 1e-10  # A smaller norm need be exact only to a share of this, so that zero is quick.
# A sample is in doubt if its margin is a larger share of its square: in full precision, and else.
_DOUBT, _COARSE_DOUBT = 4e-3, 1.4e-2
_BLUR = 0.025**2  # Or if rounding each element of a factor may change its gradient by this share.

Group = Mapping[Any, Gradient]  # Parameters that have one norm, by their keys.


class _Part(NamedTuple):
    """One part of a group's square. The first five fields weigh its five sums in the margin."""

    value: float = 0
    absolute: float = 0
    reach: float = 0
    diagonal: float = 0
    energy: float = 0
    floor: float = 0  # It is added to the margin, for what may underflow.
    blur: float = 0  # The squared share by which an element of a factor is rounded.
    stays: bool = True  # Whether it is left as it is when the blocks are scaled.
    group: int = 0


class _Table(NamedTuple):
    """The fields of N parts, on the device."""

    weights: Tensor  # [5, N, 1]
    floors: Tensor  # [G, 1]
    blurs: Tensor  # [N, 1]
    stays: Tensor  # [N, 1]


@functools.lru_cache(maxsize=256)
def _table(parts: tuple[_Part, ...], count: int, device: torch.device, dtype: Any) -> _Table:
    floors = [0.0] * count
    for part in parts:
        floors[part.group] += part.floor
    columns = (
        tuple(tuple((part[i],) for part in parts) for i in SUMS),
        tuple((floor,) for floor in floors),
        tuple((part.blur,) for part in parts),
        tuple((part.stays,) for part in parts),
    )
    return _Table(*(arithmetic.constant(column, device, dtype) for column in columns))


class Squares:
    """The squared norms of G groups. `values`, `margins` and all results are [G, B]."""

    def __init__(
        self, groups: Sequence[Group], scaled: bool = False, device: torch.device | None = None
    ) -> None:
        """If `scaled`, the factors are about to be scaled, rounded and measured again."""
        key, first = next(iter(groups[0].items()))
        self._count, self._size = len(groups), first.size // bundles.depth_of(key)
        self._dtype = widest([each.layout for group in groups for each in group.values()])
        self._device, self._scaled = device or first.layout.device, scaled
        self._columns: list[Tensor] = []  # Each [5, n * B], for n parts.
        self._parts: list[_Part] = []
        self._coarse, self._blurred = scaled, False
        # With each bunch, the group, the key and the place of each of its blocks.
        self.bunches: list[tuple[Bunch, list[tuple[int, Key, int]]]] = []
        self._measure(groups)

        self._sums = self._joined(self._columns, 1).view(len(SUMS), -1, self._size)
        self._table = _table(tuple(self._parts), self._count, self._device, self._dtype)
        self._places = self._upload([part.group for part in self._parts])
        margins = self._sums.abs().mul_(self._table.weights).sum(0)
        self.values = self._by_group(self._sums[VALUE], self._places)
        self.margins = self._by_group(margins, self._places).add_(self._table.floors)

    def _measure(self, groups: Sequence[Group]) -> None:
        places, blocks = [], []
        for owner, group in enumerate(groups):
            for key, gradient in group.items():
                layout = gradient.layout
                if not gradient.blocks or gradient.dense is not None or gradient.lookup:
                    self._add_others(owner, gradient)
                for i, block in enumerate(gradient.blocks):
                    if self._scaled or not _has_kernel(layout, block):
                        places.append((owner, key, i))
                        blocks.append((layout, block))
                        continue
                    factors = block.factors(layout.wide)
                    self._columns.append(torch.ops.batchrules._outer_squares.default(*factors))
                    self._note_block(owner, layout, block)
        for numbers in token_products.bunches(blocks):
            bunch = Bunch([blocks[i] for i in numbers])
            self._columns.append(bunch.sums)
            for i in numbers:
                self._note_block(places[i][0], *blocks[i])
            if self._scaled:
                self.bunches.append((bunch, [places[i] for i in numbers]))

    def _note_block(self, owner: int, layout: Layout, block: Outer) -> None:
        samples, tokens, rows = block.left.shape
        dtype, depth = block.operand_dtype(layout.wide), rows + layout.columns
        part = self._of_tokens(owner, layout, dtype, depth, tokens, self._scaled)
        self._parts += [part] * (samples // self._size)

    def _of_tokens(
        self, owner: int, layout: Layout, dtype: torch.dtype, depth: int, tokens: int, scaled: bool
    ) -> _Part:
        """For the five sums of products of tokens."""
        floats = torch.finfo(layout.wide)
        rounding = precision.rounding(dtype, layout.device)
        self._coarse |= rounding > 0
        rounding *= scaled or dtype.itemsize > 2  # 16 bits are multiplied as they are.
        self._blurred |= rounding > 0
        return _Part(
            absolute=precision.summing_error(depth, dtype, layout.device),
            reach=2 * floats.eps,
            energy=floats.tiny * tokens * depth,
            floor=floats.tiny * tokens**2,
            blur=rounding**2,
            stays=not scaled,
            group=owner,
        )

    def _add_others(self, owner: int, gradient: Gradient) -> None:
        layout, dense, lookup = gradient.layout, gradient.dense, gradient.lookup
        if experts := gradient.experts:  # They are scaled without rounding.
            self._columns.append(experts.sums(layout.wide))
            dtype, tokens = experts.operand_dtype(layout.wide), experts.tokens[2].shape[1]
            self._parts.append(self._of_tokens(owner, layout, dtype, experts.depth, tokens, False))
            return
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

        def add(values: Tensor, stays: bool = True) -> None:
            self._columns.append(values.expand(len(SUMS), self._size))
            self._parts.append(_Part(value=error, floor=floor, stays=stays, group=owner))

        if gradient.deferred:
            tiles = gradient.tiles(linear.tile_height(gradient))
            add(torch.stack([arithmetic.squared_norms(tile) for _, tile in tiles]).sum(0))
        if lookup:
            add(arithmetic.squared_norms(lookup.rows))
        if dense is not None:
            add(arithmetic.squared_norms(dense[:1] if is_shared(dense) else dense))
            if lookup:
                add(_with_dense(replace(gradient, blocks=())))
        for values in crossings(gradient) if gradient.blocks else ():
            add(values, stays=False)
        if dense is None and not gradient.is_factored:
            add(layout.zeros(1))

    def _joined(self, columns: Sequence[Tensor], dim: int) -> Tensor:
        device = self._device
        alike = [each if each.device == device else each.to(device) for each in columns]
        return arithmetic.cast(torch.cat(alike, dim), self._dtype)

    def _upload(self, owners: Sequence[int]) -> Tensor | None:
        if self._count == 1:
            return None
        return arithmetic.constant(tuple(owners), self._device, torch.int64)

    def _by_group(self, rows: Tensor, owners: Tensor | None) -> Tensor:
        if owners is None:
            return rows.sum(0, keepdim=True)
        return rows.new_zeros(self._count, self._size).index_add_(0, owners, rows)

    def by_group(self, values: Sequence[Tensor], owners: Sequence[int]) -> Tensor:
        """The sums of values, each [n * B], where every B of them belong to one of these groups."""
        return self._by_group(self._joined(values, 0).view(-1, self._size), self._upload(owners))

    def without_blocks(self) -> Tensor:
        """The part of `values` that does not depend on any block."""
        return self._by_group(self._sums[VALUE] * self._table.stays, self._places)

    def doubts(self, negligible: float = NEGLIGIBLE, blur: Tensor | None = None) -> Tensor:
        """Where a square may be far off, or is not finite. `blur` is a further squared error."""
        values = self.values.clamp(min=negligible**2)
        sure = self.margins <= (_COARSE_DOUBT if self._coarse else _DOUBT) * values
        if self._blurred:
            own = self._by_group(self._sums[DIAGONAL] * self._table.blurs, self._places)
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


def settle(one: Group) -> tuple[dict[Any, Gradient], Tensor]:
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
            gradient = Gradient(layout, gradient.size, arithmetic.cast(formed, layout.wide))
        settled[number] = gradient
        numbers = gradient.lookup.rows if gradient.lookup else gradient.dense
        if numbers is not None:
            parts.append(arithmetic.careful_norms(numbers.flatten()).cpu())
            if not parts[-1].isfinite():
                break
    nothing = torch.zeros((), dtype=torch.float64, device="cpu")
    return settled, arithmetic.careful_norms(torch.stack([nothing, *parts]))


def norms(groups: Sequence[Group], upper: bool = False, looks: AtOnce | None = None) -> Tensor:
    """[G, B], with their margins if `upper`. They are float64 if any had to be settled."""
    found = Squares(groups)
    result = (found.values + found.margins if upper else found.values.clamp(min=0)).sqrt()
    for owner, sample in (looks or AtOnce()).places(found.doubts()):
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
