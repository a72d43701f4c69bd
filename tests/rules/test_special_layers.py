"""Layers and optimisers, in ways that the harness cannot compare with a loop by itself."""

import pytest
import torch
import torch.nn.functional as F
from against_loop import assert_like_loop, assert_rejected, loop, randn
from torch import nn
from torch.func import grad, hessian, vmap
from torch.optim.adam import adam
from torch.optim.sgd import sgd
from torch.utils._python_dispatch import TorchDispatchMode

import batchrules


def test_ctc_gradient_with_lengths_in_lists():
    def loss(scores, targets):
        return F.ctc_loss(scores.log_softmax(-1), targets, [5, 4], [2, 0])

    def by_autograd(scores, targets):
        return torch.autograd.grad(loss(scores.requires_grad_(), targets), scores)[0]

    batch = randn(3, 5, 2, 4), torch.randint(1, 4, (3, 2, 2))
    with batchrules.strict():
        got = vmap(grad(loss))(*batch)
    torch.testing.assert_close(got, loop(by_autograd)(*batch))


def test_ctc_checks_targets_but_not_their_padding():
    def loss(scores, targets, length):
        return F.ctc_loss(scores.log_softmax(-1), targets, torch.tensor([5]), length)

    scores, targets = randn(2, 5, 1, 4), torch.tensor([[[1, -100]], [[2, 4]]])
    assert_like_loop(loss, scores, targets, torch.tensor([[1], [1]]))
    with pytest.raises(RuntimeError, match=r"_ctc_loss.*out of range"):
        vmap(loss)(scores, targets, torch.tensor([[1], [2]]))


def test_as_strided_in_place_leaves_the_callers_tensor_alone():
    x = randn(3, 2, 4)
    got = vmap(lambda sample: sample.as_strided_((4, 2), (1, 4)))(x)
    assert x.shape == (3, 2, 4)
    assert torch.equal(got, x.mT)


@pytest.mark.parametrize("in_dim, size", [(0, 5), (1, 2)], ids=["past_the_end", "interleaved"])
def test_as_strided_in_place_cannot_reach_a_neighbour(in_dim, size):
    with pytest.raises(RuntimeError, match="outside the sample"):
        vmap(lambda sample: sample.as_strided_((size,), (1,)), in_dim)(randn(4, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x.take(index),
        lambda x, index: x.put(index, x[:1]),
        lambda x, index: x.index_fill(0, index, 1.0),
    ],
    ids=["take", "put", "index_fill"],
)
@pytest.mark.parametrize("bad", [4, -5])
def test_one_bad_index_raises_the_loops_error(function, bad):
    assert_rejected(function, randn(3, 4), torch.tensor([[0], [bad], [1]]))


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index: x.put_(index, x.new_ones(1)),
        lambda x, index: x.index_fill_(0, index, 1.0),
        lambda x, index: x.index_copy_(0, index, x.new_ones(1)),
        lambda x, index: x.index_add_(0, index, x.new_ones(1)),
        lambda x, index: x.scatter_(0, index, 1.0),
    ],
    ids=["put", "index_fill", "index_copy", "index_add", "scatter"],
)
def test_a_bad_index_in_the_last_sample_leaves_all_unwritten(write):
    x = torch.zeros(3, 4)
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        vmap(write)(x, torch.tensor([[0], [1], [4]]))
    assert not x.any()


def test_rows_of_no_group_reach_no_weight_gradient():
    rows, weights = torch.randn(2, 8, 4), torch.randn(3, 4, 4)
    rows[0, 5:] = torch.nan
    ends = torch.tensor([[2, 4, 5], [3, 3, 8]], dtype=torch.int32)

    def loss(weights, rows, ends):
        return torch._grouped_mm(rows, weights, ends)[:5].square().sum()

    assert_like_loop(grad(loss), weights, rows, ends, in_dims=(None, 0, 0))


def test_second_derivative_of_a_scattered_product_with_two_zeros():
    index = torch.zeros(3, dtype=torch.int64)
    factors = torch.tensor([[0.0, 0.0, 3.0], [0.0, 2.0, 5.0], [1.0, 2.0, 4.0]])
    got = vmap(hessian(lambda x: torch.ones(1).scatter_reduce(0, index, x, "prod")[0]))(factors)
    want = loop(hessian(lambda x: x[0] * x[1] * x[2]))(factors)
    torch.testing.assert_close(got, want)


def test_a_learned_token_is_assigned_under_each_samples_mask():
    def loss(token, x, mask):
        x = x.clone()
        x[mask] = token
        return x.sin().sum()

    batch = randn(4), randn(3, 5, 4), torch.arange(5) < torch.tensor([[0], [2], [5]])
    assert_like_loop(grad(loss, (0, 1)), *batch, in_dims=(None, 0, 0))


@pytest.mark.parametrize("function", [F.one_hot, torch.bincount, torch.repeat_interleave])
def test_a_size_that_differs_between_samples(function):
    values = torch.tensor([[0, 1], [1, 3], [1, 0]])
    with pytest.raises(RuntimeError, match="size depends on the values"):
        vmap(function)(values)

    def loss(model, row):
        return model(function(row[0]).float().mean().view(1)).sum()

    found = batchrules.per_sample_grad(nn.Linear(1, 1), loss, strict=True)(values)
    want = torch.stack([function(row).float().mean() for row in values])
    torch.testing.assert_close(found["weight"].flatten(), want)


@pytest.mark.parametrize("foreach", [False, True])
def test_clipped_momentum_step_for_each_model(foreach):
    def step(weight, gradient, momentum):
        weight, gradient, momentum = weight.clone(), gradient.clone(), momentum.clone()
        gradient /= nn.utils.get_total_norm([gradient], foreach=foreach).clamp(min=1)
        options = {"momentum": 0.9, "dampening": 0, "nesterov": True, "maximize": False}
        sgd([weight], [gradient], [momentum], foreach=foreach, weight_decay=0.1, lr=0.1, **options)
        return weight, momentum

    assert_like_loop(step, randn(3, 4), randn(3, 4), randn(3, 4))


@pytest.mark.parametrize("foreach", [False, True])
def test_adam_step_for_each_model(foreach):
    def step(weight, gradient):
        state = [weight.clone()], [gradient], [weight * 0], [weight * 0], []
        options = {"beta1": 0.9, "beta2": 0.99, "lr": 0.1, "weight_decay": 0.1, "eps": 1e-8}
        adam(*state, [torch.zeros(())], foreach, amsgrad=False, maximize=False, **options)
        return state[0], state[2], state[3]

    assert_like_loop(step, randn(3, 4), randn(3, 4))


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x.index_add(0, index, x[:2]),
        lambda x, index: x.index_fill(0, index, 1.0),
        lambda x, index: torch.block_diag(x, index),
    ],
    ids=["index_add", "index_fill", "block_diag"],
)
def test_no_hidden_loop(function):
    def count(size):
        batch = randn(size, 4), torch.randint(4, (size, 2))
        with _Counter() as counter:
            vmap(function)(*batch)
        return counter.count

    assert count(2) == count(9)
