"""The methods of lazy_grad's result that serve K-FAC and its relatives."""

import pytest
import stand_in
import torch
import torch.nn.functional as F
from curvature import (
    assert_covariances,
    assert_result,
    check_curvature,
    check_transformed,
    loop_covariances,
)
from per_sample import NumpyDouble, loop_gradients, output_loss
from reductions import assert_near, factored_names
from torch import nn

from batchrules import lazy_grad

pytestmark = pytest.mark.any_device


class Conv1D(nn.Module):
    """Its weight is [in, out], as in GPT-2."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / 3)

    def forward(self, x):
        return x @ self.weight


class Text(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.table, self.head = nn.Embedding(30, 8), nn.Linear(8, 30, bias=False)
        self.mlp = nn.Sequential(Conv1D(8, 12), nn.Tanh(), nn.Linear(12, 8), nn.LayerNorm(8))
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.mlp(self.table(ids)))


def text_loss(model, ids, labels):
    return F.cross_entropy(model(ids)[0], labels[0], reduction="sum")


def padded_text():
    ids, lengths = torch.randint(30, (5, 6)), torch.tensor([6, 2, 4, 1, 6])
    return ids, torch.randint(30, (5, 6)).masked_fill(torch.arange(6) >= lengths[:, None], -100)


def cut_loss(model, ids, labels):
    """Each length is a part of its own."""
    length = int((labels >= 0).sum())
    return text_loss(model, ids[:, :length], labels[:, :length])


def penalised(model, ids, labels):
    return cut_loss(model, ids, labels) + model.mlp[2].weight.square().sum()


def images():
    model = nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(6, 6, (3, 2), stride=2, dilation=(1, 2), groups=3),
        nn.ConvTranspose2d(6, 4, 3, stride=2, groups=2),
    )
    return (
        model,
        lambda model, x: output_loss(lambda x: model(x)[..., :3], x),
        torch.randn(3, 2, 7, 9),
    )


def reused():
    layer = nn.Linear(5, 5)
    return nn.Sequential(layer, nn.Tanh(), layer), output_loss, torch.randn(4, 3, 5)


def zero_inputs(layer, *shape):
    """Their gradients count, though they add nothing to the weight's."""
    x = torch.randn(3, *shape)
    x[1] = 0
    return layer, lambda model, x: model(x)[:, :2].exp().sum(), x


CASES = {
    "zeros in a linear layer": lambda: zero_inputs(nn.Linear(4, 5), 3, 4),
    "zeros in a transposed one": lambda: zero_inputs(Conv1D(4, 5), 3, 4),
    "zeros in a convolution": lambda: zero_inputs(nn.Conv2d(2, 3, 2), 2, 4, 4),
    "tied": lambda: (Text(True), text_loss, *padded_text()),
    "untied": lambda: (Text(False), text_loss, *padded_text()),
    "split": lambda: (Text(True), cut_loss, *padded_text()),
    "penalty": lambda: (Text(True), penalised, *padded_text()),
    "alone": lambda: (Text(True), penalised, *(t[:1] for t in padded_text())),
    "images": images,
    "reused": reused,
}
TABLES = "table.weight", "head.weight"


def kept(model, loss, *batch):
    return lazy_grad(model, loss, keep_factors=True)(*batch)


@pytest.mark.parametrize("case", CASES)
def test_against_the_loop(case):
    check_curvature(*CASES[case](), tables=TABLES)


def test_padding_adds_nothing_and_batches_add_up():
    model, (ids, labels) = Text(False), padded_text()
    expected = {}
    for row, length in enumerate((labels >= 0).sum(1)):
        one = kept(model, text_loss, ids[row, None, :length], labels[row, None, :length])
        for name, pair in one.covariances().items():
            expected[name] = [a + b for a, b in zip(pair, expected.get(name, (0, 0)))]
    assert_covariances(kept(model, text_loss, ids, labels).covariances(), expected)


@pytest.mark.cpu_only
def test_wide_layers_and_many_patches(monkeypatch):
    monkeypatch.setattr("batchrules._reductions.arithmetic._CPU_TILE", 2**10)
    model = nn.Sequential(nn.Conv2d(45, 410, 3, padding=1), nn.Tanh(), nn.Linear(9, 600))
    loss = lambda model, x: model(x)[:, :400].square().mean()
    x = torch.randn(3, 45, 8, 9)
    found = kept(model, loss, x).covariances()
    assert_covariances(found, loop_covariances(model, loss, x))


def test_blocks_of_rows_are_layers_of_their_own():
    fused, apart = (
        nn.Linear(4, 6, bias=False),
        nn.ModuleList(nn.Linear(4, n, False) for n in (2, 4)),
    )
    fused.weight.data = torch.cat([layer.weight.data for layer in apart])

    def loss(model, x, y):
        a, b = model.weight.split([2, 4])
        return F.linear(x, a).sin().sum() * F.linear(y, b).sin().sum()

    batch = torch.randn(3, 2, 4), torch.randn(3, 5, 4)
    found = loop_covariances(
        apart, lambda m, x, y: m[0](x).sin().sum() * m[1](y).sin().sum(), *batch
    )
    lefts, rights = zip(found["0.weight"], found["1.weight"])
    g = kept(fused, loss, *batch)
    assert_covariances(g.covariances(), {"weight": (torch.block_diag(*lefts), sum(rights))})
    check_transformed(g, loop_gradients(fused, loss, *batch))


@pytest.mark.parametrize("kind", ["experts", "chunked head"])
def test_weights_that_are_formed_by_tiles(kind):
    if kind == "experts":
        model = nn.ParameterDict({"w": torch.randn(4, 16, 12)})
        loss = lambda model, x, ids: torch.bmm(x[0, :, None], model.w[ids[0]]).sin().sum()
    elif hasattr(F, "linear_cross_entropy"):
        model, options = (
            nn.ParameterDict({"w": torch.randn(200, 16)}),
            nn.LinearCrossEntropyOptions(),
        )
        loss = lambda model, x, ids: F.linear_cross_entropy(x[0], model.w, ids[0], options=options)
    else:
        pytest.skip("torch lacks it")
    batch = torch.randn(3, 16, 16), torch.randint(4, (3, 16))
    g, expected = kept(model, loss, *batch), loop_gradients(model, loss, *batch)
    assert g._gradients["w"].deferred
    with pytest.raises(ValueError, match=r"no parameter that the loss has used \(w\)"):
        g.covariances()
    check_transformed(g, expected)
    assert_result(g.to("cpu"), expected)


def test_a_vocabulary_is_told_from_an_inner_width():
    model = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 12), nn.Linear(12, 4))
    g = kept(model, output_loss, torch.randint(12, (2, 3)))
    assert list(g.covariances()) == ["1.weight", "2.weight"]
    with pytest.raises(ValueError, match="Pass a max_side"):
        g.covariances(max_side=11)
    with pytest.raises(ValueError, match="too long"):
        kept(nn.Linear(2, 2**14 + 1), output_loss, torch.randn(2, 2)).covariances()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(dtype):
    model, x = (
        nn.Sequential(nn.Linear(6, 9), Conv1D(9, 4)).to(dtype),
        torch.randn(3, 5, 6).to(dtype),
    )
    loss = lambda model, x: model(x).sin().sum()
    g, tolerance = kept(model, loss, x), max(2 * torch.finfo(dtype).eps, 1e-12)
    found = g.covariances()
    assert {m.dtype for pair in found.values() for m in pair} == {g.sum()["0.weight"].dtype}
    assert_covariances(found, loop_covariances(model, loss, x), tolerance)
    left, right = torch.randn(9, 9).double() * 1e6, torch.randn(2, 6).double()
    expected = left @ loop_gradients(model, loss, x)["0.weight"].double().sum(0) @ right.T
    assert_near(g.transformed({"0.weight": (left, right)}).sum()["0.weight"], expected, tolerance)


def test_transformed_multiplies_the_factors_and_their_covariances():
    g = kept(Text(True), text_loss, *padded_text())
    maps = {"mlp.0.weight": (torch.randn(2, 8), torch.randn(3, 12)), "mlp.2.bias": (None, None)}
    small = g.transformed(maps)
    assert factored_names(small) == factored_names(g)
    expected = g.covariances()
    expected["mlp.0.weight"] = [
        m @ c @ m.T for m, c in zip(*(d["mlp.0.weight"] for d in (maps, expected)))
    ]
    assert_covariances(small.covariances(), expected)
    assert all(
        torch.equal(a, small.dense()[k]) for k, a in g.dense().items() if k != "mlp.0.weight"
    )


def test_a_square_map_keeps_the_shape_even_of_a_complex_parameter():
    model = nn.Linear(3, 2, dtype=torch.complex64)
    g = kept(model, lambda model, x: model(x).abs().sum(), torch.randn(4, 3, dtype=torch.complex64))
    doubled = g.transformed({"weight": (2 * torch.eye(2), torch.eye(6))}).dense()["weight"]
    torch.testing.assert_close(doubled, 2 * g.dense()["weight"])


def test_select_takes_paths_and_shares_memory():
    g = lazy_grad(Text(True), text_loss)(*padded_text())
    assert list(g.select(["mlp.3", "head"]).sum()) == ["table.weight", "mlp.3.weight", "mlp.3.bias"]
    assert list(g.select("").sum()) == list(g.sum())
    mlp, rest = g.select("mlp"), g.select(name for name in ["head.weight"])
    torch.testing.assert_close(mlp.project(32) + rest.project(32), g.project(32))
    assert (
        mlp.losses is g.losses and rest._gradients["table.weight"] is g._gradients["table.weight"]
    )
    with pytest.raises(ValueError, match="'head' is no trainable parameter"):
        mlp.select("head")


@pytest.mark.cpu_only
def test_to_moves_a_shared_input_once_and_the_outputs_too():
    model = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 5)])

    def loss(model, x):
        hidden = x.sin()
        return sum(layer(hidden).sin().sum() + layer.weight.norm() for layer in model), {"x": x[0]}

    g = lazy_grad(model, loss, has_aux=True, keep_factors=True)(torch.randn(3, 2, 4))
    moved = g.to("meta")
    assert moved.losses.is_meta and moved.aux["x"].is_meta and g.losses.is_cpu
    assert moved.covariances()["0.weight"][0].is_meta and moved.sum()["1.bias"].is_meta
    first, second = (moved._gradients[f"{i}.weight"] for i in (0, 1))
    assert first.blocks[0].right is second.blocks[0].right and first.dense.stride(0) == 0


@pytest.mark.stand_in_only
def test_nothing_waits_for_the_device():
    g = kept(Text(True), text_loss, *padded_text())
    before = stand_in.waits()
    g.select("mlp").transformed(g.covariances()).sum_of_squares()
    assert stand_in.waits() == before


def test_an_empty_batch():
    g = kept(Text(True), text_loss, *(t[:0] for t in padded_text()))
    assert g.covariances() == {}
    small = g.select("mlp.2").transformed({"mlp.2.weight": (torch.ones(2, 8), None)}).to("cpu")
    assert small.dense()["mlp.2.weight"].shape == (0, 2, 12)
    assert not small.sum_of_squares()["mlp.2.weight"].any() and small.norms().shape == (0,)


@pytest.mark.filterwarnings("ignore:lazy_grad")
def test_a_loop_has_no_covariances_but_can_be_transformed():
    model, x = nn.Linear(3, 4), torch.randn(3, 3)
    loss = lambda model, x: NumpyDouble.apply(model(x)).sin().sum()
    g = kept(model, loss, x)
    with pytest.raises(RuntimeError, match="ran as a loop"):
        g.select("weight").covariances()
    check_transformed(g, loop_gradients(model, loss, x))


def test_a_changed_factor_is_noticed_by_all_that_share_it():
    model, extra = nn.Linear(3, 4), torch.randn(2, 3)
    loss = lambda model, x: (model(extra).sum(0) * x).sin().sum()
    x = torch.randn(3, 4)
    g = kept(model, loss, x)
    part = g.select("weight")
    assert_result(part, {"weight": loop_gradients(model, loss, x)["weight"]})
    extra += 1
    for call in part.covariances, lambda: g.select("weight"), lambda: g.to("cpu"):
        with pytest.raises(RuntimeError, match="changed in place"):
            call()


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda g: g.covariances(), ValueError, "keep_factors=True"),
        (lambda g: g.select([]), ValueError, "empty"),
        (lambda g: g.select("weigh"), ValueError, "'weigh' is no"),
        (lambda g: g.select(nn.Tanh()), TypeError, "strings, not Tanh"),
        (lambda g: g.transformed([]), TypeError, "map names to pairs"),
        (lambda g: g.transformed({"w": (None, None)}), ValueError, "no parameter 'w'"),
        (lambda g: g.transformed({"weight": torch.eye(2)}), TypeError, "a pair"),
        (lambda g: g.transformed({"weight": (None, 1)}), TypeError, "real tensor, not int"),
        (lambda g: g.transformed({"weight": (torch.eye(3), None)}), ValueError, r"\[3, 2\], not"),
        (lambda g: g.transformed({"bias": (None, torch.ones(0, 2))}), ValueError, "shape"),
        (lambda g: g.to(torch.float16), TypeError, "a device"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(lazy_grad(nn.Linear(3, 2), output_loss)(torch.randn(2, 3)))
