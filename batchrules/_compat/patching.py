"""How a row of `table.py` is installed.

A patch is installed once and stays. It decides at each call whether to act, from the state of the
calling thread alone, and otherwise calls what it replaced.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling

from batchrules._compat import _torch

Make = Callable[[Any], Any]  # From the stock attribute to the one that replaces it.


class Patch(NamedTuple):
    module: str
    path: str  # The dotted name of the attribute in that module.
    make: Make

    def place_in(self, module: ModuleType) -> tuple[Any, str] | None:
        """The owner and the name of the attribute, if this release has it."""
        *classes, name = self.path.split(".")
        owner: Any = module
        for each in classes:
            owner = getattr(owner, each, None)
        return (owner, name) if hasattr(owner, name) else None


def when(condition: Callable[[], Any], replacement: Callable[..., Any]) -> Make:
    """Calls `replacement(stock, ...)` while the condition holds. Dynamo traces the stock alone."""

    def make(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock, updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not condition():
                return stock(*args, **kwargs)
            return replacement(stock, *args, **kwargs)

        _torch.never_compile(patched, condition, replacement)
        return patched

    return make


class _Installer:
    """Patches a module as soon as it has been imported, so that we never import one to patch it."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self.patches: dict[str, list[Patch]] = {}
        for patch in patches:
            self.patches.setdefault(patch.module, []).append(patch)

    def apply(self, module: ModuleType) -> None:
        for patch in self.patches[module.__name__]:
            if place := patch.place_in(module):
                setattr(*place, patch.make(getattr(*place)))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.patches:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self.apply(module)

            spec.loader = copy.copy(spec.loader)  # One loader may serve many modules.
            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def install(patches: Iterable[Patch]) -> None:
    installer = _Installer(patches)
    sys.meta_path.insert(0, installer)
    for name in installer.patches:
        if module := sys.modules.get(name):
            installer.apply(module)
