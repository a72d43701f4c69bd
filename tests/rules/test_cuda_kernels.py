"""What the rules hand to CUDA's kernels, without a GPU.

Shapes, strides and launches are checked on meta and fake CUDA tensors, at sizes that pass the
kernels' limits. Values are checked on the CPU, with stand-ins for the kernels that it lacks.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacrev, vjp, vmap

import batchrules
from batchrules._compat._torch import FakeTensorMode
from batchrules.opinfo import _catalog, _run
from batchrules.opinfo._compare import Mismatch
from batchrules.opinfo._cuda_demands import GRID, CudaDemands
from batchrules.opinfo.samples import _cuda_cells, cuda_attention

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")
has_cuda_wheel = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU wheel")
FREE = ("empty", "new_empty", "_unsafe_view", "detach", "device")


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, device="meta", dtype=dtype)


def launches(run):
    """The operators that are neither views nor allocations. Each must meet its kernel's demands."""
    with batchrules.strict(), CudaDemands() as demands:
        run()
    views = lambda name: getattr(getattr(aten, name), getattr(aten, name).overloads()[0]).is_view
    return [name for name in demands.operators if not name.startswith(FREE) and not views(name)]


def per_sample(layer, x):
    """Under a dispatch mode, the fused layers take their portable form."""
    weights = {name: p.detach() for name, p in layer.to(x.device).named_parameters()}

    def loss(weights, x):
        y = functional_call(layer, weights, x[None])
        return (y[0] if isinstance(y, tuple) else y).float().square().sum()

    return lambda: vmap(grad(loss, (0, 1)), (None, 0))(weights, x)


def pulled_back(function, *inputs):
    def one(*inputs):
        y, pull_back = vjp(function, *inputs)
        return y, *pull_back(y)

    return lambda: vmap(one)(*inputs)


def efficient(q, k, v, p=0.0):
    return aten._scaled_dot_product_efficient_attention(q, k, v, None, True, p)[0]


def self_attention(x):
    return efficient(x, x * 2, x * 3)


def fractional(x):
    samples = torch.full((1, x.size(1), 2), 0.3, device=x.device)
    return F.fractional_max_pool2d(x, 2, (2, 2), _random_samples=samples)


def experts(x, weight):
    ends = torch.arange(1, 65, device=x.device, dtype=torch.int32)
    return torch._grouped_mm(x, weight, ends)


BREACHES = {
    "fewer than 1024": lambda: torch._grouped_mm(*[meta(1024, 8, 8, dtype=torch.bfloat16)] * 2),
    "aligned rows in query": lambda: self_attention(meta(1, 1, 8, 8).mT),
    "a batch of at most": lambda: self_attention(meta(GRID + 1, 1, 8, 8)),
    "a weight of torch.float16": lambda: F.group_norm(meta(1, 4, 2).half(), 2, meta(4)),
    "fewer than 2\\^31": lambda: F.max_pool2d(meta(2**11, 1, 2**10, 2**10), 2),
}


@pytest.mark.parametrize("demand", BREACHES)
def test_a_breach_is_caught(demand):
    with pytest.raises(Mismatch, match=demand):
        launches(BREACHES[demand])


HUGE = (2**9, 1, 8, 2**10, 2**10)  # 2^32 elements in all
PAST_A_LIMIT = {
    "native_group_norm_backward": lambda: per_sample(nn.GroupNorm(32, 64), meta(2048, 64, 3)),
    "_scaled_dot_product_efficient_attention_backward": lambda: pulled_back(
        self_attention, meta(300, 300, 1, 8, 8)
    ),
    "fractional_max_pool2d_backward": lambda: pulled_back(fractional, meta(GRID + 1, 1, 1, 5, 5)),
    "_grouped_mm": lambda: pulled_back(
        experts, meta(16, 64, 8, dtype=torch.bfloat16), meta(16, 64, 8, 8, dtype=torch.bfloat16)
    ),
    "max_pool2d_with_indices_backward": lambda: pulled_back(nn.MaxPool2d(2), meta(*HUGE)),
    "max_unpool2d": lambda: (
        lambda: vmap(nn.MaxUnpool2d(2))(meta(*HUGE), meta(*HUGE, dtype=torch.long))
    ),
    "_upsample_nearest_exact2d_backward": lambda: pulled_back(
        nn.Upsample(scale_factor=4, mode="nearest-exact"), meta(2**6, *HUGE[1:])
    ),
    "reflection_pad1d_backward": lambda: (
        lambda: vmap(vjp(nn.ReflectionPad1d(1), meta(64, 3))[1])(meta(1024, 64, 5))
    ),
    "_adaptive_avg_pool2d_backward": lambda: pulled_back(nn.AdaptiveAvgPool2d(2), meta(*HUGE)),
    "convolution_backward": lambda: per_sample(
        nn.Conv2d(8, 8, 3, groups=8), meta(HUGE[0], *HUGE[2:])
    ),
}


@pytest.mark.parametrize("kernel", PAST_A_LIMIT)
def test_a_batch_past_a_limit_goes_in_a_few_pieces(kernel):
    assert 2 <= launches(PAST_A_LIMIT[kernel]()).count(kernel) <= 16


IN_PIECES = {
    "group norm": (
        lambda x, w: F.group_norm(x, 2048, w),
        (40, 1, 4096, 2),
        (40, 4096),
    ),
    "attention": (self_attention, (3, 30_000, 1, 2, 8)),
    "fractional pool": (fractional, (GRID + 2, 1, 1, 4, 4)),
    "experts": (experts, (17, 64, 8), (17, 64, 8, 8)),
}


@pytest.mark.parametrize("name", IN_PIECES)
def test_pieces_join_to_what_smaller_batches_give(name):
    function, *shapes = IN_PIECES[name]
    inputs = [torch.randn(shape) for shape in shapes]
    with _catalog.standing_in(cuda_attention.CPU_KERNELS), batchrules.portable():
        whole = pulled_back(function, *inputs)()
        halves = [pulled_back(function, *half)() for half in zip(*(x.chunk(2) for x in inputs))]
    torch.testing.assert_close(whole, [torch.cat(parts) for parts in zip(*halves)])


def test_attention_with_dropout_says_how_to_fit_the_grid():
    attend = vmap(lambda x: efficient(x, x, x, 0.1), randomness="different")
    with pytest.raises(RuntimeError, match="chunk_size of at most 218"):
        attend(meta(300, 300, 1, 8, 8))


def ctc(scores):
    targets = torch.ones(1, 2, dtype=torch.long, device=scores.device)
    return aten._ctc_loss(scores, targets, [5], [2])[0]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (self_attention, meta(2, 4, 16, 32)),
        (ctc, torch.randn(5, 1, 3)),
        (lambda x: F.nll_loss(x, meta(3, dtype=torch.long), reduction="none"), meta(3, 5)),
        (nn.MaxPool2d(2), meta(1, 4, 4, 3).permute(0, 3, 1, 2)),
        (nn.AdaptiveMaxPool2d(2), meta(1, 3, 4, 4)),
    ],
    ids=["attention", "ctc", "nll", "max pool", "adaptive max pool"],
)
def test_what_the_forward_pass_saved_for_all_cotangents_is_laid_out_for_the_kernel(function, x):
    several = lambda x: function(x).flatten().expand(3, -1).sum(1)
    assert any("backward" in name for name in launches(lambda: jacrev(several)(x)))


def test_targets_of_an_image_loss_are_checked():
    """Without a reduction, NLLLoss2d.cu would follow a bad one into the next sample."""
    scores, targets = meta(4, 1, 3, 5, 5), meta(4, 1, 5, 5, dtype=torch.long)
    assert "_assert_async" in launches(lambda: vmap(F.nll_loss)(scores, targets))


@pytest.mark.parametrize("layer", [nn.InstanceNorm2d(8, affine=True), nn.BatchNorm2d(8).eval()])
def test_norms_keep_float32_parameters_beside_half_input_and_need_no_probe(layer):
    found = launches(per_sample(layer, meta(4, 8, 6, 6, dtype=torch.half)))
    assert found.count("native_batch_norm") == found.count("native_batch_norm_backward") == 1
    assert "zeros" not in found and found.count("_to_copy") == 2  # Those are the loss's.


def test_rms_norm_uses_the_fused_kernels():
    found = launches(per_sample(nn.RMSNorm(8), meta(4, 5, 8)))
    assert found[0] == "_fused_rms_norm" and "_fused_rms_norm_backward" in found


@pytest.mark.parametrize(
    ("layer", "size", "by_product"),
    [
        (nn.Conv2d(8, 8, 3), 31, False),
        (nn.Conv2d(8, 8, 3), 32, True),
        (nn.ConvTranspose2d(8, 8, 3, groups=2), 32, True),
        (nn.Conv2d(8, 8, 1), 2, True),
        (nn.Conv2d(8, 256, 3), 2, True),
        (nn.Conv2d(8, 8, 3, groups=8), 64, False),
    ],
)
def test_the_weight_gradient_of_a_convolution_is_chosen_by_shape(layer, size, by_product):
    step = per_sample(layer, meta(size, 8, 10, 10))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert ("bmm" in launches(step)) == by_product
    # By default only convolutions may use TF32, so the product is made as one of them.
    assert "bmm" not in launches(step)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d])
def test_patches_that_are_convolved_give_the_same_gradient(kind):
    layer, setting = kind(4, 6, 3, stride=2, padding=1, groups=2), torch.backends.mkldnn.conv
    for parameter in layer.parameters():  # TF32 holds small integers exactly.
        parameter.data.random_(-1, 2)
    step = per_sample(layer, torch.empty(3, 4, *[5] * (layer.weight.dim() - 2)).random_(-2, 3))
    with batchrules.portable():
        expected = step()
        before, setting.fp32_precision = setting.fp32_precision, "tf32"
        try:
            with torch.profiler.profile() as profile:
                found = step()
        finally:
            setting.fp32_precision = before
    assert "aten::bmm" not in [event.name for event in profile.events()]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("kind", "most"), [(nn.LSTM, 4), (nn.GRU, 10), (nn.RNN, 4)])
def test_launches_of_a_time_step(kind, most):
    """Not every release has a meta kernel for the fused GRU cell, which takes five."""
    count = lambda steps: len(launches(per_sample(kind(4, 6, batch_first=True), meta(3, steps, 4))))
    assert 0 < count(6) - count(5) <= most


@pytest.mark.parametrize("name", ["lstm.input", "lstm.data", "gru.input", "gru.data", "gru_cell"])
def test_the_fused_cells_give_what_the_loop_gives(name):
    used = set()
    noting = lambda key, kernel: lambda *args: used.add(key) or kernel(*args)
    kernels = {key: noting(key, kernel) for key, kernel in _cuda_cells.KERNELS.items()}
    with _catalog.standing_in(kernels):
        report = _run.run_operator(f"aten::{name}", seed=1)
    assert not report.failures, report.summary()
    assert len(used) == 2


@has_cuda_wheel
def test_under_autocast_a_recurrent_layer_runs_in_half_and_probes_once():
    with FakeTensorMode(), torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        make = lambda *shape: torch.empty(shape, device="cuda")
        state, weights = [make(1, 1, 4)] * 2, [make(16, 5), make(16, 4), make(16), make(16)]
        layer = vmap(lambda x: torch.lstm(x, state, weights, True, 1, 0.0, False, False, False)[0])
        x = make(3, 7, 1, 5)
        before = torch.is_autocast_enabled("cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            assert layer(x).dtype == torch.half
            found = launches(lambda: layer(x))
        finally:
            torch.set_autocast_enabled("cuda", before)
    assert found.count("_thnn_fused_lstm_cell") == 7 and found.count("zeros") == 1  # A bias.


@has_cuda_wheel
def test_attention_hands_a_boolean_mask_to_pytorch_as_it_is():
    def run(switch):
        with switch(), FakeTensorMode():
            x = torch.empty(3, 1, 2, 8, 8, device="cuda")
            mask = torch.empty(8, 8, device="cuda", dtype=torch.bool)
            attend = lambda x: F.scaled_dot_product_attention(x, x, x, mask)
            with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH), CudaDemands() as demands:
                vmap(attend)(x)
        return demands.operators.count("where")

    assert run(batchrules.portable) == run(batchrules.disabled)


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_attention_has_a_second_derivative_for_parameters_that_are_not_detached(kind):
    kernel = getattr(aten, f"_scaled_dot_product_{kind}_attention")
    options = () if kind == "flash" else (None, True)
    fused = lambda *qkv: kernel(*qkv, *options, is_causal=True)[0]
    exact = lambda *qkv: aten._scaled_dot_product_attention_math(*qkv, is_causal=True)[0]
    weight = torch.randn(8, 8, dtype=torch.double).div(3).requires_grad_()
    x = torch.randn(3, 1, 2, 5, 8, dtype=torch.double)

    def twice(attend):
        loss = lambda weight, x: attend(x @ weight, x, x @ weight.t()).sin().sum()
        first = vmap(grad(loss), (None, 0))(weight, x)
        return first, *torch.autograd.grad(first.square().sum(), weight)

    with _catalog.standing_in(cuda_attention.CPU_KERNELS):
        torch.testing.assert_close(twice(fused), twice(exact))
