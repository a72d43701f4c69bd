"""The promise itself, on one rank. test_frameworks.py runs other seeds on two."""

import one_more_record
import pytest
from private import QUIET

pytestmark = [QUIET, pytest.mark.filterwarnings("error:clipped_grad runs a loop")]


@pytest.mark.parametrize(
    ("way", "seed"), [*(("trainer", i) for i in range(10)), *(("engine", i) for i in range(6))]
)
def test_one_more_record_keeps_the_bound_and_the_other_norms(way, seed, tmp_path):
    one_more_record.check(way, seed, tmp_path)
