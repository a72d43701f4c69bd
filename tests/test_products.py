"""Large products and the kernels of reductions, against float64. `make asan` runs this file.

At these sizes a processor with AMX multiplies on its matrix unit.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap

import batchrules
from batchrules._loader import library
from batchrules._reductions import arithmetic, norms
from batchrules._reductions.terms import Lookup, Patches

SIZES = [(256, 128, 256), (333, 97, 271), (401, 801, 210), (290, 65, 1041), (64, 64, 64)]
LAYOUTS = {
    "rows": lambda t: t.contiguous(),
    "columns": lambda t: t.mT.contiguous().mT,
    "padded": lambda t: F.pad(t, (3, 2), value=math.nan)[..., 3:-2],
    "strided": lambda t: torch.stack([t, t * math.nan], -1)[..., 0],
}


def product(a, b, bias=None):
    return vmap(lambda row: F.linear(row, b.T, bias))(a)


def assert_rounded_once(found, a, b, start=0.0):
    """Each element is off by a few roundings of the size of its terms, at most."""
    a, b, start = a.double(), b.double(), torch.as_tensor(start).double()
    error, size = (found - (a @ b + start)).abs(), a.abs() @ b.abs() + start.abs()
    assert (error <= 8 * torch.finfo().eps * size + 2.0**-140).all()


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_products_in_every_layout(sizes, left, right):
    rows, depth, columns = sizes
    a, b = LAYOUTS[left](torch.randn(rows, depth)), LAYOUTS[right](torch.randn(depth, columns))
    bias = torch.randn(columns)
    assert_rounded_once(product(a, b, bias), a, b, bias)


@pytest.mark.parametrize("sizes", [(8, 8, 8), (9, 5, 13), (11, 64, 17), (30, 3, 32), (24, 40, 40)])
@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_many_small_products_in_every_layout(sizes, left, right):
    rows, depth, columns = sizes
    a = LAYOUTS[left](torch.randn(70, rows, depth))
    b, bias = LAYOUTS[right](torch.randn(70, depth, columns)), torch.randn(70, columns)
    assert_rounded_once(vmap(F.linear)(a, b.mT, bias), a, b, bias[:, None])


def test_a_product_with_a_permutation_is_exact():
    a, order = torch.randn(300, 256) * torch.logspace(-6, 6, 256), torch.randperm(256)
    assert torch.equal(product(a, torch.eye(256)[:, order]), a[:, order])


@pytest.mark.parametrize("scale", [1e-41, 1e-36, 1e-25, 1e-15, 1e12, 1e30])
def test_rows_and_columns_of_extreme_size_keep_their_precision(scale):
    a, b = torch.randn(300, 256), torch.randn(256, 300)
    rows, columns = a.clone(), b.clone()
    rows[[0, 31, 32, 33, 100, 299]] *= scale
    columns[:, [0, 17, 299]] *= scale
    assert_rounded_once(product(rows, b), rows, b)
    assert_rounded_once(product(a, columns), a, columns)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, torch.finfo().max, 0])
def test_a_sample_of_extreme_values_changes_no_bit_of_another(value):
    a, b = torch.randn(300, 500), torch.rand(500, 300)
    before, hostile = product(a, b), torch.arange(300) % 3 == 1
    a[hostile] = 0
    a[hostile, 7] = value
    after = product(a, b)
    assert torch.equal(after[~hostile], before[~hostile])
    torch.testing.assert_close(after[hostile], (a @ b)[hostile], equal_nan=True)


@pytest.mark.parametrize("sizes", [*SIZES, (70, 13000, 64)])
@pytest.mark.parametrize("share", [0.05, 0.3, 0.99, 1])
def test_rows_of_zeros_get_the_bias_and_what_is_not_finite(sizes, share):
    rows, depth, columns = sizes
    a, b, bias = torch.randn(rows, depth), torch.randn(depth, columns), torch.randn(columns)
    a[torch.rand(rows) < share] = 0
    a[1, :-1] = 0
    assert_rounded_once(product(a, b, bias), a, b, bias)
    b[5, 9] = math.inf
    assert torch.equal(product(a, b).isnan(), (a @ b).isnan())


def padded_factors(size, tokens, rows, columns):
    left, right = torch.randn(size, tokens, rows), torch.randn(size, tokens, columns)
    for sample, each in enumerate(left):
        each[: sample % 3] = each[tokens * sample // size :] = 0
    return left, right


FACTORS = [(7, 70, 300, 257), (3, 5, 33, 2), (9, 131, 64, 801), (1, 1, 40, 50), (400, 70, 64, 70)]


@pytest.mark.parametrize("sizes", FACTORS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("adds", [False, True])
def test_weighted_products(sizes, layout, adds):
    left, right = map(LAYOUTS[layout], padded_factors(*sizes))
    weights, start = torch.rand(sizes[0]), torch.randn(sizes[2:]) * adds
    found = arithmetic.weighted_product(left, right, weights, start.clone() if adds else None)
    scaled = right.double() * weights[:, None, None]
    assert_rounded_once(found, left.flatten(0, 1).T, scaled.flatten(0, 1), start)


def test_a_token_of_zeros_does_not_hide_what_is_not_finite():
    (left, right), weights = padded_factors(7, 70, 128, 128), torch.ones(7)
    right[2, -1, 5] = math.inf
    found = arithmetic.weighted_product(left, right, weights)
    assert torch.equal(found.isnan(), (torch.arange(128) == 5).expand(128, -1))
    assert norms._of_outer(left, right).value.isnan().tolist() == [i == 2 for i in range(7)]
    weights[0] = math.nan
    assert arithmetic.weighted_product(left, right, weights).isnan().all()


@pytest.mark.parametrize("sizes", FACTORS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_squares_of_factors(sizes, layout):
    left, right = map(LAYOUTS[layout], padded_factors(*sizes))
    found = norms._of_outer(left, right)
    exact = (left.double().mT @ right.double()).square().sum((1, 2))
    reach = (left.double().norm(dim=2) * right.double().norm(dim=2)).sum(1)
    torch.testing.assert_close(found.value, exact, rtol=1e-5, atol=0)
    if sizes[1] > 1:
        torch.testing.assert_close(found.reach, reach, rtol=1e-5, atol=0)


def test_the_margin_for_underflow_is_that_of_the_portable_path():
    factors = torch.randn(3, 70, 50), torch.randn(3, 70, 90) * 7
    with batchrules.portable():
        expected = norms._of_outer(*factors).hidden
    torch.testing.assert_close(norms._of_outer(*factors).hidden, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (1, 1), (5, 33), (3, 70_001)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_squares_of_rows(shape, layout):
    rows = LAYOUTS[layout](torch.randn(shape))
    exact = rows.double().square().sum(1)
    torch.testing.assert_close(arithmetic.squared_norms(rows), exact, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": (3, 3), "stride": (1, 1), "padding": (1, 1), "dilation": (1, 1)},
        {"kernel_size": (2, 3), "stride": (2, 1), "padding": (0, 4), "dilation": (1, 2)},
        {"kernel_size": (5, 1), "stride": (1, 3), "padding": (0, 0), "dilation": (1, 1)},
    ],
)
def test_patches_are_those_of_unfold(window):
    images = torch.randn(3, 2, 5, 6, 7).movedim(-1, 2)[:, :, 2:]
    places = F.conv2d(
        images[0], torch.ones(1, 5, *window["kernel_size"]), None, *[*window.values()][1:]
    )
    found = Patches(images, places.shape[2:], *window.values()).to(torch.float32)
    assert torch.equal(found, F.unfold(images.flatten(0, 1), **window).mT.reshape(found.shape))


@pytest.mark.parametrize("shape", [(4, 9, 19), (1, 1, 1), (3, 40, 64), (2, 0, 3)])
def test_coalescing_keeps_the_sums_and_no_index_twice(shape):
    indices, rows = torch.randint(-1, 6, shape[1::-1]).T, torch.randn(shape)
    found = Lookup(indices, rows).coalesced(torch.float32)
    uses = lambda indices: (indices[:, None] == torch.arange(6)[:, None]).float()
    torch.testing.assert_close(uses(found.indices) @ found.rows, uses(indices) @ rows)
    assert (uses(found.indices).sum(2) <= 1).all()
    assert not found.rows[found.indices < 0].any()


@pytest.mark.parametrize("portable", [False, True])
def test_a_clipped_sum_reaches_the_kernels_unless_the_path_is_portable(portable):
    model = torch.nn.Sequential(torch.nn.Embedding(99, 4), torch.nn.Conv1d(30, 40, 3))
    clipped = batchrules.clipped_grad(model, lambda model, x: model(x).sin().sum(), 1.0)
    before = library.kernel_calls()
    with library.mode(library.Mode.PORTABLE, portable):
        clipped(torch.randint(99, (4, 30)))
    after = library.kernel_calls()
    for name in ("Coalesce", "OuterSquares", "Patches", "RowSquares"):
        assert (after[name] > before[name]) != portable
