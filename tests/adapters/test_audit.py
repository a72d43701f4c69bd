"""An adversary who sees the released updates cannot prove more than the claimed epsilon.

Each canary's gradient is its own coordinate, so the coordinates are independent trials of "was this
record in the data?". Any test has TPR <= exp(epsilon) * FPR + delta, which gives a least epsilon.
"""

import dataclasses
import functools
import math

import pytest
import torch
from private import QUIET, private
from private_language import trainer_of
from scipy.stats import beta
from torch import nn
from torch.utils.data import DataLoader

from batchrules.opacus import PrivateOptimizer, _clipping
from batchrules.opacus._randomness import Randomness
from batchrules.transformers import PrivateTrainer

pytestmark = QUIET
MEMBERS, CANARIES, RATE, STEPS, NOISE, DELTA = 1600, 50_000, 0.125, 16, 1.5, 1e-5
THRESHOLDS = 1.0, 2.0, 3.0, 3.5  # In deviations of the scores of the canaries that were left out.
RISK = 1e-3 / (2 * len(THRESHOLDS))  # For each interval, so that all hold with 99.9%.


class Canaries(nn.Module):
    """A canary's gradient is ten times the bound."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(CANARIES, 2), freeze=False)

    def forward(self, canary):
        return {"loss": -10 * self.table(canary)[..., 0].sum()}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def by_engine(model, folder):
    loader = DataLoader(range(MEMBERS), int(RATE * MEMBERS), generator=seeded(1))
    run = private(model, loader, lr=1.0, noise_multiplier=NOISE, noise_generator=seeded(2))
    clipped = run.optimizer.clipped_grad(model, lambda model, x: model(x)["loss"])
    for _ in range(int(STEPS * RATE)):
        for batch in run.loader:
            run.step(batch, clipped=clipped)
    return run.engine.get_epsilon(DELTA)


def by_trainer(model, folder):
    settings = {"per_device_train_batch_size": int(RATE * MEMBERS), "max_steps": STEPS}
    options = {"train_dataset": [{"canary": i} for i in range(MEMBERS)], "data_collator": None}
    options |= {"max_norm": 1.0, "noise_multiplier": NOISE, "noise_generator": seeded(2)}
    settings["lr_scheduler_type"], options["accountant"] = "constant", "prv"
    trainer = trainer_of(model, folder, settings, PrivateTrainer, **options)
    trainer.train()
    return trainer.epsilon()


def lower_bound(scores):
    """By Clopper and Pearson's intervals. A score is the sum of a coordinate's updates."""
    members, others, best = scores[:MEMBERS], scores[MEMBERS:], 0.0
    for threshold in THRESHOLDS:
        hits, alarms = (int((each > threshold * others.std()).sum()) for each in (members, others))
        true_rate = beta.ppf(RISK, hits, len(members) - hits + 1) if hits else 0.0
        false_rate = beta.isf(RISK, alarms + 1, len(others) - alarms)
        if true_rate > DELTA:
            best = max(best, math.log((true_rate - DELTA) / false_rate))
    return best


def a_quarter_of_the_noise(patch):
    noised = Randomness.noised
    patch.setattr(Randomness, "noised", lambda own, value, sigma: noised(own, value, sigma / 4))


def no_clipping(patch):
    accumulate, unbounded = PrivateOptimizer.accumulate, lambda *_: 1e6
    claimed = lambda own, result: accumulate(own, dataclasses.replace(result, sensitivity=1.0))
    patch.setattr(_clipping, "max_norm", unbounded)
    patch.setattr(PrivateOptimizer, "accumulate", claimed)


def replayed_batches(patch):
    first = functools.cache(Randomness(seeded(3), False).chosen)
    patch.setattr(Randomness, "chosen", lambda _, count, rate: first(count, rate))


@pytest.mark.parametrize("fault", [None, a_quarter_of_the_noise, no_clipping, replayed_batches])
@pytest.mark.parametrize("train", [by_engine, by_trainer])
def test_the_audit_exceeds_the_claim_only_with_a_fault(train, fault, tmp_path, monkeypatch):
    if fault:
        fault(monkeypatch)
    claim = train(model := Canaries(), tmp_path)
    found = lower_bound(model.table.weight.detach()[:, 0])
    assert found > claim if fault else 0.2 < found < claim
