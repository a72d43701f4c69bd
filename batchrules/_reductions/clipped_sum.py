"""A running sum of clipped gradients, which arrive one parameter at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, clipping, norms, precision
from batchrules._reductions.clipping import Bound, Sums
from batchrules._reductions.gradient import Gradient, Layout, widest

_OFFSET = 0.01  # Of automatic clipping.
_SAVING = 1.25  # A second pass pays if one group's factors are so many times the sum's size.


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
        limits: Sequence[float],
        normalize: float,  # Zero to clip, or else the loss scale, which the offset follows.
        totals: Totals,
    ) -> None:
        """Parameter i belongs to the group `owners[i]`, and each group has a limit."""
        self._layouts, self._owners = layouts, dict(enumerate(owners))
        self._sums = totals
        ordinary = min(limits) > 1e-15 and max(limits) < 1e15
        kind = layouts[0].device, widest(layouts) if ordinary else torch.float64
        table = arithmetic.constant(tuple((limit,) for limit in limits), *kind)
        most = arithmetic.constant(((torch.inf if normalize else 1.0,),) * len(limits), *kind)
        self._bound = Bound(table, most, _OFFSET * normalize, min(limits), False)

    def begin(self, narrow: bool, avoidable: Mapping[int, int]) -> "OnePass | TwoPasses":
        """For one run, which is `narrow` if it has 16-bit numbers.

        `avoidable` has the bytes of each parameter's gradients that a plain step would not hold.
        """
        devices = {layout.device for layout in self._layouts}
        bound = replace(self._bound, rounds=any(precision.rounds(d, narrow) for d in devices))
        held = [0] * bound.limits.shape[0]
        for number, size in avoidable.items():
            held[self._owners[number]] += size
        size = sum(layout.nbytes for layout in self._layouts) if avoidable else 0
        if self._sums.early and max(held) > _SAVING * self._sums.share * size:
            return TwoPasses(self._sums, self._owners, bound)
        return OnePass(self._sums, self._owners, bound)

    def finish(self) -> list[Tensor]:
        """In each parameter's shape, and at least float32."""
        return [self._sums.finish(i, layout) for i, layout in enumerate(self._layouts)]


def _is_enough(size: int, device: torch.device) -> bool:
    """Whether so many bytes repay the small operators and the wait that each clipping costs."""
    return size > 8 * arithmetic.tile_size(device)


class OnePass:
    """Clips each group soon after its last parameter. Until `commit`, the sum is its own."""

    passes = 1

    def __init__(self, sums: Totals, owners: Mapping[int, int], bound: Bound) -> None:
        self._sums, self._owners, self._bound = sums, owners, bound
        self._own = sums.draft()
        self._groups: list[dict[int, Gradient]] = [{} for _ in range(bound.limits.shape[0])]
        self._missing = [0] * len(self._groups)
        for owner in owners.values():
            self._missing[owner] += 1
        self._whole: list[int] = []
        self._bytes = 0
        self._norms: list[Tensor] = []

    def take(self, number: int, gradient: Gradient) -> None:
        owner = self._owners[number]
        self._groups[owner][number] = gradient
        self._missing[owner] -= 1
        if not self._missing[owner]:
            self._whole.append(owner)
            if self._sums.early and any(self._missing):
                self._bytes += sum(each.nbytes for each in self._groups[owner].values())
                if _is_enough(self._bytes, gradient.layout.device):
                    del gradient
                    self._clip(self._own)

    def _clip(self, sums: Sums) -> None:
        whole, self._whole, self._bytes = self._whole, [], 0
        groups = [self._groups[owner] for owner in whole]
        self._norms.append(clipping.add_clipped(sums, groups, self._bound.of(whole)))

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

    passes = 2

    def __init__(self, sums: Totals, owners: Mapping[int, int], bound: Bound) -> None:
        self._sums, self._owners, self._bound = sums, owners, bound
        self._waiting: dict[int, dict[int, Gradient]] = {}  # By group.
        self._bytes, self._missing = 0, len(owners)
        self._pieces: dict[int, int] = {}  # Of each parameter.
        self._groups: list[int] = []  # Of each piece.
        self._norms: list[Tensor] = []
        self._second: OnePass | None = None

    def take(self, number: int, gradient: Gradient) -> None:
        if self._second:
            return self._second.take(number, gradient)
        self._waiting.setdefault(self._owners[number], {})[number] = gradient
        self._bytes += gradient.nbytes
        self._missing -= 1
        if _is_enough(self._bytes, gradient.layout.device) or not self._missing:
            self._norms.append(norms.norms(list(self._waiting.values()), upper=True))
            for owner, piece in self._waiting.items():
                self._pieces |= dict.fromkeys(piece, len(self._groups))
                self._groups.append(owner)
            self._waiting, self._bytes = {}, 0
        if not self._missing:
            self._second = OnePass(self._sums, self._pieces, self._shares())

    def _shares(self) -> Bound:
        pieces = torch.cat([each.to(self._bound.limits.device) for each in self._norms])  # [n, B]
        members: list[list[int]] = [[] for _ in self._bound.limits]
        for piece, owner in enumerate(self._groups):
            members[owner].append(piece)
        places = lambda numbers: arithmetic.upload(numbers, pieces.device)
        wholes = torch.stack([norms.combined(pieces[places(numbers)]) for numbers in members])
        wholes, bound = (
            wholes[places(self._groups)] + self._bound.offset,
            self._bound.of(self._groups),
        )
        # A sample that is not finite gets no share, nor does one that is zero.
        limits = (bound.limits * (pieces / wholes)).nan_to_num(0, 0)
        most = torch.minimum(bound.limits / wholes, bound.most).nan_to_num(0, 0)
        return replace(bound, limits=limits, most=most, offset=0)

    def commit(self) -> Tensor:
        assert self._second
        return self._second.commit()
