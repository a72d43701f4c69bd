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
    """The numbers of blocks whose products can be joined, so that each step is one launch."""
    waiting: dict[object, tuple[list[int], int]] = {}
    for i, (layout, block) in enumerate(blocks):
        rows, tokens, _ = block.left.shape
        kind = layout.wide, layout.device, tokens
        numbers, filled = waiting.get(kind) or ([], 0)
        if numbers and filled + rows * tokens**2 > arithmetic.tile_size(layout.device):
            yield numbers
            numbers, filled = [], 0
        numbers.append(i)
        waiting[kind] = numbers, filled + rows * tokens**2
    yield from (numbers for numbers, _ in waiting.values())


class Bunch:
    """It keeps the products of the wider factors, for a second measure with other narrow ones.

    Its results have a column for each sample of the first block, then of the second: N in all.
    """

    def __init__(self, blocks: Sequence[tuple[Layout, Outer]]) -> None:
        self._wides, narrows = [], []  # Each [B, T, T].
        for layout, block in blocks:
            wide, narrow = wider_first(*block.operands(layout.wide))
            self._wides.append(_products(wide))
            narrows.append(_products(narrow))
        self.wide_energies, self.narrow_energies = _energies(self._wides), _energies(narrows)
        energies = self.wide_energies + self.narrow_energies
        if narrows[0].shape[1] == 1:  # One token has one term, and that is not negative.
            sums = [self.wide_energies * self.narrow_energies] * 4
        else:
            terms = self._terms(narrows)
            diagonals = terms.diagonal(0, 1, 2)
            sums = [
                terms.sum((1, 2)),
                torch.linalg.vector_norm(terms, 1, (1, 2)),
                diagonals.sqrt().sum(1).square_(),
                diagonals.sum(1),
            ]
        self.sums = torch.stack([*sums, energies])  # [5, N]

    def values_with(self, narrow_of: Callable[[int], Tensor]) -> Tensor:
        """[N], once. Each narrow factor is asked for in turn, by its place in the bunch."""
        terms = self._terms([_products(narrow_of(i)) for i in range(len(self._wides))])
        self._wides = []
        return terms.sum((1, 2))

    def _terms(self, narrows: list[Tensor]) -> Tensor:
        torch._foreach_mul_(narrows, self._wides)
        return _joined(narrows)


def _products(factor: Tensor) -> Tensor:
    return arithmetic.product(factor, factor.mT)


def _energies(products: list[Tensor]) -> Tensor:
    if products[0].shape[1] == 1:
        return torch.cat(products).view(-1)
    return _joined([each.diagonal(0, 1, 2) for each in products]).sum(1)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
