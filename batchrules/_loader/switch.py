"""Switches the rules on and off."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from batchrules._compat import _torch
from batchrules._loader import build, library

_strict_lock = threading.Lock()
_strict_threads: list[int] = []  # One entry for each open strict() block.
_fallback_before = True


def start() -> None:
    """What importing the package does."""
    if not build.flag("BATCHRULES_DISABLE") and not _is_command_line():
        enable()


def _is_command_line() -> bool:
    """`python -m batchrules` loads the library itself, in order to report a failure plainly."""
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv) :][:1] == ["batchrules"]


def enable() -> None:
    """Switches the rules on for the whole process, as importing the package does."""
    library.load().batchrules_set_enabled(1)


def disable() -> None:
    """Switches the rules off for the whole process."""
    if library.is_loaded():
        library.load().batchrules_set_enabled(0)


def is_enabled() -> bool:
    """Whether the rules are on for this thread: enabled, and not inside `disabled()`."""
    return library.is_loaded() and bool(library.load().batchrules_enabled())


@contextmanager
def disabled() -> Iterator[None]:
    """Gives this thread PyTorch's own rules for the length of a block."""
    with library.mode(library.Mode.DISABLED):
        yield


@contextmanager
def portable() -> Iterator[None]:
    """Makes this thread take the path made of ATen operators alone, as CUDA tensors do."""
    with library.mode(library.Mode.PORTABLE):
        yield


@contextmanager
def strict() -> Iterator[None]:
    """Makes PyTorch's loop fallback raise, for every thread, while any such block is open."""
    global _fallback_before
    thread = threading.get_ident()
    with _strict_lock:
        if not _strict_threads:
            _fallback_before = _torch.allow_fallback(False)
        _strict_threads.append(thread)
    try:
        yield
    finally:
        with _strict_lock:
            _strict_threads.remove(thread)
            if not _strict_threads:
                _torch.allow_fallback(_fallback_before)


def is_strict() -> bool:
    """Whether this thread is inside `strict()`."""
    return threading.get_ident() in _strict_threads


def rules() -> list[str]:
    """The sorted names of the operators that batchrules handles, such as "aten::gelu_backward"."""
    return sorted({registration.name for registration in library.registrations()})
