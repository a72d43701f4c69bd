"""Runs the code on the pages for users of Opacus, TRAK and dattri."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from curvature import loop_covariances
from per_sample import loop_gradients
from reductions import assert_near
from torch.utils.data import DataLoader

import batchrules

DOCS = Path(__file__).resolve().parent.parent / "docs"


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)


def run(code, **names):
    torch.manual_seed(0)
    exec(code, names)
    return names


@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
def test_an_opacus_script_moves_with_five_lines():
    pytest.importorskip("opacus")
    lines = blocks("opacus.md", "diff")[0].splitlines()
    assert all(0 < sum(line.startswith(sign) for line in lines) <= 5 for sign in "+-")
    seeded = lambda code: code.replace("size=8", "size=8, generator=seeded(1)").replace(
        "norm=1.0,", "norm=1.0, noise_generator=seeded(2),"
    )
    theirs, ours = (
        run(
            seeded("\n".join(line[1:] for line in lines if not line.startswith(sign))),
            seeded=lambda seed: torch.Generator().manual_seed(seed),
        )
        for sign in "+-"
    )
    torch.testing.assert_close(ours["model"].state_dict(), theirs["model"].state_dict())
    assert ours["epsilon"] == theirs["epsilon"] > 0

    page = run("".join(blocks("opacus.md")), **ours)
    assert page["optimizer"].state_dict()["privacy"]["history"] == [(1.5, 0.25, 8)]


@pytest.fixture
def classifier():
    pytest.importorskip("transformers")
    return run(blocks("attribution.md")[0])


def attribution(word):
    (code,) = [block for block in blocks("attribution.md") if word in block]
    return code


def test_influence_is_that_of_the_whole_matrices(classifier):
    page = run(attribution("keep_factors") + attribution("logra"), **classifier)
    model, loss, data = page["model"], page["loss"], page["train"].dataset.tensors
    train = loop_gradients(model, loss, *data)
    queries = loop_gradients(model, loss, *page["queries"].dataset.tensors)
    influence = kfac = 0
    for name, pair in loop_covariances(model, loss, *data).items():
        if name.startswith("bert.encoder"):
            for found, expected in zip(page["sums"][name], pair):
                assert_near(found, expected)
            ours, theirs = train[name].flatten(1), queries[name].flatten(1)
            basis = torch.kron(*(side.contiguous() for side in page["bases"][name]))
            values = (ours @ basis.T).square().mean(0)
            fisher = basis.T @ torch.diag(values + 0.1 * values.mean()) @ basis
            influence += ours @ torch.linalg.solve(fisher, theirs.T)
            kfac += ours @ torch.kron(*(m.contiguous() for m in page["inverses"][name])) @ theirs.T
    assert_near(page["influence"], influence, 1e-3)
    assert_near(page["kfac"], kfac, 1e-3)
    assert {each.shape for each in page["logra"].values()} == {(8, 4, 4)}


def test_projections_estimate_the_exact_products(classifier):
    page = run(attribution(".project("), **classifier)

    def looped(loader):
        parameters = list(page["model"].parameters())
        losses = [page["loss"](page["model"], *one) for one in DataLoader(loader.dataset)]
        gradients = [torch.autograd.grad(loss, parameters) for loss in losses]
        return torch.stack(list(map(torch.nn.utils.parameters_to_vector, gradients)))

    train, queries = looped(page["train"]), looped(page["queries"])
    torch.testing.assert_close(page["exact"], train @ queries.T)
    deviation = train.norm(dim=1).outer(queries.norm(dim=1)) / 4096**0.5
    assert ((page["scores"] - page["exact"]).abs() < 5 * deviation).all()


@pytest.mark.parametrize("library", ["trak", "dattri"])
def test_a_library_scores_padded_sentences_as_it_does_one_at_a_time(
    classifier, library, monkeypatch
):
    pytest.importorskip(library)
    code = attribution(f"from {library}")
    found = run(code, **classifier)["scores"]

    alone = {
        name: DataLoader(
            [(ids[mask > 0], mask[mask > 0], y) for ids, mask, y in classifier[name].dataset]
        )
        for name in ("train", "queries")
    }
    expected = run(code, **classifier | alone)["scores"]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * expected.abs().max())

    monkeypatch.setattr(batchrules, "split_by_value", nullcontext)
    with pytest.raises(RuntimeError, match="vmap"):
        run(code, **classifier)
