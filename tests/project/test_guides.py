"""Runs the code on each page for users once, checks its results, and follows the docs' links."""

import re
from contextlib import chdir, contextmanager, nullcontext
from functools import cache
from pathlib import Path

import manual
import pytest
import torch
import torch.distributed as dist
from curvature import loop_covariances
from per_sample import loop_gradients
from reductions import assert_near, flat
from tiny_checkpoints import LINES, tiny_model, weights
from torch.utils.data import DataLoader

import batchrules
from benchmarks.measure import peak_bytes

pytestmark = pytest.mark.filterwarnings(
    "ignore:Secure RNG", "ignore:Full backward hook", "ignore:Optimal order"
)
FEW_ORDERS = "opacus.accountants.RDPAccountant.DEFAULT_ALPHAS", [3, 6, 9, 12]  # All are slow.


def run(code, **names):
    exec(code, names)
    return names


def seeded(code):
    generator = "torch.Generator().manual_seed"
    code = code.replace("batch_size=8", f"batch_size=8, generator={generator}(1)")
    return code.replace("norm=1.0,", f"norm=1.0, noise_generator={generator}(2),")


@contextmanager
def tiny_download():
    pytest.importorskip("datasets"), pytest.importorskip("opacus")
    tiny_model(Path("tiny"), "LlamaForCausalLM", intermediate_size=8)
    Path("notes.txt").write_text("\r\n\r\n".join(LINES), encoding="utf-8-sig")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*FEW_ORDERS)
        patch.setattr("datasets.config.HF_DATASETS_CACHE", Path.cwd())
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield lambda code: code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny")


@contextmanager
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield str
    finally:
        dist.destroy_process_group()


# What a page needs around it. Each gives a function that edits the page's code.
SETTINGS = {
    "private-training.md": tiny_download,
    "opacus.md": lambda: nullcontext(seeded),
    "sharding.md": one_rank,
}
# test_frameworks.py runs these recipes, resumes them, and runs them on two ranks.
PAGES = sorted(n for n in manual.FOR_USERS if manual.blocks(n) and n != "frameworks.md")


@pytest.fixture(scope="module")
def after(tmp_path_factory):
    """`after(page, word)` gives the names after the page's first block with that word."""

    @cache
    def whole(page):
        folder, found = tmp_path_factory.mktemp("page"), []
        torch.manual_seed(0)
        with chdir(folder), SETTINGS.get(page, lambda: nullcontext(str))() as edited:
            names = {"__name__": "__main__", "folder_of_page": folder}
            try:
                for code in manual.blocks(page):
                    exec(compile(edited(code), page, "exec"), names)
                    found.append(dict(names))
            except ModuleNotFoundError as error:
                if error.name.startswith(("batchrules", "torch")):
                    raise
                return found, error.name
        return found, None

    def after(page, word=None):
        (found, missing), blocks = whole(page), manual.blocks(page)
        number = [word in code for code in blocks].index(True) if word else len(blocks) - 1
        return found[number] if number < len(found) else pytest.skip(f"needs {missing}")

    return after


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(after, page):
    after(page)


@pytest.mark.parametrize("page", manual.ALL, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", manual.prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in manual.anchors(target)):
            broken.append(link)
    # A source file may be named by the end of its path.
    for path in re.findall(r"(?<![\w./*-])(?:\w+/)*[a-z_][\w*]*\.(?:py|cpp|h)\b", page.read_text()):
        if not any(source.match(path) for source in sources()):
            broken.append(path)
    assert not broken


@cache
def sources():
    folders = "batchrules", "benchmarks", "examples", "scripts", "tests"
    return [path for folder in folders for path in (manual.PROJECT / folder).rglob("*.*")]


@pytest.mark.parametrize("tokens", [16, 256])  # Factored, and held densely.
def test_the_rule_of_thumb_for_memory(tokens):
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 3), torch.randn(12, tokens, 128)
    loss = lambda model, x: model(x).sin().mean()
    parameters = list(model.parameters())
    plain = peak_bytes(lambda: torch.autograd.grad(loss(model, x[:4]), parameters), "cpu")
    clipped = batchrules.clipped_grad(model, loss, 1.0, chunk_size=4)
    clipped(x[:4])
    assert peak_bytes(lambda: clipped(x), "cpu") < 1.1 * (plain + sum(p.nbytes for p in parameters))


def test_private_fine_tuning_spends_its_target(after):
    page = "private-training.md"
    assert all(len(code.splitlines()) < 30 for code in manual.blocks(page))
    first = after(page, "save_model")
    assert len(first["records"]) == 12 and 2.98 < first["trainer"].epsilon() <= 3
    saved = weights(first["folder_of_page"] / "private-smollm2")
    assert all(tensor.any() for tensor in saved.values())
    for word, unit in ("user_column", "user"), ("DPOTrainer", "record"):
        report = after(page, word)["trainer"].report()
        assert 2.98 < report["run"]["epsilon"] <= 3 and report["unit"] == unit


def test_an_opacus_script_moves_with_five_lines(after):
    old, new = (manual.blocks("opacus.md", side)[0] for side in "-+")
    assert 0 < len(set(new.splitlines()) - set(old.splitlines())) <= 5
    ours = after("opacus.md", "get_epsilon")
    torch.manual_seed(0)
    theirs = run(seeded(old))
    torch.testing.assert_close(ours["model"].state_dict(), theirs["model"].state_dict())
    assert ours["epsilon"] == theirs["epsilon"] > 0
    assert after("opacus.md")["optimizer"].state_dict()["privacy"]["history"] == [(1.5, 0.25, 8)]


def test_influence_is_that_of_the_whole_matrices(after):
    page = after("attribution.md", "logra")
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


def test_tokens_fisher_products_and_kernels(after):
    page = after("attribution.md", "penalty")
    model, batch, targets = page["model"], page["batch"], page["targets"]
    assert_near(page["by_token"].sum(1), page["influence"][:8])
    assert not page["by_token"][batch[1] == 0].any()
    rows = loop_gradients(model, page["loss"], *batch)
    rows = flat({name: rows[name] for name in targets})
    products = flat({name: page["products"][name] for name in targets})
    assert_near(products, flat(targets) @ rows.T @ rows / 8)
    first = flat(loop_gradients(model, lambda *a: page["logits"](*a)[0, 0], *batch))
    assert_near(page["ntk"][:, 0, :, 0], first @ first.T)
    penalties = loop_gradients(page["field"], page["penalty"], page["points"])
    assert_near(page["norms"], flat(penalties).norm(dim=1))


def test_projections_estimate_the_exact_products(after):
    page = after("attribution.md", ".project(")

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
def test_a_library_scores_padded_sentences_as_it_does_one_at_a_time(after, library):
    page = after("attribution.md", f"from {library}")
    (code,) = [code for code in manual.blocks("attribution.md") if f"from {library}" in code]
    alone = {
        name: DataLoader(
            [(ids[mask > 0], mask[mask > 0], y) for ids, mask, y in page[name].dataset]
        )
        for name in ("train", "queries")
    }
    expected = run(code, **page | alone)["scores"]
    torch.testing.assert_close(page["scores"], expected, rtol=0, atol=1e-3 * expected.abs().max())
