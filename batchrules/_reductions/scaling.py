"""Scales factors that are multiplied in 16 bits or TF32.

Scaling rounds a factor again, and where tokens cancel, that can move a sample's share by much more
than its own size. So the narrower factor is scaled and rounded first, and the norm of those very
numbers is taken again. Only the narrow factor's products are repeated.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, bundles, norms, precision
from batchrules._reductions.bundles import Key
from batchrules._reductions.gradient import Gradient
from batchrules._reductions.terms import Outer
from batchrules._reductions.token_products import wider_first

SLACK = 1.25 * 2.0**-precision.BFLOAT16_BITS  # The room under a bound that the rounding may take.
_HALF = torch.finfo(torch.float16)

Groups = Sequence[dict[Key, Gradient]]


def _tensors(groups: Groups) -> Iterator[Tensor]:
    return (tensor for group in groups for each in group.values() for tensor in each.tensors())


def has_narrow_operands(groups: Groups) -> bool:
    return any(t.itemsize == 2 and precision.rounds(t.device, True) for t in _tensors(groups))


def gain_for(limit: float) -> float:
    """It raises a clipped gradient's norm to about 2, where float16 factors do not underflow.

    It follows from the bound alone. Were it chosen from the batch, one sample could change how all
    the others are rounded.
    """
    return 2.0 ** min(max(math.floor(1 - math.log2(limit)), 0), 15)


def opened(gradient: Gradient) -> Gradient:
    """With the numbers that products will take, but for the narrow factors, which come later."""
    layout, dense, lookup = gradient.layout, gradient.dense, gradient.lookup
    blocks = []
    for block in gradient.blocks:
        left, right = block.operands(layout.wide)
        wide = _as_operand(wider_first(left, right)[0])
        blocks.append(_with_factor(Outer(block.first, left, right), wide, is_wide=True))
    if blocks and lookup:
        lookup = replace(lookup, rows=_as_operand(lookup.rows))
    if dense is not None and gradient.is_factored:  # All samples share it.
        dense = precision.as_operand(dense[:1]).expand_as(dense)
    return replace(gradient, dense=dense, blocks=blocks, lookup=lookup)


def _as_operand(factor: Tensor) -> Tensor:
    if not precision.rounds_by_itself(factor.dtype, factor.device):
        return factor
    return precision.as_operand(factor, _contiguous_like(factor))


def _contiguous_like(factor: Tensor) -> Tensor | None:
    """A place for the result of an elementwise step, which saves the sum a copy."""
    return None if factor.is_contiguous() else factor.new_empty(factor.shape)


def _with_factor(block: Outer, factor: Tensor, is_wide: bool) -> Outer:
    is_left = (block.left.shape[2] > block.right.shape[2]) == is_wide
    return replace(block, left=factor) if is_left else replace(block, right=factor)


def rounded_down(scales: Tensor) -> Tensor:
    """To numbers that every 16-bit dtype and TF32 hold exactly."""
    return precision.truncated(scales, precision.BFLOAT16_BITS)


class Scaling:
    """Scales the blocks of `groups` in place. The rest is left for the weighted sum.

    Attributes:
        gain: That of the bound if there are float16 factors, and else None.
        weights: [G, B], the scales times the gain.
    """

    def __init__(self, groups: Groups, found: norms.Squares, scales: Tensor, gain: Tensor) -> None:
        self._groups, self._found, self._scales = groups, found, scales
        in_half = any(tensor.dtype == torch.float16 for tensor in _tensors(groups))
        self.gain = gain if in_half else None
        self.weights = scales * gain if in_half else scales
        self._owners = [
            owner
            for _, places in found.bunches
            for owner, key, _ in places
            for _ in range(bundles.depth_of(key))
        ]

    def doubts(self, negligible: float) -> Tensor:
        """[G, B]: those of the norms, and the samples that float16 cannot hold once scaled."""
        found, weights = self._found, self.weights
        if self.gain is None:
            return found.doubts(negligible)
        outside = (weights < _HALF.tiny) | (weights > _HALF.max)
        if not found.bunches:
            return found.doubts(negligible) | outside
        # No element of a narrow factor is larger than the root of that factor's energy.
        energies = torch.cat([bunch.narrow_energies.to(weights) for bunch, _ in found.bunches])
        own = weights[arithmetic.constant(tuple(self._owners), weights.device, torch.int64)]
        overflows = (own > 1) & (energies.view_as(own).sqrt() * own > _HALF.max)
        outside |= found.by_group([overflows.flatten()], self._owners) > 0
        return found.doubts(negligible, self._underflow() / weights.square()) | outside

    def _underflow(self) -> Tensor:
        """The squared error of each gradient if all of its narrow factors are subnormal."""
        errors, size = [], self.weights.shape[1]
        for bunch, places in self._found.bunches:
            widths = []
            for owner, key, i in places:
                block = self._groups[owner][key].blocks[i]
                width = min(block.left.shape[2], block.right.shape[2])
                widths += [(width,)] * bundles.depth_of(key)
            energies = bunch.wide_energies.view(-1, size)
            table = arithmetic.constant(tuple(widths), energies.device, energies.dtype)
            errors.append((energies * table).flatten())
        return self._found.by_group(errors, self._owners) * (_HALF.tiny * _HALF.eps / 2) ** 2

    def apply(self, weights: Tensor, limits: Tensor) -> Tensor:
        """Returns [G, B]: the samples that are over their limit once they are rounded.

        Rounding is far within the slack, unless a sample was made to fit it.
        """
        squares = self._found.without_blocks() + self._found.margins
        if self._found.bunches:
            squares += self._scale_blocks(weights)
        return ~(squares.sqrt_().mul_(self._scales) <= limits)

    def _scale_blocks(self, weights: Tensor) -> Tensor:
        """Returns their part of the squared norms, as if they had not been scaled."""
        found, copies = self._found, {}

        def scale(owner: int, key: Key, i: int) -> Tensor:
            gradient, depth = self._groups[owner][key], bundles.depth_of(key)
            block = gradient.blocks[i]
            narrow = wider_first(*block.factors(block.left.dtype))[1]
            if (kind := (narrow.device, narrow.dtype)) not in copies:
                copies[kind] = weights.to(*kind)[:, :, None, None]
            own = copies[kind][owner] if depth == 1 else copies[kind][owner].repeat(depth, 1, 1)
            narrow = _as_operand(torch.mul(narrow, own, out=_contiguous_like(narrow)))
            blocks = list(gradient.blocks)
            blocks[i] = _with_factor(block, narrow, is_wide=False)
            self._groups[owner][key] = replace(gradient, blocks=blocks)
            return narrow

        values = [
            bunch.values_with(lambda i, places=places: scale(*places[i]))  # type: ignore[misc]
            for bunch, places in found.bunches
        ]
        squares = found.by_group(values, self._owners) / weights
        crossings = [
            (values, owner)
            for owner, group in enumerate(self._groups)
            for gradient in group.values()
            for values in norms.crossings(gradient)
        ]
        if crossings:
            squares += found.by_group(*zip(*crossings))
        return squares / weights


def unscaled(one: Gradient, weight: float) -> Gradient:
    """One sample's gradient, whose blocks have been scaled by that weight."""
    if weight == 1:
        return one
    pairs = [(block.first, *block.factors(one.layout.wide)) for block in one.blocks]
    return replace(one, blocks=[Outer(first, a / weight, b) for first, a, b in pairs])
