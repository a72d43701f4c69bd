"""Reads from errors, warnings and the stack why code does not vectorise, and where it is."""

import dis
import inspect
import os
import re
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import _is_setup_context_defined
from torch.utils.checkpoint import CheckpointFunction

from batchrules._per_sample.loop import LossError
from batchrules._per_sample.model import Model

INTERNAL = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_FALLBACK_ERROR = re.compile(r"(\S+) hit the vmap fallback")

GENERAL_REMEDY = "Write this step with other PyTorch operators, or accept the loop."
SELECTION_REMEDY = "Its output shape depends on values. Use torch.where or multiply by a mask."
_REMEDIES = {
    "dynamic shape": SELECTION_REMEDY,
    "data pointer": "The data leaves PyTorch. Use PyTorch operators, or do this before the call.",
    "inplace": "It writes a sample's data into a shared tensor. Compute out of place.",
    "hit the vmap fallback": "PyTorch loops over this operator alone. If that is slow, avoid it "
    "or give it a rule with torch.library.register_vmap.",
}

Stack = Iterable[tuple[FrameType, int]]  # Frames and their line numbers, innermost first.


class Place(NamedTuple):
    module: str | None  # The path in the model, "" for the model itself, None outside it.
    file: str
    line: int

    def __str__(self) -> str:
        inside = {None: "the loss", "": "the model"}.get(self.module, f"module {self.module}")
        return f"in {inside} at {self.file}:{self.line}" if self.file else f"in {inside}"


def stack_of(error: BaseException) -> Stack:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def place(model: Model, stack: Stack) -> Place:
    """The innermost module and the innermost line that is not PyTorch's or ours."""
    paths = {id(module): path for path, module in model.modules.items()}
    module, file, line = None, "", 0
    for frame, number in stack:
        if module is None:
            module = paths.get(id(frame.f_locals.get("self")))
        if not file and not frame.f_code.co_filename.startswith(INTERNAL):
            file, line = frame.f_code.co_filename, number
        if file and module is not None:
            break
    return Place(module, file, line)


def function_fault(function: Any) -> tuple[str, str] | None:
    """The name of an autograd.Function that vmap refuses, and the remedy."""
    if function is CheckpointFunction:
        return "reentrant checkpointing", "Pass use_reentrant=False."
    name = _name(function)
    if not _is_setup_context_defined(function.setup_context):
        return name, "Give it a setup_context method, and set generate_vmap_rule = True."
    if not function.generate_vmap_rule and function.vmap is torch.autograd.Function.vmap:
        return name, "Set generate_vmap_rule = True, or give it a vmap method."
    return None


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def no_rule(operator: str) -> str:
    return f"{operator} has no batching rule."


def describe(error: BaseException, functions: Sequence[Any] = ()) -> str:
    """PyTorch's error does not name the autograd.Function, so it is sought among `functions`."""
    refused = "autograd.Function" in str(error) or "does not have vmap support" in str(error)
    if refused and (faults := [*filter(None, map(function_fault, functions))]):
        return " ".join(f"vmap cannot run {name}. {remedy}" for name, remedy in faults)
    match = _FALLBACK_ERROR.search(str(error))
    cause = no_rule(match[1]) if match else first_line(error)
    codes = {frame.f_code for frame, _ in stack_of(error)}
    for function in functions:
        methods = (inspect.unwrap(method) for method in (function.forward, function.backward))
        if any(getattr(method, "__code__", None) in codes for method in methods):
            return inside(function, cause)
    return cause


def inside(function: Any, cause: str) -> str:
    return f"{_name(function)}: {cause}"


def _name(function: Any) -> str:
    return f"autograd.Function {function.__name__}"


def explain(function: str, error: BaseException) -> tuple[str, str]:
    """What went wrong in a call of a PyTorch function, and the remedy."""
    remedies = (remedy for sign, remedy in _REMEDIES.items() if sign in str(error))
    return f"{function}: {describe(error)}", next(remedies, GENERAL_REMEDY)


def is_not_from_vmap(error: Exception) -> bool:
    """Whether a loop cannot help. In doubt, the loop is run to find out."""
    if isinstance(error, LossError | MemoryError | torch.OutOfMemoryError | Warning):
        return True
    if "can't allocate memory" in str(error):
        return True
    if isinstance(error, AssertionError | NotImplementedError) or error.__context__:
        return False
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or last.tb_frame.f_code.co_filename.startswith(INTERNAL):
        return False
    return last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
