"""The seeded slice of the harness, for every operator that has a rule or a sample."""

from unittest import SkipTest

import pytest

from batchrules.opinfo import cases
from batchrules.opinfo._catalog import operators


@pytest.mark.parametrize("name", operators())
def test_agrees_with_the_loop(name):
    """One test runs all cases of an operator, since many of them skip for want of a derivative."""
    passed, failures = 0, []
    for case in cases([name]):
        try:
            case()
            passed += 1
        except SkipTest:
            pass
        except AssertionError as failure:
            failures.append(str(failure))
    if failures or not passed:
        pytest.fail("\n\n".join(failures[:3]) or "every case was skipped", pytrace=False)
