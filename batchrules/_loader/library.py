"""Loads the compiled library and wraps its C interface.

Python calls C functions, with numbers, addresses and text. A tensor itself crosses only as the
argument of an operator.
"""

import ctypes
import enum
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from batchrules._loader import cache, verdict
from batchrules._loader.build import BuildError, Torch, unsuited

try:
    from batchrules._compat import _torch
except ImportError as error:
    raise unsuited(str(torch.__version__), str(error)) from None

_OPERATORS = torch.library.Library("batchrules", "FRAGMENT")

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "batchrules_install": (ctypes.c_char_p, []),
    "batchrules_set_enabled": (None, [ctypes.c_int]),
    "batchrules_enabled": (ctypes.c_int, []),
    "batchrules_mode": (ctypes.c_int, [ctypes.c_int]),
    "batchrules_set_mode": (ctypes.c_int, [ctypes.c_int, ctypes.c_int]),
    "batchrules_set_alive": (ctypes.c_int, [ctypes.c_int, ctypes.c_int]),
    "batchrules_watch_begin": (
        None,
        [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, *[ctypes.c_bool] * 3],
    ),
    "batchrules_watch_report": (ctypes.c_char_p, []),
    "batchrules_watch_end": (ctypes.c_char_p, []),
    "batchrules_outbox_begin": (None, [ctypes.c_int64] * 3),
    "batchrules_outbox_end": (ctypes.c_int, []),
    "batchrules_keep_kernels": (None, [ctypes.c_bool]),
    "batchrules_life": (ctypes.c_void_p, []),
    "batchrules_forget_life": (None, [ctypes.c_void_p]),
    "batchrules_survivors": (ctypes.c_int64, [ctypes.c_void_p]),
    "batchrules_is_survivor": (ctypes.c_int, [ctypes.c_void_p, ctypes.c_void_p]),
    "batchrules_rules": (ctypes.c_char_p, []),
    "batchrules_calls": (ctypes.c_int64, [ctypes.c_char_p]),
    "batchrules_deferrals": (ctypes.c_int64, [ctypes.c_char_p]),
    "batchrules_kernel_calls": (ctypes.c_char_p, []),
    "batchrules_vector_path": (ctypes.c_char_p, []),
    "batchrules_allow_amx": (ctypes.c_int, [ctypes.c_int]),
}

_lock = threading.Lock()
_handle: ctypes.CDLL | None = None


class Mode(enum.IntEnum):
    """The per-thread switches, numbered as in the C++ core."""

    DISABLED = 0
    PORTABLE = 1
    BRANCH_ON_VALUES = 2


class Registration(NamedTuple):
    name: str
    kind: str  # "rule", "rewrite" or "random"
    source: str


def _usable_binary() -> Path:
    path = cache.binary()
    if not Torch.installed().is_tested:
        verdict.require_pass(path)
    return path


def _open(path: Path) -> ctypes.CDLL:
    try:
        handle = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"batchrules cannot load its library: {error}. Delete {path} to have it rebuilt. If "
            "programs may not run from that folder, set BATCHRULES_CACHE_DIR to another."
        ) from None
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(handle, name)
        function.restype, function.argtypes = result, arguments

    _torch.register_stock_rules()  # Ours go over them.
    if message := handle.batchrules_install():
        raise BuildError(f"batchrules cannot register its rules: {message.decode()}")
    handle.batchrules_set_enabled(0)
    return handle


def load(binary: Path | None = None) -> ctypes.CDLL:
    """The library, with its rules registered. The first call builds it if need be."""
    global _handle
    if _handle is None:
        with _lock:
            if _handle is None:
                _handle = _open(binary or _usable_binary())
    return _handle


def is_loaded() -> bool:
    return _handle is not None


@contextmanager
def mode(which: Mode, on: bool = True) -> Iterator[bool]:
    """Sets one of this thread's switches inside a block, and gives its earlier setting."""
    set_mode = load().batchrules_set_mode
    before = set_mode(which, on)
    try:
        yield bool(before)
    finally:
        set_mode(which, before)


def is_on(which: Mode) -> bool:
    return bool(load().batchrules_mode(which))


@contextmanager
def revived(level: int) -> Iterator[None]:
    """For a transform that was put back on the stack. If it had ended, its tensors count again."""
    set_alive = load().batchrules_set_alive
    before = set_alive(level, True)
    try:
        yield
    finally:
        set_alive(level, before)


def swap_contents(a: torch.Tensor, b: torch.Tensor) -> None:
    """Exchanges what two Python objects stand for."""
    try:
        _torch.swap_contents(a, b)
    except RuntimeError:  # One is weakly referenced.
        if not _torch.contents_follow_header():
            raise
        with_gil = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.py_object, ctypes.c_size_t)
        with_gil(("batchrules_swap", load()))(a, b, object.__basicsize__)


def define(schema: str, function: Callable[..., object], *keys: str) -> None:
    """An operator by which the C++ code calls Python. It may be for further dispatch keys."""
    name = _OPERATORS.define(schema)
    for key in ("CompositeExplicitAutograd", *keys):
        _OPERATORS.impl(name, function, key)


def _described() -> list[Registration]:
    lines = load().batchrules_rules().decode().splitlines()
    return [Registration(*line.split("\t")) for line in lines]


def registrations() -> list[Registration]:
    return [entry for entry in _described() if entry.kind != "absent"]


def absent_operators() -> list[str]:
    """Those that have a rule here, and that this release of torch lacks."""
    return [entry.name for entry in _described() if entry.kind == "absent"]


def calls(name: str) -> int:
    """How many calls the rule of this operator has taken on this thread."""
    return int(load().batchrules_calls(name.encode()))


def deferrals(name: str) -> int:
    """How many of those calls the rule has handed to PyTorch."""
    return int(load().batchrules_deferrals(name.encode()))


def kernel_calls() -> dict[str, int]:
    """How often each fused CPU kernel has run, in the whole process."""
    counts: Counter[str] = Counter()
    for line in load().batchrules_kernel_calls().decode().splitlines():
        plain = re.sub(r"\w+::| ", "", line)
        name, count = re.sub(r"<(float|double|BFloat16|Half)(,\w+)?>", "", plain).split("\t")
        counts[name] += int(count)
    return dict(counts)


def vector_path() -> str:
    """The instruction set of the fused kernels: "avx512", "avx2" or "baseline"."""
    return str(load().batchrules_vector_path().decode())


def allow_amx(allowed: bool) -> bool:
    """Switches the products on AMX on or off, for the process. Returns whether they now use it."""
    return bool(load().batchrules_allow_amx(allowed))
