"""Squared norms from the products of a sample's tokens with each other.

For left^T right, let terms = (left left^T) * (right right^T), of T x T. Each block gives five sums:

    value     The sum of the terms: the squared norm.
    absolute  The sum of their sizes. Where tokens cancel, it is far more than the value.
    reach     The square of the sum over tokens of |left_t| |right_t|.
    diagonal  The sum of the diagonal's terms.
    energy    The sum of the squares of both factors.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from batchrules._reductions import arithmetic
from batchrules._reductions.gradient import Layout
from batchrules._reductions.terms import Outer

VALUE, ABSOLUTE, REACH, DIAGONAL, ENERGY = SUMS = range(5)


def wider_first(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Of two that are as wide, the right counts as the wider: other layers may share an input."""
    return (left, right) if left.shape[2] > right.shape[2] else (right, left)


def bunches(blocks: Sequence[tuple[Layout, Outer]]) -> Iterator[list[int]]:
    """The numbers of blocks whose products stack, so that each step is one launch for all."""
    alike: dict[object, list[int]] = {}
    for i, (layout, block) in enumerate(blocks):
        alike.setdefault((layout.wide, layout.device, block.tokens), []).append(i)
    for numbers in alike.values():
        layout, block = blocks[numbers[0]]
        step = max(1, arithmetic.tile_size(layout.device) // (len(block.left) * block.tokens**2))
        yield from (numbers[start : start + step] for start in range(0, len(numbers), step))


class Bunch:
    """It keeps the products of the wider factors, for a second measure with other narrow ones."""

    def __init__(self, blocks: Sequence[tuple[Layout, Outer]]) -> None:
        self._wides, narrows = [], []  # Each [B, T, T].
        for layout, block in blocks:
            wide, narrow = wider_first(*block.operands(layout.wide))
            self._wides.append(_products(wide))
            narrows.append(_products(narrow))
        energies = lambda products: torch.stack(list(map(_diagonals, products))).sum(2)
        self.wide_energies = energies(self._wides)  # [n, B]
        both = energies(narrows).add_(self.wide_energies)
        terms = self._terms(narrows)
        diagonals = _diagonals(terms)
        sums = [
            terms.sum((2, 3)),
            torch.linalg.vector_norm(terms, 1, (2, 3)),
            diagonals.sqrt().sum(2).square_(),
            diagonals.sum(2),
            both,
        ]
        self.sums = torch.stack(sums, 1)  # [n, 5, B]

    def values_with(self, narrow_of: Callable[[int], Tensor]) -> Tensor:
        """[n, B], once. Each narrow factor is asked for in turn, by its place in the bunch."""
        terms = self._terms([_products(narrow_of(i)) for i in range(len(self._wides))])
        self._wides = []
        return terms.sum((2, 3))

    def _terms(self, narrows: list[Tensor]) -> Tensor:
        torch._foreach_mul_(narrows, self._wides)
        return torch.stack(narrows) if len(narrows) > 1 else narrows[0][None]


def _products(factor: Tensor) -> Tensor:
    return arithmetic.product(factor, factor.mT)


def _diagonals(products: Tensor) -> Tensor:
    return products.diagonal(0, -2, -1)
