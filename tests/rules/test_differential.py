"""Whole random programs under random transforms: what works without the rules works with them, and
agrees with a loop. `make differential` goes on with other seeds."""

import pytest
from differential.judge import judge

SEEDS = 150


@pytest.mark.parametrize("first", range(0, 6 * SEEDS, SEEDS))
def test_the_rules_do_no_harm(first, set_threads):
    set_threads(1 + first // SEEDS % 2)
    verdicts = [judge(seed) for seed in range(first, first + SEEDS)]
    assert not [verdict.harm for verdict in verdicts if verdict.harm]
    assert sum(verdict.compared for verdict in verdicts) > SEEDS / 3
