"""lazy_grad and clipped_grad against the loop, and that they store no gradient of a large layer."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from per_sample import assert_same, loop_gradients, output_loss, weighted_sum
from projection import project
from reductions import assert_near, check_reductions, factored_names, flat, weighted
from torch import nn
from torch.utils.checkpoint import checkpoint

import batchrules
from batchrules import clipped_grad, diagnose, lazy_grad
from batchrules._loader import library
from batchrules._reductions import arithmetic, sketch

pytestmark = pytest.mark.any_device

SIZE = 4
paths = pytest.mark.parametrize(
    "path",
    [
        pytest.param(contextlib.nullcontext, id="fused", marks=pytest.mark.cpu_only),
        pytest.param(batchrules.portable, id="portable"),
    ],
)


def reals(*shape):
    return lambda: torch.randn(SIZE, *shape)


def ids(*shape):
    return lambda: torch.randint(6, (SIZE, *shape))


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(arithmetic, "_CPU_TILE", 1000)


ROWS = reals(2, 40)
# name -> (a use of one weight [40, 40], its input)
USES = {
    "linear": (lambda w, x: F.linear(x, w), ROWS),
    "one row": (lambda w, x: F.linear(x, w), reals(40)),
    "addmm": (lambda w, x: torch.addmm(x[0, 0], x[0], w), ROWS),
    "matmul": (lambda w, x: x @ w, ROWS),
    "from the left": (lambda w, x: w @ x.mT, ROWS),
    "mm from the left": (lambda w, x: w.T.mm(x[0].T), ROWS),
    "vector": (lambda w, x: w @ x[0, 0], ROWS),
    "einsum": (lambda w, x: torch.einsum("oi,bti->bot", w, x), ROWS),
    "expanded": (lambda w, x: x.transpose(0, 1).bmm(w.expand(2, -1, -1)), ROWS),
    "twice": (lambda w, x: F.linear(F.linear(x, w).sin(), w.T), ROWS),
    "chunks": (
        lambda w, x: sum(F.linear(x * i, part) for i, part in enumerate(w.chunk(2), 1)),
        ROWS,
    ),
    "overlapping rows": (lambda w, x: F.linear(x, w[-30:]).sin() * F.linear(x, w[5:35]), ROWS),
    "as a filter too": (lambda w, x: F.conv1d(F.linear(x, w).mT, w[:, :, None]), ROWS),
    "in a checkpoint": (
        lambda w, x: checkpoint(lambda x: (x @ w).sin() @ w, x, use_reentrant=False),
        ROWS,
    ),
    "inside a vmap": (lambda w, x: torch.vmap(lambda row: F.linear(row, w))(x[0]), ROWS),
    "on a shared input": (lambda w, x: F.linear(torch.ones(40), w) * x, ROWS),
    "on some samples": (
        lambda w, x: F.linear(x, w) if x.sum() > 0 else F.linear(x[:, 0], w[:20]),
        ROWS,
    ),
    "table": (lambda w, i: F.embedding(i, w, padding_idx=1), ids(7)),
    "table by frequency": (
        lambda w, i: F.embedding(i.int(), w[3:], scale_grad_by_freq=True),
        ids(7),
    ),
    "tied head": (lambda w, i: F.linear(F.embedding(i, w).sin(), w), ids(4)),
    "tied head, one token": (lambda w, i: F.linear(F.embedding(i, w).sin(), w[2:30]), ids(1)),
    **{
        f"bag, {mode}": (
            lambda w, i, mode=mode: F.embedding_bag(
                i[0], w, torch.tensor([0, 2, 2]), mode=mode, padding_idx=2
            ),
            ids(8),
        )
        for mode in ("sum", "mean", "max")
    },
    "weighted bag": (
        lambda w, i: F.embedding_bag(i, w, mode="sum", per_sample_weights=i.sin()),
        ids(5),
    ),
}
DENSE_USES = {
    "masked": (lambda w, x: F.linear(x, w.triu()), ROWS),
    "columns": (lambda w, x: F.linear(x[..., :30], w[:, :30]), ROWS),
    "every other row": (lambda w, x: F.linear(x, w[::2]), ROWS),
    "scaled product": (lambda w, x: torch.addmm(x[0], x[0], w, alpha=2), ROWS),
    "with a penalty of its own": (lambda w, x: F.linear(x, w) + w.square().sum(), ROWS),
    "and elementwise": (lambda w, x: F.linear(x, w) * w[0], ROWS),
    "many tokens": (lambda w, x: F.linear(x, w), reals(30, 40)),
    "many uses": (lambda w, x: sum(F.linear(x.sin() * i, w) for i in range(12)), ROWS),
    "by index": (lambda w, i: w[i] * F.embedding(i, w), ids(3)),
}


@paths
@pytest.mark.parametrize("name", USES | DENSE_USES)
def test_uses_of_a_weight(name, path, small_tiles):
    use, batch = (USES | DENSE_USES)[name]
    model = nn.ParameterDict({"w": torch.randn(40, 40) / 6})
    with path():
        result = check_reductions(model, lambda m, x: weighted_sum(use(m["w"], x).sin()), batch())
    assert bool(factored_names(result)) == (name in USES)


class WritesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad.clone().mul_(ctx.saved_tensors[0].cos())


@pytest.mark.parametrize("name", ["table", "tied head", "on a shared input", "overlapping rows"])
@pytest.mark.parametrize("last", [torch.sin, WritesItsGradient.apply])
def test_a_penalty_is_held_once(name, last):
    use, batch = USES[name]
    model = nn.ParameterDict({"w": torch.randn(40, 40) / 6})
    loss = lambda m, x: last(use(m["w"], x)).sum() + 0.1 * m["w"].square().sum()
    result = check_reductions(model, loss, batch())
    assert factored_names(result) or last is not torch.sin


# name -> (layer, its input)
LAYERS = {
    "conv2d": (lambda: nn.Conv2d(6, 20, 3, padding=1), reals(6, 3, 4)),
    "strided, dilated": (lambda: nn.Conv2d(6, 20, (2, 3), (2, 1), (0, 2), 2), reals(6, 5, 4)),
    "channels last": (
        lambda: nn.Conv2d(6, 20, 2).to(memory_format=torch.channels_last),
        reals(6, 3, 3),
    ),
    "grouped": (lambda: nn.Conv1d(24, 40, 3, groups=2), reals(24, 5)),
    "same padding": (
        lambda: nn.Conv1d(12, 20, 3, padding="same", padding_mode="reflect"),
        reals(12, 4),
    ),
    "conv3d": (lambda: nn.Conv3d(4, 16, 2), reals(4, 2, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(24, 8, 3, 2, 1, 1), reals(24, 2, 2)),
    "lstm": (lambda: nn.LSTM(24, 20, 2, batch_first=True, bidirectional=True), reals(3, 24)),
    "projected lstm": (lambda: nn.LSTM(24, 30, proj_size=16, batch_first=True), reals(3, 24)),
    "gru": (lambda: nn.GRU(24, 20, batch_first=True), reals(3, 24)),
    "rnn": (lambda: nn.RNN(24, 20, batch_first=True), reals(3, 24)),
    "cell": (lambda: nn.LSTMCell(24, 20), reals(24)),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), reals(3, 16)),
}


@paths
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, path, small_tiles):
    make, batch = LAYERS[name]
    model = make()
    with path():
        result = check_reductions(model, output_loss, batch())
    assert factored_names(result) == {k for k, p in model.named_parameters() if p.dim() > 1}


@pytest.mark.cpu_only
@paths
def test_a_table_with_sparse_gradients(path, small_tiles):
    with path():
        result = check_reductions(nn.Embedding(30, 4, sparse=True), output_loss, ids(5)())
    assert factored_names(result) == {"weight"}


def test_packed_projections_of_cross_attention():
    model = nn.MultiheadAttention(16, 2, batch_first=True)
    loss = lambda m, x, memory: output_loss(m, x, memory, memory)
    result = check_reductions(model, loss, torch.randn(SIZE, 2, 16), torch.randn(SIZE, 3, 16))
    assert factored_names(result) == {"in_proj_weight", "out_proj.weight"}


def perceptron(dtype=torch.float32):
    return nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 9)).to(dtype)


@pytest.mark.parametrize("outside", [False, True])
def test_autocast(outside):
    autocast = torch.autocast("cpu", torch.bfloat16)
    model, x = perceptron(), torch.randn(SIZE, 2, 12)
    expected = flat(loop_gradients(model, autocast(output_loss), x))
    with autocast if outside else contextlib.nullcontext():
        result = lazy_grad(model, output_loss if outside else autocast(output_loss), strict=True)(x)
        norms = result.norms()
    assert factored_names(result) == {"0.weight", "2.weight"} and norms.dtype == torch.float32
    assert_near(norms, expected.norm(dim=1), 2e-2)
    assert_near(norms, flat(result.dense()).norm(dim=1), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes(dtype):
    model = nn.Linear(12, 20, dtype=dtype)
    check_reductions(
        model, lambda m, x: weighted_sum(m(x).abs()), torch.randn(SIZE, 2, 12, dtype=dtype)
    )


def test_scalar_unused_and_empty_parameters():
    model = nn.ParameterDict(
        {"gain": torch.ones(()), "unused": torch.ones(3, 2), "none": torch.ones(0, 2)}
    )
    result = lazy_grad(model, lambda m, x: (m["gain"] * x).sum() + m["none"].sum())(
        torch.tensor([3.0, -4])
    )
    assert result.norms().tolist() == [3, 4] and result.gram().tolist() == [[9, -12], [-12, 16]]
    assert result.sum_of_squares()["gain"] == 25 and not result.sum()["unused"].any()
    assert result.project(3).abs().sum(1).tolist() == [3, 4]


@pytest.mark.filterwarnings("ignore:.*runs a loop")
@pytest.mark.parametrize(
    "factor", [lambda x: len(x.unique()), lambda x: len(x.unique()) if x.sum() > 0 else 1]
)
def test_the_loop_as_a_last_resort(factor):
    loss = lambda m, x: output_loss(m, x) * factor(x)
    check_reductions(perceptron(), loss, torch.randn(6, 12), strict=False)


def test_an_inner_gradient_gets_whole_weights():
    def loss(model, x):
        (slope,) = torch.autograd.grad(output_loss(model, x), model[0].weight, create_graph=True)
        return slope.square().sum()

    check_reductions(perceptron(), loss, torch.randn(SIZE, 12))


@pytest.mark.parametrize("on", ["parameter", "output"])
def test_hooks_see_their_gradients(on):
    def loss(model, x):
        output = x @ model[0].weight.T
        (output if on == "output" else model[0].weight).register_hook(torch.sign)
        return weighted_sum(output.sin())

    model, x = perceptron(), torch.randn(SIZE, 12)
    assert_same(lazy_grad(model, loss, strict=True)(x).dense(), loop_gradients(model, loss, x))


def test_weights_for_each_parameter():
    model, x = perceptron(), torch.randn(SIZE, 12)
    loss = lambda m, x: output_loss(m, x if x[0, 0] > 0 else -x)
    expected = loop_gradients(model, loss, x)
    weights = {name: torch.rand(SIZE) for name in expected}
    sums = {name: weighted(expected, weights[name])[name] for name in expected}
    assert_same(lazy_grad(model, loss)(x).sum(weights), sums)
    assert_same(lazy_grad(model, loss)(x).sum(), {k: g.sum(0) for k, g in expected.items()})


def test_an_empty_batch():
    model, x = perceptron(), torch.randn(SIZE, 12)
    g, full = (lazy_grad(model, output_loss)(rows) for rows in (x[:0], x))
    zeros = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    assert g.losses.shape == g.norms().shape == g.norms(True)["0.bias"].shape == (0,)
    assert (g.gram().shape, g.gram(full).shape, full.gram(g).shape) == (
        (0, 0),
        (0, SIZE),
        (SIZE, 0),
    )
    assert g.project(7).shape == (0, 7) and g.dot(full.dense()).shape == (0, SIZE)
    assert g.dense()["0.weight"].shape == (0, 20, 12)
    c = clipped_grad(model, output_loss, 1.0)(x[:0])
    torch.testing.assert_close([g.sum(), g.sum_of_squares(), c.sum], [zeros] * 3)
    assert c.norms.shape == c.losses.shape == (0,)


def test_later_changes_do_not_reach_a_result():
    model, x = perceptron(), torch.randn(SIZE, 12)
    result = lazy_grad(model, output_loss)(x)
    before = result.dense()
    x.numpy()[:] = 0
    for tensor in [*model.parameters(), *result.dense().values(), *result.sum().values()]:
        tensor.data.zero_()
    torch.testing.assert_close(result.dense(), before, rtol=0, atol=0)


def test_a_change_to_a_captured_tensor_is_an_error():
    shared = torch.randn(12)
    result = lazy_grad(perceptron(), lambda m, x: weighted_sum(m(shared) * x))(torch.randn(SIZE, 9))
    shared.zero_()
    with pytest.raises(RuntimeError, match=r"norms: .* changed in place"):
        result.norms()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g.sum(torch.ones(3)), ValueError, r"sum: weights must have the shape \[4\]"),
        (lambda g: g.sum([1.0] * 4), TypeError, "sum: weights must be a real tensor"),
        (lambda g: g.sum({"weight": torch.ones(4)}), ValueError, "lacks 'bias'"),
        (lambda g: g.dot(g.dense() | {"other": 1}), ValueError, "unknown name 'other'"),
        (lambda g: g.dot(g.dense() | g[1:].select("bias").dense()), ValueError, "have the shape"),
        (lambda g: g.dot(torch.ones(1)), TypeError, "must map names"),
        (lambda g: g.gram(g.dense()), TypeError, "result of lazy_grad"),
        (
            lambda g: g.gram(lazy_grad(nn.Linear(3, 3), output_loss)(torch.ones(1, 3))),
            ValueError,
            "differ",
        ),
        (lambda g: g.project(0), ValueError, "dim must be a positive integer"),
        (lambda g: g.project(4, seed=0.5), TypeError, "seed must be an integer"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(lazy_grad(nn.Linear(3, 2), output_loss)(torch.randn(4, 3)))


def test_diagnose_names_what_is_held_densely():
    report = diagnose(perceptron(), output_loss, torch.randn(10, 12))
    assert report.dense == {"0.bias": 10 * 20 * 4, "2.bias": 10 * 9 * 4}
    assert "hold 1.2 kB of it densely: 0.bias (800 bytes), 2.bias" in str(report)


# Projections.


def test_the_recorded_projection():
    """Users store these numbers. They must never change."""
    model = nn.ParameterDict({"w": torch.zeros(5, 2, 3), "b": torch.zeros(7), "s": torch.zeros(())})
    ramp = lambda p: (p.flatten() * torch.arange(1.0, p.numel() + 1)).sum()
    result = lazy_grad(model, lambda m, x: x * sum(map(ramp, m.values())))(torch.ones(1))
    assert result.project(4).tolist() == [[16, -23, -19, 50]]
    assert result.project(9, seed=-12).tolist() == [[2, -33, 32, -54, -31, -41, -2, 34, -19]]


@paths
@pytest.mark.parametrize("route", ["formed", "convolved", "transformed"])
@pytest.mark.parametrize("dim", [1, 7, 32, 300])
def test_every_route_gives_one_projection(dim, route, path, monkeypatch, small_tiles):
    monkeypatch.setattr(sketch, "_route", lambda *_: getattr(sketch, f"_add_{route}"))
    model, x = perceptron(), torch.randn(SIZE, 2, 12)
    with path():
        found = lazy_grad(model, output_loss)(x).project(dim, seed=1)
    assert_near(found, project(loop_gradients(model, output_loss, x), dim, 1))


@pytest.mark.parametrize("shape", [(640, 130), (129, 700), (1100, 40)])
@pytest.mark.parametrize("dim", [100, 513, 4096])
def test_wide_factors_are_convolved_tile_by_tile(shape, dim, monkeypatch):
    monkeypatch.setattr(sketch, "_route", lambda *_: sketch._add_convolved)
    model, x = nn.Linear(*shape), torch.randn(SIZE, 2, shape[0])
    before = library.kernel_calls()["SketchOfProduct"]
    found = lazy_grad(model, output_loss)(x).project(dim, seed=1)
    assert library.kernel_calls()["SketchOfProduct"] > before
    assert_near(found, project(loop_gradients(model, output_loss, x), dim, 1))


@pytest.mark.parametrize("shape", [(200, 200), (3000, 8), (8, 3000)])
def test_projections_err_as_gaussian_ones_do(shape):
    """A Gaussian projection has the variance 2 / dim. A gradient of rank one, the hardest kind,
    adds as much again for each of its sides that is longer than dim."""
    model, dim = nn.Linear(*shape, bias=False), 256
    loss = lambda m, x, y: (m(x) * y).sum()
    result = lazy_grad(model, loss)(torch.randn(16, shape[0]) + 1, torch.randn(16, shape[1]) + 1)
    ratios = torch.cat(
        [result.project(dim, seed).norm(dim=1) / result.norms() for seed in range(24)]
    )
    variance = 2 / dim * (1 + sum(side > dim for side in shape))
    assert (ratios.square() - 1).square().mean().sqrt() < 1.25 * variance**0.5


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.cpu_only
def test_the_kernels_run_unless_the_path_is_portable(portable):
    g = batchrules.lazy_grad(nn.Embedding(50, 8), lambda m, x: m(x).sin().sum())(
        torch.randint(50, (4, 3))
    )
    before = library.kernel_calls()
    with batchrules.portable() if portable else contextlib.nullcontext():
        g.gram(), g.project(16)
    after = library.kernel_calls()
    assert [after[name] > before[name] for name in ("TableProducts", "Sketch")] == [
        not portable
    ] * 2
