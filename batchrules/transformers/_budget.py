"""The privacy budget of a run: its record in a checkpoint, and the noise that a target needs."""

import json
import math
from pathlib import Path
from typing import Any

from opacus.accountants import create_accountant
from opacus.accountants.utils import get_noise_multiplier
from scipy.optimize import brentq

from batchrules.opacus import PrivacyEngine

_RECORD = "privacy.json"
_VERSION = 1
_TOLERANCE = 0.01  # In epsilon.


def save(folder: Path, engine: PrivacyEngine, delta: float, scaler: dict[str, Any]) -> None:
    epsilon = engine.get_epsilon(delta)
    record = {
        "version": _VERSION,
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "delta": delta,
        "history": [(float(noise), rate, n) for noise, rate, n in engine.accountant.history],
        "scaler": scaler,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (draft := folder / f"{_RECORD}.part").write_text(json.dumps(record), "utf-8")
    draft.replace(folder / _RECORD)


def load(folder: Path, engine: PrivacyEngine) -> dict[str, Any]:
    """Returns the state of the loss scaler."""
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        if record["version"] != _VERSION:
            raise ValueError(f"its version is {record['version']}, not {_VERSION}")
        history = [(float(noise), float(rate), int(n)) for noise, rate, n in record["history"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"PrivateTrainer: cannot resume from {folder} without its accountant, {_RECORD}, "
            f"since epsilon would leave out the steps so far ({error}). Resume from a checkpoint "
            "of a PrivateTrainer. If these weights have seen no private data, load them with "
            "from_pretrained() and start a new run."
        ) from error
    engine.resume(history)
    return record.get("scaler", {})


def noise_for(engine: PrivacyEngine, target: float, delta: float, rate: float, steps: int) -> float:
    """With which so many more steps stay within `target`, on top of what has been spent."""
    history, mechanism = engine.accountant.history, engine.accountant.mechanism()
    if not history:
        return get_noise_multiplier(
            target_epsilon=target,
            target_delta=delta,
            sample_rate=rate,
            steps=steps,
            accountant=mechanism,
            epsilon_tolerance=_TOLERANCE,
        )

    def excess(noise: float) -> float:
        planned = create_accountant(mechanism)
        planned.history = list(history)
        planned.step(noise_multiplier=noise, sample_rate=rate)
        planned.history[-1] = noise, rate, planned.history[-1][2] + steps - 1
        return planned.get_epsilon(delta) - target

    spent, last = engine.get_epsilon(delta), history[-1][0]
    if spent < target and excess(last) <= 0:  # The run goes on as it was planned.
        return last
    if spent > target - 2 * _TOLERANCE:
        raise ValueError(
            f"PrivateTrainer: epsilon is {spent:.2f} already, which leaves no room for {steps} "
            f"more steps within {target}. Raise target_epsilon, or give noise_multiplier."
        )
    aim = lambda noise: excess(noise) + _TOLERANCE / 2
    enough = next(last * 2**power for power in range(1, 40) if aim(last * 2**power) < 0)
    return float(brentq(aim, last, enough, rtol=1e-5))
