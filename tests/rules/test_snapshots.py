"""The operators that the portable path runs, which is the path of CUDA tensors.

A snapshot lists each operator that moves data, in a forward and a backward pass under
vmap(vjp), with the number of elements of each result. A star marks a result at least as large as
the batched input. EXPECTTEST_ACCEPT=1 records a change.
"""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.func import vjp, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import batchrules

aten = torch.ops.aten
BATCH = 3
FREE = {aten._unsafe_view, aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided}
IMAGE, TOKENS, HEADS = (2, 4, 10, 10), (2, 25, 8), (2, 2, 10, 5)
STATE, LSTM = [torch.zeros(1, 16, 4)] * 2, ((16, 2, 4), (16, 4), (16, 4))

# name -> (function, shape of the per-sample input, shapes of the shared parameters)
CALLS = {
    "relu": (F.relu, TOKENS),
    "gelu": (F.gelu, TOKENS),
    "silu": (F.silu, TOKENS),
    "mish": (F.mish, TOKENS),
    "softmax": (lambda x: x.softmax(-1), TOKENS),
    "log_softmax": (lambda x: x.log_softmax(-1), TOKENS),
    "prelu": (F.prelu, IMAGE, (4,)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (8,), w, b), TOKENS, (8,), (8,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (8,), w), TOKENS, (8,)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGE, (4,), (4,)),
    "instance_norm": (lambda x, w, b: F.instance_norm(x, None, None, w, b), IMAGE, (4,), (4,)),
    "linear": (F.linear, TOKENS, (8, 8), (8,)),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, padding=1), IMAGE, (4, 4, 3, 3), (4,)),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), HEADS),
    "lstm": (lambda x, *w: aten.lstm(x, STATE, w, False, 1, 0.0, True, False, True)[0], *LSTM),
    "embedding": (lambda x, w: F.embedding(torch.arange(50) % 10, w) * x, (50, 8), (10, 8)),
    "cross_entropy": (lambda x: F.cross_entropy(x, torch.arange(50) % 8), (50, 8)),
}


class Trace(TorchDispatchMode):
    def __init__(self, full_size):
        super().__init__()
        self.full_size, self.lines = full_size, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func.overloadpacket not in FREE:
            counts = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            star = "*" if max(counts, default=0) >= self.full_size else " "
            name = func.name().removeprefix("aten::")
            self.lines.append(" ".join([star, name, *map(str, counts)]))
        return result


def trace(name, switch=batchrules.portable):
    function, *shapes = CALLS[name]
    x, *parameters = (torch.ones(shape) for shape in shapes)
    cotangents = torch.stack([function(x, *parameters)] * BATCH)
    inputs = torch.stack([x] * BATCH)
    with switch(), Trace(inputs.numel()) as mode:
        vmap(lambda x, v: vjp(function, x, *parameters)[1](v))(inputs, cotangents)
    return "\n".join(mode.lines)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", [name for name in CALLS if name != "lstm"])
def test_no_more_full_size_operators_than_pytorch(name):
    ours, theirs = trace(name), trace(name, batchrules.disabled)
    assert 0 < ours.count("*") <= max(theirs.count("*"), 1), f"{ours}\n\nPyTorch:\n{theirs}"


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_recurrence_runs_fewer_operators_than_pytorch():
    """It does once for the whole sequence what PyTorch does at each step, so size says nothing."""
    assert trace("lstm").count("\n") < trace("lstm", batchrules.disabled).count("\n")


def test_relu():
    assert_expected_inline(
        trace("relu"),
        """\
* relu 1200
* threshold_backward 1200""",
    )


def test_gelu():
    assert_expected_inline(
        trace("gelu"),
        """\
* gelu 1200
* gelu_backward 1200""",
    )


def test_silu():
    assert_expected_inline(
        trace("silu"),
        """\
* silu 1200
* silu_backward 1200""",
    )


def test_softmax():
    assert_expected_inline(
        trace("softmax"),
        """\
* _softmax 1200
* _softmax_backward_data 1200""",
    )


def test_prelu():
    assert_expected_inline(
        trace("prelu"),
        """\
* _prelu_kernel 2400
* _prelu_kernel_backward 2400 2400
  sum.dim_IntList 12""",
    )


def test_layer_norm():
    assert_expected_inline(
        trace("layer_norm"),
        """\
* native_layer_norm 1200 150 150
* sub.Tensor 1200
* mul.Tensor 1200
* mul.Tensor 1200
  sum.dim_IntList 24
  sum.dim_IntList 24
* native_layer_norm_backward 1200""",
    )


def test_rms_norm():
    assert_expected_inline(
        trace("rms_norm"),
        """\
* _fused_rms_norm 1200 150
* mul.Tensor 1200
* mul.Tensor 1200
* mul.Tensor 1200
  mean.dim 150
* addcmul 1200
* mul.Tensor 1200
* mul.Tensor 1200
  sum.dim_IntList 24""",
    )


def test_group_norm():
    assert_expected_inline(
        trace("group_norm"),
        """\
* native_group_norm 2400 12 12
* sub.Tensor 2400
  zeros_like 12
* native_group_norm_backward 2400 24 24
  sum.dim_IntList 12
  sum.dim_IntList 12""",
    )


def test_batch_norm():
    assert_expected_inline(
        trace("batch_norm"),
        """\
* native_batch_norm 2400 12 12
* native_batch_norm_backward 2400 12 12""",
    )


def test_instance_norm():
    assert_expected_inline(
        trace("instance_norm"),
        """\
* native_batch_norm 2400 24 24
* native_batch_norm_backward 2400 24 24
  sum.dim_IntList 12
  sum.dim_IntList 12""",
    )


def test_linear():
    assert_expected_inline(
        trace("linear"),
        """\
* addmm 1200
* mm 1200
  bmm 192
  sum.dim_IntList 24""",
    )


def test_convolution():
    assert_expected_inline(
        trace("convolution"),
        """\
* convolution 2400
* convolution_backward 2400
* constant_pad_nd 3456
  bmm 432
  sum.dim_IntList 12""",
    )


def test_attention():
    assert_expected_inline(
        trace("attention"),
        """\
* _scaled_dot_product_flash_attention_for_cpu 600 120
  clone 120
* _scaled_dot_product_flash_attention_for_cpu_backward 600 600 600
* add.Tensor 600
* add.Tensor 600""",
    )


def test_lstm():
    assert_expected_inline(
        trace("lstm"),
        """\
* clone 384
* mm 1536
* addmm 768
* sigmoid 768
  tanh 192
  mul.Tensor 192
  addcmul 192
  tanh 192
  mul.Tensor 192
* addmm 768
* sigmoid 768
  tanh 192
  mul.Tensor 192
  addcmul 192
  tanh 192
  mul.Tensor 192
* stack 1536
* stack 384
* copy_ 384
* stack 384
* stack 384
* stack 384
  stack 192
  stack 192
  zeros 64
* tanh 384
* sigmoid_backward 384
* cat 384
* sigmoid_backward 384
* tanh_backward 384
* sigmoid_backward 384
* cat 1536
* tanh_backward 384
  addcmul 192
* cat 768
* mul.Tensor 768
  mul.Tensor 192
  addmm 192
  addcmul 192
* cat 768
* mul.Tensor 768
  mul.Tensor 192
* stack 1536
* mm 384
  bmm 192
  bmm 192""",
    )


def test_embedding():
    assert_expected_inline(
        trace("embedding"),
        """\
  arange 50
  remainder.Scalar 50
  embedding 400
* mul.Tensor 1200
* mul.Tensor 1200
* mul.Tensor 1200
  ge.Scalar 50
  lt.Scalar 50
  logical_and 50
  arange.start_step 3
  add.Tensor 150
  where.ScalarOther 150
  zeros 248
  scatter_add_ 248""",
    )


def test_cross_entropy():
    assert_expected_inline(
        trace("cross_entropy"),
        """\
  arange 50
  remainder.Scalar 50
* _log_softmax 1200
  clone 150
  nll_loss_forward 150 1
  ne.Scalar 150
  _to_copy 150
  sum.dim_IntList 3
  sum.dim_IntList 3
  div.Tensor 3
  div.Tensor 3
  clone 150
  clone 150
* nll_loss_backward 1200
* _log_softmax_backward_data 1200""",
    )
