"""Whatever touches a record is drawn in secret: dropout, a collator's masks, augmentations.

They come from the global generators, by a row's position. If those had a known seed, one more
record would change every later record's numbers in a known way.
"""

import hashlib
import os
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset, get_worker_info

from batchrules.opacus._randomness import filled_generator


class _Users:
    """The threads that are inside `Secret.drawing`. The last to leave restores the generators."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock, self.count, self.undo = threading.Lock(), 0, ExitStack()


_USERS = _Users()
os.register_at_fork(after_in_child=_USERS.reset)


@contextmanager
def seeded(seed: bytes, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """The global generators of Python, NumPy and PyTorch follow `seed`, and are then put back."""
    source = random.Random(seed)
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        random.seed(source.getrandbits(256))
        undo.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        numpy.random.seed(numpy.frombuffer(source.randbytes(32), numpy.uint32))
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        torch.set_rng_state(filled_generator("cpu", source.randbytes).get_state())
        for device in devices:
            module = torch.get_device_module(device.type) if device.type != "meta" else None
            if module is not None and hasattr(module, "get_rng_state"):
                undo.callback(module.set_rng_state, module.get_rng_state(device), device)
                module.set_rng_state(filled_generator(device, source.randbytes).get_state(), device)
        yield


class Secret:
    """Seeds come from the operating system, or from the user's generator without advancing it."""

    def __init__(self, generator: torch.Generator | None, rank: int) -> None:
        self._generator, self._rank, self._uses = generator, rank, 0

    def _seed(self) -> bytes:
        if self._generator is None:
            return os.urandom(32)
        self._uses += 1
        place = self._rank, getattr(get_worker_info(), "id", None), self._uses
        state = self._generator.get_state().numpy().tobytes()
        return hashlib.sha256(repr(place).encode() + state).digest()

    @contextmanager
    def drawing(self, devices: Iterable[torch.device] = ()) -> Iterator[None]:
        with _USERS.lock:
            if not _USERS.count:
                _USERS.undo.enter_context(seeded(self._seed(), {*devices, *_current_gpu()}))
            _USERS.count += 1
        try:
            yield
        finally:
            with _USERS.lock:
                _USERS.count -= 1
                if not _USERS.count:
                    _USERS.undo.close()


def _current_gpu() -> list[torch.device]:
    """A collator may augment there. A forked worker finds CUDA not initialised."""
    if not torch.cuda.is_initialized():
        return []
    return [torch.device("cuda", torch.cuda.current_device())]


def fetched(dataset: Any, rows: list[Any]) -> list[Any]:
    """As a DataLoader reads them."""
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(rows) if fetch else [dataset[row] for row in rows]


class ReadInSecret(Dataset[Any]):
    """Stands for the user's data set, so that a loader that is built from ours reads it so too."""

    def __init__(self, dataset: Any, secret: Secret, check: Callable[[list[Any]], None]) -> None:
        vars(self).update(__wrapped__=dataset, _secret=secret, _check=check)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getitem__(self, row: Any) -> Any:
        with self._secret.drawing():
            return self.__wrapped__[row]

    def __getitems__(self, rows: list[Any]) -> list[Any]:
        with self._secret.drawing():
            self._check(rows)
            return fetched(self.__wrapped__, rows) if len(rows) else []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Copying and pickling ask before the fields are set.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)


def unwrapped(dataset: Any) -> Any:
    return dataset.__wrapped__ if isinstance(dataset, ReadInSecret) else dataset
