"""The fused CPU kernels against the loop, over shapes and strides. `make asan` runs this file."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from batchrules._loader import library
from batchrules.opinfo._case import DTYPES, LAYOUTS, POSITIONS, Case
from batchrules.opinfo._checks import CHECKS
from batchrules.opinfo._execute import Skip
from batchrules.opinfo._run import quietly
from batchrules.opinfo._subject import Subject
from batchrules.opinfo.samples import Index, Pos, S, T, recurrent
from batchrules.opinfo.samples.convolution import Conv

aten = torch.ops.aten
EXAMPLES = int(os.environ.get("BATCHRULES_TEST_EXAMPLES", "120"))
EPS = 1e-2
MAX_ELEMENTS = 40_000  # of one sample: enough for both threads to get work

# Around the widths of vectors, and of unrolled loops and tiles.
EDGES = [edge + step for edge in (4, 8, 16, 32, 48, 64, 96, 128, 256) for step in (-1, 0, 1)]


def sizes(limit=300):
    edges = [edge for edge in EDGES if edge <= limit] or [limit]
    return st.one_of(st.sampled_from(edges), st.integers(1, min(3, limit)), st.integers(1, limit))


@st.composite
def shapes(draw, rank, elements=MAX_ELEMENTS):
    """Any dim may be the long one."""
    shape = []
    for _ in range(rank):
        shape.append(draw(sizes(min(300, elements))))
        elements //= shape[-1]
    return draw(st.permutations(shape))


def W(*shape):
    return T(*shape).param()


def maybe(spec):
    return st.sampled_from([spec, spec, None])


@st.composite
def layer_norm(draw):
    shape = draw(shapes(draw(st.integers(1, 3))))
    last = shape[-draw(st.integers(1, len(shape))) :]
    return F.layer_norm, S(T(*shape), last, draw(maybe(W(*last))), draw(maybe(W(*last))), EPS)


@st.composite
def rms_norm(draw):
    shape = draw(shapes(draw(st.integers(1, 3))))
    return F.rms_norm, S(T(*shape), shape[-1:], draw(maybe(W(shape[-1]))), EPS)


@st.composite
def group_norm(draw):
    rows, groups = draw(st.integers(1, 3)), draw(st.integers(1, 5))
    width, *space = draw(shapes(draw(st.integers(1, 3)), MAX_ELEMENTS // (rows * groups)))
    affine = maybe(W(groups * width))
    x = T(rows, groups * width, *space)
    return torch.group_norm, S(x, groups, draw(affine), draw(affine), EPS)


@st.composite
def channel_norm(draw, function, min_rank):
    shape = draw(shapes(draw(st.integers(min_rank, 4)), MAX_ELEMENTS // 2))
    shape[-1 if len(shape) > 2 else 0] += 1  # a variance needs two values
    channels, training = shape[1], draw(st.booleans())
    tracked = not training or draw(st.booleans())
    stats = (W(channels), Pos(channels).param()) if tracked else (None, None)
    affine = maybe(W(channels))
    return function, S(T(*shape), *stats, draw(affine), draw(affine), training, 0.1, EPS)


@st.composite
def prelu(draw):
    shape = draw(shapes(draw(st.integers(2, 4))))
    return F.prelu, S(T(*shape), W(draw(st.sampled_from([shape[1], shape[1], 1]))))


@st.composite
def activation(draw):
    return draw(st.sampled_from([F.silu, F.mish])), S(T(*draw(shapes(2))))


@st.composite
def linear(draw):
    rows, features, outputs = draw(shapes(3, 1_000_000))
    x = T(*draw(st.sampled_from([(), (rows,), (rows,), (2, rows)])), features)
    return F.linear, S(x, W(outputs, features), draw(maybe(W(outputs))))


@st.composite
def convolution(draw, on_planes=False):
    """Few channels and long lines are what the kernels on planes take."""
    rank = draw(st.sampled_from([2, 1, 2, 3]))
    stride, dilation = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2]))
    kernel = [draw(st.sampled_from([3, 1, 2, 5][: 5 - rank])) for _ in range(rank)]
    groups, transposed = draw(st.sampled_from([1, 1, 2, 3, 17])), draw(st.integers(0, 3)) == 3
    channels = st.sampled_from([1, 1, 2]) if groups == 17 else sizes(70 // groups)
    inputs, outputs = draw(channels), draw(channels)
    extras = draw(shapes(rank, 200))
    if on_planes:
        inputs, outputs = draw(st.permutations([draw(st.integers(1, 4)), min(outputs, 13)]))
        extras = [draw(st.integers(1, 16 // rank)) for _ in range(rank - 1)] + [draw(sizes(130))]
    padding = draw(st.integers(0, dilation * (min(kernel) - 1) // 2 + (not transposed)))
    space = [
        extra + max(0, dilation * (size - 1) - 2 * padding) for extra, size in zip(extras, kernel)
    ]
    weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    layer = Conv(
        (draw(st.integers(1, 2)), groups * inputs, *space),
        (*weight, *kernel),
        bias=draw(st.booleans()),
        stride=stride,
        padding=padding,
        dilation=dilation,
        transposed=transposed,
        output_padding=draw(st.integers(0, stride - 1)) if transposed else 0,
        groups=groups,
    )
    return aten.convolution, layer.forward()


@st.composite
def pointwise_convolution(draw):
    inputs, outputs = draw(sizes(70)), draw(sizes(70))
    space, transposed = draw(shapes(2, 300)), draw(st.booleans())
    weight = (inputs, outputs) if transposed else (outputs, inputs)
    x = (draw(st.integers(1, 2)), inputs, *space)
    layer = Conv(x, (*weight, 1, 1), bias=draw(st.booleans()), transposed=transposed)
    return aten.convolution, layer.forward()


@st.composite
def attention(draw):
    rows, heads = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    queries, keys, features = draw(shapes(3, 100_000))
    q, kv = T(rows, heads, queries, features), T(rows, heads, keys, features)
    mask = draw(st.sampled_from([None, T(queries, keys).no_grad()]))
    causal = mask is None and draw(st.booleans())
    return F.scaled_dot_product_attention, S(q, kv, kv, mask, is_causal=causal)


@st.composite
def embedding(draw):
    rows, features, count = draw(shapes(3, 1_000_000))
    options = {"padding_idx": draw(maybe(rows - 1)), "scale_grad_by_freq": draw(st.booleans())}
    sample = S(Index(rows, count), T(rows, features), **options)
    # That is PyTorch's own backward kernel, which sums all samples in the low precision.
    low = ["bfloat16", "float16", "mixed"]
    return F.embedding, sample.unless(check="backward(vmap)", dtype=low)


@st.composite
def recurrent_layer(draw):
    kind = draw(st.sampled_from(["lstm", "gru", "rnn_tanh"]))
    steps, rows = draw(st.integers(1, 5)), draw(st.integers(1, 3))
    sample = recurrent.layer(
        kind,
        sizes=(steps, rows, draw(sizes(70)), draw(sizes(70))),
        layers=draw(st.integers(1, 2)),
        directions=draw(st.integers(1, 2)),
        bias=draw(st.booleans()),
        batch_first=draw(st.booleans()),
    )
    return getattr(aten, kind).input, sample


CALLS = {
    "layer_norm": layer_norm(),
    "rms_norm": rms_norm(),
    "group_norm": group_norm(),
    "batch_norm": channel_norm(F.batch_norm, 2),
    "instance_norm": channel_norm(F.instance_norm, 3),
    "prelu": prelu(),
    "activation": activation(),
    "linear": linear(),
    "convolution": convolution(),
    "convolution_on_planes": convolution(on_planes=True),
    "pointwise_convolution": pointwise_convolution(),
    "attention": attention(),
    "embedding": embedding(),
    "recurrent": recurrent_layer(),
}


@st.composite
def cases(draw, subject):
    def subsets(tensors):
        return st.one_of(st.just(set(tensors)), st.sets(st.sampled_from(tensors), min_size=1))

    check = draw(st.sampled_from(["vmap(vjp)"] * 4 + ["vmap", "backward(vmap)", "vmap(backward)"]))
    # The input alone is what per-sample gradients batch.
    batched = draw(st.one_of(st.just({0}), subsets(range(len(subject.specs)))))
    return Case(
        check,
        batched=(() if check == "vmap(backward)" else tuple(sorted({*batched, *subject.mutated})),),
        sizes=(draw(st.sampled_from([3, 1, 2, 5])),),
        position=draw(st.sampled_from(("first",) * 3 + POSITIONS)),
        layout=draw(st.sampled_from(("contiguous", "channels_last", *LAYOUTS))),
        dtype=draw(st.sampled_from(("float32",) * 6 + DTYPES)),
        wrt=tuple(sorted(draw(subsets(subject.differentiable)))),
    )


@pytest.fixture(autouse=True)
def two_threads(set_threads):
    set_threads(2)


@pytest.mark.parametrize("kernel", CALLS)
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    phases=[Phase.generate],  # shrinking takes minutes
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_agrees_with_the_loop(kernel, data):
    function, sample = data.draw(CALLS[kernel])
    with quietly():
        subject = Subject(function, sample)
    assert subject.error is None
    case = data.draw(cases(subject))
    assume(not any(map(case.within, sample.exclusions)))
    try:
        with quietly():
            CHECKS[case.check].run(subject, case)
    except Skip:
        assert case.dtype not in ("float32", "float64")


@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_narrower_vectors(capability):
    """The instruction set is chosen once in a process, so each needs its own."""
    order = ["baseline", "avx2", "avx512"]
    if order.index(library.vector_path()) <= (capability == "avx2"):
        pytest.skip(f"this process already runs {library.vector_path()} code")
    environment = os.environ | {
        "ATEN_CPU_CAPABILITY": capability,
        "BATCHRULES_TEST_EXAMPLES": str(max(1, EXAMPLES // 4)),
    }
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_agrees_with_the_loop"]
    command.append(os.path.join(os.path.dirname(__file__), "test_products.py"))
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
