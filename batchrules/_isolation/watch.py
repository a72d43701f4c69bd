"""The Python side of runner/watch.cpp, which sees each operator of a run."""

import functools
import json
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._isolation import draws
from batchrules._loader import library

# A tensor's role. A write to it is reported; or refused too; or it was made for the run; or an
# earlier run has left it behind, and a read is reported.
NOTED, REFUSED, OWN, KEPT = "nrok"

_KEY = "TESTING_ONLY_GenericMode"


class _Thread(threading.local):
    watch: Any = None


_local = _Thread()


class Seen(NamedTuple):
    # A tensor's index, and whether the write would change it again, unlike nn.Embedding's max_norm.
    writes: Sequence[tuple[int, bool]] = ()
    loops: Sequence[str] = ()  # The operators that PyTorch has looped over.
    operators: int = 0
    errors: bool = False  # Whether one raised what a loop would not raise for every sample.
    narrow: bool = False  # Whether any argument was of 16 bits.
    read_kept: bool = False
    will_undo: bool = False  # Whether the run has written to older memory.


class Watch:
    """If it `isolates`, no write to memory that is older than a run outlasts that run.

    Under vmap, at `level`, such a write is refused. Otherwise it is undone at the end.
    """

    def __init__(self, level: int = 0, leaves: bool = False, isolates: bool = False) -> None:
        self._level, self._reports_leaves, self._isolates = level, leaves, isolates
        self._library = library.load()
        self.seen = Seen()  # Of the last run.
        self.leaves: dict[int, Tensor] = {}  # Those with no transform's wrapper, if asked for.
        # Generators that were passed by name, each with its state before the first draw.
        self.generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def over(self, tensors: Sequence[Tensor], roles: str) -> "Watch":
        """A context manager for one run, on this thread. It has a role for each tensor."""
        self._addresses = struct.pack(f"{len(roles)}P", *map(_torch.address_of, tensors))
        self._roles = roles.encode()
        return self

    def __enter__(self) -> None:
        options = self._level, self._reports_leaves, draws.are_taped(), self._isolates
        self._outer, _local.watch = _local.watch, self
        self._library.batchrules_watch_begin(self._addresses, self._roles, *options)

    def __exit__(self, *_: object) -> None:
        self.seen, _local.watch = _parsed(self._library.batchrules_watch_report()), self._outer
        if failure := self._library.batchrules_watch_end():
            raise RuntimeError(f"a write to a captured tensor stays: {failure.decode()}")

    def so_far(self) -> Seen:
        """Inside a run."""
        return _parsed(self._library.batchrules_watch_report())


@functools.lru_cache(maxsize=64)  # Most runs report what the one before did.
def _parsed(report: bytes) -> Seen:
    return Seen(**json.loads(report))


@contextmanager
def unwatched() -> Iterator[None]:
    """For our own work on plain tensors, in the middle of a run."""
    with _torch.without_function_modes(), _torch.without_transforms(), _torch.without_key(_KEY):
        yield


def _met_generator(generator: Any) -> None:
    key = _torch.address_of(generator)
    if key not in _local.watch.generators:
        _local.watch.generators[key] = generator, generator.get_state()


def _met_leaf(leaf: Tensor) -> None:
    _local.watch.leaves[id(leaf)] = leaf


library.define("_met_generator(Generator generator) -> ()", _met_generator)
library.define("_met_leaf(Tensor leaf) -> ()", _met_leaf, "Python")  # A subclass too.
_torch.teach_higher_order_operators(_KEY)
