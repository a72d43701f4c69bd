"""Training that would quietly go wrong gets one warning, with its remedy."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from per_sample import output_loss
from torch import nn
from torch.nn.utils import parametrizations

from batchrules import clipped_grad, lazy_grad, per_sample_grad

pytestmark = pytest.mark.any_device


def clipped(model, loss):
    return clipped_grad(model, loss, 1.0)


functions = pytest.mark.parametrize("function", [per_sample_grad, lazy_grad, clipped])


def warned(function, *batch):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*batch), function(*batch)
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


class Stateful(nn.Module):
    def __init__(self, update, persistent=True):
        super().__init__()
        self.update = update
        self.register_buffer("range", torch.ones(()), persistent)

    def forward(self, x):
        self.update(self, x.detach().abs().max())
        return x


def assign(module, value):
    module.range = value


STATE = {
    "instance norm": (lambda: nn.InstanceNorm1d(3, track_running_stats=True), "1.running_mean"),
    "observer": (lambda: Stateful(lambda m, value: m.range.copy_(value)), "1.range"),
    "assigned": (lambda: Stateful(assign), "1.range"),
    "cache": (lambda: Stateful(assign, persistent=False), None),
    "unchanged": (lambda: Stateful(lambda m, _: m.range.fill_(1)), None),
}


@functions
@pytest.mark.parametrize("name", STATE)
def test_state_that_never_moves(name, function):
    layer, named = STATE[name]
    model = nn.Sequential(nn.Linear(4, 4), layer())
    messages = warned(function(model, output_loss), torch.randn(5, 3, 4))
    assert [named in text and "Freeze" in text for text in messages] == [True] * bool(named)


@pytest.mark.parametrize("normed", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_takes_one_step_in_each_clipped_call(normed):
    model, x = nn.Sequential(normed(nn.Linear(8, 8))), torch.randn(6, 8)
    nn.init.normal_(next(p for p in model.parameters() if p.dim() == 2))
    twin, function = copy.deepcopy(model), clipped_grad(model, output_loss, 1.0, chunk_size=2)
    for batch in x, x[:0]:
        assert warned(function, batch) == []
        twin(x), twin(x)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert ["never move" in m for m in warned(per_sample_grad(model, output_loss), x)] == [True]


@functions
@pytest.mark.parametrize("criterion", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_class_weights_under_a_mean(reduction, criterion, function):
    weight = torch.tensor([1.0, 1, 20])
    loss = lambda m, x, y: criterion(m(x), y, weight, reduction=reduction)
    messages = warned(function(nn.Linear(4, 3), loss), torch.randn(6, 4), torch.arange(6) % 3)
    assert ['reduction="sum"' in text for text in messages] == [True] * (reduction == "mean")


@functions
def test_a_loss_that_is_constant_on_one_sample(function):
    loss = lambda m, a, b: F.cross_entropy(m(a) @ m(b).T, torch.arange(len(a)))
    messages = warned(function(nn.Linear(4, 3), loss), torch.randn(5, 4), torch.randn(5, 4))
    assert ["own negatives" in text for text in messages] == [True]


@functions
def test_a_logged_item(function):
    def loss(model, x):
        value = output_loss(model, x)
        value.item()
        return value

    messages = warned(function(nn.Linear(4, 3), loss), torch.randn(8, 4))
    assert ["one at a time" in text and __file__ in text for text in messages] == [True]
