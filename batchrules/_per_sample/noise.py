"""The state of the random number generators, to tell whether a model has drawn from them."""

import importlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def _numpy() -> Any:
    """NumPy is optional, and loads its generator only at the first use."""
    return importlib.import_module("numpy.random") if sys.modules.get("numpy") else None


def python_state() -> tuple[Any, ...]:
    """Of the generators that vmap does not see, so that all samples would share a draw."""
    numpy = _numpy()
    return random.getstate(), numpy and _flat(numpy.get_state(legacy=False))


def _flat(state: Any) -> Any:
    if isinstance(state, dict):
        return [_flat(value) for value in state.values()]
    return state.tobytes() if hasattr(state, "tobytes") else state


def torch_state() -> bytes:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states += torch.cuda.get_rng_state_all()
    return b"".join(bytes(state.tolist()) for state in states)


def state() -> tuple[Any, ...]:
    return torch_state(), python_state()


@contextmanager
def forked() -> Iterator[None]:
    """Afterwards, all generators are as they were."""
    numpy = _numpy()
    before = random.getstate(), numpy and numpy.get_state(legacy=False)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(before[0])
        if numpy:
            numpy.set_state(before[1])
