"""Results lie in memory as the loop's do, so the same views of them work."""

from contextlib import nullcontext
from functools import partial
from itertools import permutations, product

import pytest
import torch
import torch.nn.functional as F
from against_loop import loop
from torch.func import grad, vmap
from torch.testing import assert_close

import batchrules

CHANNELS = torch.linspace(1, 2, 4)
ROWS = torch.tensor([0, 2])


def convolution(x):
    return (F.conv1d, F.conv2d)[x.dim() - 3](x, torch.ones(4, 4, *[3] * (x.dim() - 2)), padding=1)


def addr(x):
    matrix = x[0] if x.dim() == 3 else x[0, :, 0]
    return torch.addr(matrix, CHANNELS, torch.ones(x.shape[-1]))


OPERATORS = {
    "batch norm": lambda x: F.batch_norm(x, None, None, CHANNELS, CHANNELS, True),
    "frozen batch norm": lambda x: F.batch_norm(x, CHANNELS, CHANNELS, CHANNELS),
    "instance norm": lambda x: F.instance_norm(x, weight=CHANNELS),
    "group norm": lambda x: F.group_norm(x, 2, CHANNELS),
    "layer norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "prelu": lambda x: F.prelu(x, CHANNELS),
    "silu": F.silu,
    "linear": lambda x: F.linear(x, torch.ones(2, x.shape[-1])),
    "convolution": convolution,
    "max pool": lambda x: F.max_pool2d(x, 3, 1, 1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "index_fill": lambda x: x.index_fill(1, ROWS, 2),
    "index_fill by a tensor": lambda x: x.index_fill(1, ROWS, x.sum()),
    "index_reduce": lambda x: x.index_reduce(1, ROWS, x[:, :2], "prod"),
    "scatter_reduce": lambda x: x.scatter_reduce(1, torch.zeros(x.shape).long(), x, "prod"),
    "addr": addr,
}


def steps_of_result(operator, transform, stored, order):
    found = []

    def f(stored):
        y = operator(stored.permute(order))
        found.extend(step for size, step in zip(y.shape, y.stride()) if size > 1)
        return y.sum()

    transform(f)(stored)
    return found


TRANSFORMS = [
    grad,
    lambda f: lambda x: vmap(f)(torch.stack([x, x])),
    lambda f: lambda x: vmap(grad(f))(torch.stack([x, x])),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", [nullcontext, batchrules.portable])
@pytest.mark.parametrize("shape", [(2, 4, 5), (1, 4, 5), (2, 4, 5, 3), (2, 4, 1, 3)], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_a_result_has_the_strides_of_the_loop(name, shape, path):
    compared = 0
    for order, transform in product(permutations(range(len(shape))), TRANSFORMS):
        stored = torch.randn([shape[order.index(dim)] for dim in range(len(shape))])
        steps = partial(steps_of_result, OPERATORS[name], stored=stored, order=order)
        expected = steps(lambda f: f)
        if name in ("convolution", "max pool"):  # PyTorch's own rules depart from the loop.
            with batchrules.disabled():
                if steps(transform) != expected:
                    continue
        with path():
            assert steps(transform) == expected, order
        compared += 1
    assert compared > len(TRANSFORMS)


@pytest.mark.parametrize("path", [nullcontext, batchrules.portable])
@pytest.mark.parametrize("in_dim", [0, None])
def test_an_ensemble_of_convolutions_keeps_the_channels_last(in_dim, path):
    def f(weight, pixels):
        return F.conv2d(pixels.permute(0, 3, 1, 2), weight).permute(0, 2, 3, 1).view(-1, 4)

    weights, pixels = torch.randn(3, 4, 4, 3, 3), torch.randn(3, 2, 5, 6, 4)
    pixels = pixels[0] if in_dim is None else pixels
    with path():
        found = vmap(f, (0, in_dim))(weights, pixels)
    assert_close(found, loop(f, (0, in_dim))(weights, pixels), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["batch norm", "frozen batch norm", "instance norm"])
def test_a_norm_of_a_transposed_sequence_can_be_flattened(name):
    def f(sequence):
        return OPERATORS[name](sequence.mT).view(2, -1).cumsum(1).sin().sum()

    batch = torch.randn(3, 2, 5, 4)
    assert_close(vmap(grad(f))(batch), loop(grad(f))(batch), rtol=1e-4, atol=1e-4)
