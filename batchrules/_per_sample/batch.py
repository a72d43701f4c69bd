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
from torch.utils import _pytree as pytree

Rows = range | list[int]
_Rebuild = Callable[[Sequence[Tensor]], Any]


class Batch:
    """Every tensor holds one sample a row. Anything else is shared by all samples."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self._paths: list[str] = []
        self._args = [self._scan(value, f"args[{i}]") for i, value in enumerate(args)]
        self._kwargs = {name: self._scan(value, name) for name, value in kwargs.items()}
        self.size = self._common_size()

    def rows(self, rows: Rows) -> list[Tensor]:
        if len(rows) == self.size:
            return self.tensors
        return [_select(tensor, rows) for tensor in self.tensors]

    def head(self, count: int) -> "Batch":
        """The first samples."""
        head = copy.copy(self)
        head.size = min(count, self.size)
        head.tensors = self.rows(range(head.size))
        return head

    def call(self, function: Callable[..., Any], first: Any, tensors: Sequence[Tensor]) -> Any:
        """`function(first, *args, **kwargs)`, with `tensors` in the places of the batch's own."""
        args = [rebuild(tensors) for rebuild in self._args]
        kwargs = {name: rebuild(tensors) for name, rebuild in self._kwargs.items()}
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
        parts = {key: self._scan(child, f"{path}[{key!r}]") for key, child in children.items()}
        return lambda tensors: assemble({key: part(tensors) for key, part in parts.items()})

    def _common_size(self) -> int:
        if not self.tensors:
            raise ValueError("per_sample_grad: the batch holds no tensor, so it has no samples")
        for path, tensor in zip(self._paths, self.tensors):
            if tensor.dim() == 0:
                raise ValueError(
                    f"per_sample_grad: {path} has no batch dimension. Pass a value that all "
                    "samples share as a Python number, or let the loss function capture it."
                )
            if tensor.is_nested or tensor.layout not in (torch.strided, torch.sparse_coo):
                raise ValueError(
                    f"per_sample_grad: {path} is a nested or compressed sparse tensor, which has "
                    "no rows to take. Pad it, make it dense, or use the sparse COO layout."
                )
        sizes = [tensor.shape[0] for tensor in self.tensors]
        if len(set(sizes)) > 1:
            found = ", ".join(f"{path} has {size}" for path, size in zip(self._paths, sizes))
            raise ValueError(
                f"per_sample_grad: all tensors must have the same batch size, but {found}"
            )
        return sizes[0]


def _select(tensor: Tensor, rows: Rows) -> Tensor:
    if tensor.is_sparse:
        return tensor.index_select(0, torch.tensor(rows, device=tensor.device))
    return tensor[slice(rows.start, rows.stop) if isinstance(rows, range) else rows]


def _packed(padded: Tensor, lengths: Tensor) -> PackedSequence:
    return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)


def _opened(value: Any) -> tuple[Mapping[Any, Any], Callable[[dict[Any, Any]], Any]]:
    """A container's children by key, and a function that makes a like container of others."""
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
        leaves, spec = pytree.tree_flatten(value, is_leaf=lambda node: node is not value)
        return dict(enumerate(leaves)), lambda children: spec.unflatten(list(children.values()))
    return {}, lambda _: value


def _updated(value: Any, children: dict[Any, Any], assign: Callable[[Any, Any, Any], None]) -> Any:
    result = copy.copy(value)
    for key, child in children.items():
        assign(result, key, child)
    return result
