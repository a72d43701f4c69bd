"""Compares vmap, with the fallback off, against a Python loop."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import batchrules


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def _entry(tree, dim, i):
    return tree if dim is None else tree_map(lambda tensor: tensor.select(dim, i), tree)


def loop(function, in_dims=0):
    def run(*args):
        dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args)
        pairs = list(zip(args, dims, strict=True))
        size = next(tree_leaves(arg)[0].shape[dim] for arg, dim in pairs if dim is not None)
        with batchrules.disabled():
            results = [function(*(_entry(arg, dim, i) for arg, dim in pairs)) for i in range(size)]
        return tree_map(lambda *column: torch.stack(column), *results)

    return run


def assert_same_with(build):
    """`build(mapper)` gives one result, whether the mapper is vmap or the loop."""
    with batchrules.strict():
        got = build(torch.vmap)
    torch.testing.assert_close(got, build(loop), equal_nan=True)


def assert_like_loop(function, *args, in_dims=0):
    assert_same_with(lambda mapper: mapper(function, in_dims)(*args))


def assert_rejected(function, *args, in_dims=0):
    """vmap raises an exception of the loop's type."""
    with pytest.raises((RuntimeError, IndexError, ValueError)) as in_loop:
        loop(function, in_dims)(*args)
    with pytest.raises(in_loop.type):
        torch.vmap(function, in_dims)(*args)
