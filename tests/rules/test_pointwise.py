"""Promotion, precision and in-place updates of pointwise operators, and random activations."""

import pytest
import torch
import torch.nn.functional as F
from against_loop import assert_like_loop, assert_rejected, assert_same_with, randn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.func import grad, jvp, vmap

import batchrules

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.float64]
OPERATORS = {
    "add": torch.add,
    "mul": torch.mul,
    "div": torch.div,
    "maximum": torch.maximum,
    "less": torch.lt,
    "where": lambda x, y: torch.where(x > 1, x, y),
    "sum of many": lambda x, y: sum([x, y, x, y]),
    "stack then sum": lambda x, y: torch.stack([x.sum(), y]).sum(),
}


@pytest.mark.parametrize("shape", [(), (4,)], ids=["scalar", "vector"])
@pytest.mark.parametrize("name", OPERATORS)
def test_sample_without_dimensions_promotes_as_in_a_loop(name, shape):
    x, y = torch.rand(3, *shape) * 4 + 1, torch.rand(3) * 4 + 1
    for first in DTYPES:
        for second in DTYPES:
            a, b = x.to(first), y.to(second)
            assert_like_loop(OPERATORS[name], a, b)
            assert_like_loop(OPERATORS[name], a[0], b, in_dims=(None, 0))
            assert_like_loop(OPERATORS[name], a, b[0], in_dims=(0, None))


def test_promotion_holds_when_the_levels_batch_different_arguments():
    x, y = randn(3, 4, dtype=torch.float32), randn(2)
    assert_same_with(lambda m: m(m(torch.clamp_max, (0, None)), (None, 0))(x, y))
    assert_same_with(lambda m: m(m(torch.clamp_max, (None, 0)), (0, None))(x, y))


def test_loss_scale_beyond_half_precision_stays_finite():
    x, scales = torch.full((2, 3), 0.25, dtype=torch.float16), torch.tensor([2.0**17, 2.0])
    assert vmap(torch.mul)(x, scales).tolist() == [[2.0**15] * 3, [0.5] * 3]


def test_cpu_scalar_joins_a_gpu_tensor():
    with FakeTensorMode():
        result = vmap(torch.mul)(torch.empty(3, 4, device="cuda"), torch.empty(3))
    assert (result.device.type, result.shape) == ("cuda", (3, 4))


def test_in_place_update_reaches_a_strided_buffer_and_nothing_else():
    buffer, bounds = randn(4, 2, 3), randn(3)
    expected = buffer.clone()
    expected[:, 1] = torch.minimum(buffer[:, 1], bounds)
    vmap(lambda x, bound: x.clamp_(max=bound), (1, 0))(buffer[:, 1], bounds)
    assert torch.equal(buffer, expected)


def test_shared_destination_is_refused_and_untouched():
    shared, own = torch.zeros(2), torch.zeros(3, 2)
    with pytest.raises(RuntimeError, match=r"aten::add_.*all samples share"):
        vmap(shared.add_)(torch.ones(3, 2))
    with pytest.raises(RuntimeError, match=r"aten::_foreach_add_.*all samples share"):
        vmap(lambda x, y: torch._foreach_add_([x, shared], [y, y]))(own, torch.ones(3, 2))
    assert not shared.any() and not own.any()


def test_destination_cannot_gain_a_dimension():
    assert_rejected(lambda x, y: x.clone().mul_(y), randn(3, 4), randn(3, 1, 4))


@pytest.mark.parametrize("normalise", [torch.softmax, torch.log_softmax])
def test_nan_reaches_the_gradient_of_a_scalar_softmax(normalise):
    gradients = vmap(grad(lambda x: normalise(x, 0)))(torch.tensor([1.0, torch.nan]))
    assert gradients[0] == 0 and gradients[1].isnan()


def test_glu_has_derivatives_in_both_modes():
    slope = grad(lambda x: F.glu(x).sin().sum())
    assert_like_loop(lambda x, t: jvp(slope, (x,), (t,)), randn(3, 4), randn(3, 4))


RANDOM = {
    "dropout": F.dropout,
    "dropout1d": F.dropout1d,
    "alpha_dropout": lambda x: F.alpha_dropout(x, training=True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "rrelu": lambda x: F.rrelu(x, training=True),
    "rrelu in place": lambda x: F.rrelu(x.clone(), training=True, inplace=True),
    "rrelu with a buffer": lambda x: torch.ops.aten.rrelu_with_noise(x, x.detach() * 0, 0, 1, True),
}


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("name", RANDOM)
def test_gradient_uses_the_noise_that_its_sample_drew(name, randomness):
    def value_and_slope(x):
        value, pull_back = torch.func.vjp(RANDOM[name], x)
        return value, pull_back(torch.ones_like(x))[0]

    def run(scale):
        torch.manual_seed(1)
        with batchrules.strict():
            return vmap(value_and_slope, randomness=randomness)(torch.full((3, 32, 2), scale))

    (near, slopes), (far, _) = run(-1.0), run(-2.0)
    torch.testing.assert_close(near - far, slopes)
    assert torch.equal(slopes[0], slopes[1]) == (randomness == "same")


@pytest.mark.parametrize("name", RANDOM)
def test_random_activation_needs_a_randomness_mode(name):
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(RANDOM[name])(randn(3, 4, 2))


def test_shared_dropout_mask_is_the_one_drawn_without_vmap():
    x = randn(3, 16)
    torch.manual_seed(1)
    values, masks = vmap(lambda x: torch.native_dropout(x, 0.5, True), randomness="same")(x)
    torch.manual_seed(1)
    torch.testing.assert_close((values[2], masks[2]), torch.native_dropout(x[2], 0.5, True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(2, 1, 1), (2, 37, 1), (1, 2500, 1), (2, 5, 19), (1, 3, 64)])
@pytest.mark.parametrize("normalise", [torch.softmax, torch.log_softmax])
def test_softmax_gradient_for_many_cotangents(normalise, shape, dtype):
    pull_back = torch.func.vjp(lambda x: normalise(x, 1), randn(*shape, dtype=dtype))[1]
    assert_like_loop(pull_back, randn(3, *shape, dtype=dtype))
