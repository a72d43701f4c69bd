"""Keeps a padded batch of transformers in one run.

That library drops a mask that hides nothing, so the longest row would take a branch of its own.
It keeps the mask, unread, if its `is_tracing` says so, and the values are the same either way.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from batchrules._compat import _torch
from batchrules._compat.process_wide import ProcessWide, replaced
from batchrules._step.workarounds.branches import Branches, physical

# These read a tensor only to save a mask, or to warn that there is none.
_MODULES = "transformers.masking_utils", "transformers.modeling_utils"
_ALIKE, _UNLIKE = "alike masks", "unlike masks"
_local = threading.local()


def _is_tracing(stock: Callable[..., bool], tensor: Any = None) -> bool:
    hides = getattr(_local, "hides", None)
    return stock(tensor) or bool(hides and isinstance(tensor, Tensor) and hides(tensor))


@contextmanager
def _asking() -> Iterator[None]:
    with ExitStack() as undo:
        for module in map(sys.modules.get, _MODULES):
            if stock := getattr(module, "is_tracing", None):
                undo.enter_context(replaced(module, "is_tracing", partial(_is_tracing, stock)))
        yield


_ASKING = ProcessWide(_asking)


@contextmanager
def unread(hides: Callable[[Tensor], bool]) -> Iterator[None]:
    """On this thread, transformers does not branch on the tensors for which `hides` is true."""
    before = getattr(_local, "hides", None)
    try:
        _local.hides = hides
        with _ASKING:
            yield
    finally:
        _local.hides = before


def in_one_run(level: int, branches: Branches) -> AbstractContextManager[None]:
    """Masks that are all alike are still read: without padding, attention has a faster kernel."""

    def differs(tensor: Tensor) -> bool:
        if (rows := physical(tensor, level)) is None:
            return False
        # A part of a split batch has to meet the branches that the whole batch met.
        unlike = _UNLIKE in branches.expected[len(branches.taken) :][:1]
        with _torch.without_function_modes(), _torch.without_transforms():
            unlike = unlike or bool((rows != rows[:1]).any())
        branches.taken.append(_UNLIKE if unlike else _ALIKE)
        return unlike

    return unread(differs)
