"""The user's collator, run in secret and held to one rule: a row depends on its own record alone.

The loader has to hand over the collator's own batch. So some of its rows are compared with the
same records collated alone, and may differ from those only by padding on the right. A data set that
reads a whole batch at once is held to the same rule.
"""

import functools
import os
import random
from collections import defaultdict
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
# A field that is the same in so many runs alone, and other in a third of as many in the batch, has
# not been changed by chance. A sound random collator gives that once in 300,000 trials at most.
_RUNS = 48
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

    def check(self, records: list[Any], batch: Tensors) -> None:
        self.batches += 1
        count, last = _FIRST_ROWS if self.batches <= _FIRST_BATCHES else 2, len(records) - 1
        for row in sorted({i * last // (count - 1) for i in range(count)}):
            alone = self._run([records[row]])
            if self._changed(alone, batch, len(records)):
                self._examine(records, row, alone)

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
            elif _has_rows(own, batch[path], size):
                places[len(own)] &= _matches(own, batch[path]).cpu()
                if not places[len(own)].any(1).all():
                    return path
        return None

    def _examine(self, records: list[Any], row: int, alone: Tensors) -> None:
        """Tells chance from the effect of the other records."""
        varying: set[str] = set()
        for _ in range(_RUNS):
            varying.update(_unequal(alone, self._run([records[row]])))
        if varying - self._random:
            self._random |= varying
            # Beside the largest record, others do not change the shape that is padded to.
            *others, largest = sorted(records, key=_size)
            self._examine_random(largest, others[-3:], varying)
        changes = 0
        for run in range(_RUNS):
            if path := self._changed(alone, self._run(records), len(records)):
                changes += 1
                if changes >= _RUNS // 3:
                    raise _refusal(self._name, path)
            elif run >= 8 and not changes:
                return

    def _examine_random(self, record: Any, others: list[Any], paths: set[str]) -> None:
        """With the same random numbers, its row must be the same beside others as beside itself."""

        def run(seed: bytes, companions: list[Any]) -> tuple[Tensors, tuple[float, ...]]:
            with seeded(seed):
                batch = self._run([record, *companions])
                return batch, (torch.rand(()).item(), random.random(), numpy.random.random())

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
                if has_rows and not _matches(own[path], mixed[path]).diagonal().any():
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
    sizes = (leaf.numel() if isinstance(leaf, Tensor) else 1 for _, leaf in leaves(record))
    return sum(sizes)


def _unequal(first: Tensors, second: Tensors) -> Iterable[str]:
    same = lambda a, b: b is not None and a.shape == b.shape and _close(a, b).all()
    return [path for path, each in first.items() if not same(each, second.get(path))]


def _has_rows(own: Tensor, batch: Tensor, size: int) -> bool:
    """Whether the first dimension counts the records, with one row or several for each."""
    if not own.numel() or not own.ndim or own.ndim != batch.ndim:
        return False
    is_second = own.ndim > 1 and (own.shape[1], batch.shape[1]) == (1, size) and len(own) > 1
    return len(batch) == size * len(own) and not is_second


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
