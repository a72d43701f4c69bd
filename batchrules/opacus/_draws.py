"""A step spends one draw: a batch that the loader has handed out, and no step has used yet."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

Sizes = deque[int]


class _Draw(NamedTuple):
    size: int | None  # In records or users. None where the data set makes its own batches.
    is_borrowed: bool  # Whether another loader has drawn it, as BatchMemoryManager's does.
    is_first: bool  # Of its pass.


class Draws:
    """What a loader and its optimizer share."""

    def __init__(self, poisson: bool, by_user: bool, rank: int, ranks: int) -> None:
        self.poisson, self.by_user, self.rank, self.ranks = poisson, by_user, rank, ranks
        self.passes = 0  # How often the loader has been started.
        self.skips: deque[bool] = deque()  # For each piece: whether more of its batch follows.
        self._opening: Sizes | None = None
        self._waiting: list[_Draw] = []
        # Sizes repeat, so the last step may have had any of several draws. These are their places.
        self._places: list[int] = []
        self._has_new = False  # Whether a batch has been handed out since the last step.
        self._unused = 0  # So many draws are of earlier passes that got no step at all.
        self._doubtful = 0  # So many were a look, if the next batch is drawn before its step.
        self._is_running = self._has_step = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Draws":
        """A copy of the optimizer must not spend the same draws again."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """The sizes of the batches are not private, so no file gets them."""
        return Draws, (self.poisson, self.by_user, self.rank, self.ranks)

    def share(self, numbers: list[int]) -> list[int]:
        """This rank's. A unit has one rank, whether or not the ranks draw alike."""
        return [number for number in numbers if number % self.ranks == self.rank]

    @contextmanager
    def opening(self) -> Iterator[Sizes]:
        """A sampler that starts in here queues its sizes, since workers fetch ahead of the user."""
        self._opening = sizes = Sizes()
        try:
            yield sizes
        finally:
            self._opening = None

    def noted(self, batches: Iterable[list[Any]]) -> Iterator[list[Any]]:
        """A sampler passes its batches through this."""
        if (sizes := self._opening) is None:
            return self._handing(((batch, len(batch)) for batch in batches), True)

        def queued(batch: list[Any]) -> list[Any]:
            sizes.append(len(batch))
            return batch

        return map(queued, batches)

    def handed(self, batches: Iterable[Any], sizes: Sizes) -> Iterator[Any]:
        """The private loader passes its batches through this."""
        return self._handing(
            ((each, sizes.popleft() if sizes else None) for each in batches), False
        )

    def _handing(self, batches: Iterable[tuple[Any, Any]], is_borrowed: bool) -> Iterator[Any]:
        self.passes += 1
        self.skips.clear()
        if not self._has_step:
            self._unused = len(self._waiting)
        self._is_running, self._has_step = True, False
        for number, (batch, size) in enumerate(batches):
            del self._waiting[: self._doubtful]
            self._waiting.append(_Draw(size, is_borrowed, not number))
            self._has_new, self._doubtful = True, 0
            yield batch
        self._is_running = False

    @property
    def is_borrowed(self) -> bool:
        return bool(self._waiting) and self._waiting[-1].is_borrowed

    def spend(self, clipped: int) -> None:
        """Draws are spent in their order. The user may pass over some while taking new ones."""
        # A pass that got no step was a look at the data. Its draws must not cover a replay.
        first = self._unused if self._is_running else 0
        following = range(first, len(self._waiting)) if self._has_new else self._places
        fresh = [i for i in following if i < len(self._waiting)]
        fits = lambda i: self._waiting[i].size in (clipped, None)
        found, self._doubtful = list(filter(fits, fresh)), 0
        # Or the user has read several passes ahead. Only Poisson's sizes tell the two apart.
        starts = [i for i in range(first) if self.poisson and self._waiting[i].is_first and fits(i)]
        if starts:
            self._doubtful = found[0] - starts[0] if found else 0
            found = starts + found
        if not found:
            raise ValueError(self._refusal(clipped, [self._waiting[i].size for i in fresh]))
        del self._waiting[: found[0] + 1]
        self._places = [i - found[0] for i in found]
        self._unused, self._has_new, self._has_step = 0, False, True

    def _refusal(self, clipped: int, sizes: list[int | None]) -> str:
        once = (
            "Take each batch from the loader that make_private returned, for one step. To go on "
            "after an epoch, start the loader again: itertools.cycle replays the old batches."
        )
        if not sizes:
            return f"step: no fresh batch has been drawn for this step. {once}"
        rows, records = ("groups", "users") if self.by_user else ("rows", "records")
        return (
            f"step: {clipped} {rows} were clipped, but the loader drew {sizes[-1]} {records}. "
            f"{once} Do not pack, split or drop its {records}. For several rows of one record or "
            "user, give make_private user_ids, and clipped_grad group_by."
        )
