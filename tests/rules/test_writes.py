"""In-place operators write all samples or none."""

import pytest
import torch
from against_loop import assert_like_loop, assert_rejected, randn
from torch.func import jacfwd, vmap


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: x.index_put_((i,), x.new_ones(())),
        lambda x, i: x.scatter_add_(0, i, x.new_ones(1)),
        lambda x, i: x.scatter_reduce_(0, i, x.new_ones(1), "amax"),
    ],
    ids=["index_put_", "scatter_add_", "scatter_reduce_"],
)
def test_bad_index_in_the_last_sample_leaves_the_first_unwritten(write):
    batch = torch.zeros(2, 3)
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        vmap(write)(batch, torch.tensor([[0], [3]]))
    assert not batch.any()


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.div_(x[0]),
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: x.add_(x.T),
        lambda x: x.index_add_(0, torch.tensor([1, 2]), x[:2]),
        lambda x: x.index_put_((torch.tensor([1, 2]),), x[:2]),
        lambda x: x.scatter_(0, torch.tensor([[1], [2]]), x[:2]),
    ],
    ids=["row", "shifted", "transposed", "index_add_", "index_put_", "scatter_"],
)
def test_argument_that_overlaps_its_destination_is_rejected(write):
    assert_rejected(write, randn(2, 3, 3))


@pytest.mark.parametrize(
    "write",
    [lambda x: x.mul_(x), lambda x: x[0].add_(x[1]), lambda x: x.fill_(x[1, 1])],
    ids=["itself", "another row", "fill_"],
)
def test_argument_may_share_memory_where_the_loop_allows_it(write):
    assert_like_loop(lambda x: write(x.clone()), randn(2, 3, 3))


def test_jacobian_of_assigning_one_value_to_a_slice():
    def assign(value):
        x = torch.zeros(3, dtype=value.dtype)
        x[1:] = value
        return x

    assert jacfwd(assign)(randn()).tolist() == [0, 1, 1]
