"""The consumers of `clipped_grad`. They keep nothing of a finished run but the sum."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from batchrules._api.gathered import Gathered
from batchrules._api.outputs import Column
from batchrules._reductions import arithmetic, assembly, clipping, linear
from batchrules._reductions.clipped_sum import ClippedSum, Totals
from batchrules._reductions.gradient import Gradient
from batchrules._step.batch import Rows
from batchrules._step.streaming import Plan, Streaming, Transaction

Groups = Mapping[int, list[int]]  # The rows of each, by its place among the norms.


class Clipper(Streaming):
    """Clips each sample."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        owners: list[int],
        limits: list[float],
        normalize: float,
        totals: Totals,
    ) -> None:
        super().__init__(parameters)
        self.parameters = parameters
        self.sum = ClippedSum(self.layouts, owners, limits, normalize, totals)
        self.norms, self.losses, self.aux = Column(), Column(), Column()

    def begin(self, rows: Rows, plan: Plan) -> Transaction:
        return _Samples(self, rows, plan)

    def note(self, rows: Rows, losses: Tensor, aux: Any) -> None:
        self.losses.add(rows, losses)
        self.aux.add(rows, aux)


class _Samples:
    def __init__(self, clipper: Clipper, rows: Rows, plan: Plan) -> None:
        self._clipper, self._rows, self._inner = (
            clipper,
            rows,
            clipper.sum.begin(plan.narrow, plan.avoidable),
        )
        self.passes, self.take = self._inner.passes, self._inner.take

    def commit(self, losses: Tensor, aux: Any) -> None:
        self._clipper.norms.add(self._rows, self._inner.commit())
        self._clipper.note(self._rows, losses, aux)


class WholeGroups(Gathered):
    """For the rows of some groups. A run of them all is clipped at once, and others are kept."""

    def __init__(self, clipper: Clipper, groups: Groups) -> None:
        super().__init__(clipper.parameters)
        self._clipper, self._groups = clipper, groups

    def begin(self, rows: Rows, plan: Plan) -> Transaction:
        if len(rows) < sum(map(len, self._groups.values())):
            return super().begin(rows, plan)
        return _Merging(self._clipper, self._groups, rows, rows, plan)

    def close(self) -> None:
        if not self.rows:
            return
        gradients, plan = self.finish(), Plan(self.narrow, {})
        with arithmetic.plain(*self.devices):
            merging = _Merging(self._clipper, self._groups, self.rows, sorted(self.rows), plan)
            for number in reversed(range(len(gradients))):
                merging.take(number, gradients.pop())
            merging.commit(self.losses.finish(), self.aux.finish())


class _Merging:
    """Groups of one size are summed and clipped together."""

    def __init__(
        self, clipper: Clipper, groups: Groups, rows: Rows, output_rows: Rows, plan: Plan
    ) -> None:
        self._clipper, self._output_rows = clipper, output_rows
        place, length = {row: i for i, row in enumerate(rows)}, lambda key: len(groups[key])
        self._kinds = []
        for count, alike in itertools.groupby(sorted(groups, key=length), length):
            numbers = list(alike)
            members = [place[row] for number in numbers for row in groups[number]]
            in_a_run = members == list(range(members[0], members[-1] + 1))
            chosen: Tensor | slice = slice(members[0], members[-1] + 1)
            if not in_a_run:
                chosen = arithmetic.upload(members, clipper.layouts[0].device)
            self._kinds.append(
                (count, numbers, chosen, clipper.sum.begin(plan.narrow, plan.avoidable))
            )
        self.passes = self._kinds[0][-1].passes

    def take(self, number: int, gradient: Gradient) -> None:
        for count, _, chosen, inner in self._kinds:
            inner.take(number, assembly.summed(gradient.of(chosen), count))

    def commit(self, losses: Tensor, aux: Any) -> None:
        for _, numbers, _, inner in self._kinds:
            self._clipper.norms.add(numbers, inner.commit())
        self._clipper.note(self._output_rows, losses, aux)


class LargeGroup(Streaming):
    """Its gradient is summed chunk by chunk, and so formed once."""

    def __init__(self, clipper: Clipper, number: int) -> None:
        super().__init__(clipper.parameters)
        self.clipper, self._number = clipper, number
        self.sums: clipping.Sums = {}
        self.narrow = False

    def begin(self, rows: Rows, plan: Plan) -> Transaction:
        return _Summing(self, rows, plan)

    def close(self) -> None:
        with arithmetic.plain(*self.devices):
            inner = self.clipper.sum.begin(self.narrow, {})
            for i, layout in enumerate(self.layouts):
                inner.take(i, Gradient(layout, 1, self.sums.pop(i)[None]))
            self.clipper.norms.add([self._number], inner.commit())


class _Summing:
    passes = 1

    def __init__(self, group: LargeGroup, rows: Rows, plan: Plan) -> None:
        self._group, self._rows, self._plan = group, rows, plan
        self._sums: clipping.Sums = {}

    def take(self, number: int, gradient: Gradient) -> None:
        self._sums[number] = linear.weighted_sum(gradient, None)

    def commit(self, losses: Tensor, aux: Any) -> None:
        clipping.add(self._group.sums, self._sums)
        self._group.narrow |= self._plan.narrow
        self._group.clipper.note(self._rows, losses, aux)
