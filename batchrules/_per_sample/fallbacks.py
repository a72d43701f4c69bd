"""Notes the operators that PyTorch loops over, in place of its warning at every call."""

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from batchrules import _library

_WARNING = re.compile(r"There is a performance drop .* batching rule for (\S+)\. ")
_local = threading.local()


def _note(message: str) -> bool:
    operators = getattr(_local, "operators", None)
    if operators is None or not (found := _WARNING.match(message)):
        return False
    operators.append(found[1])
    return True


# A filter whose pattern notes what it matches. catch_warnings would take other threads' warnings.
_FILTER = ("ignore", SimpleNamespace(match=_note), UserWarning, None, 0)
_CALLBACK = _library.WarningCallback(lambda message: _note(message.decode(errors="replace")))


@contextmanager
def noting(operators: list[str]) -> Iterator[None]:
    """Appends to `operators` what PyTorch loops over on this thread."""
    filters: Any = warnings.filters
    before = getattr(_local, "operators", None)
    try:
        _local.operators = operators
        filters.insert(0, _FILTER)
        with _library.listening(_CALLBACK):
            yield
    finally:
        _local.operators = before
        with suppress(ValueError):
            filters.remove(_FILTER)
