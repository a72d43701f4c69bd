"""Terms that are held as a few tensors for each token, and formed some rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

_Self = TypeVar("_Self", bound="Deferred")


@dataclass(frozen=True)
class Deferred(ABC):
    """A contribution to the parameter's rows from `first` on."""

    first: int
    tokens: tuple[Tensor, ...]  # Each [B, T, *].

    least_rows: ClassVar[int] = 1  # Fewer at a time would be slow.

    @property
    @abstractmethod
    def blank(self) -> tuple[float, ...]:
        """The values of a token that adds nothing."""

    @abstractmethod
    def is_like(self, other: "Deferred") -> bool:
        """Whether they differ in their tokens alone."""

    @abstractmethod
    def formed(self, first: int, end: int, dtype: torch.dtype) -> Iterator[tuple[int, Tensor]]:
        """Its part of these rows, in pieces: the first row, and a new [B, rows, C]."""

    @property
    def held(self) -> int:
        return sum(each.shape[1:].numel() for each in self.tokens)

    def tensors(self) -> Iterator[Tensor]:
        yield from self.tokens

    def map(self: _Self, change: Callable[[Tensor], Tensor]) -> _Self:
        return replace(self, tokens=tuple(map(change, self.tokens)))

    def of(self: _Self, samples: Tensor | slice) -> _Self:
        return replace(self, tokens=tuple(each[samples] for each in self.tokens))

    def merged(self: _Self, size: int) -> _Self:
        """As so many samples, each the sum of a run of the present ones."""
        tokens = (each.reshape(size, -1, *each.shape[2:]) for each in self.tokens)
        return replace(self, tokens=tuple(tokens))


def concatenated(
    parts: Sequence[Sequence[Deferred]], sizes: Sequence[int]
) -> list[Deferred] | None:
    """For parts of so many samples, if they have the same terms or none."""
    like = max(parts, key=len)
    if not all(a.is_like(b) for part in parts for a, b in zip(part, like)):
        return None
    joined = []
    for i, term in enumerate(like):
        longest = max(part[i].tokens[0].shape[1] for part in parts if i < len(part))
        wholes = tuple(
            each.new_full((sum(sizes), longest, *each.shape[2:]), value)
            for each, value in zip(term.tokens, term.blank)
        )
        for part, *places in zip(parts, *(whole.split(list(sizes)) for whole in wholes)):
            for place, each in zip(places, part[i].tokens if i < len(part) else ()):
                place[:, : each.shape[1]] = each
        joined.append(replace(term, tokens=wholes))
    return joined
