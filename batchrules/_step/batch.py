"""The arguments of a call: the tensors in them, and how to rebuild them around other tensors."""

import copy
import dataclasses
import enum
import inspect
from argparse import Namespace
from collections.abc import Callable, Container, Mapping, MutableMapping, Sequence, Sized
from numbers import Number
from pathlib import PurePath
from types import EllipsisType, NoneType, SimpleNamespace
from typing import Any

import torch
from torch import Size, Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from batchrules._compat._torch import pytree

Rows = range | list[int]
_Rebuild = Callable[[Sequence[Tensor]], Any]
# Options, which hold no rows of a batch.
_PLAIN = (
    *(NoneType, EllipsisType, Number, str, slice, type, enum.Enum, PurePath, Size, torch.dtype),
    *(torch.device, torch.layout, torch.memory_format, torch.Generator),
)
_REMEDY = (
    "Pass it as a tensor with a row for each sample, padded if need be, or pass a tensor of "
    "indices into it. If the samples do share it, let the loss capture it."
)


class Batch:
    """Every tensor holds one sample a row. Anything else is shared by all samples."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], caller: str) -> None:
        self._caller = caller
        self._lengths: dict[str, int] = {}  # Of the sequences that hold no tensor.
        self._entries: dict[str, int] = {}  # How many values lie in each, at any depth.
        self._unknown: dict[str, str] = {}  # The types of what may hold anything.
        self._plain = 0
        self.tensors: list[Tensor] = []
        self._paths: list[str] = []
        self._args = [self._scan(value, f"args[{i}]") for i, value in enumerate(args)]
        self._kwargs = {name: self._scan(value, name) for name, value in kwargs.items()}
        self.size = self._common_size()

    def rows(self, rows: Rows) -> list[Tensor]:
        if rows == range(self.size):
            return self.tensors
        return [select(tensor, rows) for tensor in self.tensors]

    def unsplit(self, bounded: bool) -> str | None:
        """Describes an argument that seems to hold the samples' data, or under a bound may."""
        doubts = [
            f"{path} has one entry a sample but is not a tensor"
            for path, length in self._lengths.items()
            if length == self.size > 0
        ]
        if bounded:
            doubts += [
                f"{path} is a {kind}, which has no rows to take"
                for path, kind in self._unknown.items()
            ]
            doubts += [
                f"{path} is long enough to hold the samples' data but is not a tensor"
                for path, entries in self._entries.items()
                if entries >= self.size > 1
            ]
        return f"{doubts[0]}, so every sample would get all of it. {_REMEDY}" if doubts else None

    def of(self, tensors: list[Tensor]) -> "Batch":
        """The same arguments around other tensors."""
        other = copy.copy(self)
        other.tensors, other.size = tensors, len(tensors[0])
        return other

    def head(self, count: int) -> "Batch":
        return self.of(self.rows(range(min(count, self.size))))

    def call(self, function: Callable[..., Any], first: Any, tensors: Sequence[Tensor]) -> Any:
        """`function(first, *args, **kwargs)`, with `tensors` in the places of the batch's own."""
        args = [rebuild(tensors) for rebuild in self._args]
        kwargs = self._kwargs and {name: make(tensors) for name, make in self._kwargs.items()}
        return function(first, *args, **kwargs)

    def _scan(self, value: Any, path: str) -> _Rebuild:
        if isinstance(value, Tensor):
            index = len(self.tensors)
            self.tensors.append(value.clone() if value.is_inference() else value)
            self._paths.append(path)
            return lambda tensors: tensors[index]
        if isinstance(value, PackedSequence):
            if not len(value.batch_sizes):  # An empty Poisson batch, which cannot be padded.
                data = self._scan(value.data, path)
                return lambda tensors: _packed(data(tensors)[:, None], torch.ones(len(tensors[0])))
            padded = self._scan(pad_packed_sequence(value, batch_first=True), path)
            return lambda tensors: _packed(*padded(tensors))
        if _is_plain(value):
            self._plain += 1
            return lambda _: value
        if (opened := _opened(value)) is None:
            self._unknown[path] = type(value).__name__
            if (length := _length(value)) is not None:
                self._lengths[path] = length
            return lambda _: value
        children, assemble = opened
        before, plain = len(self.tensors), self._plain
        parts = {key: self._scan(child, f"{path}[{key!r}]") for key, child in children.items()}
        # Options have names, and samples have numbers.
        if len(self.tensors) == before and not all(isinstance(key, str) for key in children):
            self._lengths[path], self._entries[path] = len(children), self._plain - plain
        for name, extra in _left_behind(value, children):
            self._unknown[f"{path}.{name}"] = (
                f"{type(extra).__name__} outside its container's entries"
            )
        return lambda tensors: assemble({key: part(tensors) for key, part in parts.items()})

    def _common_size(self) -> int:
        if not self.tensors:
            raise ValueError(f"{self._caller}: the batch holds no tensor, so it has no samples")
        for path, tensor in zip(self._paths, self.tensors):
            if tensor.dim() == 0:
                raise ValueError(
                    f"{self._caller}: {path} has no batch dimension. Pass a value that all "
                    "samples share as a Python number, or let the loss function capture it."
                )
            if tensor.is_nested or tensor.layout not in (torch.strided, torch.sparse_coo):
                raise ValueError(
                    f"{self._caller}: {path} is a nested or compressed sparse tensor, which has "
                    "no rows to take. Pad it, make it dense, or use the sparse COO layout."
                )
        sizes = [tensor.shape[0] for tensor in self.tensors]
        if len(set(sizes)) > 1:
            found = ", ".join(f"{path} has {size}" for path, size in zip(self._paths, sizes))
            raise ValueError(
                f"{self._caller}: all tensors must have the same batch size, but {found}"
            )
        return sizes[0]


def select(tensor: Tensor, rows: Rows) -> Tensor:
    if tensor.is_sparse:
        return tensor.index_select(0, torch.tensor(rows, device=tensor.device))
    return tensor[slice(rows.start, rows.stop) if isinstance(rows, range) else rows]


def _is_plain(value: Any) -> bool:
    if inspect.isfunction(value):
        return not (value.__closure__ or _has_arrays(value.__defaults__))
    if inspect.isbuiltin(value):
        return value.__self__ is None or inspect.ismodule(value.__self__)
    return isinstance(value, _PLAIN) or getattr(value, "shape", None) == ()


def _length(value: Any) -> int | None:
    """Of an array, or of an object such as a batch of graphs."""
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return shape[0]
    return len(value) if isinstance(value, Sized) and not isinstance(value, bytes) else None


def _has_arrays(tree: Any, known: Container[int] = ()) -> bool:
    leaves = pytree.tree_leaves(tree)
    return any(getattr(leaf, "shape", ()) and id(leaf) not in known for leaf in leaves)


def _left_behind(container: Any, children: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    """The attributes with tensors or arrays that its copy would share with it."""
    others = {k: v for k, v in getattr(container, "__dict__", {}).items() if k not in children}
    if not others or _is_tensor_dict(container):
        return []
    known = set(map(id, pytree.tree_leaves(list(children.values()))))
    return [(name, other) for name, other in others.items() if _has_arrays(other, known)]


def _packed(padded: Tensor, lengths: Tensor) -> PackedSequence:
    return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)


def _opened(value: Any) -> tuple[Mapping[Any, Any], Callable[[dict[Any, Any]], Any]] | None:
    """A container's children by key, and a function that makes a like container of others."""
    if _is_tensor_dict(value):
        return dict(value.items()), lambda children: _tensor_dict(value, children)
    if isinstance(value, MutableMapping):
        return value, lambda children: _updated(value, children, type(value).__setitem__)
    if isinstance(value, Mapping):
        return value, dict
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return fields, lambda children: _updated(value, children, object.__setattr__)
    if isinstance(value, SimpleNamespace | Namespace):
        return vars(value), lambda children: _updated(value, children, setattr)
    if isinstance(value, list):
        return dict(enumerate(value)), lambda children: _updated(value, children, list.__setitem__)
    if not pytree.tree_is_leaf(value):
        root = id(value)  # tree_flatten leaves `is_leaf` in a cycle, so that must hold no tensor.
        leaves, spec = pytree.tree_flatten(value, is_leaf=lambda node: id(node) != root)
        return dict(enumerate(leaves)), lambda children: spec.unflatten(list(children.values()))
    return None


def _is_tensor_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(getattr(value, "batch_size", None), Size)


def _tensor_dict(value: Any, children: dict[Any, Any]) -> Any:
    """A TensorDict checks its entries against its own batch size."""
    first = next(iter(children.values()), value)
    size = (*first.shape[:1], *value.batch_size[1:]) if value.batch_size else ()
    return type(value).from_dict(children, batch_size=size, device=value.device)


def _updated(value: Any, children: dict[Any, Any], assign: Callable[[Any, Any, Any], None]) -> Any:
    result = copy.copy(value)
    for key, child in children.items():
        assign(result, key, child)
    return result
