"""Runs an autograd.Function that has no vmap rule, or whose forward takes `ctx`.

Its methods are nearly always made of plain operators. Recorded at the run's own gradient level
alone, they are batched like any other code. That covers full backward hooks and `custom_op` too.

`apply` is often bound long before, and is C++ in some releases, so it cannot be replaced. It
first reads `setup_context`, though, which an old-style Function inherits. On a thread in a run,
that reads as defined, and the call goes on to a dispatcher that can be replaced.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.autograd import Function

from batchrules._compat import _torch
from batchrules._compat.process_wide import ProcessWide, replaced
from batchrules._step.workarounds.aids import FUNCTIONS, Notes

_SETTINGS = ("backward", "vjp", "clear_saved_tensors_on_access", "boxed_grads_call")
_UNDEFINED = _torch.SingleLevelFunction.setup_context
_local = threading.local()


def _is_at_own_level() -> bool:
    return getattr(_local, "level", None) == _torch.current_level()


class _Disguise:
    """Stands for the inherited `setup_context`."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo, self._lock = undo, threading.Lock()
        self.old_style: dict[Any, Any] = {}  # The forward method of each.

    def __get__(self, _: object, function: Any) -> Any:
        if not _is_at_own_level():
            return _UNDEFINED
        with self._lock:
            if function not in self.old_style:
                forward = self.old_style[function] = function.forward
                # The arguments are checked against its signature, which has one too many.
                loose = staticmethod(lambda *args, **kwargs: forward(*args, **kwargs))
                self._undo.enter_context(replaced(function, "forward", loose))
        return self


@contextmanager
def _rerouted() -> Iterator[None]:
    stock = getattr(*_torch.FUNCTION_DISPATCH)
    twins: dict[Any, Any] = {}

    def dispatch(function: Any, *args: Any, **kwargs: Any) -> Any:
        has_rule = function.generate_vmap_rule or function.vmap is not Function.vmap
        if not _is_at_own_level() or (has_rule and function not in disguise.old_style):
            return stock(function, *args, **kwargs)
        _local.notes.used.add(FUNCTIONS)
        if function not in twins:
            twins[function] = _twin(function, disguise.old_style.get(function))
        with _torch.allow_single_level():
            return twins[function].apply(*args, **kwargs)

    with ExitStack() as undo:
        disguise = _Disguise(undo)
        undo.enter_context(replaced(Function, "setup_context", disguise))
        undo.enter_context(replaced(*_torch.FUNCTION_DISPATCH, dispatch))
        yield


def _twin(function: Any, old_forward: Any) -> Any:
    members = {"forward": old_forward or function.forward}
    if not old_forward:
        members["setup_context"] = function.setup_context
    for name in _SETTINGS:
        if getattr(function, name, None) is not getattr(Function, name, None):
            members[name] = getattr(function, name)
    members = {k: staticmethod(v) if callable(v) else v for k, v in members.items()}
    return type(function.__name__, (_torch.SingleLevelFunction,), members)


_REROUTED = ProcessWide(_rerouted)


@contextmanager
def as_plain_operators(level: int, notes: Notes) -> Iterator[None]:
    before = vars(_local).copy()
    try:
        _local.level, _local.notes = level, notes
        with _REROUTED:
            yield
    finally:
        vars(_local).clear()
        vars(_local).update(before)
