"""Losses that hold a derivative by the input: their weights are factored, and the bound holds."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from per_sample import assert_same, loop_gradients, weighted_sum
from reductions import (
    assert_bounded,
    assert_near,
    check_reductions,
    clipped_sum,
    factored_names,
    flat,
)
from torch import nn
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

import batchrules
from batchrules import clipped_grad, lazy_grad

pytestmark = pytest.mark.any_device
paths = pytest.mark.parametrize(
    "path",
    [pytest.param(contextlib.nullcontext, marks=pytest.mark.cpu_only), batchrules.portable],
    ids=["fused", "portable"],
)


def slope(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def penalty(model, x):
    y = model(x.requires_grad_())
    return weighted_sum(y) + (slope(y.sin(), x).norm() - 1).square()


def laplacian(model, x):
    first = slope(model(x.requires_grad_()), x)
    return sum(slope(first[:, i], x)[:, i] for i in range(2)).sub(1).square().sum()


def perceptron():
    return nn.Sequential(
        nn.Linear(2, 40), nn.Tanh(), nn.Linear(40, 40), nn.SiLU(), nn.Linear(40, 1)
    )


def critic():
    first = nn.Conv2d(2, 24, 3, stride=2, padding=1)
    second, third = nn.Conv2d(24, 48, 2, groups=2), nn.ConvTranspose2d(48, 12, 2, stride=2)
    return nn.Sequential(first, nn.Tanh(), second, nn.GroupNorm(2, 48), nn.Softplus(), third)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)

    def forward(self, x):
        return F.linear(self.norm(x + self.attention(x, x, x)[0]), self.table.weight)


def by_embeddings(model, ids):
    x = model.table(ids)
    loss = F.cross_entropy(model(x)[0], ids[0])
    return loss + slope(loss, x).square().sum()


def by_weights(model, x):
    slopes = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()), create_graph=True)
    return sum(each.square().sum() for each in slopes)


def by_both(model, x):
    inputs = [x.requires_grad_(), *model.parameters()]
    slopes = torch.autograd.grad(weighted_sum(model(x).sin()), inputs, create_graph=True)
    return sum(each.square().sum() for each in slopes)


def summed(model):
    return lambda x: model(x).sin().sum()


POINTS, IMAGES = (lambda: torch.randn(3, 2)), lambda: torch.randn(3, 2, 4, 4)
FILTERS = {"2.weight", "5.weight"}
# name -> (model, loss, batch, the weights that must be factored)
CASES = {
    "penalty": (perceptron, penalty, POINTS, {"2.weight"}),
    "laplacian": (perceptron, laplacian, POINTS, {"2.weight"}),
    "several points": (perceptron, penalty, lambda: torch.randn(3, 4, 2), {"2.weight"}),
    "checkpoint": (
        perceptron,
        lambda m, x: penalty(lambda x: checkpoint(m, x, use_reentrant=False), x),
        POINTS,
        {"2.weight"},
    ),
    "func.grad": (
        perceptron,
        lambda m, x: torch.func.grad(summed(m))(x).square().sum(),
        POINTS,
        {"2.weight"},
    ),
    "func.jvp": (
        perceptron,
        lambda m, x: torch.func.jvp(m, (x,), (x.cos(),))[1].square().sum(),
        POINTS,
        {"2.weight"},
    ),
    "func.hessian": (
        perceptron,
        lambda m, x: torch.func.hessian(summed(m))(x[0]).trace().square(),
        POINTS,
        {"2.weight"},
    ),
    "a vectorised Jacobian": (
        perceptron,
        lambda m, x: jacobian(m, x, create_graph=True, vectorize=True).square().sum(),
        POINTS,
        {"2.weight"},
    ),
    "by the weights": (perceptron, by_weights, POINTS, {"2.weight"}),
    "convolutions": (critic, penalty, IMAGES, FILTERS),
    "convolutions, twice": (critic, laplacian, IMAGES, {"5.weight"}),
    "convolutions, by the weights too": (critic, by_both, IMAGES, FILTERS),
    "convolutions, in a vmap": (
        critic,
        lambda m, x: torch.func.jacrev(lambda x: m(x).sin().sum((2, 3))[0, :2])(x).square().sum(),
        IMAGES,
        FILTERS,
    ),
    "attention and a tied table": (
        Attention,
        by_embeddings,
        lambda: torch.randint(50, (3, 3)),
        {"table.weight", "attention.in_proj_weight", "attention.out_proj.weight"},
    ),
    "recurrent": (
        lambda: nn.GRU(2, 8),
        lambda m, x: penalty(lambda x: m(x)[0], x[0]),
        lambda: torch.randn(3, 2, 2),
        set(),
    ),
}


@paths
@pytest.mark.parametrize("name", CASES)
def test_against_the_loop(name, path):
    make, loss, batch, factored = CASES[name]
    with path():
        assert factored_names(check_reductions(make(), loss, batch())) >= factored


def test_the_inner_pass_counts_in_the_covariances():
    """For this loss the weight's one use is the inner product v W, with the gradient u."""
    model, x, v, u = nn.Linear(5, 4), torch.randn(3, 5), torch.randn(3, 4), torch.randn(3, 5)

    def loss(model, x, v, u):
        (pulled,) = torch.autograd.grad(model(x.requires_grad_()), x, v, create_graph=True)
        return (pulled * u).sum()

    left, right = lazy_grad(model, loss, keep_factors=True)(x, v, u).covariances()["weight"]
    torch.testing.assert_close((left, right), (v.T @ v, u.T @ u))


@paths
@pytest.mark.parametrize("name", ["laplacian", "convolutions", "attention and a tied table"])
def test_the_bound_with_an_outlier_and_a_sample_that_is_not_finite(name, path):
    make, loss, batch, _ = CASES[name]
    model, x, scales = make(), batch(), torch.tensor([1, 1e20, torch.nan])
    with path():
        result = assert_bounded(model, lambda m, x, s: loss(m, x) * s, (x, scales), 1e-5)
    assert_same(result.sum, clipped_sum(loop_gradients(model, loss, x[:2]), 1e-5), 1e-2)


@pytest.mark.parametrize("name", ["laplacian", "convolutions"])
def test_the_bound_of_groups_and_by_layer(name):
    make, loss, batch, _ = CASES[name]
    model, x = make(), batch()
    rows = loop_gradients(model, loss, x)
    groups = {k: torch.stack([each[0] + each[2], each[1]]) for k, each in rows.items()}
    by_user = clipped_grad(model, loss, 1e-5, group_by="user", strict=True)
    assert_same(by_user(x, user=torch.tensor([0, 1, 0])).sum, clipped_sum(groups, 1e-5), 1e-2)
    assert_bounded(model, loss, (x,), dict.fromkeys(rows, 1e-5))


@paths
@pytest.mark.parametrize("gap", [1e-1, 1e-3, 1e-5])
def test_the_bound_where_the_inner_use_cancels_the_outer_one(gap, path):
    def loss(model, x, near, v):
        y = model(x.requires_grad_())
        return (y * v).sum() - (torch.autograd.grad(y, x, v, create_graph=True)[0] * near).sum()

    model, x, v = nn.Linear(96, 64, bias=False), 100 * torch.randn(4, 96), torch.randn(4, 64)
    near = x + 100 * gap * torch.randn(4, 96)
    exact = (x.double() - near.double()).norm(dim=1) * v.double().norm(dim=1)
    with path():
        result = assert_bounded(model, loss, (x, near, v), float(exact.min()) / 10)
    assert_near(result.norms, exact, 5e-4)


@pytest.mark.cpu_only
@paths
@pytest.mark.parametrize("name", ["laplacian", "convolutions"])
def test_the_bound_under_autocast(name, path):
    make, loss, batch, factored = CASES[name]
    model, x = make(), batch()
    cast = torch.autocast("cpu", torch.bfloat16)(lambda m, x: loss(m, x).float())
    expected = flat(loop_gradients(copy.deepcopy(model).double(), loss, x.double())).norm(dim=1)
    with path():
        assert factored_names(lazy_grad(model, cast, strict=True)(x)) >= factored
        for i in range(len(x)):
            result = clipped_grad(model, cast, 1e-5, strict=True)(x[i : i + 1])
            assert 0.97e-5 <= flat({k: s[None] for k, s in result.sum.items()}).norm() <= 1.00001e-5
            assert_near(result.norms, expected[i : i + 1], 0.1)
