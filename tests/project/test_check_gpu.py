"""`make check-gpu` and the commands behind it, with the CPU as their device."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from batchrules.opinfo import _catalog, _processes, _run
from batchrules.opinfo._plan import Depth
from batchrules.opinfo.samples import OneOf, S, T
from benchmarks import agreement, methods, tasks
from scripts import check_training
from scripts.check_gpu import STAGES

PROJECT = Path(__file__).parents[2]
GUARDED = _run.Scope(dtypes=["float32"], guarded=True)


def check_gpu(*arguments, **variables):
    command = [sys.executable, PROJECT / "scripts/check_gpu.py", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    done = check_gpu("--report", tmp_path / "report.md", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "finds no GPU" in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_stages_write_one_report(tmp_path):
    report = tmp_path / "report.md"
    options = "--device", "cpu", "--report", report, "--operator", "take", "--task", "Tiny MLP"
    assert check_gpu(*options).returncode == 0, report.read_text()
    text = report.read_text()
    assert re.findall(r"^## (\w+): passed", text, re.M) == list(STAGES)
    assert all(f"| {name} | passed |" in text for name in check_training.CHECKS)
    assert re.search(r"aten::take .* ok", text)
    assert "| Tiny MLP | bfloat16 |" in text and "| Portable |" in text
    assert "clipped,Tiny MLP,64,clipped_grad," in (tmp_path / "report.csv").read_text()

    assert check_gpu("models", *options, "--minutes", 0).returncode == 1
    outcomes = re.findall(r"^## \w+: (.*),", report.read_text(), re.M)
    assert outcomes == ["OUT OF TIME" if stage == "models" else "passed" for stage in STAGES]


@pytest.mark.filterwarnings("ignore")
def test_masks_that_differ_in_the_backward_pass_are_caught(monkeypatch):
    forgetful = partial(check_training.checkpoint, preserve_rng_state=False)
    monkeypatch.setattr(check_training, "checkpoint", forgetful)
    with pytest.raises(ValueError, match="is off by"):
        check_training.dropout("cpu", checkpointed=True)


@pytest.mark.filterwarnings("ignore")
def test_too_little_noise_is_caught(monkeypatch, capsys):
    updates = check_training._updates
    quieter = lambda model, loss, rows, noise, **engine: updates(model, loss, rows, 0.95 * noise)
    monkeypatch.setattr(check_training, "_updates", quieter)
    monkeypatch.setattr(sys, "argv", ["check_training", "Noise"])
    assert check_training.main() == 1
    assert "FAILED: ValueError: the noise's deviation" in capsys.readouterr().out


def test_only_bad_values_are_set_aside(monkeypatch):
    bad_index, bad_shape = S(T(5, 2), OneOf([5], [0])), S(T(5), OneOf([1], [0]))
    samples = [S(T(5, 2), OneOf([4], [0])), bad_index.rejected(), bad_shape.rejected()]
    monkeypatch.setattr(_catalog, "_table", lambda: {"aten::embedding": samples})
    report = _run.run_operator("aten::embedding", scope=GUARDED)
    ((number, case),) = report.set_aside
    assert number == 1 and not report.failures
    assert _run.run_set_aside("aten::embedding", 1, case) is None
    assert "vmap succeeds" in _run.run_set_aside("aten::embedding", 0, case)


def test_a_device_side_error_ends_the_operator(monkeypatch):
    def asserted():
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(_run, "synchronise", asserted)
    report = _run.run_operator("aten::take", scope=GUARDED)
    (failure,) = report.failures
    assert report.spoilt and "device-side assert" in failure and "Case(" in failure


def crash_on_relu(name, *_):
    return os._exit(1) if name == "relu" else _run.Report(f"{name} in {os.getpid()}")


def test_a_crashed_worker_is_replaced_and_time_runs_out(monkeypatch):
    monkeypatch.setattr(_processes, "run_named", crash_on_relu)
    run = lambda names, seconds: _processes.reports(names, Depth.SLICE, 0, GUARDED, 1, seconds)
    crashed, after = run(["relu", "tanh"], 600)
    assert "BrokenProcessPool" in crashed.failures[0]
    assert after.name.startswith("tanh in") and not after.failures
    assert "time ran out" in next(run(["tanh"], -1)).failures[0]


@pytest.mark.parametrize("label", tasks.UNTIMED)
def test_the_untimed_models_agree_with_the_loop(label, monkeypatch):
    monkeypatch.setattr(agreement, "_TOLERANCES", {"float32": 1e-4})
    failures = []
    agreement._compare(label, replace(tasks.UNTIMED[label](), size=2), failures)
    assert failures == []


def test_one_wrong_small_gradient_is_caught(monkeypatch):
    def wrong(task):
        gradients = methods.one_call(task)()
        return lambda: gradients | {"0.bias": gradients["0.bias"].roll(1, 0)}

    monkeypatch.setattr(agreement, "CALLS", {"wrong": agreement.Call(wrong)})
    failures = []
    agreement._compare("MLP", replace(tasks.TASKS["Tiny MLP"](), size=4), failures)
    assert len(failures) == 3 and all("0.bias is off" in failure for failure in failures)


def test_a_model_that_raises_does_not_end_the_stage(monkeypatch, capsys):
    monkeypatch.setattr(agreement, "CALLS", {"ours": agreement.CALLS["per_sample_grad"]})
    monkeypatch.setitem(tasks.UNTIMED, "Broken", lambda: 1 / 0)
    monkeypatch.setattr(sys, "argv", ["agreement", "Broken", "Tiny MLP"])
    assert agreement.main() == 1
    output = capsys.readouterr().out
    assert "- Broken: ZeroDivisionError" in output and "| Tiny MLP | bfloat16 |" in output


def test_a_recurrent_layer_is_not_asked_for_data_pointers(monkeypatch):
    def as_on_cuda(layer):
        return torch.backends.cudnn.enabled and [w.data_ptr() for w in layer._flat_weights]

    monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", as_on_cuda)
    task = replace(tasks.TASKS["LSTM"](), size=2)
    torch.testing.assert_close(methods.vmap_grad(task)(), methods.loop(task)())
