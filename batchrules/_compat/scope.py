"""The state of the calling thread, from which each patch decides whether to act."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from batchrules._compat import _torch
from batchrules._loader import switch


class _Thread(threading.local):
    in_call = False  # Whether `per_sample_grad` or one of its kin is running.
    # What runs each vmap in place of PyTorch's own function, which is its first argument.
    run_vmap: Callable[..., Any] | None = None
    hides: Callable[[Tensor], bool] | None = None  # The masks that transformers may not read.
    branches: tuple[Any, ...] = ()  # Those of `cond` and `while_loop` that only some samples take.
    loans: tuple[Any, ...] = ()  # Each running `functional_call` notes its weights in one.
    checkpointed = False  # Whether a checkpoint has run inside the outermost transform.


thread = _Thread()


class setting:
    """Sets one field of `thread` for the length of a block."""

    def __init__(self, name: str, value: Any) -> None:
        self._name, self._value = name, value

    def __enter__(self) -> None:
        self._before = getattr(thread, self._name)
        setattr(thread, self._name, self._value)

    def __exit__(self, *_: object) -> None:
        setattr(thread, self._name, self._before)


def in_call(on: bool = True) -> setting:
    """Compiled code runs eagerly inside a call. Our own compiling needs `in_call(False)`."""
    return setting("in_call", on)


def always() -> bool:
    return True


def enabled() -> bool:
    """Whether patches may act. They leave to PyTorch what its compiler traces on its own."""
    return thread.in_call or (switch.is_enabled() and not _torch.is_compiling_here())


def transformed() -> bool:
    """Whether this code runs under vmap, grad or jvp, and patches may act."""
    return _torch.any_transform() and not _torch.only_functionalized() and enabled()


def transformed_or_in_call() -> bool:
    return thread.in_call or transformed()


_torch.never_compile(enabled, transformed, switch.is_enabled)
