"""Collects what a call returns for each sample, from runs that finish in any order."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchrules._compat._torch import pytree
from batchrules._reductions import arithmetic
from batchrules._step.batch import Rows
from batchrules._step.problem import LossError


class Columns:
    """Tensors of `size` rows. Those that come whole are kept, and pieces are written into place."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.tensors: list[Tensor | None] = []

    def add(self, rows: Rows, pieces: list[Tensor | None]) -> None:
        """The rows rise, and None stands for zeros. The list shrinks as the result grows."""
        is_first = not self.tensors
        if is_first and len(rows) == self._size:
            self.tensors = pieces
            return
        self.tensors = self.tensors or [None] * len(pieces)
        places = functools.cache(functools.partial(arithmetic.upload, rows))
        for i, whole in enumerate(self.tensors):
            piece, pieces[i] = pieces[i], None
            if piece is not None and whole is None:
                make = piece.new_empty if is_first else piece.new_zeros
                whole = make(self._size, *piece.shape[1:])
            elif piece is not None and whole is not None and piece.dtype != whole.dtype:
                whole = whole.to(torch.promote_types(whole.dtype, piece.dtype))
            if whole is not None:
                _write(whole, rows, places, piece)
            self.tensors[i] = whole

    def first(self, zeros: Callable[[int], Tensor]) -> Tensor:
        """The first tensor, or an empty one if no rows have come."""
        return zeros(0) if not self.tensors or self.tensors[0] is None else self.tensors[0]


def _write(
    whole: Tensor, rows: Rows, places: Callable[[torch.device], Tensor], values: Tensor | None
) -> None:
    if rows[-1] - rows[0] + 1 == len(rows):
        whole[rows[0] : rows[-1] + 1] = 0 if values is None else values
    elif values is None:
        whole.index_fill_(0, places(whole.device), 0)
    else:
        whole.index_copy_(0, places(whole.device), values.to(whole))


class Outputs(Columns):
    """The losses, and then the tensors of the aux."""

    _structure: Any = None
    _shapes: list[list[int] | None]

    def note(self, rows: Rows, losses: Tensor, aux: Any) -> None:
        leaves, structure = ([], None) if aux is None else pytree.tree_flatten(aux)
        shapes = [None if leaf is None else list(leaf.shape[1:]) for leaf in leaves]
        if not self.tensors:
            self._structure, self._shapes = structure, shapes
        elif structure != self._structure:
            raise LossError("aux must have one structure for all samples")
        for a, b in zip(self._shapes, shapes):
            if a != b:
                raise LossError(f"aux must have one shape for all samples, not {a} and {b}")
        self.add(rows, [losses, *leaves])

    def aux(self, empty: Any = None) -> Any:
        return empty if self._structure is None else self._structure.unflatten(self.tensors[1:])
