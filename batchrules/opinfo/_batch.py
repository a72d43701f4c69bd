"""Builds the batched arguments of a case, in its layout and with its batch dims."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ._case import Case
from ._subject import Flat, Subject
from ._tensors import Spec
from ._values import Entry, dtypes_of

Point = tuple[int, ...]  # an index into each vmap, outermost first


class Batch:
    """The subject's tensors followed by `vectors`: tangents or cotangents."""

    def __init__(
        self, subject: Subject, case: Case, vectors: Sequence[Spec] = (), poison: bool = False
    ) -> None:
        self.subject, self.case, self._poison = subject, case, poison
        self.specs = [*subject.specs, *vectors]
        self.dtypes = dtypes_of(self.specs, case.dtype)
        every = tuple(range(len(case.sizes)))
        # For each tensor, the vmaps that map it.
        self.levels = [
            tuple(level for level in every if i in case.batched[level])
            for i in range(len(subject.specs))
        ] + [every if case.vectors_batched else ()] * len(vectors)

        # "expanded" repeats a tensor along its own dim 0 where that leaves the problem well
        # conditioned, and one other tensor along the batch.
        free = [i for i in range(len(self.specs)) if i not in subject.mutated]
        free = free if case.layout == "expanded" else []
        self._repeated = {i for i in free if self._may_repeat(i)}
        self._constant = [i for i in free if self.levels[i] and i not in self._repeated][:1]

        self._orders = [self._order(i) for i in range(len(self.specs))]
        self.in_dims = [tuple(_in_dim(order, level) for order in self._orders) for level in every]

    def points(self) -> list[Point]:
        """An empty batch has one point all the same, which gives the shapes."""
        return list(itertools.product(*(range(max(size, 1)) for size in self.case.sizes)))

    def entries(self, point: Point) -> tuple[Entry, ...]:
        return tuple(self._entry(i, point) for i in range(len(self.specs)))

    def sample(self, point: Point) -> list[Tensor]:
        """Contiguous copies, because some eager kernels misread strided arguments."""
        return [
            self._value(i, point).to(self.case.device, copy=True) for i in range(len(self.specs))
        ]

    def tensors(self) -> list[Tensor]:
        return [self._tensor(i) for i in range(len(self.specs))]

    def vmap(self, function: Flat) -> Flat:
        for dims in reversed(self.in_dims):
            function = torch.vmap(function, dims, randomness=self.case.randomness)
        return function

    def batch_first(self, i: int, tensor: Tensor) -> Tensor:
        """Undoes the placing of batch dims, for a tensor shaped like argument `i`."""
        order = self._orders[i]
        return tensor.permute([order.index(dim) for dim in sorted(order, key=_batch_dims_first)])

    def _may_repeat(self, i: int) -> bool:
        spec, is_vector = self.specs[i], i >= len(self.subject.specs)
        rank = len(spec.shape)
        return spec.independent and (rank > 2 or (rank > 0 and (is_vector or spec.parameter)))

    def _entry(self, i: int, point: Point) -> Entry:
        levels = () if i in self._constant else self.levels[i]
        number = sum(point[level] * 11**level for level in levels)
        poisoned = self._poison and number == 1 and self.specs[i].floating
        return Entry(number, i in self._repeated, poisoned)

    def _value(self, i: int, point: Point) -> Tensor:
        return self.subject.values.get(self.specs[i], i, self._entry(i, point), self.dtypes[i])

    def _order(self, i: int) -> list[int]:
        """The dims of the physical tensor: d for the sample's dim d, ~level for a batch dim."""
        order = list(range(len(self.specs[i].shape)))
        for level in reversed(self.levels[i]):
            places = {"first": 0, "middle": (len(order) + 1) // 2, "last": len(order)}
            places["mixed"] = list(places.values())[(i + level + 2) % 3]
            order.insert(places[self.case.position], ~level)
        return order

    def _tensor(self, i: int) -> Tensor:
        sizes = [size if n in self.levels[i] else 1 for n, size in enumerate(self.case.sizes)]
        rows = [self._value(i, point) for point in itertools.product(*map(range, sizes))]
        shape = [*(sizes[level] for level in self.levels[i]), *self.specs[i].shape]
        stacked = torch.stack(rows) if rows else torch.empty(0, dtype=self.dtypes[i])
        order = self._orders[i]
        dims = sorted(order, key=_batch_dims_first)
        tensor = stacked.view(shape).permute([dims.index(dim) for dim in order])
        tensor = tensor.to(self.case.device).contiguous()

        if self.case.layout == "strided":
            return _with_gaps(tensor)
        if self.case.layout == "channels_last" and 1 in order:
            memory = [order.index(dim) for dim in dims if dim != (1 if 2 in order else 0)]
            memory += [d for d in range(len(order)) if d not in memory]
            return tensor.permute(memory).contiguous().movedim(list(range(len(order))), memory)
        if i in self._repeated or i in self._constant:
            dim = order.index(0 if i in self._repeated else ~self.levels[i][0])
            return tensor.narrow(dim, 0, min(1, tensor.size(dim))).clone().expand_as(tensor)
        return tensor


def _batch_dims_first(dim: int) -> tuple[bool, int]:
    return dim >= 0, abs(dim)


def _in_dim(order: list[int], level: int) -> int | None:
    """The outer vmaps have taken their dims away by the time this one sees the tensor."""
    visible = [dim for dim in order if dim >= 0 or ~dim >= level]
    return visible.index(~level) if ~level in visible else None


def _with_gaps(tensor: Tensor) -> Tensor:
    """The same values, with an offset and no two dims mergeable. Gaps between floats hold NaN."""
    fill = torch.nan if tensor.is_floating_point() else 0
    padded = tensor.new_full([*(size + 1 for size in tensor.shape), 2], fill).select(-1, 1)
    return padded[tuple(slice(size) for size in tensor.shape)].copy_(tensor)
