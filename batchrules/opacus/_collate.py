"""A Poisson batch may be empty, and few collators can make such a batch."""

import copy
import dataclasses
from argparse import Namespace
from collections.abc import Callable, Mapping, MutableMapping
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from batchrules._compat._torch import pytree


class Collate:
    """Gives an empty batch the containers, dtypes and trailing shapes of a batch of one record."""

    def __init__(self, collate: Callable[[Any], Any], dataset: Any, index: Any) -> None:
        self._collate = collate
        fetch = getattr(dataset, "__getitems__", None)  # As a DataLoader does.
        with torch.random.fork_rng([]):
            self._empty = _emptied(collate(fetch([index]) if fetch else [dataset[index]]))

    def __call__(self, records: Any) -> Any:
        return self._collate(records) if len(records) else _emptied(self._empty)


def _emptied(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_sparse:
        return value.narrow_copy(0, 0, 0)
    if isinstance(value, Tensor | numpy.ndarray):
        return value[:0] if value.ndim else value
    if isinstance(value, PackedSequence):
        return PackedSequence(value.data[:0], value.batch_sizes[:0])
    if isinstance(value, Mapping):
        if isinstance(size := getattr(value, "batch_size", None), torch.Size) and size:
            return value[:0]  # A TensorDict.
        result = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            result[key] = _emptied(item)
        return result
    if isinstance(value, SimpleNamespace | Namespace):
        return _with_emptied(value, list(vars(value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _with_emptied(value, [field.name for field in dataclasses.fields(value)])
    if type(value) in (list, tuple) and len(value) == 1 and isinstance(value[0], str | Number):
        return value[:0]  # One text or number a record.
    if isinstance(value, list):
        items = copy.copy(value)
        items[:] = map(_emptied, value)
        return items
    if isinstance(value, torch.Size) or pytree.tree_is_leaf(value):
        return value
    return pytree.tree_map(_emptied, value, is_leaf=lambda node: node is not value)


def _with_emptied(value: Any, names: list[str]) -> Any:
    result = copy.copy(value)
    for name in names:
        object.__setattr__(result, name, _emptied(getattr(value, name)))
    return result
