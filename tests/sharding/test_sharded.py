"""Models under fully_shard, on Gloo ranks. One set of processes runs all cases of its size."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("opacus")
import sharded_cases


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, sharded_cases.__file__, folder]
    subprocess.run(command, env=os.environ | env, check=True, timeout=900)
    return folder


@pytest.mark.parametrize(
    "size, case", [(n, case.__name__) for n, cases in sharded_cases.CASES.items() for case in cases]
)
def test_on_ranks(folder, size, case):
    ranks = [json.loads((folder / f"{size}/{rank}.json").read_text()) for rank in range(size)]
    tracebacks = [each.get(case, "An earlier case has failed.") for each in ranks]
    assert not any(tracebacks), "\n".join(filter(None, tracebacks))
