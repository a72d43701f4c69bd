"""Finds the samples of each operator."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType

import torch

import batchrules

from . import samples
from ._cuda_demands import enforce
from ._op_db import OpDb
from ._sample import Function, Sample


def qualified(name: str) -> str:
    return (name if "::" in name else f"aten::{name}").removesuffix(".default")


def resolve(name: str) -> Function | None:
    """The operator, if this release of PyTorch has it."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base, None), overload or "default", None)


@functools.cache
def _families() -> dict[str, ModuleType]:
    names = (found.name for found in pkgutil.iter_modules(samples.__path__))
    return {
        name: importlib.import_module(f"{samples.__name__}.{name}")
        for name in names
        if not name.startswith("_")
    }


@functools.cache
def _table() -> dict[str, list[Sample | OpDb]]:
    table: dict[str, list[Sample | OpDb]] = {}
    for module in _families().values():
        for names, entries in module.SAMPLES.items():
            for name in names.split():
                table.setdefault(qualified(name), []).extend(entries)
    return table


@functools.cache
def rules() -> frozenset[str]:
    return frozenset(batchrules.rules())


def knows(name: str) -> bool:
    return name in rules() or name in _table()


def operators() -> list[str]:
    """Every operator that has a rule or a sample."""
    return sorted({*rules(), *filter(resolve, _table())})


@functools.cache
def family(name: str) -> list[str]:
    """The operators that the file `samples/<name>.py` has samples for."""
    return list(filter(resolve, map(qualified, " ".join(_families()[name].SAMPLES).split())))


@contextmanager
def standing_in(kernels: Mapping[str, Function]) -> Iterator[None]:
    """Registers CPU kernels for the length of a block. They refuse what CUDA's could not take."""

    def strict(operator: Function | None, kernel: Function) -> Function:
        def call(*args: object, **kwargs: object) -> object:
            enforce(operator, args, kwargs)
            return kernel(*args, **kwargs)

        return call

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, strict(resolve(qualified(name)), kernel), "CPU")
        yield


def cpu_kernels(name: str) -> AbstractContextManager[None]:
    """A block in which the `CPU_KERNELS` of the operator's family stand in."""
    kernels: dict[str, Function] = {}
    for title, module in _families().items():
        if hasattr(module, "CPU_KERNELS") and name in family(title):
            kernels |= module.CPU_KERNELS
    return standing_in(kernels) if kernels else nullcontext()


def samples_of(name: str, op_db: bool = True) -> list[Sample]:
    found: list[Sample] = []
    with batchrules.disabled():
        for entry in _table().get(name, ()):
            if not isinstance(entry, OpDb):
                found.append(entry)
            elif op_db:
                found += entry.samples(name)
    return found
