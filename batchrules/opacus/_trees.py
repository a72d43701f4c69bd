"""The containers of records and batches: what they hold, and copies of them."""

import copy
import dataclasses
import operator
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    fields = {} if callable(value) or isinstance(value, Tensor) else getattr(value, "__dict__", {})
    has_data = any(isinstance(each, Tensor | numpy.ndarray) for each in fields.values())
    return fields if has_data or isinstance(value, SimpleNamespace | Namespace) else None


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A like container of the function's results. Anything else is returned as it is."""
    if (children := _children(value)) is None:
        return value
    changed = {key: function(child) for key, child in children.items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(changed.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return changed
    result = copy.copy(value)
    assign: Any = operator.setitem if isinstance(value, Mapping | list) else object.__setattr__
    for key, child in changed.items():
        assign(result, key, child)
    return result


def _is_flat(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) > 0 and isinstance(value[0], str | Number)


def _is_numbers(value: Any) -> bool:
    return _is_flat(value) and all(isinstance(each, int | float) for each in value)


def _is_table(value: Any) -> bool:
    """Lists of one length, as a tokenizer pads them if it is asked for no tensors."""
    return type(value) is list and all(map(_is_numbers, value)) and len(set(map(len, value))) == 1


def _is_tensor_collection(value: Any) -> bool:
    """A TensorDict or a tensorclass, whose shallow copy would still hold the same tensors."""
    return isinstance(getattr(value, "batch_size", 0), torch.Size) and hasattr(value, "apply")


def copied(value: Any) -> Any:
    """Unlike `deepcopy`, it does not copy the whole tensor that a record is a view of."""
    if isinstance(value, Tensor) or _is_tensor_collection(value):
        return value.clone()
    if isinstance(value, numpy.ndarray) or _is_flat(value):
        return copy.copy(value)
    return _mapped(copied, value)


def emptied(value: Any) -> Any:
    """A batch of one record, without that record."""
    if isinstance(value, Tensor) and value.is_sparse:
        return value.narrow_copy(0, 0, 0)
    if isinstance(value, Tensor):
        return value[:0].clone() if value.ndim else value
    if isinstance(value, numpy.ndarray):
        return value[:0].copy() if value.ndim else value
    if isinstance(value, PackedSequence):
        return PackedSequence(emptied(value.data), value.batch_sizes[:0])
    if _is_tensor_collection(value):
        return value[:0] if value.batch_size else value.apply(emptied)
    if _is_flat(value) and len(value) == 1:  # One text or number a record.
        return value[:0]
    return _mapped(emptied, value)


def leaves(value: Any, path: str = "batch") -> Iterator[tuple[str, Any]]:
    """By path. Arrays and lists of numbers come as dense tensors, and packed sequences padded."""
    if isinstance(value, PackedSequence):
        value = pad_packed_sequence(value, batch_first=True)[0]
    elif isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value.copy())
    elif _is_numbers(value) or _is_table(value):
        value = torch.tensor(value, dtype=torch.float64)
    if isinstance(value, Tensor):
        yield path, (value.to_padded_tensor(0) if value.is_nested else value.to_dense()).detach()
    elif (children := _children(value)) is None:
        yield path, value
    else:
        for key, child in children.items():
            # A list with an entry for each record has other paths in a batch of another size.
            count = f" of {len(value)}" if isinstance(value, list | tuple) else ""
            yield from leaves(child, f"{path}[{key!r}{count}]")
