"""Opens one container of a batch, and makes a like container around other values."""

import copy
import dataclasses
import enum
import functools
import inspect
from argparse import Namespace
from collections.abc import Callable, Mapping, MutableMapping
from numbers import Number
from pathlib import PurePath
from types import EllipsisType, MemberDescriptorType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Size

from batchrules._compat import tensor_dicts
from batchrules._compat._torch import pytree

# These are options, which hold no rows of a batch.
_PLAIN = (
    *(NoneType, EllipsisType, Number, str, slice, type, enum.Enum, PurePath, Size, torch.dtype),
    *(torch.device, torch.layout, torch.memory_format, torch.Generator),
)


class Opened(NamedTuple):
    entries: Mapping[Any, Any]
    # It takes other entries, other attributes, and the number of rows in their tensors.
    assemble: Callable[[dict[Any, Any], dict[str, Any], int], Any]
    attributes: Mapping[str, Any] = {}  # A copy would share these with the container.
    context: Any = None  # A pytree node gives this to every copy, and it cannot be replaced.


def opened(value: Any) -> Opened | None:
    """Raises `ValueError`, with the rest of a sentence about it, if it has no rows to take."""
    if type(value) is dict:
        return Opened(value, lambda entries, *_: entries)
    if type(value) in (tuple, list):
        return Opened(dict(enumerate(value)), lambda entries, *_: type(value)(entries.values()))
    if tensor_dicts.is_collection(value):
        own, assemble = tensor_dicts.opened(value)
        if tensor_dicts.is_shared_value(value) and has_arrays(own):  # These have no rows to take.
            return Opened({}, lambda _, attributes, rows: assemble(attributes, rows), own)
        return Opened(own, lambda entries, _, rows: assemble(entries, rows))
    if isinstance(value, MutableMapping):
        return _by_copy(value, value, type(value).__setitem__, _attributes(value))
    if isinstance(value, Mapping):
        return Opened(value, lambda entries, *_: entries)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        others = {name: each for name, each in _attributes(value).items() if name not in fields}
        return _by_copy(value, fields, object.__setattr__, others)
    if isinstance(value, SimpleNamespace | Namespace):
        return _by_copy(value, vars(value), setattr, {})
    if isinstance(value, list):
        return _by_copy(value, dict(enumerate(value)), list.__setitem__, _attributes(value))
    if pytree.tree_is_leaf(value):
        return None
    root = id(value)  # tree_flatten leaves `is_leaf` in a cycle, so that must hold no tensor.
    leaves, spec = pytree.tree_flatten(value, is_leaf=lambda node: id(node) != root)
    unflatten = lambda entries, *_: spec.unflatten(list(entries.values()))
    return Opened(dict(enumerate(leaves)), unflatten, context=spec.context)


def is_plain(value: Any) -> bool:
    if inspect.isfunction(value):
        return not (value.__closure__ or has_arrays((value.__defaults__, value.__kwdefaults__)))
    if inspect.isbuiltin(value):
        return value.__self__ is None or inspect.ismodule(value.__self__)
    if isinstance(value, _PLAIN):
        return True
    return getattr(value, "shape", None) == () and not tensor_dicts.is_collection(value)


def has_arrays(tree: Any) -> bool:
    shapes = (getattr(leaf, "shape", ()) for leaf in pytree.tree_leaves(tree))
    return any(isinstance(shape, tuple) and shape for shape in shapes)


def _by_copy(
    value: Any,
    entries: Mapping[Any, Any],
    assign: Callable[[Any, Any, Any], None],
    attributes: Mapping[str, Any],
) -> Opened:
    def assemble(entries: dict[Any, Any], attributes: dict[str, Any], _: int) -> Any:
        result = copy.copy(value)
        # Attributes come first, since a mapping may keep its entries in one of them.
        for name, attribute in attributes.items():
            object.__setattr__(result, name, attribute)
        for key, entry in entries.items():
            assign(result, key, entry)
        return result

    return Opened(entries, assemble, attributes)


def _attributes(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    slots = {name: getattr(value, name) for name in _slots(kind) if hasattr(value, name)}
    state = slots | getattr(value, "__dict__", {})
    return {name: each for name, each in state.items() if each is not value}


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [k for k, v in members if isinstance(v, MemberDescriptorType) and not k.startswith("__")]
