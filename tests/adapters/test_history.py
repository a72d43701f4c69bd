"""The history only grows, whichever way a run is saved, copied and loaded."""

import copy
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from private import QUIET, private, total
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed
from torch.testing import assert_close
from torch.utils.data import DataLoader

import batchrules
from batchrules.opacus import PrivacyEngine

schedulers = pytest.importorskip("opacus.schedulers")
pytestmark = QUIET


def started(steps=0, noise=1.0, **options):
    model, engine = nn.Linear(3, 1), PrivacyEngine(accountant="rdp")
    _, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.Adam(model.parameters()),
        data_loader=DataLoader(torch.randn(8, 3), 4),
        noise_multiplier=noise,
        max_grad_norm=1.0,
        wrap_model=False,
        **options,
    )
    train(model, optimizer, loader, steps)
    return engine, model, optimizer, loader


def train(model, optimizer, loader, steps=1):
    for _ in range(steps):
        optimizer.accumulate(optimizer.clipped_grad(model, total)(next(iter(loader))))
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)


def through_the_engine(source, target, folder):
    source[0].save_checkpoint(path=folder / "saved", module=source[1], optimizer=source[2])
    target[0].load_checkpoint(path=folder / "saved", module=target[1], optimizer=target[2])


def through_the_optimizer(source, target, folder):
    torch.save(source[2].state_dict(), folder / "saved")
    target[2].load_state_dict(torch.load(folder / "saved"))


def through_distributed_files(source, target, folder):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    state = lambda run: {"optimizer": distributed.get_optimizer_state_dict(*run[1:3])}
    checkpoint.save(state(source), checkpoint_id=folder / "saved", no_dist=True)
    checkpoint.load(loaded := state(target), checkpoint_id=folder / "saved", no_dist=True)
    distributed.set_optimizer_state_dict(*target[1:3], loaded["optimizer"])


def through_distributed_helpers(source, target, folder):
    weights, state = distributed.get_state_dict(*source[1:3])
    distributed.set_state_dict(*target[1:3], model_state_dict=weights, optim_state_dict=state)


WAYS = [
    through_the_engine,
    through_the_optimizer,
    through_distributed_files,
    through_distributed_helpers,
    lambda a, b, _: b[2].original_optimizer.load_state_dict(a[2].original_optimizer.state_dict()),
    lambda a, b, _: b[0].accountant.load_state_dict(a[0].accountant.state_dict()),
    lambda a, b, _: b[0].load_state_dict(json.loads(json.dumps(a[0].report(1e-5)))),
]


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing")
@pytest.mark.parametrize("load", WAYS)
@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ((0, 1.0), [(1, 0.5, 2)]),
        ((1, 1.0), [(1, 0.5, 2)]),
        ((3, 1.0), [(1, 0.5, 3)]),
        ((3, 5.0), [(5, 0.5, 3), (1, 0.5, 2)]),
    ],
)
def test_loading_joins_two_histories(load, own, expected, tmp_path):
    source, target = started(2), started(*own)
    for _ in range(2):  # What is loaded twice counts once.
        load(source, target, tmp_path)
        assert target[0].accountant.history == expected
    assert source[0].accountant.history == [(1, 0.5, 2)]


def test_a_state_that_is_loaded_before_make_private_counts():
    plain = torch.optim.Adam((model := nn.Linear(3, 1)).parameters())
    plain.load_state_dict(started(2)[2].state_dict())
    (engine := PrivacyEngine()).make_private(
        module=model, optimizer=plain, data_loader=DataLoader(range(4)), noise_multiplier=1.0
    )
    assert engine.accountant.history == [(1, 0.5, 2)]


def test_an_optimizer_without_hooks_keeps_the_history():
    lookahead = pytest.importorskip("timm.optim").Lookahead
    plain = lookahead(torch.optim.Adam((model := nn.Linear(3, 1)).parameters()))
    _, optimizer, _ = (engine := PrivacyEngine()).make_private(
        module=model, optimizer=plain, data_loader=DataLoader(range(4)), noise_multiplier=1.0
    )
    optimizer.load_state_dict(started(2)[2].state_dict())
    assert engine.accountant.history == [(1, 0.5, 2)]


def test_another_accountant_takes_over_the_history():
    engine, *_ = started(3)
    engine.accountant = pytest.importorskip("opacus.accountants").PRVAccountant()
    engine.accountant.load_state_dict(started(1)[0].accountant.state_dict())
    assert engine.accountant.history == [(1, 0.5, 3)]


@pytest.mark.parametrize("history", [[(1.0, 2.0, 1)], [(1.0, 0.5, -1)], [(1.0, 0.5)], ["abc"]])
def test_what_is_no_history_is_refused(history):
    with pytest.raises(ValueError, match="a history holds"):
        PrivacyEngine().resume(history)


def test_a_checkpoint_of_0_2_0_loads():
    """Its run took two steps. The file also holds the optimizer's own state."""
    path, first, second = Path(__file__).with_name("engine_0.2.0.pt"), started(), started()
    saved = torch.load(path, weights_only=False)
    first[0].load_checkpoint(path=path, module=first[1], optimizer=first[2])
    second[2].load_state_dict(saved["optimizer_state_dict"])
    assert_close(first[1].state_dict(), saved["module_state_dict"])
    for engine, model, optimizer, loader in first, second:
        train(model, optimizer, loader)
        assert engine.accountant.history == [(1, 0.5, 3)]
        assert optimizer.state[model.weight]["step"] == 3


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_schedules_resume_where_they_were(with_optimizer, tmp_path):
    def scheduled():
        engine, model, optimizer, _ = started()
        schedules = {
            "noise_scheduler": schedulers.ExponentialNoise(optimizer, gamma=2.0),
            "grad_clip_scheduler": schedulers.ExponentialGradClip(optimizer, gamma=0.5),
        }
        parts = {"module": model, "optimizer": optimizer if with_optimizer else None}
        return engine, optimizer, schedules, {"path": tmp_path / "saved", **parts, **schedules}

    engine, _, schedules, parts = scheduled()
    for schedule in [*schedules.values()] * 2:
        schedule.step()
    engine.save_checkpoint(**parts)
    engine, optimizer, schedules, parts = scheduled()
    engine.load_checkpoint(**parts)
    for schedule in schedules.values():
        schedule.step()
    assert (optimizer.noise_multiplier, optimizer.max_grad_norm) == (8, 0.125)


def test_a_resumed_run_may_choose_another_constant_noise():
    optimizer = started(noise=3.0)[2]
    optimizer.load_state_dict(started(1)[2].state_dict())
    assert optimizer.noise_multiplier == 3


def test_step_hooks_see_each_noisy_gradient():
    engine, model, optimizer, loader = started()
    seen = []
    optimizer.attach_step_hook(lambda _: None)  # In Opacus, that replaces the accounting.
    optimizer.register_step_pre_hook(lambda own, *_: seen.append(own.params[0].grad.all()))
    with optimizer.register_step_post_hook(lambda own, *_: seen.append(own is optimizer)):
        train(model, optimizer, loader)
    train(model, optimizer, loader)
    assert seen == [True] * 3 and engine.accountant.history == [(1, 0.5, 2)]


def test_a_copy_spends_the_same_budget_and_the_same_draws():
    engine, model, optimizer, loader = started(1)
    twin, its_optimizer = copy.deepcopy((model, optimizer))
    before = copy.deepcopy(model.state_dict())
    its_optimizer.accumulate(its_optimizer.clipped_grad(twin, total)(x := next(iter(loader))))
    its_optimizer.step()
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (twin.weight != model.weight).all()
    optimizer.accumulate(optimizer.clipped_grad(model, total)(x))
    with pytest.raises(ValueError, match="no fresh batch"):
        optimizer.step()
    train(model, optimizer, loader)
    assert engine.accountant.history == [(1, 0.5, 3)]


@pytest.mark.parametrize("is_stepped", [False, True])
def test_no_file_holds_a_record_or_the_sum_without_noise(is_stepped):
    x = torch.randn(1, 64) / 100
    run = private(model := nn.Linear(64, 1, bias=False), x, noise_multiplier=1.0)
    result = run.optimizer.clipped_grad(model, total)(next(iter(run.loader)))
    secrets = [each.numpy().tobytes() for each in (x, result.sum["weight"])]
    run.optimizer.accumulate(result)
    if is_stepped:
        run.optimizer.step()
    torch.save([model, run.optimizer, run.optimizer.state_dict()], saved := io.BytesIO())
    for content in saved.getvalue(), pickle.dumps(run.optimizer):
        assert not any(secret in content for secret in secrets)


def test_the_report():
    engine, *_ = started(2, 1.5)
    assert json.loads(json.dumps(engine.report(1e-5))) == {
        "epsilon": engine.get_epsilon(1e-5),
        "delta": 1e-5,
        "unit": "record",
        "adjacency": "add or remove one",
        "sampling": "poisson",
        "sample_rate": 0.5,
        "steps": 2,
        "noise_multiplier": 1.5,
        "max_norm": 1.0,
        "accountant": "rdp",
        "randomness": "system",
        "batchrules": batchrules.__version__,
        "history": [[1.5, 0.5, 2]],
    }
    weaker, *_ = started(1, 1.5, poisson_sampling=False, noise_generator=torch.Generator())
    engine.load_state_dict(weaker.state_dict())
    report = engine.report(1e-5)
    assert (report["sampling"], report["randomness"]) == ("fixed batches", "seeded")
