"""Scores by token, several sums, indexing, and results in files."""

import copy
import cProfile
import io
import pstats
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from curvature import assert_result
from per_sample import NumpyDouble, assert_same, loop_gradients, output_loss
from reductions import assert_near, flat, weighted
from torch import nn

from batchrules import clipped_grad, lazy_grad

pytestmark = pytest.mark.any_device


class Tagger(nn.Module):
    """A tied table, a layer that is used twice, and a convolution that keeps the length."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(12, 6, padding_idx=0), nn.Linear(6, 12, bias=False)
        self.twice, self.unused = nn.Linear(6, 6), nn.Linear(2, 2, bias=False)
        self.filters = nn.Conv1d(6, 6, 3, padding=1, groups=2, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.twice(self.twice(self.table(ids)).tanh())
        return self.head(self.filters(x.mT).mT.sin())


WEIGHTS = ["table", "twice.weight", "filters", "unused"]


def tagging(model, ids):
    return F.cross_entropy(model(ids)[0], ids[0].roll(1))


def by_branch(model, ids):
    return tagging(model, ids) * (2 if ids[0, 0] > 2 else 1)


def penalised(model, ids):
    return tagging(model, ids) + model.twice.weight.square().sum()


def text():
    """Tokens repeat within a row, and the rows alternate between the branches."""
    return torch.tensor([[1, 3, 3, 0, 5], [4, 4, 2, 4, 0], [2, 0, 7, 7, 1], [9, 1, 1, 2, 9]])


def loop_scores(model, loss, ids, queries):
    """[B, T, Q]. A position's share is its outputs' gradient times their change by a query."""
    model, scores = copy.deepcopy(model), torch.zeros(*ids.shape, len(queries["table.weight"]))
    names = {parameter: name for name, parameter in model.named_parameters()}

    def hook(layer, inputs, output):
        if (own := queries.get(names[layer.weight])) is None:
            return
        x, dim = inputs[0].detach(), 1 if layer is model.filters else 2
        change = {
            nn.Embedding: lambda query: query[x] * (x != 0)[..., None],
            nn.Linear: lambda query: F.linear(x, query),
            nn.Conv1d: lambda query: F.conv1d(x, query, padding=1, groups=2),
        }[type(layer)]

        def add(grad):
            shares = torch.stack([(grad * change(query)).sum(dim)[0] for query in own], 1)
            scores[row, : len(shares)] += shares

        output.register_hook(add)

    for layer in model.children():
        layer.register_forward_hook(hook)
    for row in range(len(ids)):
        loss(model, ids[row : row + 1]).backward()
    return scores


def queries_for(g, count):
    return {name: torch.randn(count, *total.shape) for name, total in g.sum().items()}


@pytest.mark.parametrize("loss", [tagging, by_branch])
@pytest.mark.parametrize("count", [1, 9])
def test_scores_by_token(loss, count):
    model, ids = Tagger(), text()
    g = lazy_grad(model, loss, keep_factors=True)(ids).select(WEIGHTS)
    queries = queries_for(g, count)
    scores = g.dot(queries, by_token=True)
    assert_near(scores, loop_scores(model, loss, ids, queries))
    assert_near(scores.sum(1), g.dot(queries))
    assert_near(g[[2, 1]].dot(queries, by_token=True), scores[[2, 1]])
    doubled = g.transformed({"table.weight": (2 * torch.eye(12), None)}).select("table")
    own = {"table.weight": queries["table.weight"]}
    assert_near(doubled.dot(own, by_token=True), 2 * g.select("table").dot(own, by_token=True))


def test_scores_by_token_of_samples_that_differ_in_length():
    model, ids = Tagger(), text()
    loss = lambda model, ids: tagging(model, ids if ids[0, 0] > 2 else ids[:, :3])
    g = lazy_grad(model, loss, keep_factors=True)(ids).select(WEIGHTS)
    queries = queries_for(g, 2)
    assert_near(g.dot(queries, by_token=True), loop_scores(model, loss, ids, queries))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="torch lacks it")
def test_scores_by_token_of_a_chunked_head():
    model, x, y = nn.Linear(8, 200, bias=False), torch.randn(3, 16, 8), torch.randint(200, (3, 16))
    options = nn.LinearCrossEntropyOptions()
    chunked = lambda m, x, y: F.linear_cross_entropy(x[0], m.weight, y[0], options=options)
    plain = lambda m, x, y: F.cross_entropy(m(x[0]), y[0])
    found, expected = (lazy_grad(model, f, keep_factors=True)(x, y) for f in (chunked, plain))
    queries = queries_for(found, 2)
    assert found._gradients["weight"].deferred
    found = reloaded(found).to(x.device)
    assert_near(found.dot(queries, by_token=True), expected.dot(queries, by_token=True))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_positions_of_a_recurrent_layer_are_its_steps_in_both_directions(kind):
    model, x = kind(4, 5, bias=False, batch_first=True, bidirectional=True), torch.randn(3, 6, 4)
    g = lazy_grad(model, lambda m, x: m(x)[0][:, 2].sum(), keep_factors=True)(x)
    # The output at step 2 depends on the steps before it, in that direction. The first has h = 0.
    steps = {"ih_l0": [0, 1, 2], "hh_l0": [1, 2], "ih_l0_reverse": [2, 3, 4, 5]}
    for name, expected in (steps | {"hh_l0_reverse": [2, 3, 4]}).items():
        own = g.select(f"weight_{name}")
        scores = own.dot(queries := queries_for(own, 1), by_token=True)
        assert [step for step in range(6) if scores[:, step].any()] == expected
        assert_near(scores.sum(1), own.dot(queries))


def pooled(model, ids):
    return model.twice(model.table(ids).mean(1)).sin().sum()


def unequal_uses(model, ids):
    return model.twice(model.table(ids)).sin().sum() + pooled(model, ids[:, :2])


@pytest.mark.parametrize(
    "loss, names, message",
    [
        (tagging, "", "twice.bias, which has no factors for each position. Use select"),
        (penalised, WEIGHTS, "twice.weight, which has no factors"),
        (pooled, WEIGHTS, "twice.weight, which has 1 position, where others have 5. Use select"),
        (unequal_uses, WEIGHTS, "table.weight, which has no factors .* same goes for twice.weight"),
    ],
)
def test_a_parameter_without_the_positions_is_named(loss, names, message):
    model, ids = Tagger(), text()
    g = lazy_grad(model, loss, keep_factors=True)(ids)
    assert_result(g, loop_gradients(model, loss, ids))
    with pytest.raises(ValueError, match=message):
        g.select(names).dot(queries_for(g.select(names), 1), by_token=True)


@pytest.mark.filterwarnings("ignore:lazy_grad")
def test_scores_by_token_need_factors():
    model, x = nn.Linear(3, 4, bias=False), torch.randn(2, 5, 3)
    queries = {"weight": torch.ones(1, 4, 3)}
    with pytest.raises(ValueError, match="keep_factors=True"):
        lazy_grad(model, output_loss)(x).dot(queries, by_token=True)
    looped = lazy_grad(model, lambda m, x: NumpyDouble.apply(m(x)).sum(), keep_factors=True)(x)
    with pytest.raises(RuntimeError, match="ran as a loop"):
        looped.dot(queries, by_token=True)


@pytest.mark.parametrize("keep_factors", [False, True])
@pytest.mark.parametrize("loss", [by_branch, penalised])
@pytest.mark.parametrize("count", [1, 9])
def test_several_sums(count, loss, keep_factors):
    model, ids, weights = Tagger(), text(), torch.randn(4, count)
    g, rows = (
        lazy_grad(model, loss, keep_factors=keep_factors)(ids),
        loop_gradients(model, loss, ids),
    )
    assert_same(g.sum(weights), weighted(rows, weights.T))
    assert_same(g.sum(dict.fromkeys(rows, weights)), weighted(rows, weights.T))
    vectors = queries_for(g, count)
    assert_near(flat(g.sum(g.dot(vectors))), flat(vectors) @ flat(rows).T @ flat(rows))
    assert g.sum(weights[:, :0])["twice.bias"].shape == (0, 6)
    assert g[:0].sum(weights[:0])["filters.weight"].shape == (count, 6, 3, 3)


@pytest.mark.parametrize("loss", [by_branch, penalised])
def test_indexing(loss):
    model, ids = Tagger(), text()
    g = lazy_grad(model, lambda m, x: (loss(m, x), [x]), has_aux=True, keep_factors=True)(ids)
    rows, numbers = loop_gradients(model, loss, ids), list(range(4))
    slices = slice(1, 3), slice(None, None, -2), slice(-3, 9, 2)
    cases = [(each, numbers[each]) for each in slices] + [(-1, [3]), ([3, -4, 3], [3, 0, 3])]
    cases += [(torch.tensor([2, 1]), [2, 1]), (torch.arange(4) != 1, [0, 2, 3])]
    cases += [(np.arange(4)[::-1], [3, 2, 1, 0]), ((np.arange(4) < 1)[::-1], [3])]
    for index, chosen in cases:
        assert len(g[index]) == len(chosen)
        assert_result(g[index], {name: each[chosen] for name, each in rows.items()})
        assert torch.equal(g[index].losses, g.losses[chosen])
        assert torch.equal(g[index].aux[0][:, 0], ids[chosen])
    assert [len(each) for each in g] == [1] * len(g)
    assert g[[]].gram(g).shape == g[2:2].gram(g).shape == (0, 4)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda g: g[4], IndexError, "out of bounds"),
        (lambda g: g[[True, False]], IndexError, "mask"),
        (lambda g: g["twice"], TypeError, "use select"),
        (lambda g: g[0, 1], TypeError, "of one dimension"),
        (lambda g: g[0.5], TypeError, "an integer"),
        (lambda g: g[None], TypeError, "an integer"),
        (lambda g: g.sum(torch.ones(3, 2)), ValueError, r"\[4, Q\] for Q sums, not \[3, 2\]"),
        (lambda g: g.sum(torch.ones(())), ValueError, r"shape \[4\], or"),
        (lambda g: g.sum(torch.ones(4, 2, 2)), ValueError, "must have the shape"),
        (lambda g: g.dot(g.sum()), ValueError, r"lacks the first dimension.*query\[None\]"),
        (lambda g: g.select("twice.bias").covariances(), ValueError, r"has used \(twice.bias\)"),
        (lambda g: g.covariances(max_side=2), ValueError, "Pass a max_side"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(lazy_grad(Tagger(), tagging, keep_factors=True)(text()))


def test_an_unused_weight_has_no_covariances_and_is_no_error():
    g = lazy_grad(Tagger(), tagging, keep_factors=True)(text())
    assert g.select("unused").covariances() == {}


def reloaded(g, **options):
    file = io.BytesIO()
    torch.save(g.to("cpu"), file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("loss", [by_branch, penalised])
def test_a_saved_result_loads_with_the_defaults(loss):
    model, ids = Tagger(), text()
    g = lazy_grad(model, loss, keep_factors=True)(ids)
    assert_result(reloaded(g), loop_gradients(model, loss, ids))
    assert reloaded(g, map_location="meta").sum()["twice.weight"].is_meta


@pytest.mark.cpu_only
@pytest.mark.parametrize("loss", [tagging, penalised])
def test_a_slice_is_saved_without_the_other_rows(loss):
    model, ids = Tagger(), text()
    g = lazy_grad(model, loss, keep_factors=True)(ids)
    rows = loop_gradients(model, loss, ids)
    assert_result(reloaded(g[1:2]), {name: each[1:2] for name, each in rows.items()})

    def stored(result):
        held = (t for each in reloaded(result)._gradients.values() for t in each.tensors())
        return sum({t.data_ptr(): t.untyped_storage().nbytes() for t in held}.values())

    assert stored(g[1:2]) <= stored(g[[1]]) < stored(g)


def test_a_loss_of_several_numbers_is_pointed_to_the_jacobian():
    with pytest.raises(ValueError, match=r"shape \[1, 3\]\. lazy_jacobian takes"):
        lazy_grad(nn.Linear(2, 3), lambda model, x: model(x))(torch.randn(4, 2))


@pytest.mark.cpu_only
def test_results_that_release_0_2_saved():
    """The file has each result beside what that release computed from it."""
    saved = torch.load(Path(__file__).parent / "lazy_results_0.2.0.pt")
    assert saved.keys() == {"text", "kept", "experts", "head"}
    for each in saved.values():
        g = each["result"]
        assert_result(g, each["dense"])
        assert_result(g[1:], {name: rows[1:] for name, rows in each["dense"].items()})
        torch.testing.assert_close((g.losses, g.aux), (each["losses"], each["aux"]))
    kept = saved["kept"]["result"]
    torch.testing.assert_close(kept.covariances(), saved["kept"]["covariances"])
    # That release summed a table's rows by index, so their positions are gone.
    with pytest.raises(ValueError, match=r"table\.weight, which has no factors for each position"):
        kept.select("head").dot(kept.select("head").dense(), by_token=True)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "use",
    [
        lambda w, ids, t: F.embedding(ids[:, t], w),
        lambda w, ids, t: F.linear(ids[:, t, None] * torch.ones(4), w[8 * t : 8 * t + 8]),
    ],
    ids=["a table", "blocks of rows"],
)
def test_the_work_is_linear_in_the_uses_of_a_weight(use):
    def loss(model, ids):
        return sum(use(model["w"], ids, t).sin().sum() for t in range(ids.shape[1]))

    def calls(steps):
        with cProfile.Profile() as profile:
            clipped(torch.randint(9, (2, steps)))
        return pstats.Stats(profile).total_calls

    clipped = clipped_grad(nn.ParameterDict({"w": torch.randn(3200, 4)}), loss, 1.0)
    calls(2)
    assert calls(400) < 11 * calls(40)
