"""Decides whether results agree with the loop's."""

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from ._loop import LoopRaised
from ._subject import Results, identical

# The error allowed, as a share of the largest magnitude in the tensor.
TOLERANCES = {
    torch.float64: 1e-10,
    torch.complex128: 1e-10,
    torch.float32: 1e-5,
    torch.complex64: 1e-5,
    torch.float16: 4 * 2.0**-10,
    torch.bfloat16: 4 * 2.0**-7,
}
LOOP_ERRORS = 4  # and, on top, this many times the error that the loop itself makes
ZERO = 1e-12  # a float64 result below this is all rounding, and has no scale of its own


class Mismatch(AssertionError):
    """vmap and the loop disagree."""


def same_metadata(got: Results, expected: Results) -> None:
    if got.keys() != expected.keys():
        raise Mismatch(f"vmap returns {sorted(got)}, the loop {sorted(expected)}")
    for name, want in expected.items():
        for what in ("shape", "dtype", "device"):
            ours, theirs = getattr(got[name], what), getattr(want, what)
            if ours != theirs:
                raise Mismatch(f"{name} has {what} {ours}, in the loop {theirs}")


def agree(
    got: Results,
    expected: Results,
    precise: Callable[[int], Results],
    inputs: Iterable[torch.dtype],
    tolerances: Mapping[torch.dtype, float],
) -> None:
    """`precise(0)` is the float64 reference. It is needed only where the two differ visibly."""
    same_metadata(got, expected)
    precise, floats = functools.cache(precise), [dtype for dtype in inputs if dtype in TOLERANCES]
    for name, want in expected.items():
        ours, want = got[name].detach(), want.detach()
        if torch.equal(ours, want):
            continue
        if want.dtype not in TOLERANCES:
            raise Mismatch(f"{name} differs from the loop's:\n{ours}\nin the loop:\n{want}")
        dtypes = [want.dtype, *floats]
        share = max(tolerances.get(dtype, TOLERANCES[dtype]) for dtype in dtypes)
        allowed = share * max(_largest(want), *(torch.finfo(dtype).tiny for dtype in dtypes))
        error = _distance(ours, want)
        if error <= allowed:
            continue
        try:
            reference = precise(0)[name].detach()
        except LoopRaised:
            reference = want
        allowed = max(allowed, min(share, allowed + _cancelled(name, reference, precise)))
        own_error = _distance(want, reference)
        allowed += LOOP_ERRORS * own_error if own_error < torch.inf else 0.0
        if _distance(ours, reference) > allowed:
            raise Mismatch(
                f"{name} is off the loop's by {error:.3g}, where {allowed:.3g} is allowed"
            )


def _cancelled(name: str, reference: Tensor, precise: Callable[[int], Results]) -> float:
    """The error that a small result may have from larger terms that cancel."""
    if _largest(reference) < ZERO:
        return torch.inf
    moves = [0.0]
    for seed in range(1, 5):
        with suppress(LoopRaised):
            moves.append(_distance(precise(seed)[name].detach(), reference))
    return LOOP_ERRORS * max(moves)


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0.0, 0.0).max())


def unchanged(name: str, after: Tensor, before: Tensor) -> None:
    if not identical(after, before):
        raise Mismatch(f"vmap changes {name}, and the loop does not")


def _distance(a: Tensor, b: Tensor) -> float:
    """The largest difference. It is infinite if NaNs or infinities are in different places."""
    wide = torch.complex128 if a.is_complex() else torch.float64
    a, b = a.to(wide), b.to(wide)
    gaps = (a - b).abs().masked_fill((a == b) | a.isnan() & b.isnan(), 0.0)
    return float(gaps.nan_to_num(torch.inf, torch.inf).max())
