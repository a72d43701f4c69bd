"""Backward operators called by name, on arguments that their eager kernels trust.

A loop would overrun memory on most of these, so it cannot be the oracle.
"""

import pytest
import torch
from against_loop import assert_like_loop, assert_rejected, randn

aten = torch.ops.aten


def max_pool_backward(kind, d):
    """The operator's name, and a function of the gradient, the input and the indices."""
    two = [2] * d
    name, options = {
        "plain": (f"max_pool{d}d_with_indices_backward", (two, two, [0] * d, [1] * d, False)),
        "adaptive": (f"adaptive_max_pool{d}d_backward", ()),
        "fractional": (f"fractional_max_pool{d}d_backward", (two, two)),
    }[kind]
    return name, lambda grad, x, indices: getattr(aten, name)(grad, x, *options, indices)


def pooled(d):
    """Three samples of one plane."""
    shape = (3, 1, *[2] * d)
    return randn(*shape), randn(3, 1, *[4] * d), torch.zeros(shape, dtype=torch.int64)


@pytest.mark.parametrize("d", [2, 3])
@pytest.mark.parametrize("kind", ["plain", "adaptive", "fractional"])
class TestMaxPooling:
    @pytest.mark.parametrize("high", [False, True])
    def test_index_in_a_neighbour(self, kind, d, high):
        name, backward = max_pool_backward(kind, d)
        grad, x, indices = pooled(d)
        indices[1].view(-1)[0] = 4**d if high else -2
        with pytest.raises(IndexError, match=name):
            torch.vmap(backward)(grad, x, indices)
        with pytest.raises(IndexError, match=name):
            torch.vmap(backward, (0, 0, None))(grad, x, indices[1])

    def test_too_few_indices(self, kind, d):
        name, backward = max_pool_backward(kind, d)
        grad, x, indices = pooled(d)
        with pytest.raises(RuntimeError, match=name):
            torch.vmap(backward)(grad, x, indices[..., :1])


@pytest.mark.parametrize("d", [2, 3])
def test_plain_max_pooling_skips_minus_one(d):
    grad, x, indices = pooled(d)
    indices[1] = -1
    assert_like_loop(max_pool_backward("plain", d)[1], grad, x, indices)


def test_a_custom_derivative_is_not_trusted():
    name, backward = max_pool_backward("adaptive", 2)
    _, x, indices = pooled(2)

    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x[..., :2, :2].clone()

        @staticmethod
        def backward(ctx, grad):
            return torch.vmap(backward)(grad, x, indices + 16)

    with pytest.raises(IndexError, match=name):
        Pool.apply(x.clone().requires_grad_()).sum().backward()


@pytest.mark.parametrize(
    "name, size, options",
    [
        ("avg_pool2d_backward", 2, ([2, 2], [2, 2], [0, 0], False, True, None)),
        ("_adaptive_avg_pool2d_backward", 3, ()),
        ("reflection_pad2d_backward", 6, ([1] * 4,)),
        ("replication_pad2d_backward", 6, ([1] * 4,)),
    ],
)
@pytest.mark.parametrize("items", [1, 3])
def test_gradient_with_other_planes(name, size, options, items):
    backward = torch.vmap(lambda grad, x: getattr(aten, name)(grad, x, *options))
    with pytest.raises(RuntimeError, match=name):
        backward(randn(3, items, 1, size, size), randn(3, 2, 1, 4, 4))


@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize("bad", [-1, 4])
@pytest.mark.parametrize(
    "name, image", [("nll_loss_backward", ()), ("nll_loss2d_backward", (1, 1))]
)
def test_nll_loss_target_out_of_range(name, image, bad, reduction):
    def backward(x, target, ignored=-100):
        grad = x.new_ones(() if reduction else target.shape)
        return getattr(aten, name)(grad, x, target, None, reduction, ignored, x.new_ones(()))

    x, target = randn(3, 1, 4, *image), torch.tensor([0, bad, 1]).view(3, 1, *image)
    with pytest.raises(IndexError, match=name):
        torch.vmap(backward)(x, target)
    assert_like_loop(lambda x, target: backward(x, target, bad), x, target)


@pytest.mark.parametrize(
    "indices, offsets, mode",
    [([0, 4], [0], 0), ([0, -1], [0], 1), ([0, 1], [-1], 0), ([0, 1], [0.0], 0), ([0, 1], [0], 3)],
)
def test_embedding_bag_arguments(indices, offsets, mode):
    indices, offsets, sizes = torch.tensor(indices), torch.tensor(offsets), torch.tensor([2])

    def backward(grad):
        return aten._embedding_bag_backward(
            grad, indices, offsets, sizes[:0], sizes, sizes, 4, False, mode, False, None
        )

    with pytest.raises((IndexError, RuntimeError), match="_embedding_bag_backward"):
        torch.vmap(backward)(randn(3, 1, 2))


def test_convolution_with_output_padding_must_be_transposed():
    def backward(grad, x, w):
        return aten.convolution_backward(grad, x, w, [2], [1], [0], [1], False, [1], 1, [True] * 3)

    assert_rejected(backward, randn(3, 1, 2, 3), randn(3, 1, 2, 4), randn(3, 2, 2, 2))
