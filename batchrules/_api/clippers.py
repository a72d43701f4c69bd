"""The consumers of `clipped_grad`. They keep nothing of a finished run but the sum."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._api.gathered import Gathered
from batchrules._api.outputs import Columns, Outputs
from batchrules._reductions import arithmetic, assembly, clipping, linear
from batchrules._reductions.bundles import Key
from batchrules._reductions.clipped_sum import Clipped, ClippedSum, Totals
from batchrules._reductions.clipping import Bound
from batchrules._reductions.doubts import AtOnce
from batchrules._reductions.gradient import Gradient, widest
from batchrules._step.batch import Rows
from batchrules._step.consumer import Consumer, Outlook, Transaction
from batchrules._step.streaming import Stream

Groups = Mapping[int, list[int]]  # The rows of each, by its place among the norms.


class Clipper(Consumer):
    """Clips each sample. A batch has `size` rows, and `count` samples or groups."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        size: int,
        count: int,
        owners: list[int],
        bound: Bound,
        totals: Totals,
        looks: AtOnce,
    ) -> None:
        super().__init__(parameters)
        self.sum = ClippedSum(self.layouts, owners, bound, totals, looks)
        self.norms, self.outputs = Columns(count), Outputs(size)

    def begin(self, rows: Rows, outlook: Outlook) -> Transaction:
        return _Samples(self, rows, outlook)

    def finish(self) -> Clipped:
        norms = self.norms.first(self.layouts[0].zeros)
        norms = arithmetic.cast(norms, widest(self.sum.kinds))
        losses = self.outputs.first(self.layouts[0].zeros)
        return Clipped(self.sum.finish(), norms, losses, self.outputs.aux())


class _Samples(Stream):
    def __init__(self, clipper: Clipper, rows: Rows, outlook: Outlook) -> None:
        super().__init__(clipper, rows, outlook)
        self._clipper, self._inner = clipper, clipper.sum.begin(outlook.narrow, outlook.avoidable)
        self.passes, self.takes_bundles = self._inner.passes, self._inner.takes_bundles

    def take(self, key: Key, gradient: Gradient) -> None:
        self._inner.take(key, gradient)

    def conclude(self, losses: Tensor, aux: Any) -> None:
        self._clipper.outputs.note(self.rows, losses, aux)
        self._clipper.norms.add(self.rows, [self._inner.commit()])


class WholeGroups(Gathered):
    """For the rows of some groups. A run of them all is clipped at once, and others are kept."""

    def __init__(self, clipper: Clipper, groups: Groups) -> None:
        super().__init__(clipper.parameters, clipper.outputs)
        self._clipper, self._groups = clipper, groups

    def begin(self, rows: Rows, outlook: Outlook) -> Transaction:
        if len(rows) < sum(map(len, self._groups.values())):
            return super().begin(rows, outlook)
        return _Merging(self._clipper, self._groups, rows, outlook)

    def close(self) -> None:
        if not self.rows:
            return
        gradients = (each for part in self.parts for each in part.values())
        if any(each.is_factored and each.dense is not None for each in gradients):
            # Beside factors, all samples share the gradient of a penalty. That of two runs may
            # differ, so to join the runs would be to form each sample's gradient.
            parts, rows = self.parts, iter(self.rows)
            runs = [list(itertools.islice(rows, part[0].size)) for part in parts]
        else:
            parts, runs = [dict(enumerate(self.finish()))], [self.rows]
        with arithmetic.plain(*self.devices):
            kinds = _Kinds(self._clipper, self._groups, runs, Outlook(self.narrow))
            for number in reversed(range(len(self.layouts))):
                kinds.take(number, [part.pop(number) for part in parts])
            kinds.commit()


class _Merging(Stream):
    def __init__(self, clipper: Clipper, groups: Groups, rows: Rows, outlook: Outlook) -> None:
        super().__init__(clipper, rows, outlook)
        self._clipper, self._kinds = clipper, _Kinds(clipper, groups, [rows], outlook)
        self.passes = self._kinds.passes

    def take(self, number: int, gradient: Gradient) -> None:
        self._kinds.take(number, [gradient])

    def conclude(self, losses: Tensor, aux: Any) -> None:
        self._clipper.outputs.note(self.rows, losses, aux)
        self._kinds.commit()


class _Kinds:
    """Groups that have equally many rows in each run are summed and clipped together."""

    def __init__(
        self, clipper: Clipper, groups: Groups, runs: Sequence[Rows], outlook: Outlook
    ) -> None:
        self._clipper, device = clipper, clipper.layouts[0].device
        places = {row: (run, i) for run, rows in enumerate(runs) for i, row in enumerate(rows)}
        alike: dict[tuple[int, ...], list[int]] = {}
        for number, rows in sorted(groups.items()):
            alike.setdefault(tuple(sorted(places[row][0] for row in rows)), []).append(number)
        self._kinds = []
        for numbers in alike.values():
            members: dict[int, list[int]] = {}
            for run, i in (places[row] for number in numbers for row in groups[number]):
                members.setdefault(run, []).append(i)
            chosen = {run: _index(some, device) for run, some in members.items()}
            inner = clipper.sum.begin(outlook.narrow, outlook.avoidable)
            self._kinds.append((numbers, chosen, inner))
        self.passes = inner.passes

    def take(self, number: int, by_run: Sequence[Gradient]) -> None:
        for numbers, chosen, inner in self._kinds:
            parts = [by_run[run].of(some) for run, some in chosen.items()]
            inner.take(number, assembly.summed(parts, len(numbers)))

    def commit(self) -> None:
        for numbers, _, inner in self._kinds:
            self._clipper.norms.add(numbers, [inner.commit()])


def _index(places: list[int], device: torch.device) -> Tensor | slice:
    if places == list(range(places[0], places[-1] + 1)):
        return slice(places[0], places[-1] + 1)
    return arithmetic.upload(places, device)


class LargeGroup(Consumer):
    """Its gradient is summed chunk by chunk, and so formed once."""

    def __init__(self, clipper: Clipper, number: int) -> None:
        super().__init__(clipper.parameters)
        self.clipper, self._number = clipper, number
        self.sums: clipping.Sums = {}
        self.narrow = False

    def begin(self, rows: Rows, outlook: Outlook) -> Transaction:
        return _Summing(self, rows, outlook)

    def close(self) -> None:
        with arithmetic.plain(*self.devices):
            inner = self.clipper.sum.begin(self.narrow, {})
            for i, layout in enumerate(self.layouts):
                inner.take(i, Gradient(layout, 1, self.sums.pop(i)[None]))
            self.clipper.norms.add([self._number], [inner.commit()])


class _Summing(Stream):
    def __init__(self, group: LargeGroup, rows: Rows, outlook: Outlook) -> None:
        super().__init__(group, rows, outlook)
        self._group = group
        self._sums: clipping.Sums = {}

    def take(self, number: int, gradient: Gradient) -> None:
        self._sums[number] = linear.weighted_sum(gradient, None)

    def conclude(self, losses: Tensor, aux: Any) -> None:
        self._group.clipper.outputs.note(self.rows, losses, aux)
        clipping.add(self._group.sums, self._sums)
        self._group.narrow |= self.outlook.narrow
