"""Gives several runs of one sample the same noise, with vmap or without.

One seed would not: a batched kernel takes a generator's numbers in another order. So the watch
switches dropout off, and reports the result of every other draw, to be kept or overwritten.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from batchrules._compat import _torch
from batchrules._loader import library


class _Thread(threading.local):
    tape: Any = None


_local = _Thread()


class Tape:
    """The first run records it, and the others replay it."""

    def __init__(self) -> None:
        self._draws: list[Tensor] = []
        self._waiting: Iterator[Tensor] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        before, _local.tape = _local.tape, self
        try:
            yield
        finally:
            _local.tape, self._waiting = before, iter(self._draws)

    def meet(self, drawn: Tensor) -> None:
        """[B or 1, *S]"""
        if self._waiting is None:
            self._draws.append(drawn.clone())
        elif (then := next(self._waiting, None)) is not None and then.shape[1:] == drawn.shape[1:]:
            drawn.copy_(then[:1])


def are_taped() -> bool:
    return _local.tape is not None


def _met_draw(drawn: Tensor) -> None:
    with _torch.without_function_modes(), _torch.without_transforms():
        _local.tape.meet(drawn)


library.define("_met_draw(Tensor drawn) -> ()", _met_draw)
