"""A Jacobian has K rows for each sample, and they have the same inputs to every layer.

In a *compact* gradient of B * K rows, such a factor has B rows alone. The other reductions take a
gradient that is *spread*, unless they say otherwise. Any ordinary gradient is both.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from batchrules._reductions.gradient import Gradient
from batchrules._reductions.terms import LEFT, RIGHT, Outer, Patches


def count(gradient: Gradient) -> int:
    """The rows that share an input: K if it is compact, and otherwise 1."""
    return max((of_block(block) for block in gradient.blocks), default=1)


def of_block(block: Outer) -> int:
    fewer, more = sorted((block.left.shape[0], block.right.shape[0]))
    return more // max(fewer, 1)


def compact(gradient: Gradient, repeats: int) -> Gradient:
    """Of a spread gradient. A weight that is used both plainly and transposed stays as it is."""
    if repeats == 1:
        return gradient
    first = lambda inputs: inputs[::repeats].clone()
    return replace(gradient, blocks=[_with_inputs(block, first) for block in gradient.blocks])


def spread(gradient: Gradient) -> Gradient:
    if count(gradient) == 1:
        return gradient
    return replace(gradient, blocks=list(map(_spread, gradient.blocks)))


def _spread(block: Outer) -> Outer:
    repeats = of_block(block)
    copies = lambda inputs: inputs[:, None].expand(-1, repeats, *inputs.shape[1:]).flatten(0, 1)
    return _with_inputs(block, copies)


def some(gradient: Gradient, rows: Tensor | range) -> Gradient:
    """These rows of a compact gradient. A range of whole samples stays compact, and is a view."""
    if not len(rows):
        return Gradient(gradient.layout, 0)
    repeats, device = count(gradient), gradient.layout.device
    own: Tensor | slice
    samples: Tensor | slice
    if isinstance(rows, Tensor):
        own = rows.to(device, non_blocking=True)
    elif repeats == 1 or (rows.step == 1 and rows.start % repeats == rows.stop % repeats == 0):
        own = slice(rows.start, rows.stop, rows.step)
    else:
        own = torch.arange(rows.start, rows.stop, rows.step, device=device)
    if repeats == 1:
        return gradient.of(own)
    if isinstance(own, slice):
        samples = slice(own.start // repeats, own.stop // repeats)
    else:
        samples = own // repeats
    taken = lambda factor: factor[own if factor.shape[0] == gradient.size else samples]
    blocks = [replace(b, left=taken(b.left), right=taken(b.right)) for b in gradient.blocks]
    return replace(replace(gradient, blocks=()).of(own), blocks=blocks)


def _with_inputs(block: Outer, change: Callable[[Tensor], Tensor]) -> Outer:
    """With a change of the factor that is known not to be the backward pass's gradient."""
    if block.sides == RIGHT:
        return replace(block, left=change(block.left))
    if block.sides != LEFT:
        return block
    if isinstance(block.right, Patches):
        return replace(block, right=replace(block.right, images=change(block.right.images)))
    return replace(block, right=change(block.right))
