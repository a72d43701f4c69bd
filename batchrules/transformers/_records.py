"""A record is prepared alone: the collator gets one at a time, and never sees another.

The Trainer's loop still gets its usual batches. They only carry the records, which are cut out
of them again as they were.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset


@dataclass
class Record:
    inputs: dict[str, Any]  # A batch of its own. It may have several rows, as a pair has.
    user: int | None


class Prepared(Dataset[Record]):
    """`hidden` is the users' column, if the collator must not get it."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        users: Sequence[int] | None,
        hidden: str | None,
    ) -> None:
        self._dataset, self._collate, self._users, self._hidden = dataset, collate, users, hidden

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: int) -> Record:
        # Even the data set gets one row at a time, since a transform of it may pad a batch.
        fetch = getattr(self._dataset, "__getitems__", None)
        (record,) = fetch([row]) if fetch else [self._dataset[row]]
        if isinstance(record, Mapping):  # The collator may change what it is given.
            record = {name: value for name, value in record.items() if name != self._hidden}
        inputs = self._collate([record])
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"PrivateTrainer: the collator must return a mapping, not {type(inputs).__name__}"
            )
        return Record(dict(inputs), None if self._users is None else self._users[row])


def users_of(dataset: Any, column: str) -> list[int]:
    """A number for each row's user, in the order in which they first appear."""
    try:
        if hasattr(dataset, "with_format"):  # One of `datasets` reads a whole column at once.
            ids = list(dataset.with_format(None)[column])
        else:
            ids = [dataset[row][column] for row in range(len(dataset))]
    except (KeyError, ValueError, TypeError, IndexError) as error:
        raise ValueError(
            f"PrivateTrainer: user_column is {column!r}, but not every record of train_dataset "
            "has that column"
        ) from error
    numbers: dict[int | str, int] = {}
    ids = [each.tolist() if hasattr(each, "tolist") else each for each in ids]
    for row, each in enumerate(ids):
        if not isinstance(each, int | str):
            raise ValueError(
                f"PrivateTrainer: user_column {column!r} must hold integers or strings, but row "
                f"{row} has a {type(each).__name__}. Give every record a user."
            )
    return [numbers.setdefault(each, len(numbers)) for each in ids]


def placed(target: Tensor, value: Tensor) -> None:
    """Copies it to the start of each dimension."""
    target[tuple(map(slice, value.shape))] = value


def largest(tensors: Sequence[Tensor]) -> list[int]:
    return [max(sizes) for sizes in zip(*(each.shape for each in tensors))]


def _equal(given: Any, own: Tensor) -> bool:
    if not isinstance(given, Tensor) or given.shape != own.shape:
        return False
    return torch.allclose(given.to(own), own, 0, 0, equal_nan=True)


class Piece(dict[str, Any]):
    """Some records of a Poisson batch, as one batch that is padded on the right.

    A worker sends it as a few tensors. `outlines` has each record with the shapes of its parts
    in place of them.
    """

    outlines: Sequence[Record] = ()

    def seal(self, entries: Mapping[str, Tensor]) -> "Piece":
        """Notes its tensors as they were made, so that no later code can mix their rows."""
        self._made = dict(entries)
        self._versions = [each._version for each in entries.values()]
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The tensors that come from a worker are new ones."""
        vars(self).update(state)
        self.seal(self._made)

    def equals(self, inputs: Mapping[str, Any]) -> bool:
        """Whether `inputs` has the piece's tensors as they were made, on whichever device."""
        made = self._made
        if inputs.keys() != made.keys() or self._versions != [t._version for t in made.values()]:
            return False
        return all(inputs[name] is own or _equal(inputs[name], own) for name, own in made.items())

    def records(self) -> Iterator[Record]:
        starts = dict.fromkeys(self._made, 0)
        for outline in self.outlines:
            inputs = dict(outline.inputs)
            for name in starts.keys() & inputs.keys():
                rows, *others = inputs[name]
                rest = self._made[name][starts[name] :]
                inputs[name] = rest[tuple(map(slice, (rows, *others)))]
                starts[name] += rows
            yield Record(inputs, outline.user)


class Carrier:
    """The `collate_fn` that makes pieces. An empty one has the fields of `example`."""

    def __init__(self, example: Record) -> None:
        self._empty = {name: rows[:0].clone() for name, rows in self([example]).items()}

    def __call__(self, records: list[Record]) -> Piece:
        if not records:
            return Piece(self._empty).seal(self._empty)
        piece = Piece()
        piece.outlines = [Record(dict(each.inputs), each.user) for each in records]
        for name in records[0].inputs:
            parts: list[Any] = [each.inputs.get(name) for each in records]
            if not all(isinstance(each, Tensor) and each.layout == torch.strided for each in parts):
                continue
            if len({(each.dtype, each.ndim) for each in parts}) > 1 or not parts[0].ndim:
                continue
            rows, fill = list(map(len, parts)), -100 if name == "labels" else 0
            shape = sum(rows), *largest(parts)[1:]
            piece[name] = parts[0].new_full(shape, fill if parts[0].is_signed() else 0)
            for target, part, outline in zip(piece[name].split(rows), parts, piece.outlines):
                placed(target, part)
                outline.inputs[name] = tuple(part.shape)
        return piece.seal(piece)
