"""Opacus's sampling, noise and accounting, set up alike for all the private examples."""

import argparse
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import batchrules
from batchrules.opacus import PrivacyEngine, entropy_generator

MAX_NORM = 1.0
DELTA = 1e-5


def add_options(parser: argparse.ArgumentParser, steps: int, batch: int, noise: float) -> None:
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--batch", type=int, default=batch, help="expected samples a step, in all")
    parser.add_argument("--noise", type=float, default=noise, help="the noise multiplier")
    parser.add_argument("--seed", type=int, help="for tests only: a known seed voids the privacy")


def generators(seed: int | None, device: torch.device) -> list[torch.Generator]:
    """One for sampling and one for noise. Each is independent of the other, and of torch's own.

    Neither is cryptographic: docs/opacus.md says when a release needs Opacus's `secure_mode`.
    """
    if seed is None:
        return [entropy_generator(), entropy_generator(device)]
    seeds = random.Random(seed)
    return [torch.Generator(each).manual_seed(seeds.getrandbits(63)) for each in ("cpu", device)]


class Run:
    """A step is `add(...)` with one of `batches()`, which may be empty, and `optimizer.step()`."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        model: nn.Module,
        loss: Callable[..., Tensor],
        optimizer: torch.optim.Optimizer,
        data: Any,
        collate: Callable[..., Any] | None = None,
        chunk_size: int | None = None,
    ) -> None:
        if arguments.steps < 0 or arguments.batch < 1 or not 0 <= arguments.noise < math.inf:
            raise SystemExit("--batch must be positive, and --steps and --noise not negative")
        self.steps, batch = arguments.steps, min(arguments.batch, len(data))
        sampling, noise = generators(arguments.seed, next(model.parameters()).device)
        self.engine = PrivacyEngine(accountant="rdp")
        _, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=optimizer,
            data_loader=DataLoader(data, batch, collate_fn=collate, generator=sampling),
            noise_multiplier=arguments.noise,
            max_grad_norm=MAX_NORM,
            noise_generator=noise,
        )
        # Opacus rounds the rate to one over a whole number. These three must change together.
        self.loader.batch_sampler.sample_rate = rate = batch / len(data)
        self.optimizer.attach_step_hook(self.engine.accountant.get_optimizer_hook_fn(rate))
        self.optimizer.expected_batch_size = batch / getattr(self.optimizer, "world_size", 1)
        self.clipped = batchrules.clipped_grad(model, loss, MAX_NORM, chunk_size=chunk_size)
        self.losses: list[float] = []  # Of each batch that had samples. They are not private.

    def batches(self) -> Iterator[Any]:
        epochs = itertools.chain.from_iterable(itertools.repeat(self.loader))
        return itertools.islice(epochs, self.steps)

    def add(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Gives the optimizer the batch's clipped sum, and returns the losses."""
        self.optimizer.zero_grad(set_to_none=True)
        result = self.clipped(*args, **kwargs)
        self.optimizer.accumulate(result)
        if len(result.losses):
            self.losses.append(result.losses.mean().item())
        return result.losses

    def spent(self) -> str:
        steps = sum(count for *_, count in self.engine.accountant.history)
        return f"epsilon {self.engine.get_epsilon(DELTA):.2f} at delta {DELTA} after {steps} steps"
