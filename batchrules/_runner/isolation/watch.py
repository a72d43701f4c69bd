"""The Python side of core/watch.cpp, which sees each operator of a run."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules import _torch
from batchrules._loader import library

CHANGED = 2  # A write of 1 changes nothing when it is repeated, as nn.Embedding's max_norm.

_local = threading.local()
_Name = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_LOOPS_OVER = _Name(lambda name: _local.watch.loops.append(name.decode()))


class _Record(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("tensors", "refused", "written")),
        *((name, ctypes.c_int64) for name in ("level", "operators", "errors", "narrow", "leaves")),
        ("loops_over", _Name),
    )


class Watch:
    """Notes writes to the memory of some tensors, or refuses them. It may be entered many times.

    It keeps their addresses alone, so the caller keeps the tensors.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        refused: Sequence[bool],
        level: int = 0,
        leaves: bool = False,
    ) -> None:
        count = len(tensors)
        self._tensors = (ctypes.c_void_p * count)(*map(_torch.address_of, tensors))
        self._refused = (ctypes.c_bool * count)(*refused)
        self._written = (ctypes.c_int8 * count)()
        self._unwritten = bytes(count)
        arrays = [ctypes.addressof(self._tensors), ctypes.addressof(self._refused)]
        arrays.append(ctypes.addressof(self._written))
        self.record = _Record(count, *arrays, level, 0, 0, 0, leaves, _LOOPS_OVER)
        self._address = ctypes.addressof(self.record)
        self._start = library.load().batchrules_watch
        self.loops: list[str] = []  # The operators that PyTorch has looped over.
        self.leaves: dict[int, Tensor] = {}  # Those with no transform's wrapper, if asked for.
        # Generators that were passed by name, each with its state before the first draw.
        self.generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def follow(self, index: int, tensor: Tensor) -> None:
        self._tensors[index] = _torch.address_of(tensor)

    def __enter__(self) -> None:
        self._outer = getattr(_local, "watch", None), self._start(self._address)
        _local.watch = self

    def __exit__(self, *_: object) -> None:
        _local.watch = self._outer[0]
        self._start(self._outer[1])

    def take_writes(self) -> dict[int, int]:
        """How each tensor has been written, or would have been, by its index."""
        marks = bytes(self._written)
        if marks == self._unwritten:
            return {}
        ctypes.memset(self._written, 0, len(marks))
        return {index: how for index, how in enumerate(marks) if how}

    def refuses(self, index: int) -> bool:
        return bool(self._refused[index])


def _met_generator(generator: Any) -> None:
    key = _torch.address_of(generator)
    if key not in _local.watch.generators:
        _local.watch.generators[key] = generator, generator.get_state()


def _met_leaf(leaf: Tensor) -> None:
    _local.watch.leaves[id(leaf)] = leaf


library.define("_met_generator(Generator generator) -> ()", _met_generator)
library.define("_met_leaf(Tensor leaf) -> ()", _met_leaf)
_torch.teach_higher_order_operators("TESTING_ONLY_GenericMode")
