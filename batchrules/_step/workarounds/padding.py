"""Keeps a padded batch of transformers in one run, although its longest row needs no mask."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor

from batchrules._compat import _torch, scope
from batchrules._step.plan import UNREAD_MASKS, Notes, Plan
from batchrules._step.workarounds.branches import Branches, physical

_ALIKE, _UNLIKE = "alike masks", "unlike masks"


def unread(hides: Callable[[Tensor], bool]) -> AbstractContextManager[None]:
    """On this thread, transformers does not branch on the tensors for which `hides` is true."""
    return scope.setting("hides", hides)


def in_one_run(
    level: int, branches: Branches, plan: Plan, notes: Notes
) -> AbstractContextManager[None]:
    """Masks that are all alike are still read: without padding, attention has a faster kernel."""

    def differs(tensor: Tensor) -> bool:
        if (rows := physical(tensor, level)) is None:
            return False
        # A part of a split batch has to meet the branches that the whole batch met.
        expected = branches.expected[len(branches.taken) :][:1]
        unlike = _UNLIKE in expected if expected else UNREAD_MASKS in plan.aids
        with _torch.without_function_modes(), _torch.without_transforms():
            unlike = unlike or bool((rows != rows[:1]).any())
        if unlike and not rows.is_cpu:
            notes.used.add(UNREAD_MASKS)
        branches.taken.append(_UNLIKE if unlike else _ALIKE)
        return unlike

    return unread(differs)
