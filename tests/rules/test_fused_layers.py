"""The fused layers working together, under the ways in which users take gradients."""

import pytest
import torch
import torch.nn.functional as F
from against_loop import assert_like_loop, loop, randn
from torch import nn
from torch.func import functional_call, grad, jacfwd, jacrev, jvp, vjp, vmap

import batchrules


class Network(nn.Module):
    """Every fused layer, with the in-place updates and views that models apply to their results."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.group = nn.GroupNorm(4, 16)
        self.slope = nn.PReLU(16)
        self.frozen = nn.BatchNorm2d(16).eval()
        self.lstm = nn.LSTM(16, 20, batch_first=True)
        self.gru = nn.GRU(20, 16, batch_first=True)
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.group(self.stem(x).add_(1)).mul_(2)
        x = F.max_pool2d(F.silu(self.frozen(self.slope(x)), inplace=True), 2)
        x = self.gru(self.lstm(x.view(1, 16, -1).mT)[0])[0].mul_(2)
        heads = self.norm(x).view(1, -1, 2, 8).transpose(1, 2)
        x = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.head(x.transpose(1, 2).view(1, -1, 16)).mean(1).tanh_()


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def by_loop(loss, parameters, inputs):
    rows = [torch.autograd.grad(loss(parameters, x), list(parameters.values())) for x in inputs]
    return dict(zip(parameters, map(torch.stack, zip(*rows))))


@pytest.fixture
def task():
    torch.manual_seed(0)
    model, inputs = Network(), torch.randn(5, 3, 6, 6)
    loss = lambda parameters, x: functional_call(model, parameters, x[None]).square().sum()
    parameters = dict(model.named_parameters())
    with batchrules.strict():
        yield loss, parameters, inputs, by_loop(loss, parameters, inputs)


def detached(parameters):
    return {name: value.detach() for name, value in parameters.items()}


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_any_number_of_threads(task, threads, set_threads):
    loss, parameters, inputs, expected = task
    set_threads(threads)
    close(vmap(grad(loss), (None, 0))(detached(parameters), inputs), expected)


def test_an_ordinary_backward_after_vmap_sums_the_samples(task):
    loss, parameters, inputs, expected = task
    total = vmap(loss, (None, 0))(parameters, inputs).sum()
    close(
        torch.autograd.grad(total, list(parameters.values())), [g.sum(0) for g in expected.values()]
    )


def test_ensembles_nest_either_way(task):
    loss, parameters, inputs, expected = task
    members = {name: torch.stack([2 * p, p]) for name, p in detached(parameters).items()}
    outer = vmap(vmap(grad(loss), (None, 0)), (0, None))(members, inputs)
    inner = vmap(vmap(grad(loss), (0, None)), (None, 0))(members, inputs)
    close({name: g[1] for name, g in outer.items()}, expected)
    close({name: g[:, 1] for name, g in inner.items()}, expected)


def test_three_routes_to_a_second_derivative_agree(task):
    loss, parameters, inputs, expected = task
    per_sample = lambda p: vmap(grad(loss), (None, 0))(p, inputs[:1])
    half_square = lambda p: sum(g.square().sum() for g in per_sample(p).values()) / 2
    direction = {name: g[0] for name, g in expected.items()}
    forward = jvp(per_sample, (detached(parameters),), (direction,))[1]
    forward = {name: g[0] for name, g in forward.items()}
    outside = torch.autograd.grad(half_square(parameters), list(parameters.values()))
    close(grad(half_square)(detached(parameters)), forward)
    close(dict(zip(parameters, outside)), forward)


def test_reverse_and_forward_jacobians_agree(task):
    loss, parameters, inputs, _ = task
    of_input = lambda x: loss(detached(parameters), x)
    close(jacrev(of_input)(inputs[0]), jacfwd(of_input)(inputs[0]))


def penalised(retain_graph):
    torch.manual_seed(0)
    layers = [nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.PReLU(4), nn.SiLU(), nn.Linear(4, 3)]
    model = nn.Sequential(*layers)

    def loss(parameters, x):
        x = x * parameters["0.bias"].sum()
        y = functional_call(model, parameters, x[None]).square().sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True, retain_graph=retain_graph)
        return slope.square().sum()

    return loss, dict(model.named_parameters()), torch.randn(3, 2, 6)


def test_a_gradient_penalty_inside_grad():
    loss, parameters, inputs = penalised(retain_graph=True)
    close(
        vmap(grad(loss), (None, 0))(detached(parameters), inputs), by_loop(loss, parameters, inputs)
    )


def test_a_penalty_through_a_freed_graph_raises_as_the_loop_does():
    loss, parameters, inputs = penalised(retain_graph=False)
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        by_loop(loss, parameters, inputs)
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        vmap(grad(loss), (None, 0))(detached(parameters), inputs)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_weight_gradient_too_large_for_the_cache(rows):
    torch.manual_seed(0)
    weight, x, seed = torch.randn(515, 1021), torch.randn(7, rows, 1021), torch.randn(7, rows, 515)
    found = vmap(grad(lambda w, x, g: (F.linear(x, w) * g).sum()), (None, 0, 0))(weight, x, seed)
    close(found, seed.mT @ x)


@pytest.mark.parametrize(("depth", "columns"), [(40, 33), (400, 33), (300, 400)])
def test_transposed_samples_times_a_shared_matrix(depth, columns):
    torch.manual_seed(0)
    x, matrix = torch.randn(5, depth, 70), torch.randn(depth, columns)
    close(vmap(lambda x: x.T.mm(matrix))(x), x.mT @ matrix)


def test_max_pooling_breaks_ties_and_finds_nan_as_the_loop_does():
    torch.manual_seed(0)
    x = torch.tensor([0, 0, 1, -torch.inf, -torch.inf, torch.nan])[torch.randint(6, (3, 7, 9, 8))]
    pool = lambda x: F.max_pool2d(x, 2, 1, 1, return_indices=True)
    torch.testing.assert_close(vmap(pool)(x), pool(x), equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("in_dims", [(0, None, None), (None, None, 0), 0], ids=str)
def test_a_convolution_casts_its_bias_as_the_loop_does(in_dims):
    torch.manual_seed(0)
    tensors = randn(3, 1, 4, 6, 6).float(), randn(3, 8, 4, 3, 3).float(), randn(3, 8)
    args = [t if in_dims == 0 or in_dims[i] == 0 else t[0] for i, t in enumerate(tensors)]
    convolve = lambda x, w, b: torch.convolution(x, w, b, [1], [0], [1], False, [0], 1)
    with batchrules.strict():
        got = vmap(convolve, in_dims)(*args)
    close(got, loop(convolve, in_dims)(*args))


@pytest.mark.parametrize("width", [5, 29, 70])
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(3, 3, 3), (3, 16, 1), (16, 3, 1), (4, 8, 2), (16, 16, 1)]
)
def test_an_infinite_pixel_reaches_only_the_taps_that_read_it(inputs, outputs, groups, width):
    # Positive integers: every order of summing is exact, and makes no NaN of an infinity.
    positive = lambda *shape: torch.randint(1, 4, shape).float()
    x, weight = positive(3, 1, inputs, 9, width), positive(outputs, inputs // groups, 3, 3)
    x[1, 0, 1, 2, -1] = x[2, 0, 0, 3, 0] = torch.inf

    def both_passes(x, seed):
        y, pull_back = vjp(lambda x, weight: F.conv2d(x, weight, groups=groups), x, weight)
        return y, pull_back(seed)

    assert_like_loop(both_passes, x, positive(3, 1, outputs, 7, width - 2))


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 20), (20, 3), (33, 5)])
def test_a_pointwise_filter_on_planes_too_large_for_the_cache(inputs, outputs):
    small = lambda *shape: torch.randint(-2, 3, shape).float()  # Their sums are exact.
    weight = small(outputs, inputs, 1, 1)

    def both_passes(x, seed):
        y, pull_back = vjp(F.conv2d, x, weight)
        return y, pull_back(seed)

    assert_like_loop(both_passes, small(3, 1, inputs, 211, 213), small(3, 1, outputs, 211, 213))
