"""The user's collator, run in secret and held to one rule: a row depends on its own record alone.

The loader has to hand over the collator's own batch. So some of its rows are compared with the
same records collated alone, and may differ from those only by padding on the right. A data set that
reads a whole batch at once is held to the same rule.
"""

import functools
import os
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate

from batchrules.opacus._secret import Secret, fetched, seeded
from batchrules.opacus._trees import copied, emptied, leaves

Tensors = dict[str, Tensor]
# A trial collates the record four times alone and once in its batch. If chance changes a field, it
# does so eight times in the batch before once alone in one of 400,000 examinations.
_ALONE, _CHANGES, _TRIALS = 4, 8, 200
# The middle halves of two such samples of one distribution lie apart less than once in 10^10 times.
# A half stays clear of the 15% of tokens that a collator usually masks.
_SAMPLE = 96
_PAIRED_RUNS = 12
_FIRST_BATCHES, _FIRST_ROWS = 4, 8  # So many rows of the first batches are compared, and later two.


class Collate:
    """It also makes the empty batch, which few collators can, from the record at `first`."""

    def __init__(self, collate: Any, secret: Secret, dataset: Any, first: Any) -> None:
        self.collate: Callable[[Any], Any] = collate
        if isinstance(collate, Collate):
            self.collate = collate.collate
        self._secret, self._comparison = secret, _Comparison(self.collate, "collate_fn")
        if first is not None:
            with secret.drawing():
                self._empty = emptied(self.collate(copied(fetched(dataset, [first]))))

    def __call__(self, records: Any) -> Any:
        if not len(records):
            return emptied(self._empty)
        with self._secret.drawing():
            if self.collate is default_collate or not isinstance(records, list) or len(records) < 2:
                return self.collate(records)
            kept = [copied(each) for each in records]  # A collator may change its records.
            batch = self.collate(records)
            self._comparison.check(kept, _tensors(batch))
            return batch


class BatchedReading:
    """Checks the first batches of a data set with `__getitems__`, whose transform may pad them."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._read = functools.partial(_collated, dataset, collate)
        self._comparison = _Comparison(self._read, "data set or collate_fn")
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        self._is_batched = hasattr(dataset, "__getitems__")

    def __call__(self, rows: list[Any]) -> None:
        if self._is_batched and len(rows) > 1 and self._comparison.batches < _FIRST_BATCHES:
            some = list(rows[:_FIRST_ROWS])
            self._comparison.check(some, _tensors(self._read(some)))


def _collated(dataset: Any, collate: Callable[[Any], Any], rows: list[Any]) -> Any:
    return collate(copied(fetched(dataset, rows)))


class _Comparison:
    """Compares rows of what `collate` has made with what it makes of their records alone."""

    def __init__(self, collate: Callable[[Any], Any], name: str) -> None:
        self._collate, self._name, self.batches = collate, name, 0
        self._random: set[str] = set()  # The fields that vary by chance, by path.
        self._padded = Counter[str]()  # How often the padding of each has been examined.

    def check(self, records: list[Any], batch: Tensors) -> None:
        self.batches += 1
        count, last = _FIRST_ROWS if self.batches <= _FIRST_BATCHES else 2, len(records) - 1
        padded = set()
        for row in sorted({i * last // (count - 1) for i in range(count)}):
            alone = self._run([records[row]])
            while self._changed(alone, batch, len(records)):
                if not (varying := self._examine(records, row, alone)):
                    break
                self._random |= varying
                # Beside the largest record, others do not change the shape that is padded to.
                *others, largest = sorted(records, key=_size)
                self._examine_random(largest, others[-3:], varying)
            for path in self._random.intersection(alone, batch):
                pair = _by_rows(alone[path], batch[path], len(records))
                if pair and pair[0].shape[1:] != pair[1].shape[1:]:
                    padded.add(path)
        for path in padded:
            self._padded[path] += 1
            if self._padded[path] <= _FIRST_BATCHES:
                self._examine_padding(min(records, key=_size), max(records, key=_size), path)

    def _run(self, records: list[Any]) -> Tensors:
        return _tensors(self._collate([copied(each) for each in records]))

    def _changed(self, alone: Tensors, batch: Tensors, size: int) -> str | None:
        """A field in which the record's row is not found. A collator may reorder the rows."""
        places: dict[int, Any] = defaultdict(lambda: True)
        for path, own in alone.items():
            if path in self._random or path not in batch:
                continue
            if own.ndim == batch[path].ndim == 0:
                # Every row gets such a number. It may be a size of the batch, but no statistic.
                sizes = {length for each in batch.values() for length in each.shape}
                if not _close(own, batch[path]) and batch[path].item() not in {size, *sizes}:
                    return path
            elif pair := _by_rows(own, batch[path], size):
                rows = len(pair[0])
                places[rows] &= _matches(*pair).cpu()
                if not places[rows].any(1).all():
                    return path
        return None

    def _examine(self, records: list[Any], row: int, alone: Tensors) -> set[str]:
        """Tells chance from the effect of the other records. Returns the new random fields."""
        changes = 0
        for _ in range(_TRIALS):
            again = (self._run([records[row]]) for _ in range(_ALONE))
            if varying := {path for each in again for path in _unequal(alone, each)} - self._random:
                return varying
            path = self._changed(alone, self._run(records), len(records))
            if path and (changes := changes + 1) == _CHANGES:
                raise _refusal(self._name, path)
        return set()

    def _examine_padding(self, short: Any, long: Any, path: str) -> None:
        """Each entry of a random field must keep its usual values beside a longer record."""
        runs = ((self._run([short]), self._run([short, long])) for _ in range(_SAMPLE))
        pairs = [path in a and path in b and _by_rows(a[path], b[path], 2) for a, b in runs]
        found = [pair for pair in pairs if pair]
        if len(found) < _SAMPLE or len({(len(own), own.ndim) for own, _ in found}) > 1:
            return
        shapes = [each.shape[1:] for pair in found for each in pair]
        start = slice(None), *(slice(min(sizes)) for sizes in zip(*shapes))
        (low, high), (other_low, other_high) = (
            _middle([each[start] for each in sample]) for sample in zip(*found)
        )
        for own_low, own_high in zip(low, high):
            # Where two ranges lie apart, their ends may still differ by rounding alone.
            above = (other_low > own_high) & ~_close(own_high, other_low)
            below = (other_high < own_low) & ~_close(own_low, other_high)
            if (above | below).reshape(len(above), -1).any(1).all():
                raise _refusal(self._name, path)

    def _examine_random(self, record: Any, others: list[Any], paths: set[str]) -> None:
        """With the same random numbers, its row must be the same beside others as beside itself."""

        def run(seed: bytes, companions: list[Any]) -> tuple[Tensors, Any]:
            with seeded(seed):
                batch = self._run([record, *companions])
                state = torch.get_rng_state().numpy().tobytes()
                return batch, (state, random.getstate(), *numpy.random.randn(3))

        changed = []
        for seed in (os.urandom(16) for _ in range(_PAIRED_RUNS)):
            twins = [record] * len(others)
            (own, end), (again, _), (mixed, other_end) = (
                run(seed, x) for x in (twins, twins, others)
            )
            shapes = [[each.shape for each in batch.values()] for batch in (own, mixed)]
            if end != other_end or shapes[0] != shapes[1] or _unequal(own, again):
                continue  # The two runs did not get the same numbers.
            for path in paths & own.keys() & mixed.keys():
                has_rows = own[path].shape[:1] == (len(others) + 1,)
                if has_rows and not _matches(own[path], mixed[path]).any():
                    changed.append(path)
                    break
        if len(changed) >= _PAIRED_RUNS // 3:
            raise _refusal(self._name, changed[0])


def _refusal(name: str, path: str) -> ValueError:
    return ValueError(
        f"the loader's {name} lets one record change another's row of {path}, so no bound "
        "would hold. Prepare each record by itself, in the data set, and only stack or pad on the "
        "right in the collator. For a tokenizer, set padding_side='right'."
    )


def _tensors(batch: Any) -> Tensors:
    return {
        path: leaf if isinstance(leaf, Tensor) else torch.tensor(float(leaf), dtype=torch.float64)
        for path, leaf in leaves(batch)
        if isinstance(leaf, Tensor | Real)
    }


def _size(record: Any) -> int:
    return sum(
        leaf.numel() if isinstance(leaf, Tensor) else len(leaf) if isinstance(leaf, str) else 1
        for _, leaf in leaves(record)
    )


def _middle(sample: list[Tensor]) -> tuple[Tensor, Tensor]:
    """For each entry, the ends of the middle half of its values."""
    values = torch.stack(sample).real
    values = (values if values.is_floating_point() else values.long()).sort(0).values
    return values[len(sample) // 4], values[-1 - len(sample) // 4]


def _unequal(first: Tensors, second: Tensors) -> Iterable[str]:
    same = lambda a, b: b is not None and a.shape == b.shape and _close(a, b).all()
    return [path for path, each in first.items() if not same(each, second.get(path))]


def _by_rows(own: Tensor, batch: Tensor, size: int) -> tuple[Tensor, Tensor] | None:
    """The two with the records' rows first, if the first or second dimension counts records."""
    if not own.numel() or not own.ndim or own.ndim != batch.ndim:
        return None
    is_first = len(batch) == size * len(own)
    is_second = own.ndim > 1 and (own.shape[1], batch.shape[1]) == (1, size)
    if is_first == is_second:
        return None
    return (own, batch) if is_first else (own.transpose(0, 1), batch.transpose(0, 1))


def _matches(own: Tensor, batch: Tensor) -> Tensor:
    """[rows of own, rows of batch]: whether the first is the second without its right padding."""
    if any(ours > theirs for ours, theirs in zip(own.shape[1:], batch.shape[1:])):
        return torch.zeros(len(own), len(batch), dtype=torch.bool)
    cut = batch[(slice(None), *map(slice, own.shape[1:]))]
    return torch.stack([_close(row, cut).reshape(len(cut), -1).all(1) for row in own])


def _close(first: Tensor, second: Tensor) -> Tensor:
    """A batched kernel may round otherwise than one on a single record."""
    if not (first.is_floating_point() or first.is_complex()) or not first.numel():
        return first == second
    share = max(1e-5, 4 * torch.finfo(first.dtype).eps)
    size = first.nan_to_num(0, 0, 0).abs().max().item()
    return torch.isclose(second.to(first.dtype), first, 0, share * size, equal_nan=True)
