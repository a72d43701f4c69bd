"""per_sample_grad on models that write to things, draw noise or recompute."""

import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from per_sample import assert_same, check, counted, loop_gradients, needs_torchscript, output_loss
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from batchrules import per_sample_grad

pytestmark = pytest.mark.any_device


class ReadsItsStatistics(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) + self.running_mean[:, None, None] * x


class MovingAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(), 0.5)
        self.steps = self.steps + 1
        return x * self.mean.clone() * self.steps


class PlainState(nn.Module):
    """As transformers does, it installs a hook at its first call and notes that it has."""

    def __init__(self):
        super().__init__()
        self.inner, self.hooked = nn.Tanh(), False
        self.calls, self.seen = torch.zeros(()), []

    def forward(self, x):
        if not self.hooked:
            self.hooked = True
            self.inner.register_forward_hook(lambda _, inputs, output: 2 * output)
        self.calls += 1
        self.seen.append(x)
        return self.inner(sum(self.seen)) * self.calls


LAYERS = {
    "state outside buffers": PlainState,
    "batch norm": lambda: nn.BatchNorm2d(4),
    "cumulative batch norm": lambda: nn.BatchNorm2d(4, momentum=None),
    "batch norm in eval mode": lambda: nn.BatchNorm2d(4).eval(),
    "sync batch norm": lambda: nn.SyncBatchNorm(4),
    "batch norm subclass": lambda: ReadsItsStatistics(4),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "moving average": MovingAverage,
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
    "spectral norm by hook": lambda: nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_with_state(name):
    model = nn.Sequential(nn.Conv2d(2, 4, 1), LAYERS[name]())
    check(model, output_loss, torch.randn(3, 2, 4, 4))


def test_a_loss_that_sets_eval_mode():
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4))
    check(model, lambda model, x: output_loss(model.eval(), x), torch.randn(3, 2, 5))


def test_inside_a_cache_of_parametrizations():
    model, x = parametrizations.weight_norm(nn.Linear(3, 2)), torch.randn(4, 3)
    expected = loop_gradients(model, output_loss, x)
    with parametrize.cached():
        weight = model.weight
        assert_same(per_sample_grad(model, output_loss, strict=True, chunk_size=2)(x), expected)
        assert model.weight is weight


def test_batch_norm_in_train_mode_warns_once():
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4))
    loss = counted(output_loss)
    gradients_of = per_sample_grad(model, loss)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            gradients_of(torch.randn(3, 2, 5))
    assert ["own statistics" in str(warning.message) for warning in caught] == [True]
    assert len(loss.runs) == 3  # One is the first call's check.


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@needs_torchscript
def test_a_scripted_module():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), torch.randn(5, 3)
    actual = per_sample_grad(torch.jit.script(model), output_loss, strict=True)(x)
    assert_same(actual, loop_gradients(model, output_loss, x))


def fill(model, x):
    output = torch.zeros(2, 2)
    output[0] = model(x)[0]
    total = torch.tensor(0.0)
    total += output.sin().sum()
    return total


def scale_input(model, x):
    x *= 2
    return output_loss(model, x if x.sum() > 0 else -x)


def edit_input(model, x):
    x[:, 0] = x[:, 0] + 1
    return output_loss(model, x)


def add_to_penalty(model, x):
    penalties = model.bias.square()
    first = penalties[0]
    first += model(x).sin().sum()
    return penalties.sum()


@pytest.mark.parametrize("loss", [fill, scale_input, edit_input, add_to_penalty])
def test_writes_to_new_tensors_and_to_inputs(loss):
    check(nn.Linear(3, 2), loss, torch.randn(6, 3))


NOISE = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "in place": lambda x: x * torch.empty(x.shape).bernoulli_(0.5).div_(0.5),
    "new_empty": lambda x: x * x.new_empty(x.shape).bernoulli_(0.5).div_(0.5),
    "rand": lambda x: x * (torch.rand(x.shape) < 0.5) * 2,
}


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("name", NOISE)
def test_each_sample_draws_its_own_noise(name, recomputed):
    def loss(p, x):
        noisy = lambda w: NOISE[name](w * x).sum()
        return checkpoint(noisy, p[0], use_reentrant=False) if recomputed else noisy(p[0])

    model = nn.ParameterList([torch.ones(64)])
    gradients_of = per_sample_grad(model, loss, strict=True, return_losses=True, chunk_size=4)
    gradients, losses = gradients_of(torch.ones(8, 64))
    assert gradients["0"].unique().tolist() == [0, 2]
    assert len(gradients["0"].unique(dim=0)) == 8
    torch.testing.assert_close(gradients["0"].sum(1), losses)  # Backward saw the same noise.


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: checkpoint_sequential(model, 3, x, use_reentrant=False),
        lambda model, x: checkpoint(
            lambda x: checkpoint(model, x, use_reentrant=False).sin(), x, use_reentrant=False
        ),
        lambda model, x: checkpoint(
            lambda x: model(x if x.sum() > 0 else -x), x, use_reentrant=False
        ),
    ],
)
def test_activation_checkpointing(run):
    layers = [nn.Conv1d(2, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.BatchNorm1d(4), nn.Linear(3, 3)]
    loss = lambda model, x: output_loss(lambda x: run(model, x), x)
    check(nn.Sequential(*layers, nn.LayerNorm(3)), loss, torch.randn(5, 2, 3))


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_each_sample_draws_its_own_number_from_python(draw):
    gradients_of = per_sample_grad(
        nn.ParameterList([torch.ones(())]), lambda p, x: p[0] * x * draw()
    )
    with pytest.warns(UserWarning, match="numpy.random"):
        assert len(gradients_of(torch.ones(4))["0"].unique()) == 4
