"""The bound, and how little is lost to it, in every precision and with real values."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from per_sample import loop_gradients, output_loss
from reductions import assert_bounded, assert_near, flat, given_gradient, length
from test_derivatives import CASES as DERIVATIVES
from test_reductions import DENSE_USES, LAYERS, USES
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import batchrules
from batchrules import clipped_grad, lazy_grad
from batchrules._reductions import norms, precision, scaling

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm}


class RoundsToTf32(TorchDispatchMode):
    """As a card does, whose kernels differ in whether they cut or round."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in PRODUCTS and args[-1].dtype == torch.float32:
            half = 2**12 * (func.overloadpacket != aten.bmm)
            rounded = ((t.view(torch.int32) + half & -(2**13)).view(t.dtype) for t in args[-2:])
            args = *args[:-2], *rounded
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def allowed(setting, *others):
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, setting
    try:
        with contextlib.ExitStack() as stack:
            for other in others:
                stack.enter_context(other())
            yield
    finally:
        matmul.fp32_precision = before


with_unit = lambda has: lambda: mock.patch.object(precision, "_has_bfloat16_unit", lambda: has)
# name -> (the dtype of the model, the setting, how much harder a sample may be clipped)
WAYS = {
    "float32": (torch.float32, contextlib.nullcontext, 0.005),
    "float32, portable": (torch.float32, batchrules.portable, 0.005),
    "bfloat16, widened": (torch.bfloat16, with_unit(False), 0.005),
    "bfloat16, matrix unit": (torch.bfloat16, with_unit(True), 0.02),
    "bfloat16, portable": (torch.bfloat16, batchrules.portable, 0.02),
    "float16": (torch.float16, with_unit(False), 0.005),
    "float16, portable": (torch.float16, batchrules.portable, 0.02),
    "tf32": (torch.float32, lambda: allowed("tf32", batchrules.portable, RoundsToTf32), 0.02),
    "medium": (torch.float32, lambda: allowed("bf16"), 0.02),
}


@pytest.fixture(params=WAYS)
def way(request):
    dtype, setting, loss = WAYS[request.param]
    with setting():
        yield dtype, loss


@pytest.fixture
def nothing_is_settled(monkeypatch):
    monkeypatch.setattr(norms, "settle", lambda one: pytest.fail("a sample is in doubt"))


def exact_gradients(x, grad):
    return grad.double().mT @ x.double()


@pytest.mark.parametrize("gap", [1, 0.2, 0.02])
@pytest.mark.parametrize(("tokens", "shape"), [(2, (96, 64)), (24, (64, 96)), (64, (16, 24))])
def test_tokens_that_cancel(way, gap, tokens, shape):
    dtype, _ = way
    x = (torch.randn(4, 1, shape[0]) + gap * torch.randn(4, tokens, shape[0])).to(dtype)
    grad = (torch.randn(4, 1, shape[1]) * (-1) ** torch.arange(tokens)[:, None]).to(dtype)
    assert_bounded(nn.Linear(*shape, bias=False).to(dtype), given_gradient, (x, grad), 0.013)


@pytest.mark.parametrize("gap", [1, 0.1, 0.02])
def test_a_share_keeps_its_direction_where_tokens_cancel(way, gap):
    dtype, loss = way
    x = (torch.randn(1, 1, 96) + gap * torch.randn(1, 2, 96)).bfloat16().to(dtype)
    grad = (torch.randn(1, 1, 64) * torch.tensor([[1.0], [-1]])).bfloat16().to(dtype)
    exact = exact_gradients(x, grad)[0]
    found = clipped_grad(nn.Linear(96, 64, bias=False).to(dtype), given_gradient, 0.013)(x, grad)
    assert_near(found.sum["weight"], exact * 0.013 / exact.norm(), loss)


def test_the_bound_does_not_rest_on_the_slack(monkeypatch):
    """Without it, rounding takes about every other sample over the bound."""
    monkeypatch.setattr(scaling, "SLACK", 0)
    monkeypatch.setattr(
        scaling,
        "rounded_down",
        lambda scales: scales.bfloat16().to(scales.dtype) if scales.dim() else scales,
    )
    batch = torch.randn(12, 2, 8).bfloat16(), torch.randn(12, 2, 6).bfloat16()
    with batchrules.portable():
        assert_bounded(nn.Linear(8, 6, bias=False).bfloat16(), given_gradient, batch, 0.37)


class LanguageModel(nn.Module):
    """Its tokens are much alike and its head is wide and tied, as in a trained one."""

    def __init__(self):
        super().__init__()
        self.table, self.mix, self.norm = nn.Embedding(900, 48), nn.Linear(48, 48), nn.LayerNorm(48)
        self.filters = nn.Conv1d(48, 48, 3, padding=1)
        nn.init.normal_(self.table.weight, std=0.1)
        nn.init.normal_(self.norm.bias, std=2)

    def forward(self, ids):
        hidden = self.filters(self.mix(self.table(ids)).tanh().mT).mT
        logits = F.linear(self.norm(hidden), self.table.weight).float()
        return F.cross_entropy(logits[0], ids[0].roll(-1))


@pytest.mark.parametrize(("tokens", "penalty"), [(1, 0), (20, 0), (20, 1e-3), (60, 0)])
def test_little_is_lost_on_ordinary_data(way, tokens, penalty, nothing_is_settled):
    dtype, most = way
    model, ids = LanguageModel().to(dtype), (900 ** torch.rand(3, tokens)).long()
    extra = lambda m: penalty and penalty * m.table.weight.float().square().sum()
    loss = lambda m, ids: m(ids) + extra(m)
    whole = assert_bounded(model, loss, (ids,), 0.1)
    assert {total.dtype for total in whole.sum.values()} == {torch.float32} == {whole.norms.dtype}
    expected = flat(loop_gradients(copy.deepcopy(model).double(), loss, ids))
    assert_near(whole.norms, expected.norm(dim=1), 0.02)
    assert_near(
        flat({k: t[None] for k, t in whole.sum.items()})[0],
        0.1 * F.normalize(expected).sum(0),
        0.05,
    )
    assert length(clipped_grad(model, loss, 0.1)(ids[:1]).sum) > 0.1 * (1 - most)


@pytest.mark.parametrize("path", [contextlib.nullcontext, batchrules.portable])
def test_a_long_sequence_is_not_in_doubt(path, nothing_is_settled):
    batch = torch.randn(1, 700, 1440) + 3, torch.randn(1, 700, 1440)
    with path():
        result = clipped_grad(nn.Linear(1440, 1440, bias=False), given_gradient, 1.0)(*batch)
    assert 0.995 < length(result.sum) <= 1


@pytest.mark.parametrize("factor", [1e-4, 1, 300])
@pytest.mark.parametrize("max_norm", [1e-3, 1e4])
def test_float16_keeps_its_range_under_any_scale(factor, max_norm):
    x, grad = torch.randn(4, 3, 40).half(), (factor * torch.randn(4, 3, 30)).half()
    grad[0] = 0
    exact = exact_gradients(x, grad)
    scales = (max_norm / exact.flatten(1).norm(dim=1)).clamp(max=1)
    with batchrules.portable():
        found = assert_bounded(
            nn.Linear(40, 30, bias=False).half(), given_gradient, (x, grad), max_norm
        )
    assert_near(found.sum["weight"], torch.tensordot(scales, exact, 1), 0.02)


def test_a_sample_that_is_not_finite_leaves_the_others_as_they_are(way):
    dtype, _ = way
    x, grad = torch.randn(4, 3, 40).to(dtype), torch.randn(4, 3, 30).to(dtype)
    grad[3, 1, 2] = torch.inf
    clipped = clipped_grad(nn.Linear(40, 30).to(dtype), given_gradient, 0.1)
    torch.testing.assert_close(clipped(x, grad).sum, clipped(x[:3], grad[:3]).sum)


@pytest.mark.parametrize("path", [contextlib.nullcontext, batchrules.portable])
def test_one_sample_moves_a_large_bfloat16_sum_by_the_bound(path):
    model, x = nn.Linear(48, 24).bfloat16(), (torch.randn(3000, 48) + 2).bfloat16()
    with path():
        whole, rest = (clipped_grad(model, output_loss, 1.0)(rows).sum for rows in (x, x[:-1]))
    assert length({name: whole[name] - rest[name] for name in whole}) <= 1.01


def test_a_scale_below_the_range_of_float32():
    clipped = clipped_grad(nn.Linear(12, 12, bias=False), given_gradient, 1e-6)
    for size in torch.linspace(1e18, 5e18, 9):
        assert length(clipped(size.repeat(1, 12), torch.full((1, 12), 3e18)).sum) == pytest.approx(
            1e-6, 1e-5
        )


def test_the_methods_of_lazy_grad(way):
    dtype, _ = way
    model, ids = LanguageModel().to(dtype), torch.randint(900, (3, 12))
    g = lazy_grad(model, lambda m, ids: m(ids))(ids)
    dense, weights = g.dense(), torch.tensor([0.3, -1e-6, 2e5])
    rows, row = flat(dense), lambda sums: flat({k: t[None] for k, t in sums.items()})[0]
    for found, expected in [
        (g.norms(), rows.norm(dim=1)),
        (g.gram(), rows @ rows.T),
        (g.dot({k: t[:1] for k, t in dense.items()}), rows @ rows[:1].T),
        (row(g.sum(weights)), weights.double() @ rows),
        (row(g.sum_of_squares()), rows.square().sum(0)),
    ]:
        assert_near(found, expected, 0.01)
    assert {t.dtype for t in [*g.sum().values(), *g.sum_of_squares().values()]} == {torch.float32}


def test_squares_of_small_float16_gradients():
    x = torch.ones(5, 20).half()
    found = lazy_grad(nn.Linear(20, 20).half(), given_gradient)(x, x / 2**14).sum_of_squares()
    assert all(torch.equal(t, torch.full_like(t, 5 / 2**28)) for t in found.values())


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
        counts = func.namespace == "aten" and not func.is_view and "view" not in func.name()
        self.calls += [(func.overloadpacket, [t.dtype for t in tensors])] * counts
        return result


def test_a_card_multiplies_in_bfloat16_with_few_launches():
    def launches(depth):
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(depth))).to("meta").bfloat16()
        clipped = clipped_grad(model, lambda m, x: m(x).sum(), 1.0)
        x = torch.empty(8, 16, 256, device="meta", dtype=torch.bfloat16)
        clipped(x)
        with Operators() as operators:
            clipped(x)
        return operators.calls

    shallow, deep = launches(2), launches(12)
    assert torch.float64 not in itertools.chain(*(dtypes for _, dtypes in deep))
    assert all(dtypes[:2] == [torch.bfloat16] * 2 for op, dtypes in deep if op in PRODUCTS)
    assert len(deep) - len(shallow) <= 10 * 9


@pytest.mark.parametrize("name", ["penalty", "laplacian", "convolutions"])
def test_a_loss_that_holds_a_derivative(way, name):
    (dtype, lost), (make, loss, batch, _) = way, DERIVATIVES[name]
    clipped = clipped_grad(make().to(dtype), loss, 0.03, strict=True)
    for row in batch().to(dtype).split(1):
        assert (1 - lost) * 0.03 < length(clipped(row).sum) <= 0.03 * (1 + 1e-6)


@pytest.mark.parametrize("name", [*USES, *DENSE_USES, *LAYERS])
@pytest.mark.parametrize("way", ["bfloat16, portable", "float16, portable", "tf32"], indirect=True)
def test_every_use_of_a_weight(way, name):
    dtype, _ = way
    if name in LAYERS:
        (make, draw), loss = LAYERS[name], output_loss
        model = make()
    else:
        (use, draw), model = (USES | DENSE_USES)[name], nn.ParameterList([torch.randn(40, 40) / 6])
        loss = lambda m, x: output_loss(lambda: use(m[0], x).sin())
    model, x = model.to(dtype), draw()
    x = x.to(dtype) if x.is_floating_point() else x
    try:
        expected = loop_gradients(model, loss, x)
    except RuntimeError:
        pytest.skip("it has float32 tensors of its own")
    clipped = clipped_grad(model, loss, 0.03, strict=True)
    found = flat({k: total[None] for k, total in clipped(x).sum.items()})[0]
    assert_near(found, 0.03 * F.normalize(flat(expected)).sum(0), 0.04)
    assert 0.98 * 0.03 < length(clipped(x[:1]).sum) <= 0.03
