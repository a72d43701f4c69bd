"""At real sizes, each kernel's error against float64 is at most 3 times that of PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import vjp, vmap

import batchrules


def attention(*qkv):
    return F.scaled_dot_product_attention(*qkv)


def recurrent(kind):
    def layer(x, w_ih, w_hh, bias):
        h = x.new_zeros(1, x.shape[1], w_hh.shape[1])
        state = (h, h) if kind is torch.lstm else h
        weights = [w_ih / 8, w_hh / 16, bias / 4, bias / 4]
        return kind(x, state, weights, True, 1, 0.0, True, False, False)[0]

    return layer


def same(convolve, **options):
    return lambda x, w, b: convolve(x, w, b, padding=w.shape[-1] // 2, **options)


# The function, a sample's shape, and the shapes of the shared parameters.
LAYERS = {
    "vocabulary": (F.linear, (8, 64), (49152, 64), (49152,)),
    "wide input": (F.linear, (8, 20000), (32, 20000), (32,)),
    "many rows": (F.linear, (100_000, 16), (24, 16), (24,)),
    "few columns": (F.linear, (200_000, 8), (8, 8)),
    "gram matrix": (lambda x: x @ x.T, (32, 30000)),
    "many channels": (same(F.conv2d), (1, 1024, 6, 6), (32, 1024, 3, 3), (32,)),
    "large plane": (same(F.conv2d), (1, 16, 200, 200), (16, 16, 3, 3), (16,)),
    "first layer": (same(F.conv2d), (1, 1, 512, 512), (4, 1, 3, 3), (4,)),
    "depthwise": (same(F.conv2d, groups=16), (1, 16, 128, 128), (16, 1, 7, 7), (16,)),
    "many images": (same(F.conv2d), (1000, 16, 4, 4), (16, 16, 3, 3), (16,)),
    "audio": (same(F.conv1d), (1, 16, 50_000), (16, 16, 5), (16,)),
    "many keys": (attention, (1, 1, 16, 32), (1, 1, 20000, 32), (1, 1, 20000, 32)),
    "many queries": (attention, (1, 1, 20000, 32), (1, 1, 16, 32), (1, 1, 16, 32)),
    "layer norm, rows": (lambda x, w, b: F.layer_norm(x, (32,), w, b), (30000, 32), (32,), (32,)),
    "layer norm, wide": (lambda x: F.layer_norm(x, x.shape[1:]), (2, 500_000)),
    "rms norm": (lambda x, w: F.rms_norm(x, (32,), w), (30000, 32), (32,)),
    "narrow rms norm": (lambda x, w: F.rms_norm(x, (3,), w), (100_000, 3), (3,)),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (1, 8, 100_000), (8,), (8,)),
    "batch norm": (
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        (30000, 32),
        (32,),
        (32,),
    ),
    "prelu": (F.prelu, (30000, 32), (32,)),
    "lstm": (recurrent(torch.lstm), (1000, 4, 16), (128, 16), (128, 32), (128,)),
    "gru": (recurrent(torch.gru), (500, 4, 16), (96, 16), (96, 32), (96,)),
    "embedding": (lambda x, w: F.embedding((x > 0).long(), w), (50_000,), (2, 16)),
}


def assert_as_accurate(ours, pytorchs, exact):
    def error(result, exact):
        return float((result - exact).norm() / exact.norm().clamp_min(1e-30))

    floor = torch.finfo(ours[0].dtype).eps / 2  # Nothing can beat rounding the exact result.
    errors = [(error(a, c), error(b, c)) for a, b, c in zip(ours, pytorchs, exact, strict=True)]
    assert all(own <= 3 * max(other, floor) for own, other in errors), errors


def loop(function, *batches):
    with batchrules.disabled():
        return [torch.stack(column) for column in zip(*map(function, *batches))]


@pytest.mark.parametrize("mean", [0.0, 1.0])
@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients(name, mean):
    """With a mean, terms share their sign, and a running sum outgrows them."""
    layer, sample, *shapes = LAYERS[name]
    x, parameters = torch.randn(2, *sample) + mean, [torch.randn(shape) for shape in shapes]
    seed = torch.randn(2, *layer(x[0], *parameters).shape) + mean

    def transformed(x, seed):
        y, pull_back = vjp(layer, x, *parameters)
        return y, *pull_back(seed)

    def eager(x, seed):
        leaves = [each.to(x.dtype).detach().requires_grad_() for each in (x, *parameters)]
        y = layer(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, seed, materialize_grads=True)

    exact = loop(eager, x.double(), seed.double())
    assert_as_accurate(vmap(transformed)(x, seed), loop(eager, x, seed), exact)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_cotangents_through_a_softmax_over_a_vocabulary(softmax, dim):
    x, seeds = torch.randn(50_000, 4).movedim(0, dim), torch.rand(2, 50_000, 4).movedim(1, dim + 1)
    pull_back = lambda x: vjp(lambda x: softmax(x, dim), x)[1]
    exact = loop(pull_back(x.double()), seeds.double())
    assert_as_accurate(vmap(pull_back(x))(seeds), loop(pull_back(x), seeds), exact)


def test_equal_terms_do_not_round_the_same_way_for_long():
    x = torch.full((2, 300_000, 16), 0.3)
    product = vmap(lambda x: x.T @ x)(x)
    torch.testing.assert_close(product, torch.full_like(product, 27_000), rtol=1e-5, atol=0)
