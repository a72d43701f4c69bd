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
from batchrules._reductions import arithmetic, token_products
from batchrules._reductions.gradient import Layout
from batchrules._reductions.terms import Lookup, Outer, Patches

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


@pytest.mark.parametrize(
    "sizes", [(3, 3, 3), (8, 8, 8), (9, 5, 13), (11, 64, 17), (30, 3, 32), (24, 40, 40)]
)
@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_many_small_products_in_every_layout(sizes, left, right):
    rows, depth, columns = sizes
    a = LAYOUTS[left](torch.randn(70, rows, depth))
    b, bias = LAYOUTS[right](torch.randn(70, depth, columns)), torch.randn(70, columns)
    assert_rounded_once(vmap(F.linear)(a, b.mT, bias), a, b, bias[:, None])


@pytest.mark.parametrize("columns", [3, 8, 13, 16, 32, 64, 100, 128])
def test_outer_products_are_exact(columns):
    a, b = torch.randn(70, 37, 2)[:, :, :1], torch.randn(70, 1, columns)
    assert torch.equal(vmap(F.linear)(a, b.mT), a * b)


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


token_sums = lambda left, right: torch.ops.batchrules._outer_squares(left, right)
FACTORS = [(7, 70, 300, 257), (3, 5, 33, 2), (9, 131, 64, 801), (1, 1, 40, 50), (400, 70, 64, 70)]
FACTORS += [(5, 2, 300, 257), (5, 12, 70, 2100)]  # Few tokens are multiplied pair by pair.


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
    assert token_sums(left, right)[0].isnan().tolist() == [i == 2 for i in range(7)]
    weights[0] = math.nan
    assert arithmetic.weighted_product(left, right, weights).isnan().all()


@pytest.mark.parametrize("sizes", FACTORS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_squares_of_factors(sizes, layout):
    left, right = map(LAYOUTS[layout], padded_factors(*sizes))
    lefts, rights = (each.double() @ each.double().mT for each in (left, right))
    terms, diagonals = lefts * rights, lambda products: products.diagonal(0, 1, 2)
    exact = [
        (left.double().mT @ right.double()).square().sum((1, 2)),
        terms.abs().sum((1, 2)),
        diagonals(terms).sqrt().sum(1).square(),
        diagonals(terms).sum(1),
        diagonals(lefts + rights).sum(1),
    ]
    weight = Layout.of(torch.empty(sizes[2:]))
    portable = token_products.Bunch([(weight, Outer(0, left, right))]).sums
    for found in (token_sums(left, right), portable):
        torch.testing.assert_close(found[:4].double(), torch.stack(exact[:4]), rtol=1e-5, atol=0)
        busy = (diagonals(lefts + rights) * left.any(2)).sum(1)  # Tokens of zeros hide nothing.
        assert (found[4] >= busy * (1 - 1e-5)).all() and (found[4] <= exact[4] * (1 + 1e-5)).all()


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (1, 1), (5, 33), (3, 70_001)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_squares_and_weighted_sums_of_rows(shape, layout, dtype):
    rows, weights = LAYOUTS[layout](torch.randn(shape).to(dtype)), torch.rand(shape[0])
    exact = rows.double().square().sum(1)
    torch.testing.assert_close(arithmetic.squared_norms(rows).double(), exact, rtol=1e-6, atol=0)
    torch.testing.assert_close(arithmetic.weighted_rows(rows, weights), weights @ rows.float())


@pytest.mark.parametrize("sizes", FACTORS[:4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bfloat16_products_are_summed_in_float32(sizes, layout):
    left, right = (LAYOUTS[layout](each.bfloat16()) for each in padded_factors(*sizes))
    for a, b in [(left.mT, right), (left, left.mT), (left[:1].mT, right), (left.mT, right[:1])]:
        exact, size = a.double() @ b.double(), a.double().abs() @ b.double().abs()
        found, error = arithmetic.product(a, b), a.shape[2] ** 0.5 * 2**-23
        assert found.dtype == torch.float32 and ((found - exact).abs() <= error * size).all()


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
