"""The batch samplers of a private loader. They tell the optimizer what they have drawn."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch.utils.data import BatchSampler, Sampler

from batchrules.opacus._draws import Draws
from batchrules.opacus._randomness import Randomness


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
        batches = self._draws.noted(map(self._draws.share, drawn))
        if users is None:
            return ([self.rows[unit] for unit in units] for units in batches)
        return ([row for unit in units for row in users[unit]] for units in batches)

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
