"""The states of random number generators, to tell whether a model has drawn from them."""

import importlib
import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from batchrules._compat import _torch
from batchrules._isolation.captured import referred


def _numpy() -> Any:
    """NumPy is optional, and loads its generator only at the first use."""
    return importlib.import_module("numpy.random") if sys.modules.get("numpy") else None


class PythonRandomState:
    """The generators that vmap does not see, so that all samples would share a draw.

    They are the global ones, and those among `held` or that the loss refers to.
    """

    def __init__(self, loss: Any, held: Iterable[Any] = ()) -> None:
        numpy = _numpy()
        kinds = {random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ())}
        near = [getattr(x, "__self__", x) if inspect.isroutine(x) else x for x in referred(loss)]
        self._generators = [random, *[numpy] * bool(numpy)]
        self._generators += [each for each in (*held, *near) if type(each) in kinds]

    def save(self) -> list[Any]:
        return [
            each.getstate()
            if hasattr(each, "getstate")
            else each.get_state(legacy=False)
            if hasattr(each, "get_state")
            else each.bit_generator.state
            for each in self._generators
        ]

    def state(self) -> Any:
        """One that can be compared."""
        return list(map(_flat, self.save()))

    @contextmanager
    def forked(self) -> Iterator[None]:
        """Afterwards, these and PyTorch's default generators are as they were."""
        before = self.save()
        noise = TorchRandomState()
        try:
            yield
        finally:
            noise.rewind()
            self.load(before)

    def load(self, states: list[Any]) -> None:
        for each, state in zip(self._generators, states):
            if put := getattr(each, "setstate", None) or getattr(each, "set_state", None):
                put(state)
            else:
                each.bit_generator.state = state


def _flat(state: Any) -> Any:
    if isinstance(state, dict):
        return [_flat(value) for value in state.values()]
    return state.tobytes() if hasattr(state, "tobytes") else state


def _accelerator() -> Any:
    """Its module, such as torch.cuda, if it is in use and has generators."""
    device = torch.accelerator.current_accelerator()
    module: Any = device and torch.get_device_module(device.type)
    if not hasattr(module, "get_rng_state"):
        return None
    return module if getattr(module, "is_initialized", module.is_available)() else None


def seed(value: int) -> None:
    """Unlike torch.manual_seed, it leaves no seed waiting for a device that is not in use.

    cuDNN's recurrent layers then draw a new state for their dropout, and do not go on with one
    that they have cached.
    """
    torch.default_generator.manual_seed(value)
    if module := _accelerator():
        (getattr(module, "manual_seed_all", None) or module.manual_seed)(value)


def has_seed(value: int) -> bool:
    """Whether no other has been set since."""
    of_device = getattr(_accelerator(), "initial_seed", torch.initial_seed)
    return torch.initial_seed() == of_device() == value


class TorchRandomState:
    """PyTorch's default generators, as they are now."""

    def __init__(self) -> None:
        with _torch.without_transforms():
            self._states = self._now()

    @staticmethod
    def _now() -> list[torch.Tensor]:
        module = _accelerator()
        others = map(module.get_rng_state, range(module.device_count())) if module else ()
        return [torch.get_rng_state(), *others]

    def rewind(self) -> None:
        with _torch.without_transforms():
            torch.set_rng_state(self._states[0])
            for device, state in enumerate(self._states[1:]):
                _accelerator().set_rng_state(state, device)

    def was_drawn(self) -> bool:
        with _torch.without_transforms():
            return not all(map(torch.equal, self._states, self._now()))
