"""Divides samples by the branches that they take, until each part runs to its end."""

from collections.abc import Callable

from batchrules._step.batch import Rows
from batchrules._step.workarounds.branches import Branches

# A sample that took a random branch is run until it takes it again, at most this often.
_REDRAWS = 1000

# Runs these rows, and keeps the outcome unless the branches end the run. Then it tells whether
# PyTorch had drawn numbers by that point.
Attempt = Callable[[Rows, Branches], bool]


def divide(
    rows: Rows, attempt: Attempt, alone: Callable[[Rows], None], first: Branches | None = None
) -> bool:
    """Every row is in one attempt that finishes, or else goes to `alone`, to be run by itself.

    Returns whether samples have answered a branch in two ways, so that it must be random. The
    first attempt gets the branches `first`, if they are given.
    """
    waiting: list[tuple[Rows, list[str]]] = [(rows, [])]
    single: list[int] = []
    at_random = False
    while waiting:
        some, expected = waiting.pop()
        branches, first = first or Branches(expected), None
        drew = attempt(some, branches)
        if branches.contradicted:
            at_random = True
            # Drawing anew would favour the likelier branch, as runs that agree are kept.
            single += [row for row in some if not (drew and _redraw(row, expected, attempt))]
        # The largest part runs first, before the result takes up memory.
        for value, members in sorted(branches.groups.items(), key=lambda item: len(item[1])):
            if len(members) == 1 and (branches.continuous or not drew):
                single.append(some[members[0]])
            elif members:
                waiting.append(([some[i] for i in members], [*branches.taken, value]))
    if single:
        alone(rows if len(single) == len(rows) else sorted(single))
    return at_random


def _redraw(row: int, expected: list[str], attempt: Attempt) -> bool:
    for _ in range(_REDRAWS):
        branches = Branches(expected)
        attempt([row], branches)
        if not branches.ended:
            return True
    return False
