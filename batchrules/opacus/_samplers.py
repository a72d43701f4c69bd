"""The batch samplers of a private loader. They tell the optimizer what they have drawn."""

import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch.utils.data import BatchSampler, Sampler

from batchrules.opacus._randomness import Randomness


class Draws:
    """What a loader and its optimizer share. The loader may be several batches ahead."""

    def __init__(self, poisson: bool, by_user: bool, rank: int, ranks: int) -> None:
        self.poisson, self.by_user, self.rank, self.ranks = poisson, by_user, rank, ranks
        self.passes = 0  # How often the loader has been started.
        self.skips: deque[bool] = deque()  # For each piece: whether more of its batch follows.
        self._sizes: Counter[int] = Counter()  # Of the batches that await their step.
        self._running = False

    def noted(self, batches: Iterable[list[Any]]) -> Iterator[list[Any]]:
        self.passes += 1
        self.skips.clear()
        self._running = True
        for batch in batches:
            self._sizes[len(batch)] += 1
            yield batch
        self._running = False

    def share(self, numbers: list[int]) -> list[int]:
        """This rank's. A unit has one rank, whether or not the ranks draw alike."""
        return [number for number in numbers if number % self.ranks == self.rank]

    def claim(self, clipped: int) -> None:
        """Refuses a batch of another size than any that was drawn."""
        if self.poisson and not self.passes:
            warnings.warn(
                "step: no batch has been drawn from the loader that make_private returned. "
                "Epsilon holds only for its batches.",
                stacklevel=5,
            )
        if self._sizes[clipped]:
            self._sizes -= Counter([clipped])
        elif self._running and self._sizes:
            rows, records = ("groups", "users") if self.by_user else ("rows", "records")
            drawn = " or ".join(map(str, list(self._sizes)[-3:]))
            raise ValueError(
                f"step: {clipped} {rows} were clipped, but the loader drew {drawn} {records}. "
                f"Epsilon holds only if each of the {records} is clipped once, by itself. Pad "
                "records to a row each, and do not pack, split or drop them. For several rows of "
                "one record or user, give make_private user_ids, and clipped_grad group_by."
            )


class PoissonBatches(UniformWithReplacementSampler):
    """A unit is one of `rows`, or with `users` all the rows of one. Empty batches are kept."""

    def __init__(
        self,
        rows: Sequence[Any],
        users: list[list[Any]] | None,
        draws: Draws,
        secure: bool,
        **options: Any,
    ) -> None:
        super().__init__(num_samples=len(users or rows), **options)
        self.rows, self._users, self._draws, self._secure = rows, users, draws, secure

    def __iter__(self) -> Iterator[list[Any]]:
        source, users = Randomness(self.generator, self._secure), self._users
        drawn = (source.chosen(self.num_samples, self.sample_rate) for _ in range(self.steps))
        for units in self._draws.noted(map(self._draws.share, drawn)):
            if users is None:
                yield [self.rows[unit] for unit in units]
            else:
                yield [row for unit in units for row in users[unit]]

    def set_epoch(self, epoch: int) -> None:
        """Opacus's sampler has this, to shuffle. Here each draw is new anyway."""


class Shuffled(Sampler[Any]):
    def __init__(self, rows: Sequence[Any], secure: bool) -> None:
        self._rows, self._secure = rows, secure

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        order = torch.argsort(Randomness(None, self._secure).uniform(len(self)))
        return map(self._rows.__getitem__, order.tolist())


class FixedBatches(BatchSampler):
    """The batches of another sampler, or with `share` this rank's part of each."""

    def __init__(self, batches: Any, draws: Draws, share: bool) -> None:
        self._batches, self._draws, self._share = batches, draws, share
        self.sampler = getattr(batches, "sampler", batches)
        self.batch_size = getattr(batches, "batch_size", 1)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[Any]]:
        return self._draws.noted(map(self._checked, self._batches))

    def _checked(self, batch: Any) -> list[Any]:
        rows = batch.tolist() if hasattr(batch, "tolist") else list(batch)
        if len(set(rows)) < len(rows):
            raise ValueError(
                "the loader's sampler put a row into one batch twice, which doubles its effect. "
                "Use a sampler that draws without replacement."
            )
        return self._draws.share(rows) if self._share else rows
