"""Runs each example at a small size, and the code in the README and the API page."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROJECT = Path(__file__).resolve().parent.parent
EXAMPLES = PROJECT / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(output):
    return [float(number) for number in re.findall(r"\d+\.\d+", output)]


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


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_private_training_with_empty_batches(run):
    pytest.importorskip("opacus")
    assert "epsilon" in run("private_training.py", "--steps", 10, "--batch", 1, "--seed", 0)


def test_two_ranks_give_the_update_of_one(run, tmp_path):
    pytest.importorskip("opacus")
    options = ["--steps", "3", "--seed", "0", "--save"]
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


def test_attribution(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained(
            runpy.run_path(str(EXAMPLES / "attribution.py"))["MODEL"]
        )
    except OSError:
        pytest.skip("the pretrained model cannot be downloaded")
    sentences = tmp_path / "sentences.tsv"
    sentences.write_text("0\tA dull film that goes on for far too long.\n1\tDull.\n0\tDull.\n")
    ranking = run("attribution.py", "Dull.", "--sentences", sentences).splitlines()[1:]
    # The query finds itself although it is padded there, and the opposite label opposes it.
    assert ranking[0] == "+1.000  NEGATIVE  Dull."
    assert ranking[2].startswith("-") and ranking[2].endswith("POSITIVE  Dull.")


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_code_in_the_manual_runs(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (PROJECT / page).read_text(), re.S | re.M)
    assert blocks
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, page, "exec"), namespace)
