"""What the loss function reaches beside the model: its closure, its globals and its attributes."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from batchrules._compat import _torch
from batchrules._isolation import nested
from batchrules._isolation.model import Model
from batchrules._isolation.snapshot import refill


def _variables(function: Any) -> dict[Any, Any]:
    """By the name of a global, or by the place of a cell."""
    names, scope = function.__code__.co_names, function.__globals__
    found: dict[Any, Any] = {name: scope[name] for name in names if name in scope}
    for place, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # It is still empty.
            found[place] = cell.cell_contents
    return found


def referred(function: Any) -> list[Any]:
    """The variables that a function captures, or another callable and its attributes."""
    if inspect.isfunction(function):
        return list(_variables(function).values())
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    owner = getattr(function, "__self__", function)
    return [owner, *getattr(owner, "__dict__", {}).values()]


def _got_numbers(before: Any, now: Any) -> bool:
    old = set(map(id, nested.values_of(before)))
    new = (each for each in list(nested.values_of(now)) if id(each) not in old)
    return any(isinstance(each, float) or hasattr(type(each), "shape") for each in new)


def restorer(loss: Any, model: Model) -> Callable[[], bool]:
    """It puts back each container or scope that has got numbers since, and tells if any has."""
    functions = [each for each in (loss, *referred(loss)) if inspect.isfunction(each)]
    near = [*referred(loss), *(value for each in functions for value in referred(each))]
    containers, seen = [], set(map(id, model.modules.values()))
    for each in near:
        if nested.can_open(type(each)):
            containers += nested.containers_in(each, seen)
        for module in (
            each.modules() if isinstance(each, nn.Module) and id(each) not in seen else ()
        ):
            containers += [vars(module), _torch.own_buffers(module)]
    copies = [(each, each.copy()) for each in containers if not nested.is_table(each)]
    variables = [(each, _variables(each)) for each in functions]

    def restore() -> bool:
        filled = [(each, before) for each, before in copies if _got_numbers(before, each)]
        assigned = [(f, before) for f, before in variables if _got_numbers(before, _variables(f))]
        for container, before in filled:
            refill(container, before)
        for function, before in assigned:
            for key, value in before.items():
                if isinstance(key, str):
                    function.__globals__[key] = value
                elif function.__closure__:
                    function.__closure__[key].cell_contents = value
        return bool(filled or assigned)

    return restore
