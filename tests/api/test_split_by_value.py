"""Branches on values in a bare vmap."""

from concurrent.futures import ThreadPoolExecutor

import functorch
import pytest
import torch
from against_loop import assert_same_with, randn
from torch.func import grad, jacrev, vmap

from batchrules import split_by_value

COUNTS = torch.tensor([2, 0, 2, 1, 2, 0])
FACTORS = {
    "if": lambda n: 2 if n > 1 else 3 if n else 5,
    "item": lambda n: n.item(),
    "tolist": lambda n: sum(n.expand(2).tolist()),
    "equal": lambda n: 1 + torch.equal(n, torch.tensor(2)),
}


def bent(x):
    return x.sin() if x.sum() > 0 else x.exp()


@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("name", FACTORS)
def test_pytrees_and_dims(name, chunk_size):
    def function(inputs, shared, *, scale):
        return {
            "scaled": inputs["x"] * FACTORS[name](inputs["n"]) * scale,
            "others": (shared * 2, inputs["n"]),
        }

    x, shared = randn(3, 6), randn(2)
    dims = {"in_dims": ({"x": 1, "n": 0}, None), "out_dims": {"scaled": -1, "others": 0}}
    with split_by_value():
        found = vmap(function, chunk_size=chunk_size, **dims)(
            {"x": x, "n": COUNTS}, shared, scale=3
        )
    factors = torch.tensor([3 * FACTORS[name](n) for n in COUNTS])
    torch.testing.assert_close(
        found, {"scaled": x * factors, "others": (shared.expand(6, 2) * 2, COUNTS)}
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("mapper", [torch.vmap, functorch.vmap])
def test_a_function_that_was_mapped_before_the_block(mapper):
    x, mapped = randn(6, 3), mapper(bent)
    with split_by_value():
        torch.testing.assert_close(mapped(x), torch.stack([bent(row) for row in x]))
        with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="vmap"):
            pool.submit(mapped, x).result()
    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        mapped(x)


@pytest.mark.parametrize(
    "build",
    [
        lambda m, x: m(m(bent))(x),
        lambda m, x: m(lambda rows: m(bent, 1)(bent(rows)))(x),
        lambda m, x: m(lambda rows: m(lambda row: row if rows.sum() > 0 else -row)(rows))(x),
        lambda m, x: m(grad(lambda rows: bent(rows).sum()))(x),
        lambda m, x: grad(lambda x: m(bent)(x).square().sum())(x),
        lambda m, x: m(jacrev(bent))(x),
    ],
)
def test_nesting(build):
    x = randn(4, 3, 2)
    with split_by_value():
        assert_same_with(lambda mapper: build(mapper, x))


def test_samples_that_agree_run_once_and_an_empty_batch_works():
    runs = []
    with split_by_value():
        vmap(lambda x: runs.append(None) or bent(x))(torch.rand(5, 2))
        assert len(runs) == 1 and vmap(torch.sin)(torch.ones(0, 2)).shape == (0, 2)


def test_the_same_randomness_holds_across_parts():
    with split_by_value():
        noise = vmap(lambda n: torch.rand(3) * (1 if n else -1), randomness="same")(COUNTS)
    assert len(noise.abs().unique(dim=0)) == 1


def test_a_random_branch_keeps_its_odds():
    flip = vmap(lambda x: x * (1 if torch.rand(()) < 0.2 else 0), randomness="different")
    with split_by_value():
        assert 0.15 < torch.cat([flip(torch.ones(2)) for _ in range(300)]).mean() < 0.25


def test_writes_to_arguments():
    x = COUNTS.float()
    with split_by_value():
        vmap(lambda n: n.add_(10 if n else 20))(x)
        assert x.tolist() == [12, 20, 12, 11, 12, 20]
        with pytest.raises(RuntimeError, match="writes to an argument before"):
            vmap(lambda n: n if n.sub_(20) else -n)(x)


@pytest.mark.parametrize(
    ("function", "out_dims", "message"),
    [
        (lambda n: torch.ones(n) * n, 0, r"different shapes: \[2\] and \[0\]"),
        (lambda n: (n, n) if n else n, 0, "different structures"),
        (lambda n: torch.ones(()) * n.item(), None, "out_dims is None"),
    ],
)
def test_results_that_cannot_be_joined(function, out_dims, message):
    with split_by_value(), pytest.raises(RuntimeError, match=message):
        vmap(function, out_dims=out_dims)(COUNTS)
