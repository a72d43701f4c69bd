"""Poisson batches and noisy gradients, in the pieces that the Trainer's loop expects."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.utils.data import DataLoader

_WORKERS = "num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor"


@dataclass(frozen=True)
class Settings:
    max_norm: float | Mapping[str, float]
    normalize: bool
    generator: torch.Generator | None
    noise_generator: torch.Generator | None


class _NoUpdate(torch.optim.Optimizer):
    """The private step only sets the gradients. The Trainer's own optimizer then takes them."""

    def step(self, closure: Any = None) -> Any:
        return None

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The Trainer does that too."""


class _Pieces:
    """All but the last piece of a batch are as large as what runs at once, while rows last."""

    def __init__(self, batches: Any, count: int, size: int) -> None:
        self._batches, self._count, self._size = batches, count, size

    def __len__(self) -> int:
        return len(self._batches) * self._count

    def __iter__(self) -> Iterator[list[int]]:
        edges = [*range(0, self._count * self._size, self._size), None]
        for rows in self._batches:
            yield from (rows[start:stop] for start, stop in itertools.pairwise(edges))


class Steps:
    """The loader and the private optimizer of one call of `train`."""

    def __init__(
        self, trainer: Any, plain: Any, settings: Settings, scaler: GradScaler | None
    ) -> None:
        args, batches = trainer.args, plain.batch_sampler
        while hasattr(batches, "batch_sampler"):  # Accelerate has shared it out among the ranks.
            batches = batches.batch_sampler
        size, pieces = args.per_device_train_batch_size, args.gradient_accumulation_steps
        records = len(getattr(batches, "sampler", plain.dataset))
        self.rate = min(size * pieces * args.world_size / max(records, 1), 1.0)
        clipping = "per_layer" if isinstance(settings.max_norm, Mapping) else "flat"
        groups = (trainer.optimizer or trainer.create_optimizer()).param_groups

        engine = trainer.privacy_engine
        engine.dataset = None  # The Trainer makes a new view of it for each run.
        trainer.model.train()  # Layers are refused by their mode.
        _, self._optimizer, poisson = engine.make_private(
            module=trainer.model,
            optimizer=_NoUpdate([each for group in groups for each in group["params"]], {}),
            data_loader=DataLoader(
                plain.dataset,
                batch_sampler=batches,
                collate_fn=plain.collate_fn,
                generator=settings.generator,
            ),
            noise_multiplier=trainer.noise_multiplier or 0.0,
            max_grad_norm=settings.max_norm,
            clipping=clipping,  # type: ignore[arg-type]
            noise_generator=settings.noise_generator,
            wrap_model=False,
            sample_rate=self.rate,
            distributed=args.world_size > 1,
        )
        self.loader = DataLoader(
            plain.dataset,
            batch_sampler=_Pieces(poisson.batch_sampler, pieces, size),
            collate_fn=_RowForEachRecord(poisson.collate_fn),
            generator=settings.generator,
            pin_memory=plain.pin_memory,
            persistent_workers=plain.persistent_workers,
            **{name: getattr(plain, name) for name in _WORKERS},
        )
        self._clipped = self._optimizer.clipped_grad(
            trainer.model,
            trainer.sample_loss,
            scaler=scaler,
            chunk_size=size,
            normalize=settings.normalize,
        )
        self.has_begun = False
        self._losses: list[Tensor] = []

    def add(self, inputs: Any, is_last: bool, noise_multiplier: float | None) -> Tensor:
        """The last piece sets the noisy gradients. The Trainer adds up what the pieces return."""
        optimizer, self.has_begun = self._optimizer, True
        optimizer.noise_multiplier = noise_multiplier
        optimizer.signal_skip_step(not is_last)
        result = self._clipped(inputs)
        optimizer.accumulate(result)
        optimizer.step()
        optimizer.zero_grad()  # After the last piece, no sum without noise stays on the model.
        self._losses.append(result.losses.float())
        if not is_last:
            return torch.zeros(())
        losses, self._losses = torch.cat(self._losses), []
        return losses.nanmean()  # The Trainer leaves an empty batch's NaN out of its log.


class _RowForEachRecord:
    def __init__(self, collate: Any) -> None:
        self._collate = collate

    def __call__(self, records: list[Any]) -> Any:
        batch = self._collate(records)
        for name, value in batch.items():
            if isinstance(value, Tensor) and value.dim() and len(value) != len(records):
                raise ValueError(
                    f"PrivateTrainer: the collator made {len(value)} rows of {name} from "
                    f"{len(records)} records, so a record cannot be clipped by itself. Use a "
                    "collator that pads each record to a row, and no packing or flattening."
                )
        return batch
