"""Poisson batches and noisy gradients, in the pieces that the Trainer's loop expects."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.utils.data import DataLoader

from batchrules.transformers import _compiling, _trl
from batchrules.transformers._buckets import Bucket, Padding, buckets, mapped
from batchrules.transformers._records import Carrier, Prepared, Record, users_of

_WORKERS = "num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor"


@dataclass(frozen=True)
class Settings:
    max_norm: float | Mapping[str, float]
    normalize: bool
    user_column: str | None
    generator: torch.Generator | None
    noise_generator: torch.Generator | None


class _NoUpdate(torch.optim.Optimizer):
    """The private step only sets the gradients. The Trainer's own optimizer then takes them."""

    def step(self, closure: Any = None) -> Any:
        return None

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The Trainer does that too."""


class _Pieces:
    """Each batch comes in `count` pieces. All but the last have `size` rows, while rows last."""

    def __init__(self, batches: Any, steps: int, count: int, size: int) -> None:
        self._batches, self._steps, self._count, self._size = batches, steps, count, size

    def __len__(self) -> int:
        return self._steps * self._count

    def __iter__(self) -> Iterator[list[int]]:
        edges = [*range(0, self._count * self._size, self._size), None]
        for rows in itertools.islice(self._batches, self._steps):
            yield from (rows[start:stop] for start, stop in itertools.pairwise(edges))


def keep_frozen(model: nn.Module) -> Callable[[], None]:
    """Gives a `model.train()` that leaves running statistics in eval mode if they are so now."""
    frozen = [
        layer
        for layer in model.modules()
        if not layer.training
        and any(name.startswith("running_") for name, _ in layer.named_buffers(recurse=False))
    ]

    def train() -> None:
        model.train()
        for layer in frozen:
            layer.training = False

    return train


class Steps:
    """The loader and the private optimizer of one call of `train`."""

    def __init__(
        self, trainer: Any, plain: Any, settings: Settings, scaler: GradScaler | None
    ) -> None:
        self._trainer, self._settings, self._scaler = trainer, settings, scaler
        args, batches, model = trainer.args, plain.batch_sampler, trainer.model
        while hasattr(batches, "batch_sampler"):  # Accelerate has shared it out among the ranks.
            batches = batches.batch_sampler
        column, sampler = settings.user_column, getattr(batches, "sampler", plain.dataset)
        users = None if column is None else users_of(trainer.train_dataset, column)
        rows = getattr(sampler, "indices", range(len(sampler)))
        units = len(sampler) if users is None else len({users[row] for row in rows})
        if not units:
            raise ValueError("PrivateTrainer: train_dataset is empty")
        size, pieces = args.per_device_train_batch_size, args.gradient_accumulation_steps
        self.rate = min(size * pieces * args.world_size / units, 1.0)
        is_wanted = not args.remove_unused_columns and column in _arguments(model)
        dataset = Prepared(plain.dataset, plain.collate_fn, users, None if is_wanted else column)

        self.train_mode = keep_frozen(model)
        self.train_mode()  # Layers are refused by their mode.
        trainer.privacy_engine.dataset = None  # The Trainer makes a new view of it for each run.
        _, self._optimizer, poisson = trainer.privacy_engine.make_private(
            module=model,
            optimizer=_NoUpdate(model.parameters(), {}),
            data_loader=DataLoader(
                dataset, batch_sampler=batches, collate_fn=list, generator=settings.generator
            ),
            noise_multiplier=trainer.noise_multiplier or 0.0,
            max_grad_norm=settings.max_norm,
            clipping="per_layer" if isinstance(settings.max_norm, Mapping) else "flat",
            noise_generator=settings.noise_generator,
            wrap_model=False,
            sample_rate=self.rate,
            user_ids=users,
            distributed=args.world_size > 1,
        )
        steps = len(poisson)
        if args.dataloader_drop_last:  # As in the Trainer, an epoch leaves out what fills no piece.
            steps = max(math.ceil(units // (size * args.world_size) / pieces), 1)
        self.loader = DataLoader(
            poisson.dataset,
            batch_sampler=_Pieces(poisson.batch_sampler, steps, pieces, size),
            collate_fn=Carrier(poisson.dataset[int(rows[0])]),
            generator=settings.generator,
            persistent_workers=plain.persistent_workers,
            **{name: getattr(plain, name) for name in _WORKERS},
        )
        self._eager: Any = None
        self._compiled: _compiling.Compiled | None = None

    def _begin(self, loss: Callable[..., Tensor], has_own_loss: bool) -> None:
        """This waits for the first step, since the Trainer shards after making its loader."""
        trainer, settings = self._trainer, self._settings

        def of_one(model: nn.Module, inputs: Any, shapes: dict[str, Tensor]) -> Tensor:
            inputs = mapped(lambda value: value[0], inputs)
            for name, shape in shapes.items():
                inputs[name] = inputs[name][tuple(slice(int(size)) for size in shape[0])]
            return loss(model, inputs)

        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        compiles = _compiling.is_wanted(trainer)
        # The others run eagerly, with a warning, so more padding would gain nothing.
        has_graphs = compiles and settings.user_column is None and not trainer.is_fsdp_enabled
        self._padding = Padding(trainer, model, has_own_loss, has_graphs)
        clipped = functools.partial(
            self._optimizer.clipped_grad,
            model,
            of_one,
            scaler=self._scaler,
            chunk_size=trainer.args.per_device_train_batch_size,
            normalize=settings.normalize,
            group_by=None if settings.user_column is None else "users",
        )
        self._eager = clipped(compile=False)
        if compiles:
            self._compiled = _compiling.Compiled(model, clipped(compile=True))

    def take(
        self, records: list[Record], noise: float, loss: Callable[..., Tensor], has_own_loss: bool
    ) -> Tensor:
        """Sets the noisy gradients from a whole Poisson batch, and returns its mean loss."""
        trainer, optimizer = self._trainer, self._optimizer
        trained = [each for group in trainer.optimizer.param_groups for each in group["params"]]
        optimizer.param_groups[0]["params"], optimizer.noise_multiplier = trained, noise
        if self._eager is None:
            self._begin(loss, has_own_loss)
        nothing = Bucket({"input": torch.empty(0)}, torch.empty(0, dtype=torch.long), {})
        waiting, losses = list(buckets(records, self._padding)) or [nothing], []
        while waiting:
            bucket = waiting.pop()
            inputs = mapped(lambda value: value.to(trainer.args.device), bucket.inputs)
            inputs = _trl.with_reference(trainer, inputs) if records else inputs
            users = {} if self._settings.user_column is None else {"users": bucket.users}
            clipped = (
                self._compiled if self._compiled and self._compiled.takes(bucket) else self._eager
            )
            with _trl.without_metrics(trainer), trainer.compute_loss_context_manager():
                result = clipped(inputs, bucket.shapes, **users)
            optimizer.signal_skip_step(bool(waiting))
            optimizer.accumulate(result)
            losses.append(result.losses.float())
            del result
            optimizer.step()
            optimizer.zero_grad()
        # The Trainer leaves an empty batch's NaN out of its log.
        return torch.cat(losses).nanmean()


def _arguments(model: Any) -> Any:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inspect.signature(base.forward).parameters
