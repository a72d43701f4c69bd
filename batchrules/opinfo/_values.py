"""The values of a sample's tensors, entry by entry."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._tensors import Spec


class Entry(NamedTuple):
    """Which of its values a tensor takes."""

    number: int = 0
    repeated: bool = False  # constant along dim 0
    poisoned: bool = False  # holds a NaN


def dtypes_of(specs: Sequence[Spec], name: str) -> list[torch.dtype]:
    """In "mixed", parameters are float32 and all else is bfloat16."""
    if name != "mixed":
        return [spec.dtype or getattr(torch, name) for spec in specs]
    return [s.dtype or (torch.float32 if s.parameter else torch.bfloat16) for s in specs]


class Values:
    """Draws each entry once. The tensors are contiguous, and must not be written to."""

    def __init__(self) -> None:
        self._drawn: dict[tuple[object, ...], Tensor] = {}

    def get(self, spec: Spec, slot: int, entry: Entry, dtype: torch.dtype) -> Tensor:
        key = (spec, slot, entry, dtype)
        if key not in self._drawn:
            value = spec.draw(torch.Generator().manual_seed(5040 * (slot + 1) + entry.number))
            if entry.repeated:
                value = value[:1].expand_as(value)
            value = torch.empty(value.shape, dtype=dtype).copy_(value)
            if entry.poisoned:
                value.view(-1)[:1] = value.view(-1)[-1:] = torch.nan
            self._drawn[key] = value
        return self._drawn[key]
