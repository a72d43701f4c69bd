"""Programs that work in PyTorch still work, and give the same, with the rules on."""

import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from against_loop import assert_like_loop, loop
from torch import nn, randn
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import batchrules

attention = F.scaled_dot_product_attention


def assert_as_without(run):
    with batchrules.disabled():
        expected = run()
    assert_close(run(), expected, rtol=1e-4, atol=1e-4)


def along_ones(f):
    return lambda x: jvp(f, (x,), (torch.ones_like(x),))[1]


def first(result):
    return result[0] if isinstance(result, tuple) else result


# Each maps [4, 4, 4] to the same shape.
LAYERS = {
    "linear": partial(nn.Linear, 4, 4),
    "convolution": partial(nn.Conv1d, 4, 4, 3, padding=1),
    "layer norm": partial(nn.LayerNorm, 4),
    "rms norm": partial(nn.RMSNorm, 4),
    "group norm": partial(nn.GroupNorm, 2, 4),
    "instance norm": partial(nn.InstanceNorm1d, 4, affine=True),
    "batch norm": lambda: nn.BatchNorm1d(4).eval(),
    "prelu": partial(nn.PReLU, 4),
    "silu": nn.SiLU,
    "max pool": partial(nn.MaxPool2d, 3, 1, 1),
    "gru": partial(nn.GRU, 4, 4),
    "attention": lambda: lambda x: attention(x, x, x),
}
layers = pytest.mark.parametrize("name", LAYERS)


@pytest.mark.parametrize(
    "name", ["linear", "group norm", "instance norm", "gru", "attention", "frozen gru"]
)
def test_a_strided_input_may_be_overwritten(name):
    layer = LAYERS[name.removeprefix("frozen ")]()
    if name == "frozen gru":
        layer.requires_grad_(False)

    def f(x, add):
        x = x.exp() + 0
        x = x if name == "frozen gru" else x.transpose(0, 2)
        return add(x, first(layer(x))).cos().sum()

    batch = randn(3, 4, 4, 4, requires_grad=True)
    run = lambda mapper, add: torch.autograd.grad(mapper(partial(f, add=add))(batch).sum(), batch)
    assert_close(run(vmap, torch.Tensor.add_), run(loop, torch.add), rtol=1e-4, atol=1e-4)


def test_rms_norm_lets_a_constant_input_be_overwritten():
    def f(weight, x):
        x = x.clone()
        return x.add_(F.rms_norm(x, (4,), weight)).cos().sum()

    assert_as_without(partial(grad(f), randn(4), randn(3, 4)))


def test_rms_norm_lets_its_input_be_overwritten_if_only_the_weight_is_differentiated():
    batch, weight = randn(2, 3, 4, requires_grad=True), randn(4, requires_grad=True)

    def f(x):
        x = x * 2
        return x.add_(F.rms_norm(x, (4,), weight)).cos().sum()

    assert_as_without(lambda: torch.autograd.grad(vmap(f)(batch).sum(), weight))


def test_a_strided_cell_state_may_be_overwritten():
    weights = list(randn(2, 16, 4))

    def f(weights, x, add):
        x = x * 2
        state = x[None, :, 0]
        y = torch.lstm(x, (state, state), weights, False, 1, 0.0, True, False, True)[0]
        return add(x, y).cos().sum()

    batch = randn(3, 2, 5, 4)
    run = lambda mapper, add: mapper(lambda x: grad(f)(weights, x, add)[0])(batch)
    assert_close(run(vmap, torch.Tensor.add_), run(loop, torch.add), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["layer norm", "group norm", "instance norm"])
def test_derivatives_of_a_bias_gradient_do_not_go_back_through_the_input(name):
    layer = LAYERS[name]()
    x, seed = (randn(3, 4, 4, 4, requires_grad=True) for _ in range(2))
    direction = randn(4, requires_grad=True)

    def f(x):
        x = x * 2
        return layer(x.add_(F.gelu(x)))  # This gelu can no longer be differentiated.

    (of_bias,) = torch.autograd.grad(vmap(f)(x), layer.bias, seed, create_graph=True)
    wanted = (seed,) if name == "layer norm" else (seed, x)  # PyTorch's does lead back to x.
    pushed, *_ = torch.autograd.grad(of_bias, wanted, direction, True, True, allow_unused=True)
    of_x, found = torch.autograd.grad(pushed.sum(), (x, direction), materialize_grads=True)
    assert not of_x.any()
    assert_close(found, torch.full((4,), seed.numel() / 4))


NORMS = {
    "layer": lambda x, weight, bias: F.layer_norm(x, (4,), weight, bias),
    "group": lambda x, weight, bias: F.group_norm(x, 2, weight, bias),
    "frozen": lambda x, weight, bias: F.batch_norm(x, torch.ones(4), torch.ones(4), weight, bias),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_the_tangent_of_a_bias_does_not_lead_back_through_the_input(name, nested):
    x, direction = randn(2, 3, 4, 4, requires_grad=True), randn(4, requires_grad=True)
    weight, bias = randn(2, 4)

    def f(x, bias):
        x = x * 2
        return NORMS[name](x.add_(F.gelu(x)), weight, bias)  # This gelu has lost its input.

    def pushed(x):
        if not nested:
            return jvp(partial(f, x), (bias,), (direction,))[1]
        along = lambda change: jvp(f, (x, bias), (torch.ones_like(x), change))[1]
        return jvp(along, (bias,), (direction,))[1]

    total = vmap(pushed)(x).sum()
    of_x, found = torch.autograd.grad(total, (x, direction), materialize_grads=True)
    assert not of_x.any()
    assert_close(found, torch.full((4,), x.numel() / 4))


@pytest.mark.parametrize("inplace", [False, True])
def test_forward_mode_twice_through_a_saturated_mish(inplace):
    f = along_ones(along_ones(lambda x: F.mish(x * 1, inplace)))
    batch = torch.tensor([[-100, 0.5], [100, -2]])
    assert_close(vmap(f)(batch), loop(f)(batch.double()).float())


def test_an_input_may_be_overwritten_before_its_second_tangent_is_differentiated():
    def f(x):
        x = x * 2
        return x.add_(F.silu(x))

    x, direction = randn(3), randn(3, requires_grad=True)
    along = lambda change: jvp(f, (x,), (change,))[1]
    twice = lambda: jvp(along, (torch.ones(3),), (direction,))[1]
    assert_as_without(lambda: torch.autograd.grad(twice().sum(), direction))


def test_an_inner_vmap_of_one_sample_adds_to_a_tensor_that_it_does_not_batch():
    f = lambda x, y: x.clone().add_(y)
    x, y = randn(3, 4), randn(3, 2, 4)
    assert_close(vmap(vmap(f, (None, 0)))(x, y[:, :1]), x[:, None] + y[:, :1])
    for size in (0, 2):
        with pytest.raises(RuntimeError, match="all samples share"):
            vmap(vmap(f, (None, 0)))(x, y[:, :size])
    with pytest.raises(RuntimeError, match="all samples share"):
        vmap(f, (None, 0))(x[0], y[0, :1])


def test_third_derivatives_in_forward_mode_with_the_batch_last():
    x, u, v, w = (randn(3, 3, 3) for _ in range(4))
    twice = lambda x, u, v: jvp(lambda x: jvp(lambda x: (x * 2).sin(), (x,), (u,))[1], (x,), (v,))
    assert_as_without(lambda: jvp(lambda x: vmap(twice, (2, 0, 0))(x, u, v)[1], (x,), (w,)))


def test_the_distances_of_one_point_in_bfloat16():
    assert_as_without(lambda: vmap(torch.pdist)(randn(3, 1, 4).bfloat16()))


def test_a_third_derivative_of_an_image_loss_by_a_strided_seed():
    x, scale = randn(2, 1, 3, 4, 5), randn(2, requires_grad=True)
    labels, seed = torch.randint(3, (1, 4, 5)), randn(2, 1, 5, 4, 3, requires_grad=True)
    f = lambda x, scale: F.nll_loss(x, labels) * scale

    def run(mapper, strided):
        pulled = mapper(grad(f))(x, scale)
        (twice,) = torch.autograd.grad(pulled, scale, strided, create_graph=True)
        return torch.autograd.grad(twice.square().sum(), seed)

    strided = seed.transpose(2, 4)
    assert_close(run(vmap, strided), run(loop, strided.contiguous()))


def test_a_third_derivative_of_an_image_loss_with_the_batch_last():
    x, seed = randn(1, 3, 4, 2, requires_grad=True), randn(1, 3, 4, 2)
    labels = torch.randint(3, (1, 4))

    def run():
        pulled = grad(lambda x: vmap(F.cross_entropy, (3, None))(x, labels).sin().sum())(x)
        (twice,) = torch.autograd.grad(pulled, x, seed, create_graph=True)
        return torch.autograd.grad(twice.square().sum(), x)

    assert_as_without(run)


@pytest.mark.parametrize("name", ["layer norm", "instance norm", "prelu", "silu"])
def test_an_input_may_be_overwritten_before_its_tangent_is_differentiated(name):
    layer = LAYERS[name]()

    def f(x):
        x = x * 2
        return x.add_(layer(x))

    x, direction = randn(2, 4, 4, 4)
    pushed = lambda f: grad(lambda v: jvp(f, (x,), (v,))[1].cos().sum())(direction)
    assert_close(pushed(f), pushed(lambda x: x * 2 + layer(x * 2)))


@pytest.mark.parametrize("learned_bias", [False, True])
def test_the_output_of_attention_may_be_overwritten(learned_bias):
    x = randn(1, 2, 5, 8) if learned_bias else randn(5, 8)
    f = lambda x, bias: attention(x, x, x, bias if learned_bias else None).mul_(2).cos().sum()
    assert_as_without(partial(grad(f, (0, 1)), x, randn(5, 5)))


def test_running_statistics_may_be_updated_before_the_backward_pass():
    def f(x, updated):
        statistics = x.new_zeros(4), x.new_ones(4)
        frozen = F.batch_norm(x, *statistics)
        trained = F.batch_norm(x, *(statistics if updated else (None, None)), training=True)
        return (frozen * trained).cos().sum()

    x = randn(6, 4)
    assert_close(grad(f)(x, True), grad(f)(x, False))


@pytest.mark.parametrize(
    ("shape", "mask_shape"), [((1, 2, 5, 8), (2, 5, 5)), ((2, 5, 8), (5, 5)), ((5, 8), (5, 5))]
)
@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
def test_rows_that_a_finite_mask_hides(shape, mask_shape, hidden):
    mask = torch.zeros(mask_shape)
    mask[..., 3:, :] = hidden
    f = lambda x: attention(x, x.cos(), x.exp(), mask).cos().sum()
    assert_like_loop(grad(f), randn(3, *shape))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_shut_gate_is_exactly_shut(kind):
    layer = kind(1, 1, bias=False)
    weight = torch.full_like(layer.weight_ih_l0, -1)
    f = lambda w, x: torch.func.functional_call(layer, {"weight_ih_l0": w}, x)[0].sum() * 1000
    assert not vmap(grad(f), (None, 0))(weight, torch.full((2, 1, 1, 1), 2e38)).any()


@pytest.mark.parametrize(
    "f",
    [
        lambda a: torch.addmm(a, a, a, alpha=2**-8),
        lambda a: torch.addmm(a, a, -a, beta=200, alpha=0.5),
        lambda a: torch.baddbmm(a, a[None], a[None], beta=0, alpha=2**-8),
        lambda a: torch.addbmm(a, a[None], a[None], alpha=2**-8),
        lambda a: torch.addmv(a[0], a, a[0], alpha=2**-8),
        lambda a: torch.addr(a, a[0], a[0], alpha=2**-8),
    ],
)
def test_a_half_product_is_scaled_before_it_is_rounded(f):
    a = torch.full((2, 3, 3), 256.0)
    assert_close(vmap(f)(a.half()), vmap(f)(a).half())


@pytest.mark.parametrize("name", ["linear", "convolution", "layer norm", "prelu"])
def test_a_gradient_is_differentiated_by_its_seed(name):
    layer = LAYERS[name]().requires_grad_(False)

    def f(x):
        seed = x.detach().cos().add(x * 0)
        (pulled,) = torch.autograd.grad(layer(x) + x, x, seed, False, create_graph=True)
        return (torch.autograd.grad(pulled, seed, x.detach())[0] * x).sum()

    assert_as_without(partial(vmap(grad(f)), randn(3, 4, 4, 4)))


def test_an_unrecorded_gradient_refuses_a_derivative_by_a_scalar_seed():
    weight = randn(4, 4)

    def f(x):
        seed = x.sum() * 0 + 1
        loss = (F.linear(x, weight) + x).sum()
        (pulled,) = torch.autograd.grad(loss, x, seed, False, create_graph=True)
        return torch.autograd.grad(pulled.sum(), seed)[0] * x.sum()

    with pytest.raises(RuntimeError, match="Pass retain_graph=True"):
        vmap(grad(f))(randn(3, 4))


def mapped_over(name, x, mapper=vmap):
    torch.manual_seed(1)
    layer = LAYERS[name]()
    parameters = list(layer.parameters()) if isinstance(layer, nn.Module) else []
    return mapper(lambda x: first(layer(x)))(x), [x, *parameters]


@layers
def test_batched_cotangents_of_ordinary_autograd(name):
    x, seeds = randn(3, 4, 4, 4, requires_grad=True), randn(2, 3, 4, 4, 4)
    found = torch.autograd.grad(*mapped_over(name, x), seeds, is_grads_batched=True)
    expected = loop(lambda seed: torch.autograd.grad(*mapped_over(name, x, loop), seed))(seeds)
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["linear", "convolution", "group norm"])
def test_compiled_autograd(name):
    """The second call finds the first one's graph."""
    torch._dynamo.reset()
    for _ in range(2):
        x = randn(3, 4, 4, 4, requires_grad=True)
        y, leaves = mapped_over(name, x)
        with torch._dynamo.compiled_autograd._enable(
            torch.compile(backend="eager", fullgraph=True)
        ):
            y.cos().sum().backward()
        y, others = mapped_over(name, x, loop)
        expected = torch.autograd.grad(y.cos().sum(), others)
        assert_close([leaf.grad for leaf in leaves], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's peak resident memory")
def test_scratch_memory_does_not_grow_with_an_option():
    """Padded as its options say, each image would take more than 500 MB."""
    code = """
import resource, torch, batchrules, torch.nn.functional as F
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
x, w = torch.randn(2, 1, 16, 4, 4), torch.randn(16, 16, 3, 3)
def run(layer):
    torch.vmap(torch.func.grad(lambda w, x: layer(x, w).sum(), (0, 1)), (None, 0))(w, x)
run(F.conv2d)
before = peak()
run(lambda x, w: F.conv2d(x, w, padding=1500, dilation=1500))
run(lambda x, w: F.conv2d(x, w, padding=1500, stride=1500))
run(lambda x, w: F.conv_transpose2d(x, w, padding=1500, dilation=1500))
print(peak() - before)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert int(done.stdout) < 250


WRITES = {
    "a number": lambda y: y.mul_(2),
    "an activation": F.leaky_relu_,
    "a residual": lambda y: y.add_(y.sin()),
    "a copy": lambda y: y.copy_(y.sin()),
    "after a view has gone": lambda y: y.mul_(y[0].sum()),
}


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_tangent_that_the_samples_share_may_be_written(name, second):
    direction = randn(3, 4)

    def pushed(f):
        return lambda x: jvp(f, (x,), (direction,))[1]

    f = pushed(lambda x: WRITES[name](x + 1).tanh())
    f, batch = pushed(f) if second else f, randn(2, 3, 4)
    assert_close(vmap(f)(batch), loop(f)(batch))


@pytest.mark.parametrize("name", NORMS)
def test_a_second_tangent_that_comes_from_a_bias_alone_may_be_written(name):
    weight, bias, direction, change = randn(4, 4)

    def f(x):
        written = lambda bias: NORMS[name](x, weight, bias).mul_(2).tanh()
        return jvp(lambda along: jvp(written, (bias,), (along,))[1], (direction,), (change,))[1]

    batch = randn(2, 3, 4, 4)
    assert_close(vmap(f)(batch), loop(f)(batch))


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_of_what_is_linear_may_be_written_under_two_jvps(name):
    (weight, bias), direction, batch = randn(2, 4), randn(3, 4, 4), randn(2, 3, 4, 4)
    pushed = lambda f: lambda x: jvp(f, (x,), (direction,))[1]

    def second(scale):
        return vmap(pushed(pushed(lambda x: scale(NORMS[name](x * 2, weight, bias), 2).tanh())))

    # Not against the loop, whose second tangent of layer norm is wrong.
    assert_close(second(torch.Tensor.mul_)(batch), second(torch.mul)(batch))


CONVOLUTIONS = {
    "1d": lambda x, w, b: F.conv1d(x[:, 0], w[:, :, 0], b),
    "2d": F.conv2d,
    "3d": lambda x, w, b: F.conv3d(x[..., None], w[..., None], b),
    "same": partial(F.conv2d, padding="same"),
    "transposed": F.conv_transpose2d,
    "one image": lambda x, w, b: F.conv2d(x[0], w, b),
    "channels last": lambda x, w, b: F.conv2d(x.movedim(-1, 1), w, b),
}


@pytest.mark.parametrize("written", [lambda y: y, lambda y: y[1:]], ids=["whole", "view"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_whose_bias_alone_is_batched_may_be_written(name, written):
    (x, direction), weight, biases = randn(2, 2, 4, 4, 4), randn(4, 4, 3, 3) / 6, randn(4, 3)

    def layer(x, bias):
        y = CONVOLUTIONS[name](x, weight, bias)
        written(y).mul_(2)
        return y.tanh()

    f = lambda bias: jvp(lambda x: layer(x, bias), (x,), (direction,))[1]
    assert_close(vmap(f, 1)(biases), loop(f)(biases.T))


def test_a_tangent_that_is_known_to_be_zero_may_be_written():
    f, batch = along_ones(along_ones(lambda x: (x * 1).add_(x.sin()))), randn(3, 2)
    assert_close(vmap(f)(batch), -batch.sin())


def test_a_shared_tangent_is_not_parted_from_its_views():
    def f(x):
        y = x + 1
        row = y[0]
        return y.mul_(y.detach()) + row

    direction = randn(3, 4)
    with pytest.raises(RuntimeError, match="all samples share"):
        vmap(lambda x: jvp(f, (x,), (direction,)))(randn(2, 3, 4))
