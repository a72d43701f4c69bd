"""The arguments of a call: the tensors in them, and how to rebuild them around other tensors."""

import copy
import dataclasses
from argparse import Namespace
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Size, Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from batchrules._torch import pytree

Rows = range | list[int]
_Rebuild = Callable[[Sequence[Tensor]], Any]


class Batch:
    """Every tensor holds one sample a row. Anything else is shared by all samples."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], caller: str) -> None:
        self._caller = caller
        self._lengths: dict[str, int] = {}  # Of the sequences that hold no tensor.
        self.tensors: list[Tensor] = []
        self._paths: list[str] = []
        self._args = [self._scan(value, f"args[{i}]") for i, value in enumerate(args)]
        self._kwargs = {name: self._scan(value, name) for name, value in kwargs.items()}
        self.size = self._common_size()

    def rows(self, rows: Rows) -> list[Tensor]:
        if rows == range(self.size):
            return self.tensors
        return [select(tensor, rows) for tensor in self.tensors]

    def unsplit(self) -> str | None:
        """Describes an argument that seems to have an entry for each sample, and is no tensor."""
        for path, length in self._lengths.items():
            if length == self.size > 0:
                return (
                    f"{path} has one entry a sample but is not a tensor, so every sample would get "
                    "all of it. Pass it as a tensor, as in torch.as_tensor(x), or pass a tensor "
                    "of indices into it. If the samples do share it, let the loss capture it."
                )
        return None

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
            padded = self._scan(pad_packed_sequence(value, batch_first=True), path)
            return lambda tensors: _packed(*padded(tensors))
        children, assemble = _opened(value)
        before = len(self.tensors)
        parts = {key: self._scan(child, f"{path}[{key!r}]") for key, child in children.items()}
        if len(self.tensors) == before and (length := _length(value)) is not None:
            self._lengths[path] = length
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


def _length(value: Any) -> int | None:
    """Of a sequence or an array."""
    if isinstance(value, str | bytes | Size):
        return None
    if isinstance(value, Sequence):
        return len(value)
    shape = getattr(value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else None


def _packed(padded: Tensor, lengths: Tensor) -> PackedSequence:
    return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)


def _opened(value: Any) -> tuple[Mapping[Any, Any], Callable[[dict[Any, Any]], Any]]:
    """A container's children by key, and a function that makes a like container of others."""
    if isinstance(value, Mapping) and isinstance(getattr(value, "batch_size", None), Size):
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
    if not isinstance(value, Size) and not pytree.tree_is_leaf(value):
        root = id(value)  # tree_flatten leaves `is_leaf` in a cycle, so that must hold no tensor.
        leaves, spec = pytree.tree_flatten(value, is_leaf=lambda node: id(node) != root)
        return dict(enumerate(leaves)), lambda children: spec.unflatten(list(children.values()))
    return {}, lambda _: value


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
