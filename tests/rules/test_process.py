"""The rules beside threads and worker processes, over a long run, and on each vector path."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from small_models import KINDS, Small, assert_close
from torch.utils.data import DataLoader, Dataset

import batchrules
from batchrules._loader import library


def test_threads_run_transforms_while_another_switches():
    def work(small, x, y, expected):
        for _ in range(40):
            assert_close(small.per_sample(small.parameters(), x, y), expected)

    jobs = []
    for small in map(Small.of, ["mlp", "cnn", "mlp"]):
        batch = small.batch()
        jobs.append((small, *batch, small.loop(*batch)))
    with ThreadPoolExecutor(len(jobs)) as pool:
        running = [pool.submit(work, *job) for job in jobs]
        try:
            while wait(running, timeout=2e-4).not_done:
                batchrules.disable() if batchrules.is_enabled() else batchrules.enable()
        finally:
            batchrules.enable()
    for job in running:
        job.result()


class Gradients(Dataset):
    """Each item is computed in a worker: our result, the loop's, and how often our rules ran."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        small = Small.of("cnn", seed=index)
        x, y = small.batch()
        before = sum(map(library.calls, batchrules.rules()))
        actual = small.per_sample(small.parameters(), x, y)
        return actual, small.loop(x, y), sum(map(library.calls, batchrules.rules())) - before


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers(start):
    Gradients()[0]  # The parent has used the rules, and its thread pool, before it forks.
    options = {"num_workers": 1, "multiprocessing_context": start, "timeout": 300}
    items = list(DataLoader(Gradients(), batch_size=None, **options))
    assert len(items) == 2
    for actual, expected, calls in items:
        assert_close(actual, expected)
        assert calls > 0


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_memory_does_not_grow_over_ten_thousand_steps():
    small = Small.of("mlp")
    x, y = small.batch()
    one_call = batchrules.per_sample_grad(small.module, lambda m, x, y: F.cross_entropy(m(x), y))

    def steps(count):
        for _ in range(count // 2):
            small.per_sample(small.parameters(), x, y)
            one_call(x, y)

    steps(500)
    before = resident_bytes()
    steps(10_000)
    assert resident_bytes() - before < 1e6  # One tensor lost a step would be twice that.


@pytest.mark.parametrize("kind", KINDS)
def test_results_repeat_at_a_fixed_thread_count(kind, set_threads):
    small = Small.of(kind)
    x, y = small.batch(600)  # Enough for the kernels to use their threads.
    set_threads(2)
    first, *others = (small.per_sample(small.parameters(), x, y) for _ in range(3))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


ON_ONE_PATH = """
from small_models import KINDS, Small, assert_close
from batchrules._loader import library
for small in map(Small.of, KINDS):
    x, y = small.batch()
    assert_close(small.per_sample(small.parameters(), x, y), small.loop(x, y))
print(library.vector_path())
"""
PATHS = {"baseline": "default", "avx2": "avx2", "avx512": "avx512"}


@pytest.mark.parametrize("path", PATHS)
def test_each_vector_path(path):
    if list(PATHS).index(path) > list(PATHS).index(library.vector_path()):
        pytest.skip(f"this processor lacks {path}")
    folders = [Path(__file__).parents[1] / "support", Path(batchrules.__file__).parent.parent]
    variables = {
        "ATEN_CPU_CAPABILITY": PATHS[path],
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
    }
    command = [sys.executable, "-c", ON_ONE_PATH]
    assert subprocess.check_output(command, env=os.environ | variables, text=True).strip() == path
