"""Branches on values. Under vmap, `bool(t)` and `t.item()` have an answer if all samples agree.

rewrites/values.cpp hands each sample's value to the operator that is defined here.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._C import _functorch

from batchrules import _library


class Disagreement(BaseException):
    """Ends a run. It is no `Exception`, so that the model's own handlers let it through."""


class Branches:
    """The branches that one run of the model has met."""

    def __init__(self, splits: bool = True) -> None:
        self._splits = splits  # Otherwise all samples follow the first.
        self.level = 0
        self.taken: list[str] = []  # The value of each branch on which the samples agreed.
        self.groups: dict[str, list[int]] = {}  # The samples by value, where they did not.

    def agree(self, values: Tensor) -> None:
        """Returns if all rows of `values` are equal, and ends the run otherwise."""
        if not self.groups:
            with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
                rows = values.tolist()
            groups: dict[str, list[int]] = {}
            for row, value in enumerate(rows):
                groups.setdefault(repr(value), []).append(row)  # As text, NaN equals NaN.
            if len(groups) == 1 or not self._splits:
                self.taken.append(repr(rows[0]))
                return
            self.groups = groups
        raise Disagreement

    @contextmanager
    def watching(self, level: int) -> Iterator[None]:
        """Answers the branches of the vmap at this level, on this thread."""
        self.level = level
        before = getattr(_local, "branches", None)
        try:
            _local.branches = self
            with _library.mode(_library.Mode.BRANCH_ON_VALUES):
                yield
        finally:
            _local.branches = before


def physical(tensor: Tensor, level: int) -> Tensor | None:
    """[B, *S] if the vmap at this level batches the tensor."""
    while _functorch.maybe_get_level(tensor) > level:
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.maybe_get_level(tensor) != level:
        return None
    with torch._C._DisableFuncTorch():
        return _functorch.get_unwrapped(tensor).movedim(_functorch.maybe_get_bdim(tensor), 0)


def _agree(values: Tensor, level: int) -> None:
    branches = getattr(_local, "branches", None)
    if branches is None or branches.level != level:
        raise RuntimeError(
            "vmap: data-dependent control flow, such as .item() or an `if` on a tensor, is not "
            "supported inside a vmap that the model or the loss itself starts"
        )
    branches.agree(values)


_local = threading.local()
_operators = torch.library.Library("batchrules", "FRAGMENT")
_operators.define("_agree(Tensor values, int level) -> ()")
_operators.impl("_agree", _agree, "CompositeExplicitAutograd")
