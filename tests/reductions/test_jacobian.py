"""lazy_jacobian, against a loop over the samples and their outputs."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from curvature import assert_covariances, assert_result, check_transformed
from per_sample import NumpyDouble, assert_same, counted
from reductions import assert_near, factored_names, flat, weighted
from test_curvature import Conv1D, Text, images
from test_derivatives import perceptron, slope
from torch import nn
from torch.utils.checkpoint import checkpoint

from batchrules import lazy_grad, lazy_jacobian
from batchrules._reductions import arithmetic

pytestmark = pytest.mark.any_device


def loop_jacobian(model, function, x):
    """{name: [B * K, *shape]}, and the outputs."""
    model = copy.deepcopy(model)
    named, rows, outputs = dict(model.named_parameters()), [], []
    for sample in x.split(1):
        for output in function(model, sample.clone()).flatten():
            model.zero_grad()
            output.backward(retain_graph=True)
            rows.append([torch.zeros_like(p) if p.grad is None else p.grad for p in named.values()])
            outputs.append(output.detach())
    return dict(zip(named, map(torch.stack, zip(*rows)))), torch.stack(outputs)


def logits(model, x):
    return model(x).flatten()[:3].sin()


def wide():
    layers = nn.Linear(24, 32), nn.Tanh(), Conv1D(32, 40), nn.LayerNorm(40), nn.Linear(40, 3)
    return nn.Sequential(*layers)


def by_branch(model, x):
    return model(x if x.sum() > 0 else x[:, :1]).sum(1)


def both_ways(model, x):
    return F.linear(model(x).sin(), model.weight.T)[0, 0, :3]


def with_a_hook():
    model = wide()
    model[0].weight.register_hook(lambda grad: grad)
    return model


def forces(model, x):
    return slope(model(x.requires_grad_()), x)


def two_signs():
    return torch.randn(4, 2, 24) + torch.tensor([1, -1, -1, 1])[:, None, None]


ROWS = lambda: torch.randn(4, 24)
CASES = {
    "perceptron": lambda: (wide(), lambda m, x: m(x), ROWS()),
    "one output": lambda: (wide(), lambda m, x: m(x).sum(), ROWS()),
    "one sample": lambda: (wide(), lambda m, x: m(x), ROWS()[:1]),
    "split": lambda: (wide(), by_branch, two_signs()),
    "hook": lambda: (with_a_hook(), logits, ROWS()),
    "both ways": lambda: (nn.Linear(24, 30), both_ways, two_signs()),
    "penalty": lambda: (wide(), lambda m, x: m(x) + m[0].weight.square().mean(), ROWS()),
    "checkpoint": lambda: (wide(), lambda m, x: checkpoint(m, x, use_reentrant=False), ROWS()),
    "images": lambda: (images()[0], lambda m, x: m(x)[0, :, 1:3, 2], images()[2]),
    "tied text": lambda: (Text(True), lambda m, x: m(x)[0, :, :2], torch.randint(5, (3, 3))),
    "recurrent": lambda: (nn.LSTM(24, 20), lambda m, x: m(x[0])[0][:, :2], two_signs()),
    "attention": lambda: (
        nn.TransformerEncoderLayer(24, 2, 32, 0, batch_first=True),
        logits,
        two_signs(),
    ),
    "derivative": lambda: (perceptron(), forces, torch.randn(3, 2)),
}


def check(g, expected):
    assert_result(g, expected)
    weights = torch.randn(len(g), 2)
    for i, column in enumerate(weights.T):
        assert_same({k: s[i] for k, s in g.sum(weights).items()}, weighted(expected, column))
    assert_near(
        g.dot({k: e[:1] for k, e in expected.items()}), flat(expected) @ flat(expected)[:1].T
    )


@pytest.mark.parametrize("keep_factors", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_against_the_loop(case, keep_factors, monkeypatch):
    monkeypatch.setattr(arithmetic, "_CPU_TILE", 20 if case == "perceptron" else 2**19)
    model, function, x = CASES[case]()
    expected, outputs = loop_jacobian(model, function, x)
    g = lazy_jacobian(model, function, strict=True, keep_factors=keep_factors)(x)
    assert len(g) == len(outputs) and (factored_names(g) or not keep_factors)
    torch.testing.assert_close(g.losses, outputs)
    check(g, expected)
    count, rows = len(g) // len(x), flat(expected)
    for index in slice(-count, None), slice(1, None, 2), [-1, 0, 0]:
        assert_near(g.gram(g[index]), rows @ rows[index].T)
        assert_near(g[index].gram(g), rows[index] @ rows.T)


def test_covariances_maps_and_scores_by_token_are_those_of_repeated_rows():
    model, x = wide(), two_signs()
    g = lazy_jacobian(model, lambda m, x: m(x).sum(1), keep_factors=True)(x)
    one = lambda m, x, k: m(x).sum(1).gather(1, k[:, None]).sum()
    rows = lazy_grad(model, one, keep_factors=True)(x.repeat_interleave(3, 0), torch.arange(12) % 3)
    assert_covariances(g.covariances(), rows.covariances())
    check_transformed(g, rows.dense())
    names = list(g.covariances())
    queries = rows.select(names)[:2].dense()
    assert_near(*(each.select(names).dot(queries, by_token=True) for each in (g, rows)))


@pytest.mark.parametrize("split", [False, True])
def test_there_is_one_forward_pass_and_an_input_is_held_once(split):
    def size(count):
        function = counted(lambda m, x: m(x * (2 if split and x.sum() > 0 else 1))[:, :count])
        rows_of, file = lazy_jacobian(nn.Linear(4000, 8), function), io.BytesIO()
        rows_of(x)
        function.runs.clear()
        torch.save(rows_of(x), file)
        assert split or len(function.runs) == 1
        return file.tell()

    x = torch.randn(6, 4000) + torch.tensor([1, -1] * 3)[:, None]
    assert size(8) < 1.1 * size(1) < 1.3 * x.nbytes


@pytest.mark.filterwarnings("ignore:lazy_jacobian runs a loop")
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: NumpyDouble.apply(m(x)),
        lambda m, x: NumpyDouble.apply(m(x)) if x.sum() > 0 else m(x),
        lambda m, x: checkpoint(m, x.requires_grad_(), use_reentrant=True),
    ],
    ids=["all", "some", "reentrant"],
)
def test_samples_that_run_as_a_loop(function):
    model, x = wide(), two_signs()[:, 0]
    expected, outputs = loop_jacobian(model, function, x)
    rows_of = lazy_jacobian(model, function)
    for _ in range(2):
        check(g := rows_of(x), expected)
        torch.testing.assert_close(g.losses, outputs)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_outputs_of_a_sample_share_its_dropout(checkpointed):
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(40, 3, bias=False))
    function = lambda m, x: checkpoint(m, x, use_reentrant=False) if checkpointed else m(x)
    g = lazy_jacobian(model, function, strict=True)(torch.ones(4, 40))
    assert_near(g.dot({"1.weight": model[1].weight.detach()[None]})[:, 0], g.losses)
    masks = g.dense()["1.weight"].sum(1).view(4, 3, 40)
    assert (masks == masks[:, :1]).all() and not (masks == masks[:1]).all()


@pytest.mark.cpu_only
def test_autocast():
    model, x = wide(), ROWS()
    function = torch.autocast("cpu", torch.bfloat16)(lambda m, x: m(x))
    g = lazy_jacobian(model, function, strict=True)(x)
    assert_result(g, loop_jacobian(model, function, x)[0], 3e-2)
    assert_near(g.sum(torch.ones(12, 1))["0.weight"][0], g.dense()["0.weight"].sum(0), 1e-2)


def test_the_aux_has_a_row_for_each_sample():
    x, rows_of = ROWS(), lazy_jacobian(wide(), lambda m, x: (m(x), {"x": x[0]}), has_aux=True)
    assert torch.equal(rows_of(x).aux["x"], x)
    assert torch.equal(rows_of(x)[[0, 2, 3, 11]].aux["x"], x[[0, 0, 1, 3]])
    empty = rows_of(x[:0])
    assert len(empty) == 0 and empty.gram().shape == (0, 0) and empty.aux["x"].shape == (0, 24)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda m, x: (m(x), m(x)), "returns tuple"),
        (lambda m, x: m(x).argmax(), "returns a tensor of torch.int64"),
        (lambda m, x: m(x)[:, :0], r"shape \[1, 0\]"),
        (lambda m, x: m(x)[:, : 2 if x.sum() > 0 else 3], "equally many numbers"),
        (lambda m, x: x, "does not depend on any trainable parameter"),
    ],
)
def test_bad_outputs(function, message):
    with pytest.raises(ValueError, match=f"lazy_jacobian: .*{message}"):
        lazy_jacobian(wide(), function)(two_signs()[:, 0])
