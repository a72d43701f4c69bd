"""The seeded slice of the harness, for every operator that has a rule or a sample."""

import pytest
import torch

from batchrules.opinfo._catalog import operators
from batchrules.opinfo._run import run_operator

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device is available")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", operators())
def test_agrees_with_the_loop(name, device):
    report = run_operator(name, device=device)
    if report.failures:
        pytest.fail(report.summary(), pytrace=False)
