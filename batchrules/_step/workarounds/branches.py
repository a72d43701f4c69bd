"""Branches on values. Under vmap, `bool(t)` and `t.item()` have an answer if all samples agree.

rewrites/values.cpp hands each sample's value to the operator that is defined here.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from batchrules._compat import _torch
from batchrules._loader import library

_local = threading.local()


class Disagreement(BaseException):
    """Ends a run. It is no `Exception`, so that the model's own handlers let it through."""


class Branches:
    """The branches that one run of a vmap has met."""

    def __init__(self, expected: Sequence[str] = (), splits: bool = True) -> None:
        self.expected = expected  # What these samples answered in an earlier run.
        self._splits = splits  # Otherwise all samples follow the first.
        self.taken: list[str] = []  # The value of each branch on which the samples agreed.
        self.groups: dict[str, list[int]] = {}  # The samples by value, where they did not.
        self.continuous = False  # Whether those were real numbers, of which hardly two are equal.
        self.contradicted = False
        self.read_reals = False  # Whether Python got a real number, which it may keep.

    @property
    def ended(self) -> bool:
        return self.contradicted or bool(self.groups)

    def agree(self, values: Tensor) -> None:
        """Returns if all rows of `values` are as one, and ends the run otherwise."""
        if not self.ended:
            rows = values.tolist()
            groups: dict[str, list[int]] = {}
            for row, value in enumerate(rows):
                groups.setdefault(repr(value), []).append(row)  # As text, NaN equals NaN.
            depth = len(self.taken)
            if depth < len(self.expected) and list(groups) != [self.expected[depth]]:
                self.contradicted = True
            elif len(groups) == 1 or not self._splits:
                self.taken.append(repr(rows[0]))
                self.read_reals |= values.is_floating_point()
                return
            else:
                self.groups = groups
                self.continuous = 4 * len(groups) > 3 * len(rows) and _has_fractions(values)
        raise Disagreement

    @contextmanager
    def watching(self, level: int) -> Iterator[None]:
        """Answers the branches of the vmap at this level, on this thread."""
        before = getattr(_local, "watched", {})
        try:
            _local.watched = {**before, level: self}
            with library.mode(library.Mode.BRANCH_ON_VALUES):
                yield
        finally:
            _local.watched = before


def _has_fractions(values: Tensor) -> bool:
    return values.is_floating_point() and bool(values.frac().any())


def physical(tensor: Tensor, level: int) -> Tensor | None:
    """[B, *S] if the vmap at this level batches the tensor."""
    while _torch.level_of(tensor) > level:
        tensor = _torch.unwrapped(tensor)[0]
    if _torch.level_of(tensor) != level:
        return None
    values, dim = _torch.unwrapped(tensor)
    with _torch.without_transforms():
        return values.movedim(dim or 0, 0)


def _agree(values: Tensor, levels: list[int]) -> None:
    """Dimension d of `values` is the batch of the vmap at levels[d], or the sample's own if 0."""
    watched = getattr(_local, "watched", {})
    if not watched.keys() >= set(levels) - {0}:
        raise RuntimeError(
            "vmap: data-dependent control flow, such as .item() or an `if` on a tensor, needs this "
            "vmap to start inside batchrules.split_by_value()"
        )
    with _torch.without_function_modes(), _torch.without_transforms():
        for level in sorted(set(levels) - {0}):
            dim = levels.index(level)
            watched[level].agree(values.movedim(dim, 0))
            values = values.narrow(dim, 0, 1)


library.define("_agree(Tensor values, int[] levels) -> ()", _agree)
