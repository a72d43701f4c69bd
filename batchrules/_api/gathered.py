"""The consumer that keeps factored gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from batchrules._api.outputs import Column
from batchrules._reductions import arithmetic, assembly, repeats
from batchrules._reductions.gradient import Gradient, as_shared, is_shared
from batchrules._step.batch import Rows
from batchrules._step.problem import LossError
from batchrules._step.streaming import Plan, Streaming, Transaction


class Gathered(Streaming):
    def __init__(self, parameters: Sequence[Tensor], keeps_factors: bool = False) -> None:
        super().__init__(parameters)
        self.keeps_factors = keeps_factors
        self.parts: list[dict[int, Gradient]] = []
        self.rows: list[int] = []  # In the order of the gradients.
        self.losses, self.aux = Column(), Column()
        self.narrow = self.looped = False
        self.outputs = 1  # The rows of each sample.

    def begin(self, rows: Rows, plan: Plan) -> Transaction:
        return _Keeping(self, rows, plan)

    def finish(self) -> list[Gradient]:
        if not self.rows:
            return [Gradient(layout, 0) for layout in self.layouts]
        with arithmetic.plain(*self.devices):
            numbers = range(len(self.layouts))
            if len(self.parts) == 1:
                return [self.parts[0].pop(i) for i in numbers]
            columns = ([repeats.spread(part.pop(i)) for part in self.parts] for i in numbers)
            return [repeats.compact(self._joined(parts), self.outputs) for parts in columns]

    def _joined(self, parts: list[Gradient]) -> Gradient:
        """Factors that are to be kept survive a penalty that all parts have in common."""
        penalties = [p.dense[:1] for p in parts if p.dense is not None and is_shared(p.dense)]
        in_all = self.keeps_factors and len(penalties) == len(parts) > 1
        if in_all and all(torch.equal(each, penalties[0]) for each in penalties[1:]):
            joined = assembly.concatenate([replace(part, dense=None) for part in parts])
            if joined.dense is None:
                return replace(joined, dense=as_shared(penalties[0], joined.size))
        return assembly.concatenate(parts)


class _Keeping:
    passes = 1

    def __init__(self, gathered: Gathered, rows: Rows, plan: Plan) -> None:
        self._gathered, self._rows, self._plan = gathered, rows, plan
        self._gradients: dict[int, Gradient] = {}

    def take(self, number: int, gradient: Gradient) -> None:
        self._gradients[number] = repeats.compact(gradient, self._plan.outputs)

    def commit(self, losses: Tensor, aux: Any) -> None:
        gathered = self._gathered
        if gathered.parts and gathered.outputs != self._plan.outputs:
            raise LossError(
                "lazy_jacobian: the function must return equally many numbers for all samples, "
                f"not {gathered.outputs} and {self._plan.outputs}"
            )
        gathered.outputs = self._plan.outputs
        gathered.parts.append(self._gradients)
        gathered.rows += self._rows
        gathered.narrow |= self._plan.narrow
        gathered.looped |= self._plan.looped
        gathered.losses.add(self._rows, losses)
        gathered.aux.add(self._rows, aux)
