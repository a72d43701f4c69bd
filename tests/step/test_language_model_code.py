"""What the code of today's language models does: each case stays vectorised, and as in a loop."""

import os

import pytest
import torch
import torch.nn.functional as F
from per_sample import assert_same, check, in_place_loop, output_loss
from torch import nn
from torch.nn.attention import flex_attention as flex

import batchrules
from batchrules.opinfo._run import run_operator

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # bitsandbytes would look for a kernel to download.


def finds_no_loop(model, loss, *batch):
    assert {o.cost for o in batchrules.diagnose(model, loss, *batch).obstacles} <= {"none"}


class Tiled(torch.autograd.Function):
    """A product through one buffer, tile by tile, as a trainer's chunked loss makes it."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        total, buffer = torch.zeros(len(x)), torch.empty(len(x), 3)
        for rows in weight.split(3):
            total += torch.mm(x, rows.T, out=buffer[:, : len(rows)]).exp().sum(1)
        return total

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        scaled, sums = (x @ weight.T).exp() * grad[:, None], torch.zeros(weight.shape)
        torch.addmm(sums, scaled.T, x, out=sums)
        return scaled @ weight, sums


def into_a_pair(model, x):
    values, places = torch.empty(1, 4), torch.empty(1, 4, dtype=torch.long)
    torch.max(x, 1, out=(values, places))
    return model(values * places).square().sum()


def into_nothing(model, x):
    return output_loss(model, torch.cat([x, x.sin()], out=torch.empty(0)))


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        product = torch.mm(x[0].T, x[0], out=torch.empty(4, 4))
    return output_loss(model, product)


OUT = {
    "tiles": lambda model, x: Tiled.apply(x[0], model.weight).log().sum(),
    "a pair": into_a_pair,
    "an empty tensor": into_nothing,
    "autocast": under_autocast,
    "a draw": lambda model, x: output_loss(model, x + torch.rand(4, out=torch.empty(4)).floor()),
}


@pytest.mark.parametrize("name", OUT)
def test_out(name):
    model, x = nn.Linear(4, 8), torch.randn(3, 5, 4)
    check(model, OUT[name], x)
    finds_no_loop(model, OUT[name], x)


def test_out_raises_and_promotes_as_in_a_loop():
    model, x = nn.Linear(4, 8), torch.randn(3, 5, 4)
    recorded = lambda model, x: torch.sin(model(x), out=torch.empty(1, 5, 8)).sum()
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        batchrules.per_sample_grad(model, recorded)(x)

    def widened(model, x):  # In float16 the sum would overflow.
        sums = torch.sum((x.abs() + 3e4).half(), 1, out=torch.empty(1, 4))
        return output_loss(model, sums)

    with pytest.warns(UserWarning, match="runs a loop"):
        found = batchrules.per_sample_grad(model, widened)(x)
    assert_same(found, in_place_loop(model, widened, x))


def test_a_retained_gradient_can_be_read():
    def loss(model, x):
        hidden = model[0](x)
        hidden.retain_grad()
        score = model[1:](hidden).square().sum()
        torch.autograd.grad(score, model[0].bias, retain_graph=True)
        return score + (hidden * hidden.grad.clone()).sum()

    model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(3, 4)
    check(model, loss, x)
    finds_no_loop(model, loss, x)


def test_diagnose_finds_no_loop_in_a_loss_on_forces():
    def by_autograd(model, x):
        return torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0].norm()

    by_transform = lambda model, x: torch.func.jacrev(model)(x).norm()
    model, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)), torch.randn(4, 6, 3)
    for loss in by_autograd, by_transform:
        assert batchrules.diagnose(model, loss, x).obstacles == []
        with_numpy = lambda model, x, loss=loss: x.numpy().sum() * loss(model, x)
        (obstacle,) = batchrules.diagnose(model, with_numpy, x).obstacles
        assert "numpy" in obstacle.what


@pytest.mark.parametrize("nested", [False, True])
def test_a_weight_of_4_bits(nested):
    layers = pytest.importorskip("bitsandbytes").nn
    frozen = lambda: layers.Linear4bit(64, 64, False, compress_statistics=nested).to("cpu")
    model = nn.Sequential(frozen(), nn.Linear(64, 64), frozen().requires_grad_(False))
    x = torch.randn(3, 2, 64)
    found = batchrules.per_sample_grad(model, output_loss, strict=True)(x)
    assert_same(found, in_place_loop(model, output_loss, x))
    with batchrules.disabled(), batchrules.strict(), pytest.raises(RuntimeError, match="fallback"):
        torch.vmap(model[0])(x)


def test_the_rule_for_4_bits():
    pytest.importorskip("bitsandbytes")
    assert run_operator("bitsandbytes::gemm_4bit").failures == []


class Attention(nn.Module):
    """Causal, with a length for each sample and a learnt bias for each distance."""

    def __init__(self, flexible):
        super().__init__()
        self.flexible, self.heads = flexible, nn.Linear(4, 4 * 16)
        self.bias = nn.Parameter(torch.randn(6))

    def forward(self, x, length):
        query, key, value = self.heads(x).view(1, 6, 4, 16).transpose(1, 2).split([2, 1, 1], 1)
        sees = lambda b, h, i, j: (j <= i) & (j < length[b])
        scored = lambda score, b, h, i, j: score + self.bias[(i - j).abs()]
        if self.flexible:
            mask = flex.create_block_mask(sees, 1, None, 6, 6, device="cpu")
            return flex.flex_attention(query, key, value, scored, mask, enable_gqa=True)
        i, j = torch.arange(6)[:, None], torch.arange(6)
        added = scored(0, 0, 0, i, j).masked_fill(~sees(0, 0, i, j), -torch.inf)
        return F.scaled_dot_product_attention(query, key, value, added, enable_gqa=True)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_gives_what_its_operator_gives():
    """With a row that sees nothing, and heads that lie inside the rows."""
    mask = flex.create_block_mask(lambda b, h, i, j: j < i, None, None, 6, 6, device="cpu")
    statistics = flex.AuxRequest(lse=True)

    def loss(model, x):
        heads = x.transpose(1, 2)
        capped = lambda score, *_: score.tanh()
        y, more = flex.flex_attention(heads, heads, heads, capped, mask, return_aux=statistics)
        y = y + more.lse.exp()[..., None]
        return output_loss(model, y.transpose(1, 2).view(1, 6, 32))

    with torch.compiler.set_stance("force_eager"):
        check(nn.Linear(32, 2), loss, torch.randn(3, 6, 2, 16))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(monkeypatch):
    model, batch = Attention(flexible=False), (torch.randn(3, 6, 4), torch.tensor([6, 2, 4]))
    expected, model.flexible = in_place_loop(model, output_loss, *batch), True
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        batchrules.per_sample_grad(model, output_loss)(*batch)
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # As on a GPU.
    assert_same(batchrules.per_sample_grad(model, output_loss, strict=True)(*batch), expected)
    finds_no_loop(model, output_loss, *batch)
