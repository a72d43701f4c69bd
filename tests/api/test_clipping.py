"""The bound of clipped_grad, on hostile samples; its groups; and what it refuses."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from per_sample import assert_same, loop_gradients, output_loss
from reductions import assert_bounded, assert_near, clipped_sum, flat, given_gradient, length
from torch import nn

import batchrules
from batchrules import clipped_grad, lazy_grad
from benchmarks.measure import peak_bytes

pytestmark = pytest.mark.any_device

paths = pytest.mark.parametrize(
    "path",
    [
        pytest.param(contextlib.nullcontext, id="fused", marks=pytest.mark.cpu_only),
        pytest.param(batchrules.portable, id="portable"),
    ],
)


@paths
@pytest.mark.parametrize("gap", [1, 1e-1, 1e-2, 1e-3, 1e-4, 1e-6])
def test_rows_that_nearly_cancel(gap, path):
    x = 100 * (torch.randn(6, 1, 96) + gap * torch.randn(6, 2, 96))
    grad = torch.randn(6, 1, 64) * torch.tensor([[1.0], [-1]])
    exact = (grad.double().mT @ x.double()).flatten(1).norm(dim=1)
    model = nn.Linear(96, 64, bias=False)
    with path():
        result = assert_bounded(model, given_gradient, (x, grad), float(exact.min()) / 10)
        lazy = lazy_grad(model, given_gradient)(x, grad)
        for norms in (
            result.norms,
            lazy.norms(),
            lazy.norms(True)["weight"],
            lazy.gram().diag().sqrt(),
        ):
            assert_near(norms, exact, 5e-4)


@pytest.mark.parametrize("gap", [1e-2, 1e-5])
def test_a_table_and_its_head_that_nearly_cancel(gap):
    def loss(model, ids, row, near):
        logits = F.linear(near, model.weight)
        return (model(ids) * row).sum() - logits.gather(2, ids[..., None]).sum()

    ids, row = torch.randint(50, (5, 2)), 100 * torch.randn(5, 2, 32)
    batch, model = (ids, row, row + gap * torch.randn(5, 2, 32)), nn.Embedding(50, 32)
    exact = flat(
        loop_gradients(copy.deepcopy(model).double(), loss, ids, *(t.double() for t in batch[1:]))
    )
    result = assert_bounded(model, loss, batch, gap / 10)
    assert_near(result.norms, exact.norm(dim=1), 5e-4)


def test_a_penalty_that_cancels_the_layer():
    model, x, grad = nn.Linear(32, 32, bias=False), 100 * torch.randn(32), torch.randn(32)
    loss = lambda m, near: (m(near) @ grad - (m.weight * grad.outer(x)).sum()).sum()
    assert_bounded(model, loss, (x + 1e-3 * torch.randn(4, 32),), 1e-3)


def network():
    return nn.Sequential(
        nn.Embedding(30, 12), nn.Linear(12, 20), nn.LayerNorm(20), nn.Linear(20, 16)
    )


def scaled_loss(model, ids, scale):
    return output_loss(model, ids) * scale


@paths
@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", [0, 3])
def test_a_sample_that_is_not_finite_adds_nothing(bad, where, chunk_size, path):
    model, ids, scales = network(), torch.randint(30, (4, 3)), torch.ones(4)
    scales[where] = bad
    good = scales.isfinite()
    with path():
        result = clipped_grad(model, scaled_loss, 0.1, strict=True, chunk_size=chunk_size)(
            ids, scales
        )
    assert_same(result.sum, clipped_sum(loop_gradients(model, output_loss, ids[good]), 0.1))
    assert torch.equal(result.norms.isfinite(), good)


def test_an_infinite_input_with_no_gradient_adds_nothing():
    x, grad = torch.ones(2, 2, 20), torch.ones(2, 2, 20)
    x[0, 0, 0], grad[0, 0] = torch.inf, 0
    result = clipped_grad(nn.Linear(20, 20), given_gradient, 1.0)(x, grad)
    assert result.norms.isfinite().tolist() == [False, True] and length(
        result.sum
    ) == pytest.approx(1, 1e-4)


@pytest.mark.parametrize(
    ("dtype", "scale", "max_norm"),
    [
        (torch.float32, 1e25, 1),
        (torch.float32, 1e35, 1e-6),
        (torch.float32, 1e-25, 1e-28),
        (torch.float64, 1e200, 1),
    ],
)
def test_a_square_beyond_the_range_of_floats(dtype, scale, max_norm):
    model, ids = network().to(dtype), torch.randint(30, (3, 3))
    usual = loop_gradients(model, output_loss, ids)
    result = assert_bounded(
        model, scaled_loss, (ids, torch.full((3,), scale, dtype=dtype)), max_norm
    )
    assert_near(result.norms.double() / scale, flat(usual).norm(dim=1))
    assert_same(
        {k: total / max_norm for k, total in result.sum.items()},
        clipped_sum({k: g * 1e3 for k, g in usual.items()}, 1),
    )


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_tiny_factor_beside_a_huge_one(tokens):
    batch = 1e-24 * torch.randn(3, tokens, 20), 1e17 * torch.randn(3, tokens, 20)
    assert_bounded(nn.Linear(20, 20, bias=False), given_gradient, batch, 1e-8)


def test_dropout_is_the_same_in_the_norm_and_in_the_sum():
    model = nn.Sequential(nn.Linear(20, 20), nn.Dropout(0.7), nn.Linear(20, 20))
    for max_norm in (1e-2, 1e6):
        result = clipped_grad(model, output_loss, max_norm, strict=True)(torch.randn(1, 2, 20))
        assert length(result.sum) == pytest.approx(min(max_norm, float(result.norms)), 1e-4)


@pytest.mark.filterwarnings("ignore:clipped_grad runs a loop")
def test_each_sample_counts_once_after_a_random_branch():
    loss = lambda m, x: m(x).sum() * (2 if torch.rand(()) < 0.5 else 3)
    for _ in range(10):
        clipped = clipped_grad(nn.Linear(12, 4, bias=False), loss, 1.0)
        for _ in range(2):
            torch.testing.assert_close(
                clipped(torch.eye(12)).sum["weight"].norm(dim=0), torch.ones(12)
            )


def test_memory_does_not_grow_with_the_batch():
    clipped = clipped_grad(
        nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 64)), output_loss, 1.0, chunk_size=8
    )
    x = torch.randn(160, 8, 64)
    clipped(x[:16])
    assert peak_bytes(lambda: clipped(x), "cpu") < 1.05 * peak_bytes(lambda: clipped(x[:16]), "cpu")


@pytest.mark.filterwarnings("ignore:clipped_grad runs a loop")
@pytest.mark.parametrize("chunk_size", [None, 1, 3, 6])
@pytest.mark.parametrize(
    "factor", [lambda ids: 1, lambda ids: 1 + bool(ids[0, 0] > 9), lambda ids: len(ids.unique())]
)
def test_groups(factor, chunk_size):
    users = torch.tensor([7, -2, 7, 40, 3, 7, 3, 7, 11, 7, 40])
    model, ids = network(), torch.randint(30, (len(users), 2))
    loss = lambda m, ids: output_loss(m, ids) * factor(ids)
    members = (users == users.unique()[:, None]).float()
    expected = {
        k: torch.tensordot(members, g, 1) for k, g in loop_gradients(model, loss, ids).items()
    }
    norms = flat(expected).norm(dim=1)
    result = clipped_grad(model, loss, norms.median(), chunk_size=chunk_size, group_by="user")(
        ids, user=users
    )
    assert_same(result.sum, clipped_sum(expected, norms.median()))
    assert_near(result.norms, norms)
    assert_near(result.losses, torch.stack([loss(model, row[None]) for row in ids]))


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_hostile_groups(chunk_size):
    """The rows of one user cancel, and one row of another is not finite."""
    x = 100 * torch.randn(1, 48) + 1e-3 * torch.randn(4, 48)
    grad = torch.randn(32) * torch.tensor([[1.0], [-1], [1], [torch.nan]])
    clipped = clipped_grad(
        nn.Linear(48, 32), given_gradient, 1e-3, chunk_size=chunk_size, group_by="user"
    )
    result = clipped(x, grad, user=torch.tensor([0, 0, 1, 1]))
    assert length(result.sum) == pytest.approx(1e-3, 1e-5) and result.norms[1].isnan()
    assert length(clipped(x[:0], grad[:0], user=torch.zeros(0).long()).sum) == 0


WRITES = {
    "in place": lambda m, x: m[0].weight.detach().mul_(2),
    "through data": lambda m, x: m[0].weight.data.add_(x.sum()),
    "to data": lambda m, x: setattr(m[0].weight, "data", m[0].weight.data * 2),
    "frozen": lambda m, x: m[1].bias.add_(1),
    "max_norm": lambda m, x: F.embedding(torch.tensor([0]), m[0].weight, max_norm=1e-3),
}


@pytest.mark.parametrize("only_later", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_parameter_is_refused_before_it_happens(name, only_later):
    def loss(model, x):
        if x[0, 0] > 0:
            with contextlib.suppress(RuntimeError):
                WRITES[name](model, x)
        return output_loss(model, x)

    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False))
    before, clipped = copy.deepcopy(model.state_dict()), clipped_grad(model, loss, 1.0)
    if only_later:
        clipped(-torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="writes to the parameter"):
        clipped(torch.ones(2, 3))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("labels", [np.zeros(4), [0, 1, 0, 1]])
def test_an_argument_that_every_sample_would_see_is_refused(labels):
    with pytest.raises(ValueError, match=r"args\[1\] has one entry a sample"):
        clipped_grad(nn.Linear(3, 2), lambda m, x, y: m(x).sum(), 1.0)(torch.ones(4, 3), labels)


@pytest.mark.parametrize("max_norm", [0, -1.0, float("inf"), float("nan"), None, "1", True])
def test_a_bad_bound(max_norm):
    with pytest.raises(ValueError, match="max_norm must be a positive, finite number"):
        clipped_grad(nn.Linear(3, 2), output_loss, max_norm)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({}, TypeError, "lacks the keyword argument user"),
        ({"user": torch.zeros(4)}, TypeError, "integer ids, not torch.float32"),
        ({"user": [0, 0, 1, 1]}, TypeError, "integer ids, not list"),
        ({"user": torch.zeros(3).long()}, ValueError, "one id for each of 4 rows"),
    ],
)
def test_bad_ids(keywords, error, message):
    with pytest.raises(error, match=message):
        clipped_grad(nn.Linear(3, 2), output_loss, 1.0, group_by="user")(
            torch.ones(4, 3), **keywords
        )
