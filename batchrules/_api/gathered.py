"""The consumer that keeps factored gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from batchrules._api.outputs import Outputs
from batchrules._reductions import arithmetic, assembly, repeats
from batchrules._reductions.gradient import Gradient, as_shared, is_shared
from batchrules._step.batch import Rows
from batchrules._step.consumer import Consumer, Outlook, Transaction
from batchrules._step.problem import LossError
from batchrules._step.streaming import Stream


class Gathered(Consumer):
    def __init__(
        self, parameters: Sequence[Tensor], outputs: Outputs, keeps_factors: bool = False
    ) -> None:
        super().__init__(parameters)
        self.outputs, self.keeps_factors = outputs, keeps_factors
        self.parts: list[dict[int, Gradient]] = []
        self.rows: list[int] = []  # In the order of the gradients.
        self.narrow = self.looped = False
        self.count = 1  # The rows of each sample.

    def begin(self, rows: Rows, outlook: Outlook) -> Transaction:
        return _Keeping(self, rows, outlook)

    def finish(self) -> list[Gradient]:
        if not self.rows:
            return [Gradient(layout, 0) for layout in self.layouts]
        with arithmetic.plain(*self.devices):
            numbers = range(len(self.layouts))
            if len(self.parts) == 1:
                return [self.parts[0].pop(i) for i in numbers]
            columns = ([repeats.spread(part.pop(i)) for part in self.parts] for i in numbers)
            return [repeats.compact(self._joined(parts), self.count) for parts in columns]

    def _joined(self, parts: list[Gradient]) -> Gradient:
        """Factors that are to be kept survive a penalty that all parts have in common."""
        penalties = [p.dense[:1] for p in parts if p.dense is not None and is_shared(p.dense)]
        in_all = self.keeps_factors and len(penalties) == len(parts) > 1
        if in_all and all(torch.equal(each, penalties[0]) for each in penalties[1:]):
            joined = assembly.concatenate([replace(part, dense=None) for part in parts])
            if joined.dense is None:
                return replace(joined, dense=as_shared(penalties[0], joined.size))
        return assembly.concatenate(parts)


class _Keeping(Stream):
    def __init__(self, gathered: Gathered, rows: Rows, outlook: Outlook) -> None:
        super().__init__(gathered, rows, outlook)
        self._gathered = gathered
        self._gradients: dict[int, Gradient] = {}

    def take(self, number: int, gradient: Gradient) -> None:
        self._gradients[number] = repeats.compact(gradient, self.outlook.outputs)

    def conclude(self, losses: Tensor, aux: Any) -> None:
        gathered, outlook = self._gathered, self.outlook
        if gathered.parts and gathered.count != outlook.outputs:
            raise LossError(
                "lazy_jacobian: the function must return equally many numbers for all samples, "
                f"not {gathered.count} and {outlook.outputs}"
            )
        gathered.outputs.note(self.rows, losses, aux)
        gathered.count = outlook.outputs
        gathered.parts.append(self._gradients)
        gathered.rows += self.rows
        gathered.narrow |= outlook.narrow
        gathered.looped |= outlook.looped
