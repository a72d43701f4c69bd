"""Checking, timing and weighing steps."""

import ctypes
import os
from collections.abc import Callable, Mapping
from itertools import accumulate
from statistics import median
from time import perf_counter

import torch

from .methods import Gradients, norms

Timed = Callable[[], object]
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
LONG = 0.25  # Seconds. What is in the caches no longer matters to such a step.


def reuse_memory() -> None:
    """Stop glibc from returning large blocks, whose page faults would drown the differences."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def check(found: Gradients, expected: Gradients, tolerance: float, by_sample: bool) -> None:
    """Raises unless each sample's gradient, or the sum, is the loop's, relative to its norm."""
    rows = lambda tensor: tensor if by_sample else tensor[None]
    error = norms(rows(found[name] - expected[name]) for name in expected)
    error /= norms(map(rows, expected.values()))
    if not error.max() <= tolerance:
        raise ValueError(f"differs from the loop by {error.max():.1e}")


def lap(step: Timed, device: str) -> float:
    """A GPU is still working when a step returns, so the clock waits for it at both ends."""
    synchronise = torch.get_device_module(device).synchronize
    synchronise()
    start = perf_counter()
    step()
    synchronise()
    return perf_counter() - start


def seconds(steps: Mapping[str, Timed], rounds: int, device: str) -> dict[str, float]:
    """Medians, of steps that have run before. They take turns, so a busy machine slows them alike.

    A short step runs twice in each round: first to warm what the step before it evicted. Where
    all are short there are three times the rounds, as each is noisier and costs little.
    """

    def warm_lap(step: Timed) -> float:
        first = lap(step, device)
        return first if first > LONG else lap(step, device)

    one_round = lambda: {name: warm_lap(step) for name, step in steps.items()}
    laps = [one_round()]
    rounds *= 3 if sum(laps[0].values()) < LONG else 1
    laps += [one_round() for _ in range(rounds - 1)]
    return {name: median(each[name] for each in laps) for name in steps}


def peak_bytes(step: Timed, device: str) -> int:
    """The most tensor memory that the step holds at once."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else it logs each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = [(e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.nbytes()]
    return int(max(accumulate(change for _, change in sorted(changes))))
