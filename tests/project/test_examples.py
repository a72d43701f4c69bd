"""Runs each example at a small size."""

import importlib
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reductions import flat
from tiny_checkpoints import LINES, tiny_model, weights

import batchrules

PROJECT = Path(__file__).resolve().parents[2]
EXAMPLES = PROJECT / "examples"

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Optimal order")


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(output):
    return [float(number) for number in re.findall(r"\d+\.\d+", output)]


def spent(rate, noise, steps, mechanism="prv"):
    accountant = pytest.importorskip("opacus.accountants").create_accountant(mechanism)
    accountant.history = [(noise, rate, steps)]
    return f"epsilon {accountant.get_epsilon(1e-5):.2f} at delta 1e-05 after {steps} steps"


def test_demo(run, tmp_path):
    picture = tmp_path / "demo.png"
    output = run("demo.py", "--epochs", 1, "--samples", 12, "--picture", picture)
    assert "match a loop" in output and numbers(output)[0] > 50
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_ensemble(run):
    assert min(numbers(run("ensemble.py", "--members", 3, "--steps", 40))) > 60


def test_private_training(run):
    opacus = pytest.importorskip("opacus")
    assert opacus.validators.ModuleValidator.validate(torch.nn.GRU(2, 2))
    accuracy, epsilon = numbers(run("private_training.py", "--steps", 30, "--seed", 0))
    assert accuracy > 40 and 1 < epsilon < 2


def test_private_training_with_empty_batches(run):
    pytest.importorskip("opacus")
    assert spent(1 / 1500, 2.0, 10, "rdp") in run(
        "private_training.py", "--steps", 10, "--batch", 1, "--seed", 0
    )


def test_two_ranks_give_the_update_of_one(run, tmp_path):
    pytest.importorskip("opacus")
    # So small a batch leaves a rank without samples at some steps.
    options = ["--steps", "6", "--batch", "2", "--noise", "0.1", "--seed", "0", "--save"]
    run("private_training.py", *options, tmp_path / "one.pt")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [*torchrun, EXAMPLES / "private_distributed.py", *options, tmp_path / "two.pt"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        check=True,
        timeout=300,
    )
    torch.testing.assert_close(torch.load(tmp_path / "two.pt"), torch.load(tmp_path / "one.pt"))


@pytest.fixture
def fine_tune(run, tmp_path):
    pytest.importorskip("opacus"), pytest.importorskip("peft")
    plain = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = tiny_model(
        tmp_path / "gpt2", "GPT2LMHeadModel", bos_token_id=0, eos_token_id=0, **plain
    )
    (text := tmp_path / "text.txt").write_text("\n".join(LINES), encoding="utf-8")
    options = [text, "--model", model, "--seed", 0, "--length", 5, "--chunk", 4, "--batch", 12]
    return lambda name, *more: run(name, *options, *more)


@pytest.mark.filterwarnings("error:clipped_grad")
@pytest.mark.parametrize("lora", [False, True])
def test_a_language_model_learns(fine_tune, tmp_path, lora):
    options = ["--steps", 10, "--noise", 0.2, "--lr", 0.03, "--save", tmp_path / "tuned"]
    output = fine_tune("private_language_model.py", *options, *["--lora"] * lora)
    first, last, _, *costs = numbers(output[output.index("training loss") :])
    assert last < first - 0.01 and min(costs[::3]) > 0
    assert spent(1.0, 0.2, 10, "rdp") in output  # So large an epsilon is beyond PRV's grid.
    before, after = weights(tmp_path / "gpt2"), weights(tmp_path / "tuned")
    if lora:
        assert all("lora" in name and tensor.any() for name, tensor in after.items())
    else:
        assert after.keys() == before.keys() and "lm_head.weight" not in after
        assert all((after[name] != before[name]).all() for name in after)


def test_the_sft_trainer_takes_the_steps_of_the_trainer(fine_tune, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    optimizer = importlib.import_module("batchrules.opacus").PrivateOptimizer
    accumulate, sizes = optimizer.accumulate, []

    def counted(self, result):
        sizes.append(len(result.norms))
        return accumulate(self, result)

    monkeypatch.setattr(optimizer, "accumulate", counted)
    scripts = "private_language_model.py", "private_trainer.py"
    for name in scripts:
        sizes.clear()
        options = ["--steps", 14, "--batch", 1, "--lr", 0.01, "--save", tmp_path / name]
        assert spent(1 / 12, 1.0, 14) in fine_tune(name, *options)  # More than an epoch.
        assert 0 < sizes.count(0) < 14
    torch.testing.assert_close(*(weights(tmp_path / name) for name in scripts))


@pytest.fixture
def read(run):
    pytest.importorskip("opacus"), pytest.importorskip("peft")
    return importlib.import_module("language_model").read


@pytest.mark.parametrize(
    "text",
    [
        "été\u2028b\nc d\n",
        "\ufeffété\u2028b\r\nc d\r\n",
        "\n été\u2028b \n \t\n\nc d",
        "été\u2028b\rc d\r",
    ],
)
def test_text_as_people_save_it(read, tmp_path, text):
    (tmp_path / "text").write_bytes(text.encode())
    assert read(tmp_path / "text") == ["été\u2028b", "c d"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("\ufeff\r\n \n".encode(), "has no"),
        ("1\tété".encode("cp1252"), "not UTF-8"),
        ("1\tété".encode("utf-16"), "not UTF-8"),
    ],
)
def test_text_that_cannot_be_read(read, run, tmp_path, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    for script in (["private_language_model.py"], ["attribution.py", "--sentences"]):
        with pytest.raises(SystemExit, match=message):
            run(*script, tmp_path / "text")


@pytest.fixture
def classifier(tmp_path):
    kind, names = "DistilBertForSequenceClassification", {0: "NO", 1: "YES"}
    return tiny_model(tmp_path / "bert", kind, hidden_dim=8, id2label=names, initializer_range=0.3)


@pytest.mark.filterwarnings("error:lazy_grad")
def test_attribution(run, tmp_path, classifier):
    sentences, store = tmp_path / "sentences.tsv", tmp_path / "store"
    rows = [f"{label}\t{line}" for line in LINES[:4] for label in (0, 1)]
    sentences.write_text("\r\n\r\n".join(rows), encoding="utf-8-sig")

    def rank(query, *options):
        options = ["--sentences", sentences, "--model", classifier, "--store", store, *options]
        return run("attribution.py", query, *options).splitlines()

    # The query finds itself although it is padded there, and the opposite label opposes it.
    heading, *ranking, agreement = rank("été", "--batch", 3)
    same, other = ("YES", "NO") if "YES" in heading else ("NO", "YES")
    assert (ranking[0], ranking[-1]) == (f"+1.000  {same}  été", f"-1.000  {other}  été")
    correlation, error = numbers(agreement)
    assert len(ranking) == 8 and correlation > 0.9 and error < 0.08

    (file,) = store.iterdir()
    written = file.stat().st_mtime_ns
    assert rank("a dull film", "--top", 1, "--check", 0)[1].endswith("a dull film")
    assert file.stat().st_mtime_ns == written

    os.truncate(file, file.stat().st_size - 4)
    with pytest.raises(SystemExit, match="is damaged"):
        rank("été")
    sentences.write_text("1\ta fine film")
    assert rank("été")[1].endswith("YES  a fine film") and len(list(store.iterdir())) == 2
    sentences.write_text("1\tfine\n\n2\tdull")
    with pytest.raises(SystemExit, match=":3: expected 0 or 1"):
        rank("été")


@pytest.mark.filterwarnings("error:lazy_grad", "error:lazy_jacobian")
def test_influence(run, tmp_path, classifier):
    sentences, fits = tmp_path / "sentences.tsv", tmp_path / "fits"
    sentences.write_text("\n".join(f"{i}\t{line}" for line in LINES[:4] for i in (0, 1)), "utf-8")

    def rank(*options):
        options = ["--sentences", sentences, "--model", classifier, "--curvature", fits, *options]
        heading, *lines = run("attribution.py", "a dull film", "--tokens", 0, *options).splitlines()
        pairs = (line.split("  ", 1) for line in lines)
        return heading, {sentence: float(score) for score, sentence in pairs}

    # The inverse is positive definite, so the query helps itself and its opposite does harm.
    heading, scores = rank("--batch", 3)
    same, other = ("YES", "NO") if "YES" in heading else ("NO", "YES")
    assert scores[f"{same}  a dull film"] > 0 > scores[f"{other}  a dull film"]
    assert len(scores) == 8 and list(scores.values()) == sorted(scores.values(), reverse=True)

    (file,) = fits.iterdir()
    written = file.stat().st_mtime_ns
    assert rank("--batch", 8)[1] == pytest.approx(scores, rel=2e-3)
    assert file.stat().st_mtime_ns == written
    assert len(rank("--layers", "classifier", "--top", 1)[1]) == 2 == len(list(fits.iterdir()))

    # A query has the same scores among others. A sentence's tokens are its own, the largest first.
    options = "--sentences", sentences, "--model", classifier, "--curvature", fits, "--tokens", 2
    blocks = run("attribution.py", "a very fine plot", "a dull film", *options).split("Query")[1:]
    lines = blocks[1].splitlines()[1:]
    assert len(blocks) == 2 and len(lines) == 2 * len(scores)
    for line, tokens in zip(lines[::2], lines[1::2]):
        score, sentence = line.split("  ", 1)
        assert float(score) == pytest.approx(scores[sentence], rel=2e-3)
        shares = re.findall(r"(\w+) [+-]([\d.e+-]+)", tokens)
        assert len(shares) == min(2, len(sentence.split()) - 1)
        assert all(word in sentence.split() for word, _ in shares)
        assert float(shares[0][1]) >= float(shares[-1][1]) > 0

    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(SystemExit, match="is damaged"):
        rank()
    with pytest.raises(SystemExit, match="no linear layer"):
        rank("--layers", "distilbert.embeddings")
    with pytest.raises(SystemExit, match=r"--layers: .*nothing"):
        rank("--layers", "nothing")


def test_an_empty_query_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("attribution.py", "Fine.", " ", "--model", EXAMPLES)
    assert "a query is empty" in capsys.readouterr().err


def test_conjugate_gradients_take_ekfac_to_the_exact_influence(run):
    ekfac = importlib.import_module("ekfac")
    layers = torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
    loss = lambda model, x: model(x).sin().sum()
    g = batchrules.lazy_grad(torch.nn.Sequential(*layers), loss, keep_factors=True)(
        torch.randn(30, 3)
    )
    results = lambda: (g[:20], g[20:])
    curvature = ekfac.fit(results, len(g))
    weights = g.select(curvature.bases)
    rows, queries = flat(weights.dense()), weights[:2].dense()
    ridges = [0.1 * each.mean().expand(each.numel()) for each in curvature.eigenvalues.values()]
    exact = torch.linalg.solve(rows.T @ rows / len(g) + torch.cat(ridges).diag(), flat(queries).T).T
    solutions = (ekfac.refined(queries, curvature, 0.1, results, len(g), n) for n in (0, 3, 25))
    errors = [(flat(each) - exact).norm() / exact.norm() for each in solutions]
    assert errors[0] > 2 * errors[1] and errors[2] < 1e-4


SAID = '"So good," he said'


@pytest.mark.parametrize(
    "text, rows",
    [
        (f'sentence\tlabel\n{SAID} \t1\n" dull\t0\n', [(1, SAID), (0, '" dull')]),
        ('Label\tSentence\r\n\t\r\nyes\t"""So good,"" he said"\r\n', [(1, SAID)]),
        ('\ufeffidx,text,label\n7,"""So good,""\nhe said",1\n', [(1, SAID)]),
        ('text\tlabel\n"so\r\ndull"\t0\n"so\tfine"\t1\n', [(0, "so dull"), (1, "so fine")]),
        ('text\tlabel\n"so\t0\nfine"\t1\n', [(0, '"so'), (1, 'fine"')]),
        ('label, sentence\n0, "slow, dull"\n', [(0, "slow, dull")]),
        ("sentence,label\nfine,1.0\n", [(1, "fine")]),
        ("sentence;label\nslow, dull;NO\n", [(0, "slow, dull")]),
        ("index\tquestion\tsentence\tlabel\n0\tWhy?\tSo.\t1\n", [(1, "Why?\tSo.")]),
        ("Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n0\t7\t8\ta\tb\n", [(0, "a\tb")]),
        (f"\n1\t{SAID}\n0\tdull", [(1, SAID), (0, "dull")]),
        ("index\tsentence\n0\tdull\n", ":1: expected a header with the columns sentence and label"),
        ("label,sentence\n\n0,slow, dull\n", ":3: expected 2 fields, not 3"),
        ('label,sentence\n0,"slow\n1,fine\n', "unexpected end of data"),
        ("sentence,label\ndull,-1\n", ":2: expected 0 or 1, or NO or YES, as the label, not '-1'"),
        ("sentence,label\n,1\n", ":2: the sentence is empty"),
    ],
)
def test_files_of_sentences(run, tmp_path, text, rows):
    files, path = importlib.import_module("sentence_files"), tmp_path / "train"
    path.write_bytes(text.encode())
    read = lambda: list(files.read(path, {0: "NO", 1: "YES"}, None))
    if isinstance(rows, list):
        assert read() == rows
    else:
        with pytest.raises(SystemExit, match=rows):
            read()


def test_columns_of_other_names(run, tmp_path):
    files, path = importlib.import_module("sentence_files"), tmp_path / "train.csv"
    path.write_text("stars,text,Review\n1,no,fine\n")
    assert list(files.read(path, {0: "NO", 1: "YES"}, ["review", "stars"])) == [(1, "fine")]


def test_the_store_is_whole_or_absent_and_is_ranked_in_pieces(run, tmp_path, monkeypatch):
    store, path = importlib.import_module("projection_store"), tmp_path / "store.npy"
    rows, query = torch.randn(50, 4), torch.randn(4)

    def interrupted():
        yield rows[:7]
        assert not path.exists()
        raise KeyboardInterrupt

    for pieces, error in [(interrupted(), KeyboardInterrupt), ([rows[:7]], SystemExit)]:
        with pytest.raises(error):
            store.write(path, (50, 4), pieces)
        assert not list(tmp_path.iterdir())

    store.write(path, (50, 4), rows.split(7))
    monkeypatch.setattr(store, "PIECE", 12)
    order = (rows @ query).argsort(descending=True).tolist()
    assert list(store.extremes(path, query, 4)) == order[:4] + order[-4:]
    assert list(store.extremes(path, query, 30)) == order
