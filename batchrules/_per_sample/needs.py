"""What a model needs beyond vmap. Each aid has a cost, so it is used only after a failure."""

from dataclasses import dataclass, field, replace
from typing import Any

_DYNAMIC_SHAPE = ("dynamic shape", "differently shaped")


@dataclass(frozen=True)
class Needs:
    selections: bool = False  # Run selections that have one size in all samples.
    selects_at_random: bool = False  # Keeping only the draws of one size would skew them.
    writable: bool = False  # Each sample may write to its inputs, the buffers and new tensors.
    written: frozenset[Any] = frozenset()  # Further calls whose results each sample may write to.

    def after(self, error: Exception, notes: "Notes") -> "Needs":
        """What to try next. It is the same if nothing more can help."""
        if any(sign in str(error) for sign in _DYNAMIC_SHAPE):
            return replace(self, selections=not self.selects_at_random)
        return replace(self, writable=True, written=self.written | notes.written)


@dataclass
class Notes:
    """What the aids have met in one run."""

    counts: list[int] = field(default_factory=list)  # The size of each selection.
    unequal: list[int] = field(default_factory=list)  # The sizes by sample, if they differed.
    written: set[Any] = field(default_factory=set)  # Calls whose shared result was written to.
