"""A private run whose steps show the clipped sum and the noise, since the weights stay."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from batchrules import clipped_grad

pytest.importorskip("opacus")
from batchrules.opacus import PrivacyEngine

QUIET = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Optimal order")


def total(model, x):
    """For a linear layer without a bias, a row's gradient is the row."""
    return model(x).sum()


def private(model, loader, parameters=None, lr=0.0, secure_mode=False, **options):
    if not isinstance(loader, DataLoader):
        loader = DataLoader(loader, len(loader))
    engine = PrivacyEngine(accountant="rdp", secure_mode=secure_mode)
    module, optimizer, *_, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(parameters or model.parameters(), lr),
        data_loader=loader,
        **{"noise_multiplier": 0.0, "max_grad_norm": 1.0, "loss_reduction": "sum"} | options,
    )

    def step(*args, clipped=None, **kwargs):
        optimizer.zero_grad()
        optimizer.accumulate((clipped or clipped_grad(model, total, 1.0))(*args, **kwargs))
        optimizer.step()
        gradient = optimizer.params[0].grad
        return None if gradient is None else gradient.flatten().clone()

    def fresh(*args, **kwargs):
        """A step on rows that stand for the loader's next batch."""
        next(iter(loader))
        return step(*args, **kwargs)

    return SimpleNamespace(
        engine=engine, module=module, optimizer=optimizer, loader=loader, step=step, fresh=fresh
    )
