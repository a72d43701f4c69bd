"""Epsilon for a plan or a log, without waiting for the accountant, and the noise for a target."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy
from opacus.accountants import RDPAccountant
from opacus.accountants.analysis import prv, rdp
from scipy.optimize import brentq

from batchrules.opacus import PrivacyEngine

History = Sequence[tuple[float, float, int]]
_TOLERANCE = 0.01  # In epsilon. It is also what the PRV accountant adds for its own error.
_FEW_ORDERS = 2, 3, 4, 6, 8, 12, 16, 24, 32, 64


def engine_of(history: History, like: PrivacyEngine) -> PrivacyEngine:
    """It only accounts. In secure mode it does not warn a second time."""
    engine = PrivacyEngine(accountant=like.accountant.mechanism(), secure_mode=True)
    engine.resume(history)
    return engine


@functools.lru_cache(maxsize=256)
def _renyi(noise: float, rate: float, orders: tuple[float, ...]) -> Any:
    return rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=orders)


def _by_rdp(history: History, delta: float, orders: tuple[float, ...]) -> float:
    total = sum(count * _renyi(noise, rate, orders) for noise, rate, count in history)
    return float(rdp.get_privacy_spent(orders=orders, rdp=total, delta=delta)[0])


@functools.lru_cache(maxsize=32)
def _privacy_loss(noise: float, rate: float, mesh: float, points: int) -> Any:
    """One step's distribution, on a grid of so many points."""
    domain = prv.Domain((1 - points // 2) * mesh, points // 2 * mesh, points)
    step = prv.PoissonSubsampledGaussianPRV(rate, noise)
    cut = prv.TruncatedPrivacyRandomVariable(step, domain.t_min, domain.t_max)
    return prv.discretize(cut, domain)


def estimate(history: History, delta: float, like: PrivacyEngine) -> float:
    """Within about 1% of the accountant's epsilon, in milliseconds. For RDP it is exact.

    The PRV accountant's grid is as fine as its proof needs. Its value hardly moves once the mesh
    is a fifth of the spread of one step's privacy loss.
    """
    mechanism = like.accountant.mechanism()
    if history and all(noise > 0 for noise, *_ in history):
        if mechanism == "rdp":
            return _by_rdp(history, delta, tuple(RDPAccountant.DEFAULT_ALPHAS))
        with warnings.catch_warnings(), numpy.errstate(all="ignore"):
            warnings.filterwarnings("ignore", "Optimal order")
            reach = _by_rdp(history, delta / 4000, _FEW_ORDERS) + 3
            if mechanism == "prv" and reach < 150:
                spread = min(rate * numpy.expm1(noise**-2) ** 0.5 for noise, rate, _ in history)
                mesh = float(numpy.clip(spread / 5, 2e-5, 0.005))
                points = 1 << int(2 * reach / mesh).bit_length()
                try:
                    steps = [_privacy_loss(noise, rate, mesh, points) for noise, rate, _ in history]
                    total = prv.compose_heterogeneous(steps, [count for *_, count in history])
                    return float(total.compute_epsilon(delta, delta / 1000, _TOLERANCE)[2])
                except (RuntimeError, ValueError):
                    pass  # The accountant itself decides.
    return engine_of(history, like).get_epsilon(delta)


def noise_for(run: PrivacyEngine, target: float, delta: float, rate: float, steps: int) -> float:
    """With which so many more steps stay within `target`, on top of what this run has spent."""
    history = list(run.accountant.history)
    planned = lambda noise: [*history, (noise, rate, steps)]
    fits = lambda noise: engine_of(planned(noise), run).get_epsilon(delta) <= target
    spent, noise = run.get_epsilon(delta), history[-1][0] if history else 1.0
    if history and spent < target and fits(noise):  # The run goes on as it was planned.
        return noise
    if spent > target - 2 * _TOLERANCE:
        raise ValueError(
            f"PrivateTrainer: this run has spent an epsilon of {spent:.2f}, which leaves no room "
            f"for {steps} more steps within {target}. Raise target_epsilon, or give "
            "noise_multiplier."
        )
    excess = functools.cache(lambda noise: estimate(planned(noise), delta, run) - target + 0.003)
    while excess(noise) <= 0:
        noise /= 1.5
    while excess(1.5 * noise) > 0:
        if (noise := 1.5 * noise) > 1e6:
            raise ValueError(f"PrivateTrainer: no noise reaches a target_epsilon of {target}")
    noise = float(brentq(excess, noise, 1.5 * noise, rtol=1e-4))
    growth = 1e-3
    while not fits(noise):
        noise, growth = noise * (1 + growth), 2 * growth
    return noise
