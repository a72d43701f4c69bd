"""The consumer that keeps factored gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from batchrules._api.outputs import Column
from batchrules._reductions import arithmetic, assembly
from batchrules._reductions.gradient import Gradient
from batchrules._runner.batch import Rows
from batchrules._runner.streaming import Plan, Streaming, Transaction


class Gathered(Streaming):
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__(parameters)
        self.parts: list[dict[int, Gradient]] = []
        self.rows: list[int] = []  # In the order of the gradients.
        self.losses, self.aux = Column(), Column()
        self.narrow = False

    def begin(self, rows: Rows, plan: Plan) -> Transaction:
        return _Keeping(self, rows, plan)

    def finish(self) -> list[Gradient]:
        if not self.rows:
            return [Gradient(layout, 0) for layout in self.layouts]
        with arithmetic.plain(*self.devices):
            numbers = range(len(self.layouts))
            return [assembly.concatenate([part.pop(i) for part in self.parts]) for i in numbers]


class _Keeping:
    passes = 1

    def __init__(self, gathered: Gathered, rows: Rows, plan: Plan) -> None:
        self._gathered, self._rows, self._plan = gathered, rows, plan
        self._gradients: dict[int, Gradient] = {}

    def take(self, number: int, gradient: Gradient) -> None:
        self._gradients[number] = gradient

    def commit(self, losses: Tensor, aux: Any) -> None:
        gathered = self._gathered
        gathered.parts.append(self._gradients)
        gathered.rows += self._rows
        gathered.narrow |= self._plan.narrow
        gathered.losses.add(self._rows, losses)
        gathered.aux.add(self._rows, aux)
