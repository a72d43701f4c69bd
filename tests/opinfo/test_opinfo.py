"""The seeded slice of the harness, for every operator that has a rule or a sample."""

import pytest

from batchrules.opinfo._catalog import operators
from batchrules.opinfo._run import run_operator


@pytest.mark.parametrize("name", operators())
def test_agrees_with_the_loop(name):
    report = run_operator(name)
    if report.failures:
        pytest.fail(report.summary(), pytrace=False)
