"""Writes a user's function and sample as Python, for the snippet that reproduces a failure."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_MOST_WRITTEN = 512  # A larger tensor is replaced by random values of the same range.


def operator_name(function: Callable[..., Any]) -> str | None:
    """The dispatcher's name for a custom operator, or for one of `torch.ops`."""
    if isinstance(function, torch.library.CustomOpDef):
        return str(function._qualname)
    if type(function).__name__ in ("OpOverload", "OpOverloadPacket"):
        return str(function).replace(".", "::", 1).removesuffix(".default")
    return None


def of_entry(entry: Any) -> tuple[str, str] | None:
    """The line that imports a module's table with this entry, and then the entry's place."""
    for name, module in list(sys.modules.items()):
        if name == "__main__" or type(module) is not ModuleType:  # Others cannot import the first.
            continue
        for key, value in vars(module).copy().items():
            if value is entry:
                return f"from {name} import {key}", key
            if type(value) in (list, tuple) and id(entry) in map(id, value):
                return f"from {name} import {key}", f"{key}[{[*map(id, value)].index(id(entry))}]"
    return None


def of_function(function: Callable[..., Any], entry: Any) -> tuple[list[str], str]:
    """The lines that import it, and then its name. `entry` is the `Operator` that holds it."""
    if found := of_entry(entry):  # That module also knows lambdas, and has registered the rules.
        return [found[0]], f"{found[1]}.function"
    if name := operator_name(function):
        defined = getattr(getattr(function, "_init_fn", None), "__module__", None)
        return [f"import {defined}"] * bool(defined), f"torch.ops.{name.replace('::', '.')}"
    if getattr(Tensor, name := getattr(function, "__name__", ""), None) is function:
        return [], f"torch.Tensor.{name}"
    owner = getattr(function, "__self__", None)
    named, suffix = (owner, f".{function.__name__}") if isinstance(owner, type) else (function, "")
    module = getattr(named, "__module__", None)
    for key, value in getattr(sys.modules.get(module or ""), "__dict__", {}).items():
        if value is named:
            return [f"from {module} import {key}"], key + suffix
    return ["# The function cannot be imported, so assign it to `function` first."], "function"


def of_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return _of_tensor(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {of_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(of_value, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(of_value, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float | complex) and value - value != 0:  # It is not finite.
        return f"{type(value).__name__}({str(value)!r})"
    return f"torch.{value!r}" if isinstance(value, torch.device) else repr(value)


def _of_tensor(tensor: Tensor) -> str:
    options = f"dtype={tensor.dtype}" + ("" if tensor.is_cpu else f", device='{tensor.device}'")
    if 0 < tensor.numel() <= _MOST_WRITTEN:
        return f"torch.tensor({of_value(tensor.tolist())}, {options})"
    if tensor.is_complex() or not tensor.numel():
        return f"torch.zeros({list(tensor.shape)}, {options}).add(1).to({tensor.dtype})"
    low, high = (each.item() for each in tensor.aminmax())
    fill = (
        f"uniform_({low}, {high})"
        if tensor.is_floating_point()
        else f"random_({low:d}, {high + 1})"
    )
    return f"torch.empty({list(tensor.shape)}, {options}).{fill}"
