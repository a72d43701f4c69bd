"""Says why code does not vectorise, and where it is. Only wording rests on an error's text."""

import inspect
import traceback
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from batchrules._compat._torch import INTERNAL
from batchrules._isolation.model import Model

GENERAL_REMEDY = "Write this step with other PyTorch operators, or accept the loop."
SELECTION_REMEDY = "Its output shape depends on values. Use torch.where or multiply by a mask."
NO_RULE_REMEDY = (
    "PyTorch loops over this operator alone. If that is slow, avoid it or give it a rule with "
    "torch.library.register_vmap."
)
_REMEDIES = {
    "dynamic shape": SELECTION_REMEDY,
    "data pointer": "The data leaves PyTorch. Use PyTorch operators, or do this before the call.",
    "inplace": "It writes a sample's data into a shared tensor. Compute out of place.",
    "has no batching rule": NO_RULE_REMEDY,
}

Stack = Iterable[tuple[FrameType, int]]  # Frames and their line numbers, innermost first.


class Place(NamedTuple):
    module: str | None  # The path in the model, "" for the model itself, None outside it.
    file: str
    line: int

    def __str__(self) -> str:
        inside = {None: "the loss", "": "the model"}.get(self.module, f"module {self.module}")
        return f"in {inside} at {self.file}:{self.line}" if self.file else f"in {inside}"


IN_THE_MODEL = Place("", "", 0)


class Failure(NamedTuple):
    """Why a vectorised run does not count. It keeps no frames, as they hold the activations."""

    message: str
    place: Place = IN_THE_MODEL
    codes: frozenset[CodeType] = frozenset()  # Of the functions that were running.
    lasting: bool = True  # Whether the next batch is likely to fail too.

    @classmethod
    def of(cls, error: BaseException, model: Model) -> "Failure":
        stack = stack_of(error)
        codes = frozenset(frame.f_code for frame, _ in stack)
        return cls(first_line(error), place(model, stack), codes)

    def cause(self, functions: Sequence[Any]) -> str:
        """`functions` are the autograd.Function classes that a loop has met."""
        for function in functions:
            methods = (inspect.unwrap(method) for method in (function.forward, function.backward))
            if any(getattr(method, "__code__", None) in self.codes for method in methods):
                return inside(function, self.message)
        return self.message


def stack_of(error: BaseException) -> Stack:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def place(model: Model, stack: Stack) -> Place:
    """The innermost module and the innermost line that is not PyTorch's or ours."""
    paths = {id(module): path for path, module in model.modules.items()}
    module, file, line = None, "", 0
    for frame, number in stack:
        if module is None and "self" in frame.f_code.co_varnames[:1]:
            module = paths.get(id(frame.f_locals.get("self")))
        if not file and not frame.f_code.co_filename.startswith(INTERNAL):
            file, line = frame.f_code.co_filename, number
        if file and module is not None:
            break
    return Place(module, file, line)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def no_rule(operator: str) -> str:
    return f"{operator} has no batching rule."


def inside(function: Any, cause: str) -> str:
    return f"autograd.Function {function.__name__}: {cause}"


def remedy_for(message: str) -> str:
    return next((text for sign, text in _REMEDIES.items() if sign in message), GENERAL_REMEDY)
