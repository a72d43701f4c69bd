"""The sums of `clipped_grad` on a sharded model: each goes to its shards as soon as it is made."""

from collections.abc import Iterator

from torch import Tensor

from batchrules._reductions import clipping
from batchrules._reductions.bundles import Bundle, Key
from batchrules._reductions.clipped_sum import Totals
from batchrules._reductions.clipping import Sums
from batchrules._reductions.gradient import Layout
from batchrules._sharding.shards import Shards


def tries(shards: Shards | None) -> Iterator[Totals]:
    """The totals for each try at a batch. The last one counts.

    A run that is discarded cannot take back what it has sent, so all ranks then start again. A
    first call's check discards one. The third try sends nothing before a run commits.
    """
    if not shards:
        yield Totals()
        return
    for early in (True, True, False):
        shards.sums.clear()
        totals = _Scattered(shards, early)
        yield totals
        if not shards.wait(bool(totals.unsettled)):
            return


class _Sending(Sums):
    """It keeps whole parameters' sums, and those of vectors, which are not worth a meeting."""

    def __init__(self, shards: Shards, unsettled: set[object] | None = None) -> None:
        self._shards, self._unsettled, self.token = shards, unsettled, object()

    def __setitem__(self, number: Key, total: Tensor) -> None:
        if isinstance(number, Bundle):
            own = self._shards
            layouts = {n: Layout.of(own.wholes.get(n, own.parameters[n])) for n in number.numbers}
            members = number.members(total, layouts).items()
            return clipping.add(self, {n: t.view(layouts[n].rows, -1).clone() for n, t in members})
        whole = self._shards.wholes.get(number)
        if whole is None or whole.dim() < 2:
            return super().__setitem__(number, total)
        if self._unsettled is not None:
            self._unsettled.add(self.token)
        self._shards.send(number, Layout.of(whole).as_sum(total))


class _Scattered(_Sending, Totals):
    def __init__(self, shards: Shards, early: bool) -> None:
        super().__init__(shards)
        self.early, self.share = early, 1 / shards.mesh.size() if shards.wholes else 1
        self.unsettled: set[object] = set()  # The drafts that have sent something.

    def draft(self) -> Sums:
        return _Sending(self._shards, self.unsettled)

    def merge(self, draft: Sums) -> None:
        assert isinstance(draft, _Sending)
        super().merge(draft)
        self.unsettled.discard(draft.token)

    def finish(self, number: int, layout: Layout) -> Tensor:
        if number not in self._shards.wholes:
            return super().finish(number, layout)
        rest = super().finish(number, layout) if len(layout.shape) < 2 else None
        return self._shards.total(number, rest)
