"""What has been spent. A history is Opacus's: runs of equal steps, as (noise, rate, count)."""

import functools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy
from opacus.accountants import RDPAccountant, create_accountant

History = list[tuple[float, float, int]]
# Steps that differ in one of these are reported with the earlier, weaker word.
_WEAKEST_FIRST = {
    "sampling": ("fixed batches", "poisson"),
    "randomness": ("seeded", "unknown", "system", "secure"),
}
_FEW_ORDERS = [2, 4, 8, 16, 32, 64]
_BEYOND_PRV = 150  # The grid of the PRV accountant grows with epsilon, until memory runs out.


def parsed(entries: Iterable[Sequence[Any]]) -> History:
    """In Python's own numbers, with equal neighbours merged."""
    history: History = []
    for entry in entries:
        try:
            noise, rate, count = map(float, entry)
        except (TypeError, ValueError):
            noise = rate = count = math.nan
        if not (0 <= noise < math.inf and 0 < rate <= 1 and count >= 0 and count.is_integer()):
            raise ValueError(f"a history holds (noise multiplier, rate, steps), not {entry!r}")
        if history and history[-1][:2] == (noise, rate):
            count += history.pop()[2]
        if count:
            history.append((noise, rate, int(count)))
    return history


def beyond(history: History, other: History) -> History:
    """The steps of `history` after those that the two share from the start."""
    for i, (ours, theirs) in enumerate(zip(history, other)):
        if ours != theirs:
            shared = min(ours[2], theirs[2]) if ours[:2] == theirs[:2] else 0
            return parsed([(*ours[:2], ours[2] - shared), *history[i + 1 :]])
    return history[len(other) :]


def steps(history: History) -> int:
    return sum(count for *_, count in history)


def weakest(terms: Mapping[str, str], others: Mapping[str, str]) -> dict[str, str]:
    """The terms that hold for two sets of steps together."""
    result = {**others, **terms}
    for name in terms.keys() & others.keys():
        if terms[name] != others[name]:
            order = _WEAKEST_FIRST.get(name)
            result[name] = min(terms[name], others[name], key=order.index) if order else "mixed"
    return result


@functools.lru_cache(maxsize=8)
def epsilon(history: tuple[tuple[float, float, int], ...], mechanism: str, delta: float) -> float:
    if not history:
        return 0.0
    if any(noise == 0 for noise, *_ in history):
        return math.inf
    if mechanism == "gdp" and len(history) > 1:
        raise ValueError(
            "get_epsilon: the gdp accountant would see only the last of several settings. "
            "Use accountant='prv'."
        )
    accountant, rdp = create_accountant(mechanism), RDPAccountant()
    accountant.history = rdp.history = list(history)
    if mechanism != "prv":
        return float(accountant.get_epsilon(delta))
    # PRV sizes its grid by RDP, whose advice on orders is of no use here. At a rate of 1 it takes
    # the logarithm of zero. Where it has no answer, that of RDP is a bound too.
    with warnings.catch_warnings(), numpy.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Optimal order")
        try:
            if rdp.get_epsilon(delta, _FEW_ORDERS) < _BEYOND_PRV:
                return max(float(accountant.get_epsilon(delta)), 0.0)
        except RuntimeError:
            pass
        return float(rdp.get_epsilon(delta))
