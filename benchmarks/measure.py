"""Checking, timing and weighing steps."""

import ctypes
from collections.abc import Mapping
from itertools import accumulate
from statistics import median
from time import perf_counter

import torch

from .methods import Gradients, Step, norms

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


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


def _lap(step: Step, device: str) -> float:
    """A GPU is still working when a step returns, so the clock waits for it at both ends."""
    synchronise = torch.get_device_module(device).synchronize
    step()  # Warms what the step before it evicted.
    synchronise()
    start = perf_counter()
    step()
    synchronise()
    return perf_counter() - start


def seconds(steps: Mapping[str, Step], rounds: int, device: str) -> dict[str, float]:
    """Medians. The steps take turns, so a busy machine slows them alike."""
    if device != "cpu":  # The first calls choose algorithms and grow the allocator's pool.
        for step in steps.values():
            _lap(step, device)
    laps = [{name: _lap(step, device) for name, step in steps.items()} for _ in range(rounds)]
    return {name: median(lap[name] for lap in laps) for name in steps}


def peak_bytes(step: Step, device: str) -> int:
    """The most tensor memory that the step holds at once."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = [(e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.nbytes()]
    return int(max(accumulate(change for _, change in sorted(changes))))
