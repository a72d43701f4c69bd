"""A running sum of clipped gradients, which arrive one parameter at a time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, clipping, norms, precision
from batchrules._reductions.bundles import Bundle, Key
from batchrules._reductions.clipping import Bound, Sums
from batchrules._reductions.doubts import AtOnce
from batchrules._reductions.gradient import Gradient, Layout

_SAVING = 1.25  # A second pass pays if one group's factors are so many times the sum's size.


class Clipped(NamedTuple):
    """The result for a batch."""

    sums: list[Tensor]  # In the shapes of the parameters.
    norms: Tensor
    losses: Tensor
    aux: Any


class Totals(Sums):
    """Where clipped gradients are added. A subclass may send on what it is assigned."""

    share = 1.0  # Of the whole sum, that stays here.
    early = True  # Whether a run may clip before it commits.

    def draft(self) -> Sums:
        """For what a run clips early."""
        return {}

    def merge(self, draft: Sums) -> None:
        clipping.add(self, draft)
        draft.clear()

    def finish(self, number: int, layout: Layout) -> Tensor:
        total = self[number] if number in self else layout.zeros(layout.rows, layout.columns)
        return layout.as_sum(total)


class ClippedSum:
    def __init__(
        self,
        layouts: Sequence[Layout],
        owners: Sequence[int],
        bound: Bound,
        totals: Totals,
        looks: AtOnce,
    ) -> None:
        """Parameter i belongs to the group `owners[i]`, and the bound has a limit for each."""
        self.layouts, self.owners, self.bound = layouts, owners, bound
        self.totals, self.looks = totals, looks
        self.kinds = list({id(layout): layout for layout in layouts}.values())

    def begin(self, narrow: bool, avoidable: Mapping[int, int]) -> "OnePass | TwoPasses":
        """For one run, which is `narrow` if it has 16-bit numbers.

        `avoidable` has the bytes of each parameter's gradients that a plain step would not hold.
        """
        bound, totals = self.bound, self.totals
        if any(precision.rounds(device, narrow) for device in {kind.device for kind in self.kinds}):
            bound = bound._replace(rounds=True)
        if avoidable and totals.early:
            held = [0] * bound.limits.shape[0]
            for number, size in avoidable.items():
                held[self.owners[number]] += size
            if max(held) > _SAVING * totals.share * sum(each.nbytes for each in self.layouts):
                return TwoPasses(totals, self.owners, bound, self.looks)
        return OnePass(totals, self.owners, bound, self.looks)

    def finish(self) -> list[Tensor]:
        """In each parameter's shape, and at least float32."""
        totals = self.totals
        bundled: dict[int, Tensor] = {}
        for key in [key for key in totals if isinstance(key, Bundle)]:
            members = key.members(totals.pop(key), self.layouts)
            clipping.add(bundled, members) if members.keys() & bundled else bundled.update(members)
        for number in bundled.keys() & totals.keys():
            bundled[number] += totals.finish(number, self.layouts[number])
        return [
            bundled[number] if number in bundled else totals.finish(number, layout)
            for number, layout in enumerate(self.layouts)
        ]


def _is_enough(size: int, device: torch.device) -> bool:
    """Whether so many bytes repay the small operators and the wait that each clipping costs."""
    return size > 8 * arithmetic.tile_size(device)


class OnePass:
    """Clips each group soon after its last parameter. Until `commit`, the sum is its own."""

    passes = 1

    def __init__(self, sums: Totals, owners: Sequence[int], bound: Bound, looks: AtOnce) -> None:
        self._sums, self._owners, self._bound, self._looks = sums, owners, bound, looks
        self._own = sums.draft()
        self._groups: list[dict[Key, Gradient]] = [{} for _ in range(bound.limits.shape[0])]
        self._missing = Counter(owners)
        self._whole: list[int] = []
        self._bytes = 0
        self._norms: list[Tensor] = []
        # A bundle waits for the end of the pass, and must not mix groups.
        self.takes_bundles = len(self._groups) == 1

    def take(self, key: Key, gradient: Gradient) -> None:
        owner, count = (0, len(key.numbers)) if isinstance(key, Bundle) else (self._owners[key], 1)
        self._groups[owner][key] = gradient
        self._missing[owner] -= count
        if not self._missing[owner]:
            del self._missing[owner]
            self._whole.append(owner)
            if self._sums.early and self._missing:
                self._bytes += sum(each.nbytes for each in self._groups[owner].values())
                if _is_enough(self._bytes, gradient.layout.device):
                    del gradient
                    self._clip(self._own)

    def _clip(self, sums: Sums) -> None:
        whole, self._whole, self._bytes = self._whole, [], 0
        groups = [self._groups[owner] for owner in whole]
        self._norms.append(clipping.add_clipped(sums, groups, self._bound.of(whole), self._looks))

    def commit(self) -> Tensor:
        """Returns the norms of the whole gradients, [B]."""
        self._sums.merge(self._own)
        self._clip(self._sums)
        return norms.combined(torch.cat(self._norms) if len(self._norms) > 1 else self._norms[0])


class TwoPasses:
    """The first pass measures a few parameters at a time, and keeps nothing of them.

    The second clips each such piece to the share of the bound that the first has given it. So the
    bound holds even if the passes differ, as they may on a GPU.
    """

    passes, takes_bundles = 2, False

    def __init__(self, sums: Totals, owners: Sequence[int], bound: Bound, looks: AtOnce) -> None:
        self._sums, self._owners, self._bound, self._looks = sums, owners, bound, looks
        self._waiting: dict[int, dict[int, Gradient]] = {}  # By group.
        self._bytes, self._missing = 0, len(owners)
        self._pieces = [0] * len(owners)  # Of each parameter.
        self._groups: list[int] = []  # Of each piece.
        self._norms: list[Tensor] = []
        self._second: OnePass | None = None

    def take(self, number: Key, gradient: Gradient) -> None:
        assert isinstance(number, int)
        if self._second:
            return self._second.take(number, gradient)
        self._waiting.setdefault(self._owners[number], {})[number] = gradient
        self._bytes += gradient.nbytes
        self._missing -= 1
        if _is_enough(self._bytes, gradient.layout.device) or not self._missing:
            self._norms.append(norms.norms(list(self._waiting.values()), True, self._looks))
            for owner, piece in self._waiting.items():
                for member in piece:
                    self._pieces[member] = len(self._groups)
                self._groups.append(owner)
            self._waiting, self._bytes = {}, 0
        if not self._missing:
            self._second = OnePass(self._sums, self._pieces, self._shares(), self._looks)

    def _shares(self) -> Bound:
        pieces = torch.cat([each.to(self._bound.limits.device) for each in self._norms])  # [n, B]
        members: list[list[int]] = [[] for _ in range(self._bound.limits.shape[0])]
        for piece, owner in enumerate(self._groups):
            members[owner].append(piece)
        places = lambda numbers: arithmetic.upload(numbers, pieces.device)
        wholes = torch.stack([norms.combined(pieces[places(numbers)]) for numbers in members])
        wholes = self._bound.with_offset(wholes[places(self._groups)])
        bound = self._bound.of(self._groups)
        # A sample that is not finite gets no share, nor does one that is zero.
        limits = (bound.limits * (pieces / wholes)).nan_to_num(0, 0)
        most = torch.minimum(bound.limits / wholes, bound.most).nan_to_num(0, 0)
        return bound._replace(limits=limits, most=most, offset=None)

    def commit(self) -> Tensor:
        assert self._second
        return self._second.commit()
