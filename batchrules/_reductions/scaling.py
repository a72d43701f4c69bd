"""Scales factors that are multiplied in 16 bits or TF32.

Scaling rounds a factor again, and where tokens cancel, that can move a sample's share by much more
than its own size. So the narrower factor is scaled and rounded first, and the norm of those very
numbers is taken again. Only the narrow factor's products are repeated.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, norms, precision
from batchrules._reductions.gradient import Gradient
from batchrules._reductions.terms import Outer
from batchrules._reductions.token_products import wider_first

SLACK = 1.25 * 2.0**-precision.BFLOAT16_BITS  # The room under a bound that the rounding may take.
_HALF = torch.finfo(torch.float16)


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
    """The gradients of `groups` are scaled in place: their blocks at once, the rest by `weights`.

    Attributes:
        gain: A power of two by which all scales are raised, to keep float16 factors in range.
        weights: [G, B], the scales times the gain. Blocks of a sample in doubt keep a weight of 1.
        doubts: [G, B]
    """

    def __init__(
        self,
        groups: Sequence[dict[int, Gradient]],
        found: norms.Squares,
        scales: Tensor,
        limits: Tensor,
        negligible: float,
    ) -> None:
        self._groups, self._found = groups, found
        tensors = (t for group in groups for each in group.values() for t in each.tensors())
        self.gain, weights, blur = None, scales, None
        if any(tensor.dtype == torch.float16 for tensor in tensors):
            largest = scales.where(found.values > 0, 0).amax().clamp(min=2.0**-100)
            self.gain = 0.5 / precision.truncated(largest, 1)
            weights = (scales * self.gain).clamp(max=1)
            blur = self._underflow() / weights.square()
        self.doubts = found.doubts(negligible, blur)
        if self.gain is not None:
            self.doubts |= weights < _HALF.tiny
        self.weights = weights.masked_fill(self.doubts, 1)
        squares = found.without_blocks() + found.margins
        if found.bunches:
            squares += self._scale_blocks()
        # Rounding is far within the slack, unless a sample was made to fit it.
        self.doubts |= ~(squares.sqrt_().mul_(scales) <= limits)

    def _underflow(self) -> Tensor | float:
        """The squared error of each gradient if all of its narrow factors are subnormal."""
        rows, owners = [], []
        for bunch, places in self._found.bunches:
            blocks = [self._groups[owner][number].blocks[i] for owner, number, i in places]
            widths = [[min(block.left.shape[2], block.right.shape[2])] for block in blocks]
            energies = bunch.wide_energies
            rows.append(energies * arithmetic.upload(widths, energies.device, energies.dtype))
            owners += [place[0] for place in places]
        return self._found.by_group(rows, owners) * (_HALF.tiny * _HALF.eps / 2) ** 2 if rows else 0

    def _scale_blocks(self) -> Tensor:
        """Returns their part of the squared norms, as if they had not been scaled."""
        found, copies = self._found, {}

        def scale(owner: int, number: int, i: int) -> Tensor:
            gradient = self._groups[owner][number]
            block = gradient.blocks[i]
            narrow = wider_first(*block.factors(block.left.dtype))[1]
            if (kind := (narrow.device, narrow.dtype)) not in copies:
                copies[kind] = self.weights.to(*kind)[:, :, None, None]
            narrow = torch.mul(narrow, copies[kind][owner], out=_contiguous_like(narrow))
            narrow = _as_operand(narrow)
            blocks = list(gradient.blocks)
            blocks[i] = _with_factor(block, narrow, is_wide=False)
            self._groups[owner][number] = replace(gradient, blocks=blocks)
            return narrow

        rows, owners = [], []
        for bunch, places in found.bunches:
            rows.append(bunch.values_with(lambda i, places=places: scale(*places[i])))  # type: ignore[misc]
            owners += [place[0] for place in places]
        squares = found.by_group(rows, owners) / self.weights
        crossings = [
            (values[None], owner)
            for owner, group in enumerate(self._groups)
            for gradient in group.values()
            for values in norms.crossings(gradient)
        ]
        if crossings:
            squares += found.by_group(*zip(*crossings))
        return squares / self.weights

    def unscaled(self, one: Gradient, weight: float) -> Gradient:
        """One sample's gradient, whose blocks have that weight."""
        if weight == 1:
            return one
        pairs = [(block.first, *block.factors(one.layout.wide)) for block in one.blocks]
        return replace(one, blocks=[Outer(first, a / weight, b) for first, a, b in pairs])
