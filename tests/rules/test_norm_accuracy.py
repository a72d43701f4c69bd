"""Norms in float32 stay accurate on long reductions and on inputs with a large mean."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vjp, vmap

import batchrules

CHANNELS = 4
NORMS = {
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "layer": lambda x, w, b: F.layer_norm(x, x.shape[2:]) * w[:, None, None] + b[:, None, None],
}
paths = pytest.mark.parametrize(
    "path", [nullcontext, batchrules.portable], ids=["fused", "portable"]
)
layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


def assert_accurate(norm, path, layout, height, width, mean, bound):
    """`bound` is for the output and each gradient, as a share of its largest magnitude."""
    torch.manual_seed(0)
    x, cotangent = torch.randn(2, 2, 1, height, width, CHANNELS).movedim(-1, 3)
    x, (w, b) = x + mean, torch.randn(2, CHANNELS)
    if layout == "contiguous":
        x, cotangent = x.contiguous(), cotangent.contiguous()

    def one(x, cotangent):
        y, pull_back = vjp(NORMS[norm], x, w.to(x.dtype), b.to(x.dtype))
        return y, *pull_back(cotangent)

    def loop(dtype):
        with batchrules.disabled():
            rows = [one(*(t.to(dtype).contiguous() for t in pair)) for pair in zip(x, cotangent)]
        return [torch.stack(column) for column in zip(*rows)]

    def errors(results):
        return [float((a - b).abs().max() / b.abs().max()) for a, b in zip(results, exact)]

    exact = loop(torch.float64)
    with batchrules.strict(), path():
        ours = errors(vmap(one)(x, cotangent))
    # The portable path runs PyTorch's kernels, and cannot be more accurate than they are.
    eager = errors(loop(torch.float32)) if path is batchrules.portable else [0.0] * len(ours)
    for error, eager_error in zip(ours, eager):
        assert error < max(bound, 2 * eager_error)


@paths
@layouts
def test_group_norm_on_a_million_elements_a_group(path, layout):
    assert_accurate("group", path, layout, 1000, 500, mean=3.0, bound=2e-5)


@paths
@layouts
@pytest.mark.parametrize("mean", [1e2, 1e4])
@pytest.mark.parametrize("norm", NORMS)
def test_large_mean(norm, mean, path, layout):
    """Rounding the mean costs mean * 2**-24. A variance from raw squares costs far more."""
    assert_accurate(norm, path, layout, 40, 50, mean, bound=8 * mean * 2**-24)


@paths
@layouts
@pytest.mark.parametrize("norm", NORMS)
def test_a_tangent_with_a_large_mean(norm, path, layout):
    """The errors of the two means add up, and do not multiply."""
    torch.manual_seed(0)
    mean, (w, b) = 1e3, torch.randn(2, CHANNELS)
    x, dx = (torch.randn(2, 3, 1, 6, 7, CHANNELS) + mean).movedim(-1, 3)
    if layout == "contiguous":
        x, dx = x.contiguous(), dx.contiguous()

    def one(x, dx):
        f = lambda x: NORMS[norm](x, w.to(x.dtype), b.to(x.dtype))
        return jvp(lambda x: (f(x), grad(lambda x: f(x).sin().sum())(x)), (x,), (dx,))[1]

    with path():
        for found, exact in zip(vmap(one)(x, dx), vmap(one)(x.double(), dx.double())):
            assert (found - exact).abs().max() < 8 * mean * 2**-24 * exact.abs().max()


def test_a_row_of_one_element_gets_no_gradient():
    """Its variance is zero, so 1 / sqrt(eps) would magnify any rounding that does not cancel."""
    x, weight, seed = torch.randn(3, 64, 1, generator=torch.manual_seed(0))
    pull = lambda x, w, g: vjp(lambda x: F.layer_norm(x, (1,), w), x)[1](g)[0]
    assert not vmap(pull)(x, weight, seed).any()
