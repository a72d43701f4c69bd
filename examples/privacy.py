"""The options that all the private examples share."""

import argparse
import math
import random

import torch

MAX_NORM = 1.0
DELTA = 1e-5


def parse(
    parser: argparse.ArgumentParser, steps: int, batch: int, noise: float
) -> argparse.Namespace:
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--batch", type=int, default=batch, help="expected samples a step, in all")
    parser.add_argument("--noise", type=float, default=noise, help="the noise multiplier")
    parser.add_argument("--seed", type=int, help="for tests only: a known seed voids the privacy")
    arguments = parser.parse_args()
    if arguments.steps < 0 or arguments.batch < 1 or not 0 <= arguments.noise < math.inf:
        parser.error("--batch must be positive, and --steps and --noise not negative")
    return arguments


def generators(seed: int | None) -> list[torch.Generator | None]:
    """For batches and for noise. Without a seed the engine makes its own."""
    if seed is None:
        return [None, None]
    seeds = random.Random(seed)
    return [torch.Generator().manual_seed(seeds.getrandbits(63)) for _ in range(2)]


def spent(epsilon: float, steps: int) -> str:
    return f"epsilon {epsilon:.2f} at delta {DELTA} after {steps} steps"
