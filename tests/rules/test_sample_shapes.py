"""The batch dimension never passes for one of a sample's own."""

import pytest
import torch
import torch.nn.functional as F
from against_loop import assert_like_loop, assert_rejected, assert_same_with, randn
from torch.func import grad, vmap

ORDERS = torch.tensor([[2, 0, 1], [0, -1, 1], [1, 2, 0]])


@pytest.mark.parametrize(
    "function",
    [
        torch.triu,
        torch.tril,
        lambda x: torch.constant_pad_nd(x, [0, 0, 1, -1]),
        lambda x: x.index_select(0, torch.zeros(1, 2, dtype=torch.long)),
        lambda x: x.slice_scatter(x, 0, 1),
        lambda x: x[:1].clone().copy_(x[None, :1]),
    ],
)
def test_vector_is_not_a_matrix(function):
    assert_rejected(function, randn(3, 3))


def test_rolling_a_scalar_does_not_move_it_to_another_sample():
    assert vmap(lambda x: x.roll(1))(torch.arange(3)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "place",
    [lambda i: (slice(None), i), lambda i: (i, slice(None), i), lambda i: (..., i[:, None], i)],
    ids=["after a slice", "around a slice", "broadcast"],
)
@pytest.mark.parametrize("index_dim", [0, None])
def test_assignment_puts_values_where_indexing_reads_them(place, index_dim):
    def assign(x, i, source):
        x = x.clone()
        x[place(i)] = source[place(i)].flip(0)
        return x

    args = randn(3, 3, 3, 3), ORDERS if index_dim == 0 else ORDERS[0], randn(3, 3, 3, 3)
    assert_like_loop(assign, *args, in_dims=(0, index_dim, 0))


def test_assignment_through_each_sample_s_own_mask():
    def rectify(x):
        y = x.clone()
        y[x < 0] = 0.5
        return y.sin().sum()

    assert_like_loop(grad(rectify), randn(3, 2, 4))


def test_shared_mask_beside_a_batched_index():
    diagonal = torch.eye(3, dtype=torch.bool)
    assert_like_loop(lambda x, i: x[diagonal, :, i], randn(3, 3, 3, 2, 3), ORDERS)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("in_dims", [(0, 1), (2, 0)], ids=str)
def test_grid_sample_with_the_batch_in_different_places(rank, in_dims):
    x = randn(3, 2, 1, *[4] * rank).movedim(0, in_dims[0])
    grid = randn(3, 2, *[2] * rank, rank).movedim(0, in_dims[1])

    def loss(x, grid):
        return F.grid_sample(x, grid, align_corners=False).sin().sum()

    assert_like_loop(grad(loss, (0, 1)), x, grid, in_dims=in_dims)
    assert_like_loop(grad(loss, 1), x, grid, in_dims=in_dims)


@pytest.mark.parametrize(
    "place",
    [
        lambda i, j: (i, slice(None), j),
        lambda i, j: (slice(None), i, None, j),
        lambda i, j: (slice(None), j, slice(None), i),
        lambda i, j: (i, j, slice(None), j),
        lambda i, j: (i, ..., torch.tensor([True, False, True]), i),
    ],
)
def test_index_without_dimensions_selects_as_an_integer_does(place):
    def read_and_assign(x, i, j):
        y = x.clone()
        y[place(i, j)] = x[place(i, j)].cumsum(0)
        return x[place(i, j)], y

    args = randn(3, 3, 3, 3, 3), ORDERS[0], ORDERS[[0, 2, 0]]
    assert_like_loop(read_and_assign, *args)
    assert_like_loop(lambda i, j: args[0][0][place(i, j)], *args[1:])
    assert_same_with(
        lambda m: grad(lambda x: m(read_and_assign)(x, *args[1:])[1].sin().sum())(args[0])
    )


@pytest.mark.parametrize("reshape", ["squeeze_", "t_"])
@pytest.mark.parametrize("size", [1, 3])
def test_reshaping_a_sample_in_place_leaves_the_batch_as_it_is(reshape, size):
    batch = randn(size, 1, 4)
    assert_like_loop(lambda x: getattr(x, reshape)(), batch)
    assert batch.shape == (size, 1, 4)


def test_resized_samples_keep_their_own_elements():
    got = vmap(lambda x: x.resize_(2))(torch.arange(6).view(2, 3))
    assert got.tolist() == [[0, 1], [3, 4]]


def test_as_strided_cannot_reach_interleaved_samples():
    batch = torch.arange(8).view(4, 2)
    assert vmap(lambda x: x.as_strided([2], [4]), 1)(batch).tolist() == [[0, 4], [1, 5]]
    with pytest.raises(RuntimeError, match="outside the sample"):
        vmap(lambda x: x.as_strided([2], [1]), 1)(batch)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.index_select(1, i),
        lambda x, i: F.grid_sample(x, i.double().expand(2, 2, 2, 3)[..., :2], align_corners=False),
    ],
    ids=["index_select", "grid_sample"],
)
@pytest.mark.parametrize("in_dims", [(None, 0), (0, None)], ids=str)
def test_result_can_be_viewed(function, in_dims):
    pairs = zip((randn(3, 2, 3, 4, 4), ORDERS.abs()), in_dims, strict=True)
    args = [arg[0] if dim is None else arg for arg, dim in pairs]
    assert_like_loop(lambda x, i: function(x, i).view(-1), *args, in_dims=in_dims)


def test_linear_adds_a_bias_of_another_dtype_to_a_strided_input():
    def layer(x, weight, bias):
        return F.linear(x.transpose(0, 1), weight, bias)

    x, weight = randn(3, 2, 4, 5, dtype=torch.float32), randn(3, 2, 5, dtype=torch.float32)
    assert_like_loop(layer, x, weight, randn(3, 2))
    assert_rejected(layer, x, weight, randn(3, 2, dtype=torch.complex64))


def test_distances_between_many_points_under_nested_vmap():
    a, b = randn(3, 3, 30, 2), randn(3, 30, 2)
    assert_same_with(lambda m: m(m(torch.cdist, (0, None)))(a, b))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_rescaled_slices_can_be_viewed(dim):
    scales, zeros = torch.full((3,), 0.1), torch.zeros(3, dtype=torch.int32)

    def rescale(x):
        rounded = torch.fake_quantize_per_channel_affine(x, scales, zeros, dim, -8, 7)
        return x.renorm(2, dim, 0.5).view(-1), rounded.view(-1)

    assert_like_loop(rescale, randn(2, 3, 3, 3, dtype=torch.float32))


@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 4, 0), (0, 4, 3)], ids=str)
def test_group_norm_of_a_sample_without_elements(shape):
    def norm(x):
        return torch.group_norm(x, 2)

    x = randn(3, *shape)
    try:
        norm(x[0])
    except RuntimeError:  # which sizes may be 0 depends on the release
        assert_rejected(norm, x)
    else:
        assert_like_loop(norm, x)


@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        torch.clone,
        torch.ones_like,
        torch.Tensor.float,
        F.hardswish,
        F.glu,
        lambda x: x[torch.tensor([1, 0])],
        lambda x: x.sort()[0],
        lambda x: x * x,
        lambda x: x.flip(0),
        lambda x: x.masked_fill(x > 0, 0),
        lambda x: x.mT.sin().mT,
        lambda x: F.local_response_norm(x[None, None], 1),
    ],
)
def test_result_can_be_viewed_with_the_batch_in_the_middle(function):
    def flat(x):
        return function(x).view(-1)

    x = randn(2, 4, 3, 2, 6)
    assert_like_loop(flat, x[:, 0], in_dims=2)
    assert_like_loop(grad(lambda x: flat(x * 2).sin().sum() + x.sum()), x[:, 0], in_dims=1)
    assert_same_with(lambda m: m(m(flat, 2), 1)(x))


@pytest.mark.parametrize("flipped", [[], [1], [0, 1, 2]], ids=str)
def test_encoder_in_eval_mode_with_padding_for_each_sample(flipped):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2).double().eval()
    x, padding = randn(3, 1, 4, 4), torch.arange(4) >= torch.tensor([1, 2, 3]).view(3, 1, 1)
    padding[flipped] = padding[flipped].flip(-1)

    def encode(x, padding):
        return encoder(x, src_key_padding_mask=padding)

    assert_like_loop(encode, x, padding)
    assert_like_loop(grad(lambda *args: encode(*args).sin().sum()), x, padding)
    assert_like_loop(encode, x, padding[0], in_dims=(0, None))
    with torch.no_grad():  # now a sample that is padded on the right becomes a nested tensor
        if len(flipped) == 3:
            assert_like_loop(encode, x, padding)
        else:
            with pytest.raises(RuntimeError, match="enable_nested_tensor=False"):
                vmap(encode)(x, padding)
