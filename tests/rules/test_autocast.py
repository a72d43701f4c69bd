"""Under autocast, vmap picks the dtypes that a loop picks."""

import pytest
import torch
from against_loop import loop
from common_layers import LAYERS, build, gradient
from torch.utils._pytree import tree_leaves

import batchrules

SIZE = 3
# What the loop raises if oneDNN has no bfloat16 LSTM for this processor.
NO_LSTM = "primitive descriptor for the LSTM"


def autocast(function):
    return torch.autocast("cpu", dtype=torch.bfloat16)(function)


def assert_close_in_bfloat16(got, expected, exact):
    """As near to the float32 result as the loop is, give or take a few roundings."""
    for ours, theirs, truth in zip(*map(tree_leaves, (got, expected, exact)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        allowed = 4 * (theirs - truth).abs().max() + 2**-6 * truth.abs().max().clamp(min=1)
        assert (ours - truth).abs().max() <= allowed


@pytest.mark.parametrize("entered", ["inside", "outside"])
@pytest.mark.parametrize("transform", [lambda f: f, gradient], ids=["forward", "gradient"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_per_sample(name, dtype, transform, entered):
    forward, parameters, inputs = build(name, SIZE)
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    wide = [x.float() if x.is_floating_point() else x for x in inputs]
    inside, outside = (autocast, lambda f: f) if entered == "inside" else (lambda f: f, autocast)

    def one(*inputs):
        return transform(inside(forward))(parameters, *inputs)

    try:
        expected = outside(loop(one))(*inputs)
    except RuntimeError as error:  # autocast does not cover this layer
        cause = NO_LSTM if NO_LSTM in str(error) else r"dtype|scalar type"
        with pytest.raises(RuntimeError, match=cause):
            outside(torch.vmap(one))(*inputs)
        return
    exact = loop(lambda *inputs: transform(forward)(parameters, *inputs))(*wide)
    with batchrules.strict():
        got = outside(torch.vmap(one))(*inputs)
    assert_close_in_bfloat16(got, expected, exact)


@pytest.mark.parametrize("name", [name for name in LAYERS if build(name, 0)[1]])
def test_ensemble(name):
    forward, parameters, inputs = build(name, SIZE)
    stacked = {
        k: torch.stack([v * (1 + i / 4) for i in range(SIZE)]) for k, v in parameters.items()
    }
    try:
        expected = loop(autocast(forward))(stacked, *inputs)
    except RuntimeError as error:
        if NO_LSTM not in str(error):
            raise
        with pytest.raises(RuntimeError, match=NO_LSTM):
            autocast(torch.vmap(forward))(stacked, *inputs)
        return
    with batchrules.strict():
        got = autocast(torch.vmap(forward))(stacked, *inputs)
    assert_close_in_bfloat16(got, expected, loop(forward)(stacked, *inputs))


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_inference_path_of_an_encoder_layer(norm_first):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=norm_first)
    x = torch.randn(SIZE, 2, 5, 4, generator=torch.manual_seed(0))
    got = autocast(torch.vmap(layer.eval()))(x)
    assert_close_in_bfloat16(got, loop(autocast(layer))(x), loop(layer)(x))


@pytest.mark.parametrize(
    "kind, options", [("LSTM", {}), ("LSTM", {"proj_size": 2}), ("GRU", {}), ("RNN", {})], ids=str
)
def test_packed_sequences(kind, options):
    torch.manual_seed(0)
    layer, x = getattr(torch.nn, kind)(2, 4, **options), torch.randn(SIZE, 3, 2, 2)

    def forward(x):
        output, state = layer(torch.nn.utils.rnn.pack_padded_sequence(x, [3, 1]))
        return output.data, state

    got = autocast(torch.vmap(forward))(x)
    assert_close_in_bfloat16(got, loop(autocast(forward))(x), loop(forward)(x))
