"""The arguments of a call: the tensors in them, and how to rebuild them around other tensors."""

import copy
from collections.abc import Callable, Sequence, Sized
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from batchrules._step import containers

Rows = range | list[int]
_Rebuild = Callable[[Sequence[Tensor]], Any]
_REMEDY = (
    "Pass it as a tensor with a row for each sample, padded if need be, or pass a tensor of "
    "indices into it. If the samples do share it, let the loss capture it."
)


class Batch:
    """Every tensor holds one sample a row. Anything else is shared by all samples.

    If it is `bounded`, no sample may see another's data through what is shared.
    """

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], caller: str, bounded: bool = False
    ) -> None:
        self._caller, self._bounded = caller, bounded
        self._lengths: dict[str, int] = {}  # Of the sequences that hold no tensor.
        self._entries: dict[str, int] = {}  # How many values lie in each, at any depth.
        self._unknown: dict[str, str] = {}  # The types of what may hold anything.
        self._plain = self._uses = 0  # These count the options and the tensors met so far.
        self._indices: dict[int, int] = {}  # A tensor's place in `tensors`, by its id.
        self._open: list[int] = []  # The ids of the containers around what is being scanned.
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
        """Describes an argument that seems to hold the samples' data, or under a bound may."""
        doubts = [
            f"{path} has one entry a sample but is not a tensor"
            for path, length in self._lengths.items()
            if length == self.size > 0
        ]
        if self._bounded:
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

    def _scan(self, value: Any, path: str, beside: bool = False) -> _Rebuild:
        """A value that lies `beside` a container's entries may refer to them, but adds no rows."""
        if isinstance(value, Tensor):
            if not beside:
                self._indices[id(value)] = len(self.tensors)
                self.tensors.append(value.clone() if value.is_inference() else value)
                self._paths.append(path)
            if (index := self._indices.get(id(value))) is not None:
                self._uses += 1
                return lambda tensors: tensors[index]
        if isinstance(value, PackedSequence):
            if not len(value.batch_sizes):  # An empty Poisson batch, which cannot be padded.
                data = self._scan(value.data, path)
                return lambda tensors: _packed(data(tensors)[:, None], torch.ones(len(tensors[0])))
            padded = self._scan(pad_packed_sequence(value, batch_first=True), path)
            return lambda tensors: _packed(*padded(tensors))
        if containers.is_plain(value):
            self._plain += 1
            return lambda _: value
        try:
            opened = None if id(value) in self._open else containers.opened(value)
        except ValueError as error:
            raise ValueError(f"{self._caller}: {path} {error}") from None
        if opened is None:
            shared = self._unopened(value, path, beside)
            return lambda _: shared
        self._open.append(id(value))
        rebuild = self._scan_container(opened, path, beside)
        self._open.pop()
        return rebuild

    def _scan_container(self, opened: containers.Opened, path: str, beside: bool) -> _Rebuild:
        uses, plain, assemble = self._uses, self._plain, opened.assemble
        entries = {k: self._scan(v, f"{path}[{k!r}]", beside) for k, v in opened.entries.items()}
        # Options have names, and samples have numbers.
        if self._uses == uses and not all(isinstance(key, str) for key in entries):
            self._entries[path] = self._plain - plain
            if not beside:
                self._lengths[path] = len(entries)
        plain = self._plain  # An attribute may hold the entries again, and they count once.
        attributes = {k: self._scan(v, f"{path}.{k}", True) for k, v in opened.attributes.items()}
        self._plain = plain
        if opened.context is not None and containers.has_arrays(opened.context):
            self._unknown[path] = "pytree node with an array in its context"
        return lambda tensors: assemble(
            {key: rebuild(tensors) for key, rebuild in entries.items()},
            {name: rebuild(tensors) for name, rebuild in attributes.items()},
            tensors[0].shape[0],
        )

    def _unopened(self, value: Any, path: str, beside: bool) -> Any:
        """What every sample gets in the place of a value that may hold anything."""
        kind = type(value).__name__
        if not beside:
            self._unknown[path] = kind
            if (length := _length(value)) is not None:
                self._lengths[path] = length
        elif containers.has_arrays(value):
            self._unknown[path] = f"{kind} outside its container's entries"
        elif self._bounded:  # Most losses never read it, as with a tokenizer's record of the texts.
            return _Withheld(
                f"{self._caller}: {path} is a {kind}, which may hold the whole batch, so no sample "
                f"gets it. {_REMEDY}"
            )
        return value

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


class _Withheld:
    """It stands for an attribute that samples must not read, and raises on any use."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(vars(self).get("_message", name))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(self._message)

    __call__ = __getitem__ = __iter__ = __len__ = __contains__ = __enter__ = __exit__ = _refuse


def _length(value: Any) -> int | None:
    """Of an array, or of an object such as a batch of graphs."""
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return shape[0]
    return len(value) if isinstance(value, Sized) and not isinstance(value, bytes) else None


def _packed(padded: Tensor, lengths: Tensor) -> PackedSequence:
    return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
