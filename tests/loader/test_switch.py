"""The switches, the import and the command line."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import functorch
import pytest
import torch

import batchrules
from batchrules._loader import cache, library

RULE = "aten::_softmax"


def takes_our_rule(vmap=torch.vmap):
    before, x = library.calls(RULE), torch.randn(2, 3)
    torch.testing.assert_close(vmap(lambda row: row.softmax(0))(x), x.softmax(1))
    return library.calls(RULE) > before


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def python(*arguments, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


@torch.library.custom_op("batchrules_tests::loops", mutates_args=())
def loops(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("vmap", [torch.vmap, torch.func.vmap, functorch.vmap])
def test_the_import_switches_the_rules_on(vmap):
    assert batchrules.is_enabled() and takes_our_rule(vmap)


def test_disable_is_for_the_whole_process():
    try:
        batchrules.disable()
        assert not batchrules.is_enabled() and not takes_our_rule()
        assert not in_another_thread(takes_our_rule)
    finally:
        batchrules.enable()
    assert takes_our_rule()


def test_disabled_is_for_one_thread_nests_and_survives_errors():
    with batchrules.disabled():
        with pytest.raises(KeyError), batchrules.disabled():
            raise KeyError
        assert not batchrules.is_enabled() and not takes_our_rule()
        assert in_another_thread(takes_our_rule)
    assert takes_our_rule()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_strict_lasts_until_the_last_block_of_any_thread_ends():
    entered, leave = threading.Event(), threading.Event()

    def other():
        with batchrules.strict():
            entered.set()
            leave.wait()

    thread = threading.Thread(target=other, daemon=True)
    with batchrules.strict():
        thread.start()
        entered.wait()
    with pytest.raises(RuntimeError, match="fallback"):
        torch.vmap(loops)(torch.ones(2))
    leave.set()
    thread.join()
    assert torch.vmap(loops)(torch.ones(2)).tolist() == [2, 2]


def test_rules_are_sorted_names():
    names = batchrules.rules()
    assert RULE in names and names == sorted(set(names))


def test_the_public_names():
    public = {name for name in vars(batchrules) if not name.startswith("_")} - {
        "opinfo",
        "opacus",
        "transformers",
    }
    assert public == set(batchrules.__all__)


def test_the_import_is_silent_and_light():
    program = """
import sys, torch
before = set(sys.modules)
import batchrules
heavy = {"sympy", "torch._dynamo", "torch._inductor", "batchrules.opinfo", "tqdm"}
assert not heavy & (set(sys.modules) - before)
"""
    done = python("-c", program)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_import_can_leave_the_rules_off():
    program = "import batchrules as b; print(b.is_enabled()); b.enable(); print(b.is_enabled())"
    assert python("-c", program, BATCHRULES_DISABLE="1").stdout.split() == ["False", "True"]


def test_command_line():
    info = python("-m", "batchrules", "info").stdout
    assert all(s in info for s in (batchrules.__version__, torch.__version__, "vector path"))
    assert python("-m", "batchrules", "rules").stdout.split() == batchrules.rules()
    assert python("-m", "batchrules", "build").stdout.strip() in info


def test_the_command_line_reports_a_failure_in_one_message():
    program = "import torch; torch.__version__ = '2.9.0'; import batchrules"
    assert "needs torch 2.11 or later" in python("-c", program).stderr.splitlines()[-1]
    if not cache.binary().is_relative_to(cache.SHIPPED):
        done = python("-m", "batchrules", "build", BATCHRULES_CACHE_DIR=__file__)
        assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
