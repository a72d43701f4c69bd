"""Which releases of torch are supported, and the trial on one that is newer than those."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from batchrules._loader import build, cache, library, trial, verdict
from batchrules._loader.build import BuildError
from scripts import build_wheel

PROJECT = Path(__file__).parents[2]

# Imports the package as if this torch had come out after our last test.
AS_UNTESTED = """
import os, pathlib, sys, torch
os.environ["BATCHRULES_DISABLE"] = "1"
import batchrules
from batchrules._loader import build, cache
build.NEWEST_TORCH = "2.10"
cache.binary = lambda: pathlib.Path(sys.argv[1])
try:
    batchrules.enable()
    batchrules.enable()
finally:
    print(batchrules.is_enabled(), hasattr(torch.ops.batchrules, "linear"))
"""


@pytest.fixture
def binary(tmp_path, monkeypatch):
    """The real binary, in a folder that holds no verdict."""
    link = tmp_path / cache.binary().name
    link.symlink_to(cache.binary())
    monkeypatch.setenv("BATCHRULES_CACHE_DIR", str(tmp_path / "cache"))
    return link


def import_as_untested(binary):
    command = [sys.executable, "-c", AS_UNTESTED, str(binary)]
    return subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)


def test_ci_runs_both_ends_of_the_range_and_pip_has_no_upper_pin():
    for which, release in (("oldest", build.OLDEST_TORCH), ("newest", build.NEWEST_TORCH)):
        assert (PROJECT / f"requirements-{which}.txt").read_text().startswith(f"torch=={release}.")
    assert f'"torch>={build.OLDEST_TORCH}"' in (PROJECT / "pyproject.toml").read_text()


def test_the_wheel_covers_the_range():
    minors = [int(release.split(".")[1]) for release in (build.OLDEST_TORCH, build.NEWEST_TORCH)]
    assert {f"2.{minor}.0" for minor in range(minors[0], minors[1] + 1)} <= set(
        build_wheel.RELEASES
    )


@pytest.mark.skipif(not torch.__version__.startswith(build.NEWEST_TORCH), reason="not the newest")
def test_no_rule_is_skipped_for_a_misspelt_name():
    assert library.absent_operators() == []


def test_an_untested_release_is_tried_once_and_warned_of_once(binary, monkeypatch):
    done = import_as_untested(binary)
    assert done.stdout.split() == ["True", "True"]
    assert done.stderr.count("is tested up to torch 2.10") == 1
    monkeypatch.setattr(verdict, "_run", lambda binary: pytest.fail("tried again"))
    with pytest.warns(UserWarning, match="is tested up to"):
        verdict.require_pass(binary)


def test_a_failed_trial_registers_nothing(binary):
    binary.unlink()
    binary.write_text("not a library")
    done = import_as_untested(binary)
    assert done.stdout.split() == ["False", "False"]
    message = done.stderr.splitlines()[-1]
    assert "cannot load its library" in message and "pip install 'torch==" in message
    assert str(binary.with_suffix(".verdict")) in message


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda x, w: x * w[0], "was not called"),
        (lambda x, w: (x * w[0]).softmax(0) * torch._C._are_functorch_transforms_active(), "loop"),
    ],
)
def test_the_trial_can_fail(case, message):
    with pytest.raises(SystemExit, match=message):
        trial._compare("_softmax", case)


@pytest.mark.parametrize(
    ("signal", "message", "kept"), [(11, "crashed with SIGSEGV", True), (9, "interrupted", False)]
)
def test_a_crash_is_a_verdict_and_a_kill_is_not(binary, monkeypatch, signal, message, kept):
    monkeypatch.setattr(verdict, "_PROGRAM", f"import signal; signal.raise_signal({signal})")
    with pytest.raises(BuildError, match=message):
        verdict.require_pass(binary)
    assert binary.with_suffix(".verdict").exists() == kept


def test_the_verdict_goes_to_the_cache_where_the_binary_is_read_only(binary, monkeypatch):
    binary.with_suffix(".verdict").mkdir()  # Permissions would not stop root.
    trials = []
    monkeypatch.setattr(verdict, "_run", lambda binary: trials.append(binary) or "passed")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        verdict.require_pass(binary)
        verdict.require_pass(binary)
    assert trials == [binary]
