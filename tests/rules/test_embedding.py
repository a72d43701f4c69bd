"""Embeddings and bags: each sample sees its own table and gets its own gradient."""

import pytest
import torch
import torch.nn.functional as F
from against_loop import assert_like_loop, assert_rejected, assert_same_with, loop, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import grad, vmap

import batchrules

IDS = torch.tensor([[0, 0, 0, 1], [1, 2, 2, 3], [3, 1, 3, 0]])


def table_gradient(lookup, **options):
    return grad(lambda table, ids: lookup(ids, table, **options).sin().sum())


@pytest.mark.parametrize("lookup", [F.embedding, F.embedding_bag])
@pytest.mark.parametrize("bad", [4, -1])
def test_bad_index_does_not_read_the_next_table(lookup, bad):
    assert_rejected(lookup, torch.tensor([[[0]], [[bad]], [[0]]]), randn(3, 4, 2))


def test_bad_index_in_the_backward_operator_is_skipped():
    def backward(cotangent, ids):
        return torch.ops.aten.embedding_dense_backward(cotangent, ids, 2, -1, False)

    for path in (batchrules.strict, batchrules.portable):
        with path():
            got = vmap(backward)(torch.ones(3, 1, 1), torch.tensor([[2], [1], [-1]]))
        assert got.flatten(1).tolist() == [[0, 0], [0, 1], [0, 0]]


def test_falling_offsets_are_refused():
    bags = vmap(F.embedding_bag, (0, None, 0))
    with pytest.raises(RuntimeError, match="offsets must"):
        bags(IDS, randn(4, 2), torch.tensor([[0, 1, 2], [0, 9, 2], [0, 1, 2]]))


def test_no_stacked_table_gets_a_gradient_in_its_padding_row():
    lookup = vmap(lambda ids, table: F.embedding(ids, table, padding_idx=1))
    counts = grad(lambda tables: lookup(IDS, tables).sum())(randn(3, 4, 1))
    assert counts.squeeze(2).tolist() == [[3, 0, 0, 0], [0, 0, 2, 1], [1, 0, 0, 2]]


@pytest.mark.parametrize("stacked", [False, True], ids=["shared", "stacked"])
def test_frequencies_are_counted_within_each_sample(stacked):
    tables = randn(3, 4, 1) if stacked else randn(4, 1)
    lookup = vmap(
        lambda ids, table: F.embedding(ids, table, scale_grad_by_freq=True),
        (0, 0 if stacked else None),
    )
    got = grad(lambda tables: lookup(IDS, tables).sum())(tables).squeeze(-1)
    used = F.one_hot(IDS).amax(1).double()
    torch.testing.assert_close(got, used if stacked else used.sum(0))


def test_bag_gradient_is_divided_by_each_index_s_frequency():
    def total(table, ids):
        return F.embedding_bag(ids[None], table, mode="sum", scale_grad_by_freq=True).sum()

    got = vmap(grad(total), (None, 0))(randn(4, 1), IDS)
    torch.testing.assert_close(got.squeeze(2), F.one_hot(IDS).amax(1).double())


@pytest.mark.parametrize("lookup", [F.embedding, F.embedding_bag])
def test_sparse_table_gets_a_dense_gradient(lookup):
    table, ids = randn(4, 2), IDS[:, None]
    got = vmap(table_gradient(lookup, sparse=True), (None, 0))(table, ids)
    torch.testing.assert_close(got, loop(table_gradient(lookup), (None, 0))(table, ids))


@pytest.mark.parametrize("lookup", [F.embedding, F.embedding_bag])
@pytest.mark.parametrize("layout", ["shared", "stacked", "batch last"])
def test_max_norm_shortens_the_rows_that_are_read(lookup, layout):
    dim = {"shared": None, "stacked": 0, "batch last": 2}[layout]
    start = randn(5, 2) if dim is None else randn(3, 5, 2).movedim(0, dim).contiguous()

    def run(mapper):
        table = start.clone()
        return mapper(table_gradient(lookup, max_norm=0.5), (dim, 0))(table, IDS[:, None]), table

    assert_same_with(run)


def test_max_norm_leaves_the_table_alone_in_an_empty_batch():
    table = torch.ones(2, 2)
    vmap(lambda ids: F.embedding(ids, table, max_norm=0.5))(IDS[:0])
    assert torch.equal(table, torch.ones(2, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_indices_after_the_last_offset_stay_in_their_sample(mode, dtype):
    def bags(ids, offsets, table):
        return F.embedding_bag(ids, table, offsets, mode=mode, include_last_offset=True)

    offsets = torch.tensor([[0, 1, 2], [0, 2, 4], [0, 1, 3]])
    assert_like_loop(bags, IDS, offsets, randn(4, 2, dtype=dtype), in_dims=(0, 0, None))


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    batch=st.integers(1, 3),
    rows=st.sampled_from([1, 7, 9001]),  # the last is written in several blocks
    width=st.sampled_from([1, 5, 33]),
    count=st.integers(1, 20),
    lookup=st.sampled_from([F.embedding, F.embedding_bag]),
)
def test_tables_of_any_size(batch, rows, width, count, lookup):
    ids = torch.randint(rows, (batch, 2, count))
    ids[0, 0, 0] = rows - 1
    assert_like_loop(
        table_gradient(lookup, padding_idx=0), randn(rows, width), ids, in_dims=(None, 0)
    )
