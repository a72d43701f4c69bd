"""Finds the samples of each operator."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

import batchrules

from . import samples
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


def operators() -> list[str]:
    """Every operator that has a rule or a sample."""
    return sorted({*batchrules.rules(), *filter(resolve, _table())})


def family(name: str) -> list[str]:
    """The operators that the file `samples/<name>.py` has samples for."""
    return list(filter(resolve, map(qualified, " ".join(_families()[name].SAMPLES).split())))


@contextmanager
def cpu_kernels(name: str) -> Iterator[None]:
    """Registers, for the length of a block, the `CPU_KERNELS` of the operator's family."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for title, module in _families().items():
            if hasattr(module, "CPU_KERNELS") and name in family(title):
                for operator, kernel in module.CPU_KERNELS.items():
                    library.impl(operator, kernel, "CPU")
        yield


def samples_of(name: str) -> list[Sample]:
    found: list[Sample] = []
    with batchrules.disabled():
        for entry in _table().get(name, ()):
            found += entry.samples(name) if isinstance(entry, OpDb) else [entry]
    return found
