"""`is_grads_batched` and `vectorize`, which PyTorch runs on its older vmap."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import batchrules
from batchrules._loader import library


@pytest.fixture
def model():
    layers = nn.Conv1d(2, 4, 2), nn.GroupNorm(2, 4), nn.GELU(), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers).double()


@pytest.fixture
def x():
    return torch.randn(1, 2, 3, dtype=torch.float64)


def uses_the_rules(call):
    names = batchrules.rules()
    before = sum(map(library.calls, names))
    result = call()
    return result, sum(map(library.calls, names)) > before


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_jacobians_and_hessians(model, x, strategy):
    total = lambda x: model(x).sin().sum()
    with batchrules.strict():
        found = uses_the_rules(lambda: jacobian(model, x, vectorize=True, strategy=strategy))
        second = hessian(total, x, vectorize=True, outer_jacobian_strategy=strategy)
    assert_close(found, (jacobian(model, x), True))
    assert_close(second, hessian(total, x))


def test_a_jacobian_in_forward_mode_of_another():
    inner = lambda x: jacobian(lambda x: x.sin() * x.sum(), x, create_graph=True, vectorize=True)
    x = torch.randn(3, requires_grad=True)
    with batchrules.strict():
        assert_close(
            jacobian(inner, x, vectorize=True, strategy="forward-mode"), jacobian(inner, x)
        )


def test_disabled_keeps_the_older_vmap(model, x):
    with batchrules.disabled():
        assert not uses_the_rules(lambda: jacobian(model, x, vectorize=True))[1]


def test_unused_inputs_and_a_graph_of_the_result(model, x):
    unused, rows = torch.ones(2, requires_grad=True), torch.eye(3, dtype=x.dtype)
    options = {"is_grads_batched": True, "allow_unused": True, "create_graph": True}
    found, none = torch.autograd.grad(model(x.requires_grad_())[0], (x, unused), rows, **options)
    expected = jacobian(lambda x: model(x)[0], x, create_graph=True)
    assert none is None
    assert_close(
        *(torch.autograd.grad(j.square().sum(), model[0].weight) for j in (found, expected))
    )


def test_through_a_checkpoint_that_draws(model, x):
    def run(x):
        torch.manual_seed(0)
        return checkpoint(lambda x: model(nn.functional.dropout(x)), x, use_reentrant=False)

    with batchrules.strict():
        assert_close(jacobian(run, x, vectorize=True), jacobian(run, x))


@torch.library.custom_op("batchrules_tests::without_a_rule", mutates_args=())
def without_a_rule(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


without_a_rule.register_autograd(lambda ctx, gradient: without_a_rule(gradient))


def test_strict_notices_a_loop():
    with batchrules.strict(), pytest.raises(RuntimeError, match="fallback"):
        jacobian(without_a_rule, torch.ones(3), vectorize=True)


def test_what_only_the_older_vmap_takes_still_works():
    calls = torch.zeros(())

    def function(x):
        calls.add_(1)
        return x.sin()

    found = jacobian(function, torch.zeros(2), vectorize=True, strategy="forward-mode")
    assert_close(found, torch.eye(2))


def test_cotangents_of_unequal_number_are_refused():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="same size"):
        torch.autograd.grad((x * 2, x * 3), x, (torch.eye(2), x[None]), is_grads_batched=True)


def recomputing(x, gradient):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin(), x, gradient)[0]


@pytest.mark.parametrize(
    ("slope", "is_batched"),
    [
        (recomputing, True),
        (lambda x, gradient: x.cos() * gradient.data, False),
        (lambda x, gradient: x.cos() * torch.from_numpy(gradient.numpy()), False),
    ],
)
def test_a_backward_method_in_a_graph_that_is_not_retained(slope, is_batched):
    class Sine(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x.sin())
        backward = staticmethod(lambda ctx, gradient: slope(*ctx.saved_tensors, gradient))

    x, rows = torch.randn(3, requires_grad=True), torch.randn(2, 3)
    run = lambda: torch.autograd.grad(Sine.apply(x).exp(), x, rows, is_grads_batched=True)[0]
    assert_close(run(), rows * x.sin().exp() * x.cos())
    with batchrules.strict(), nullcontext() if is_batched else pytest.raises(RuntimeError):
        run()


def test_a_jacobian_of_control_flow():
    function = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    assert_close(
        jacobian(function, torch.ones(2), vectorize=True), jacobian(torch.sin, torch.ones(2))
    )
