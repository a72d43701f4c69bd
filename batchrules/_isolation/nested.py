"""The containers and plain objects that lie inside a module's attributes."""

import functools
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import NoneType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

CONTAINERS = frozenset({list, dict, set, OrderedDict, defaultdict, deque, Counter})
_LONGEST = 256
# An attribute that leads to more than this is not the model's own, such as a trainer or a data set.
_MOST_OBJECTS, _MOST_ENTRIES = 16, 4096


def values_of(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def is_table(container: Any) -> bool:
    """Whether it is long and seems to be data, such as a vocabulary, and so is not looked into."""
    if len(container) <= _LONGEST or isinstance(container, deque):
        return False
    first = type(next(iter(values_of(container))))
    return not issubclass(first, (Tensor, nn.Module, float, NoneType))


def _can_open(kind: Any) -> bool:
    """PyTorch's and Python's own objects, such as loggers and queues, are left alone."""
    if kind in CONTAINERS or kind in (tuple, SimpleNamespace, Namespace):
        return True
    package = str(kind.__module__).partition(".")[0]
    if package == "torch" or package in sys.stdlib_module_names:
        return False
    return kind.__dictoffset__ != 0 and not issubclass(kind, (Tensor, nn.Module, type))


can_open: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_can_open)


def containers_in(value: Any, seen: set[int]) -> list[Any]:
    """With the `__dict__` of each object. Those whose ids are in `seen` are skipped."""
    found, waiting, objects, entries = [], [value], 0, 0
    while waiting:
        each = waiting.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if type(each) is not tuple:
            if type(each) not in CONTAINERS:
                each, objects = object.__getattribute__(each, "__dict__"), objects + 1
            found.append(each)
        if not is_table(each):
            entries += len(each)
            waiting += [item for item in list(values_of(each)) if can_open(type(item))]
        if objects > _MOST_OBJECTS or entries > _MOST_ENTRIES:
            return []
    return found
