"""Later calls keep the plan and the scan of the model, and still see what has changed."""

import copy

import pytest
import torch
from per_sample import assert_same, loop_gradients, output_loss
from reductions import clipped_sum, length
from torch import nn

from batchrules import clipped_grad, lazy_grad, per_sample_grad, portable

pytestmark = pytest.mark.filterwarnings("ignore:.*runs a loop")

CHANGES = {
    "a new layer": lambda m: m.append(nn.Linear(4, 4)),
    "another layer": lambda m: m.__setitem__(2, nn.Linear(4, 4)),
    "another parameter": lambda m: setattr(m[0], "bias", nn.Parameter(torch.randn(4))),
    "a frozen parameter": lambda m: m[0].weight.requires_grad_(False),
    "tied weights": lambda m: setattr(m[2], "weight", m[0].weight),
    "another dtype": lambda m: m.double(),
    "a new name": lambda m: m._modules.update(last=m._modules.pop("2")),
    "gradients": lambda m: output_loss(m, torch.randn(1, 4)).backward(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_model_is_seen(change):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(5, 4)
    loss = lambda model, x: output_loss(model, x.to(model[0].weight.dtype))
    clipped = clipped_grad(model, loss, 0.5)
    clipped(x), clipped(x)
    CHANGES[change](model)
    grads = [parameter.grad for parameter in model.parameters()]
    assert_same(clipped(x).sum, clipped_sum(loop_gradients(model, loss, x), 0.5))
    assert all(p.grad is grad for p, grad in zip(model.parameters(), grads))


def test_the_first_call_and_later_ones_give_the_same_bits():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
    clipped, x = clipped_grad(model, output_loss, 0.5), torch.randn(5, 2, 16)
    torch.testing.assert_close(clipped(x).sum, clipped(x).sum, rtol=0, atol=0)


@pytest.mark.parametrize("odd_first", [False, True])
@pytest.mark.parametrize("make", [per_sample_grad, lazy_grad, lambda *a: clipped_grad(*a, 1.0)])
def test_the_batch_after_an_odd_one_runs_together(make, odd_first):
    runs = []
    loss = lambda model, x: runs.append(1) or model(x)[x > 0].sum()
    function, x = make(nn.Linear(8, 8), loss), torch.ones(16, 8)
    odd = x.index_put((torch.tensor(3), torch.tensor(0)), -torch.ones(()))
    for batch in [odd] if odd_first else [x, odd, x, odd]:
        function(batch)
    runs.clear()
    function(x)
    assert len(runs) <= (5 if odd_first else 1)  # The first that runs together finds the aid.


def test_batches_that_keep_failing_are_tried_ever_more_seldom():
    tries = []

    def loss(model, x):
        tries.append(torch._C._are_functorch_transforms_active())
        return model(x)[x > 0].sum()

    function, x, tried = per_sample_grad(nn.Linear(8, 8), loss), torch.randn(6, 8), []
    for call in range(20):
        tries.clear()
        function(x)
        tried += [call] * any(tries)
    assert tried == [0, 1, 3, 6, 11]


@pytest.mark.parametrize("is_read", [False, True])
def test_a_buffer_that_numpy_writes_to_keeps_no_sample(is_read):
    model = nn.Linear(8, 4)
    model.register_buffer("total", torch.zeros(8))
    array = model.total.numpy()

    def loss(model, x):
        array[:] += x[0].numpy()
        return output_loss(model, x - model.total if is_read else x)

    with pytest.raises(RuntimeError, match="carries something"):
        clipped_grad(model, loss, 1.0)(torch.randn(4, 8))
    assert not model.total.any()


@pytest.mark.parametrize("kind", ["trainable", "frozen", "large"])
def test_other_tensors_that_numpy_writes_to_keep_no_sample(kind):
    model = nn.Linear(8, 4)
    is_large = kind == "large"
    total = torch.zeros(2**20 + 1 if is_large else 8)
    model.total = nn.Buffer(total) if is_large else nn.Parameter(total, kind == "trainable")

    def loss(model, x):
        model.total.detach().numpy()[:8] += x[0].numpy()
        return output_loss(model, x)

    with pytest.raises(RuntimeError, match="carries something"):
        clipped_grad(model, loss, 1.0)(torch.randn(4, 8))
    assert not model.total.any()


def test_a_loss_of_another_model_warns():
    model = nn.Linear(8, 4)
    other = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="not a copy"):
        found = clipped_grad(model, lambda _, x: output_loss(other, x), 1.0)(torch.randn(4, 8))
    assert length(found.sum) == 0


@pytest.mark.parametrize("penalties", [(0.1, 0.1), (0.1, 0.3), (0, 0.1)])
def test_groups_with_a_branch_and_a_penalty_stay_factored(penalties):
    def loss(model, x, y):
        error, penalty = (model(x).abs(), penalties[0]) if y else (model(x).square(), penalties[1])
        return error.mean() + (penalty and penalty * model.weight.square().sum())

    model, x, y = nn.Linear(64, 64), torch.randn(24, 64), torch.arange(24) % 3 == 0
    user = torch.arange(24) // 2
    with torch.profiler.profile(record_shapes=True) as profile:
        found = clipped_grad(model, loss, 0.5, group_by="user")(x, y, user=user)
    rows = {k: g.unflatten(0, (12, 2)).sum(1) for k, g in loop_gradients(model, loss, x, y).items()}
    assert_same(found.sum, clipped_sum(rows, 0.5))
    formed = [s for e in profile.events() for s in e.input_shapes if s[-2:] == [64, 64]]
    assert formed and [24, 64, 64] not in formed


def test_one_sample_does_not_change_how_the_others_round_in_float16():
    model = nn.Linear(32, 32, bias=False).half()
    x, grad = (30 * torch.randn(2, 64, 1, 32)).half()
    x[0], grad[0] = x[0] * 1e-3, grad[0] * 1e-3
    clipped = clipped_grad(model, lambda m, x, grad: (m(x) * grad).float().sum(), 1e-3)
    parts = slice(None), slice(1, None), slice(1)
    with portable():
        whole, rest, one = (clipped(x[rows], grad[rows]).sum["weight"] for rows in parts)
    assert (whole - rest - one).norm() < 1e-3 * 1e-3
