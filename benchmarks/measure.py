"""Checking, timing and weighing steps."""

import ctypes
from collections.abc import Mapping
from itertools import accumulate
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from .methods import Gradients, Step

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def reuse_memory() -> None:
    """Stop glibc from returning large blocks, whose page faults would drown the differences."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def fingerprint(gradients: Gradients) -> Tensor:
    """[B, 3]: each sample's sums of cubes and of powers 2 and 4, over all its gradients.

    Unlike the gradients it does not depend on how a library names or splits the parameters.
    """
    rows = [row for gradient in gradients.values() for row in gradient.flatten(1).split(2**22, 1)]
    powers = [sum(row.pow(n).sum(1, dtype=torch.float64) for row in rows) for n in (2, 3, 4)]
    return torch.stack([torch.as_tensor(each) for each in powers], 1)


def check(found: Gradients, expected: Gradients, tolerance: float) -> None:
    """Raises unless each sample's gradient is the loop's, relative to its norm."""
    if found.keys() == expected.keys():
        size = fingerprint(expected)[:, 0].sqrt()
        squares = sum((found[n] - expected[n]).flatten(1).norm(dim=1) ** 2 for n in expected)
        error = torch.as_tensor(squares).sqrt() / size
    else:
        reference = fingerprint(expected)
        scale = reference[:, :1] ** torch.tensor([1, 1.5, 2])
        error = (fingerprint(found) - reference).abs() / scale
    if not error.max() <= tolerance:
        raise ValueError(f"differs from the loop by {error.max():.1e}")


def seconds(steps: Mapping[str, Step], rounds: int) -> dict[str, float]:
    """Medians. The steps take turns, so a busy machine slows them alike. Each is warmed first."""
    laps: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()
            start = perf_counter()
            step()
            laps[name].append(perf_counter() - start)
    return {name: median(times) for name, times in laps.items()}


def peak_bytes(step: Step) -> int:
    """The most tensor memory that the step holds at once."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = [(e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.nbytes()]
    return int(max(accumulate(change for _, change in sorted(changes))))
