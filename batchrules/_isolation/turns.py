"""A call changes its model until it ends, so threads whose models share anything take turns."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from batchrules._compat import _torch
from batchrules._isolation import interrupts

_changed = threading.Condition()
_busy: list[tuple[int, nn.Module]] = []  # Each call's thread and model.


def _members(module: nn.Module) -> set[int]:
    """Another thread may be changing it, so each dict is copied in one step."""
    found, waiting = set(), [module]
    while waiting:
        each = waiting.pop()
        if each is not None and id(each) not in found:
            tensors = [*_torch.own_parameters(each).values(), *_torch.own_buffers(each).values()]
            found |= {id(each), *(id(tensor) for tensor in tensors if tensor is not None)}
            waiting += list(_torch.own_modules(each).values())
    return found


@contextmanager
def turn(module: nn.Module) -> Iterator[None]:
    """Inside `interrupts.held()`, or Ctrl-C could leave the lock taken for good."""
    entry = thread, _ = threading.get_ident(), module

    def is_free() -> bool:
        others = (model for owner, model in _busy if owner != thread)
        return all(_members(module).isdisjoint(_members(model)) for model in others)

    with _changed:
        while not is_free():
            _changed.wait(0.1)
            with interrupts.Allowed():
                pass
        _busy.append(entry)
    try:
        yield
    finally:
        with _changed:
            _busy.remove(entry)
            _changed.notify_all()
