"""Losses as users call them, on the arguments where batching is easy to get wrong."""

import pytest
import torch
import torch.nn.functional as F
from against_loop import assert_like_loop, assert_rejected, assert_same_with, randn
from torch.func import grad_and_value, hessian, vmap

REGRESSION = [F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.l1_loss, F.binary_cross_entropy]


@pytest.mark.parametrize("loss", REGRESSION)
def test_every_prediction_against_every_target(loss):
    x, y, both = randn(3, 4).sigmoid(), randn(2, 4).sigmoid(), grad_and_value(loss)
    assert_same_with(lambda m: m(m(both, (0, None)), (None, 0))(x, y))
    assert_same_with(lambda m: m(m(both, (None, 0)), (0, None))(x, y))


def test_mean_is_over_the_broadcast_shape():
    x, y = randn(3, 4, 1), randn(3, 4)
    got = vmap(torch.ops.aten.mse_loss)(x, y)
    torch.testing.assert_close(got, (x - y[:, None]).square().mean((1, 2)))


@pytest.mark.parametrize("in_dims", [(0, 0, None), (None, 0, None), (0, None, 0)], ids=str)
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("places", [(), (2,), (2, 3)], ids=str)
def test_cross_entropy_and_its_gradient(places, reduction, smoothing, in_dims):
    def loss(x, y, weight):
        options = {"reduction": reduction, "label_smoothing": smoothing}
        return F.cross_entropy(x, y, weight, ignore_index=1, **options)

    y = torch.randint(4, (3, 2, *places))
    y[:, 0] = 2
    args = randn(3, 2, 4, *places), y, randn(3, 4).exp()
    args = [arg[0] if dim is None else arg for arg, dim in zip(args, in_dims, strict=True)]
    assert_like_loop(grad_and_value(loss), *args, in_dims=in_dims)


def test_sample_of_ignored_targets_has_no_gradient_and_spoils_no_other():
    y = torch.tensor([[0, 1], [-100, -100], [2, -100]])
    assert_like_loop(grad_and_value(F.cross_entropy), randn(3, 2, 4), y)


def test_hessian_of_cross_entropy():
    assert_like_loop(hessian(F.cross_entropy), randn(3, 2, 4), torch.randint(4, (3, 2)))


def test_byte_targets():
    y = torch.randint(4, (3, 2), dtype=torch.uint8)
    assert_like_loop(grad_and_value(F.cross_entropy), randn(3, 2, 4), y)


@pytest.mark.parametrize("in_dims", [0, (None, 0)], ids=["own scores", "shared scores"])
@pytest.mark.parametrize(
    "targets",
    [[[0, 1], [4, 0]], [[0, -1], [0, 0]], [[0], [1]], torch.zeros(2, 2, dtype=torch.int32)],
    ids=["high", "negative", "too few", "int32"],
)
def test_bad_targets(targets, in_dims):
    x = randn(2, 2, 4) if in_dims == 0 else randn(2, 4)
    assert_rejected(F.cross_entropy, x, torch.as_tensor(targets), in_dims=in_dims)
