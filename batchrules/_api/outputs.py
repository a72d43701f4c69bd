"""What a call returns for each sample beside its gradient: the loss and the aux."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from batchrules._api.runner import Runner
from batchrules._compat._torch import pytree
from batchrules._fallback.loop import Loop
from batchrules._isolation.random_state import PythonRandomState
from batchrules._reductions import arithmetic
from batchrules._step.batch import Rows
from batchrules._step.problem import LossError


class Column:
    """Tensors with a row for each of some places, which arrive in any order."""

    def __init__(self) -> None:
        self.places: list[int] = []
        self._values: list[Any] = []

    def add(self, places: Rows, values: Any) -> None:
        self.places += places
        self._values.append(values)

    def finish(self, empty: Any = None) -> Any:
        """By rising place."""
        if not self._values:
            return empty
        if len(self._values) == 1 and self.places == sorted(self.places):
            return self._values[0]
        columns, structures = zip(*map(pytree.tree_flatten, self._values))
        if any(structure != structures[0] for structure in structures):
            raise LossError("aux must have one structure for all samples")
        return structures[0].unflatten([self._joined(column) for column in zip(*columns)])

    def _joined(self, pieces: tuple[Tensor | None, ...]) -> Tensor | None:
        shapes = {None if piece is None else tuple(piece.shape[1:]) for piece in pieces}
        if len(shapes) > 1:
            found = " and ".join(sorted(str(shape and list(shape)) for shape in shapes))
            raise LossError(f"aux must have one shape for all samples, not {found}")
        if pieces[0] is None:
            return None
        values = torch.cat([piece for piece in pieces if piece is not None])
        if self.places == sorted(self.places):
            return values
        order = sorted(range(len(self.places)), key=self.places.__getitem__)
        return values[arithmetic.upload(order, values.device)]


def empty_aux(runner: Runner, args: Any, kwargs: Any) -> Any:
    """That of an empty batch. Its shapes are read off a sample of zeros, or else it is None."""
    with runner.prepared(args, kwargs) as (problem, snapshot), suppress(Exception):
        zeros = [tensor.new_zeros(1, *tensor.shape[1:]) for tensor in problem.batch.tensors]
        problem = problem._replace(batch=problem.batch.of(zeros), may_write_parameters=False)
        with PythonRandomState(problem.loss).forked():
            aux = Loop(problem, snapshot).run(0, problem.evaluate)[1]
        return pytree.tree_map_only(Tensor, lambda t: t.new_empty(0, *t.shape), aux)
    return None
