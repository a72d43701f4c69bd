"""The engine's other modes: bounds by layer, adaptive and automatic ones, users, and float16."""

import copy
import inspect
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from private import QUIET, private, total
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from batchrules import clipped_grad

opacus = pytest.importorskip("opacus")
from opacus.schedulers import ExponentialGradClip  # noqa: E402
from opacus.utils.batch_memory_manager import wrap_data_loader  # noqa: E402

from batchrules.opacus import PrivacyEngine  # noqa: E402

pytestmark = [QUIET, pytest.mark.filterwarnings("ignore:Full backward hook")]
ADAPTIVE = {
    "clipping": "adaptive",
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.3,
    "max_clipbound": 10.0,
    "min_clipbound": 0.01,
    "unclipped_num_std": 2.0,
}
MODES = {
    "per layer": {"clipping": "per_layer", "max_grad_norm": [0.5, 0.1, 2.0, 0.3]},
    "adaptive": {**ADAPTIVE, "poisson_sampling": False},  # Its size is then the expected one.
    "scheduled": {},
    "not wrapped": {"wrap_model": False},
    "ghost": {"grad_sample_mode": "ghost"},
}


@pytest.mark.filterwarnings("error:step")
@pytest.mark.parametrize("name", MODES)
def test_the_updates_and_accounting_are_those_of_opacus(name):
    first = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
    data = TensorDataset(torch.randn(64, 10), torch.randint(3, (64,)))

    def train(engine):
        model = copy.deepcopy(first)
        module, optimizer, *criterion, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.3),
            data_loader=DataLoader(data, 16, generator=torch.Generator().manual_seed(1)),
            noise_generator=torch.Generator().manual_seed(2),
            **{"noise_multiplier": 1.1, "max_grad_norm": 2.0} | MODES[name],
        )
        criterion = criterion[0] if criterion else F.cross_entropy
        schedule = ExponentialGradClip(optimizer, gamma=0.8) if name == "scheduled" else None
        if ours := isinstance(engine, PrivacyEngine):
            clipped = optimizer.clipped_grad(model, lambda model, x, y: criterion(model(x), y))
        for x, y in loader:
            optimizer.zero_grad()
            optimizer.accumulate(clipped(x, y)) if ours else criterion(model(x), y).backward()
            optimizer.step()
            schedule and schedule.step()
        module.cleanup()
        return model.state_dict(), float(optimizer.max_grad_norm), engine.accountant.history

    assert_close(train(PrivacyEngine()), train(opacus.PrivacyEngine()), rtol=1e-4, atol=1e-4)


def test_make_private_has_the_signature_of_opacus():
    theirs, ours = (
        inspect.signature(each.make_private).parameters
        for each in (opacus.PrivacyEngine, PrivacyEngine)
    )
    assert [name for name in ours if name in theirs] == list(theirs)
    assert all(each.annotation is not each.empty for each in list(ours.values())[1:])
    with pytest.raises(TypeError, match="user_id"):
        private(nn.Linear(2, 1), torch.eye(2), user_id=[0, 1])


@pytest.mark.parametrize("secure_mode", [False, True])
def test_an_adaptive_bound_finds_the_median_and_is_saved(secure_mode):
    x = torch.linspace(2, 4, 256)[:, None]
    runs = [
        private(nn.Linear(1, 1, bias=False), x, secure_mode=secure_mode, **ADAPTIVE) for _ in "ab"
    ]
    optimizer, model = runs[0].optimizer, runs[0].module
    clipped = optimizer.clipped_grad(model, total)
    for _ in range(30):
        runs[0].fresh(x, clipped=clipped)
    runs[1].optimizer.load_state_dict(optimizer.state_dict())
    assert abs(runs[1].optimizer.max_grad_norm - 3) < 0.1
    with pytest.raises(ValueError, match="always clips to the optimizer's bound"):
        runs[0].fresh(x)


def test_an_adaptive_bound_does_not_tell_the_size_of_the_batch():
    """No sample is clipped, so the bound falls by the count over the expected size of 4."""
    loader = DataLoader(torch.rand(32, 1) / 2, 4, generator=torch.Generator().manual_seed(0))
    run = private(nn.Linear(1, 1, bias=False), loader, **ADAPTIVE | {"unclipped_num_std": 1e-6})
    clipped = run.optimizer.clipped_grad(run.module, total)
    for x in run.loader:
        run.optimizer.max_grad_norm = 1.0
        run.step(x, clipped=clipped)
        assert run.optimizer.max_grad_norm == pytest.approx(math.exp(-0.3 * len(x) / 8), rel=1e-4)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_automatic_clipping_of_a_small_gradient_ignores_the_loss_scale(is_scaled):
    x, scaler = torch.full((1, 1), 1e-3), torch.amp.GradScaler("cpu", enabled=is_scaled)
    run = private(model := nn.Linear(1, 1, bias=False), x, clipping="automatic")
    found = run.fresh(x, clipped=run.optimizer.clipped_grad(model, total, scaler=scaler))
    assert_close(found, clipped_grad(model, total, 1.0, normalize=True)(x).sum["weight"][0])


def test_automatic_clipping():
    x = torch.diag(torch.tensor([0.5, 3.0, 40.0]))
    run = private(model := nn.Linear(3, 1, bias=False), x, clipping="automatic", max_grad_norm=2.0)
    found = run.fresh(x, clipped=run.optimizer.clipped_grad(model, total))
    assert (found <= 2).all() and (found > 1.9).all()


@pytest.fixture
def by_user():
    users = torch.tensor([7, 3, 7, 9, 7, 3, 1, 2])
    loader = DataLoader(TensorDataset(3 * torch.eye(8), users), 4)
    run = private(nn.Linear(8, 1, bias=False), loader, user_ids=users, loss_reduction="mean")
    return users, run, run.optimizer.clipped_grad(run.module, total, group_by="user")


def test_users_are_sampled_clipped_and_accounted(by_user):
    users, run, clipped = by_user
    rows, chosen = (users[:, None] == users).sum(1), []
    for x, user in (batch for _ in range(40) for batch in run.loader):
        chosen.append(torch.isin(users, user))
        assert len(user) == chosen[-1].sum()  # All the rows of each.
        expected = chosen[-1] / rows.sqrt() / 2.5  # Of five users, half are expected.
        assert_close(run.step(x, user=user, clipped=clipped), expected, rtol=1e-4, atol=1e-5)
    assert (torch.stack(chosen).float().mean(0) - 0.5).abs().max() < 0.35
    assert run.engine.accountant.history == [(0, 0.5, 80)]


def test_a_user_is_clipped_once():
    users = torch.tensor([0, 0, 0, 1])
    loader = DataLoader(TensorDataset(torch.eye(4), users), 4)
    run = private(nn.Linear(4, 1), loader, user_ids=users)
    clipped = run.optimizer.clipped_grad(run.module, total, group_by="user")
    x, user = next(iter(run.loader))
    with pytest.raises(ValueError, match="Give clipped_grad group_by"):
        run.step(x)
    with pytest.raises(ValueError, match="4 groups were clipped, but the loader drew 2 users"):
        run.step(x, user=torch.arange(4), clipped=clipped)
    run.step(x.repeat(3, 1), user=user.repeat(3), clipped=clipped)  # Augmentations.
    pieces = wrap_data_loader(data_loader=run.loader, max_batch_size=2, optimizer=run.optimizer)
    with pytest.raises(ValueError, match="clipped twice"):
        for x, user in pieces:
            run.step(x, user=user, clipped=clipped)


def in_half(model, x):
    with torch.autocast("cpu", torch.float16):
        return model(x).float().sum()


@pytest.mark.parametrize("how", ["scaler.step", "optimizer.step", "by hand"])
def test_loss_scaling_keeps_small_gradients_and_the_unscaled_bound(how):
    model, x = nn.Linear(4096, 1, bias=False), torch.eye(2, 4096) * torch.tensor([[1.0], [100]])
    seeded = torch.Generator().manual_seed(0)
    run = private(model, x, max_grad_norm=1e-7, noise_multiplier=0.5, noise_generator=seeded)
    optimizer, scaler = run.optimizer, torch.amp.GradScaler("cpu")
    loss = lambda model, x: in_half(model, x) * 1e-8  # In float16 that is zero.
    if how == "by hand":
        scaler.scale(torch.ones(()))
        clipped = clipped_grad(model, lambda *args: scaler.scale(loss(*args)), 1e-7 * 2**16)
    else:
        clipped = optimizer.clipped_grad(model, loss, scaler=scaler)
        assert_close(clipped(x).losses, torch.stack([loss(model, row) for row in x]))
    optimizer.accumulate(clipped(next(iter(run.loader))))
    optimizer.step() if how == "optimizer.step" else (scaler.step(optimizer), scaler.update())
    noise = 0.5 * torch.randn(4096, generator=torch.Generator().manual_seed(0))
    expected = F.pad(torch.tensor([0.1, 1.0]), (0, 4094)) + noise
    assert_close(model.weight.grad[0] * 1e7, expected, rtol=0, atol=0.025)


def test_a_scaled_loss_needs_a_scaled_bound():
    run, scaler = private(model := nn.Linear(2, 1), torch.eye(2)), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    run.optimizer.accumulate(clipped_grad(model, total, 1.0)(next(iter(run.loader))))
    with pytest.raises(ValueError, match="scaled with its loss"):
        scaler.step(run.optimizer)


def test_steps_that_overflow_are_noised_and_accounted_and_lower_the_scale():
    model, x = nn.Linear(32, 1, bias=False), torch.eye(32)
    seeded = torch.Generator().manual_seed(0)
    run = private(model, x, noise_multiplier=1.0, noise_generator=seeded)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
    clipped = run.optimizer.clipped_grad(model, in_half, scaler=scaler)
    with pytest.warns(UserWarning, match="no gradient of this batch is finite"):
        gradients = torch.stack([run.fresh(x, clipped=clipped) for _ in range(10)])
    assert abs(gradients[:3].mean()) < 0.4 and 0.7 < gradients[:3].std() < 1.3
    assert abs(gradients[3:].mean() - 1) < 0.3 and scaler.get_scale() == 2**14
    assert run.engine.accountant.history == [(1, 1, 10)]

    x[0, 0] = math.inf  # One sample must not decide how the others are computed.
    for _ in range(4):
        run.fresh(x, clipped=clipped)
    assert scaler.get_scale() == 2**14


def test_secure_mode_takes_no_seed():
    with pytest.raises(ValueError, match="takes no noise_generator"):
        private(nn.Linear(2, 1), torch.eye(2), secure_mode=True, noise_generator=torch.Generator())


@pytest.mark.parametrize("extra", ["opacus", "transformers"])
def test_a_missing_package_names_the_extra(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, f"batchrules.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"batchrules\[{extra}\]"):
        __import__(f"batchrules.{extra}")
