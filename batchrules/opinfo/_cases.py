"""The harness inside another project's tests: `cases` for a table, and `check` for one call."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import SkipTest

import torch

from ._operator import Operator, Registered, as_operator
from ._plan import Depth
from ._run import Scope, prepared, run
from ._subject import Subject


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """One check of one operator, on all of its samples. Call it to run it."""

    name: str
    operator: Operator
    check: str
    _depth: Depth
    _scope: Scope
    _subjects: Callable[[Operator, Scope], Sequence[Subject]]

    def __repr__(self) -> str:
        return self.name

    def __call__(self) -> None:
        __tracebackhide__ = True  # pytest then shows the message, and not this function.
        device = torch.device(self._scope.device).type
        if not torch.get_device_module(device).is_available():
            raise SkipTest(f"there is no {device} device")
        try:
            subjects = self._subjects(self.operator, self._scope)
        except LookupError as error:
            raise AssertionError(str(error)) from None
        report = run(self.operator, subjects, self._depth, 0, self._scope, [self.check])
        if report.failures:
            raise AssertionError(report.summary())
        if reason := self.operator.expected_failures.get(self.check):
            raise SkipTest(f"expected failure: {reason}")
        if not report.passed:
            raise SkipTest("; ".join(reason for (_, reason), _ in report.skips.most_common(3)))


def cases(
    operators: Iterable[Any], *, device: str | torch.device | None = None, exhaustive: bool = False
) -> list[Comparison]:
    """A test for each operator and check, named as in "mylib::scale-vmap(grad)".

    Nothing runs until a case is called. It then compares vmap with a loop, and raises
    `AssertionError` with a snippet that reproduces the failure. Where the loop offers nothing to
    compare with, it raises `unittest.SkipTest` with the reason.

    Args:
        operators: Each is an `Operator`, one of PyTorch's `OpInfo` objects, or the name of an
            operator that has samples in batchrules or in PyTorch's `op_db`.
        device: Where the cases run. The default is the device of each operator's samples.
        exhaustive: Run every check on every sample, with every subset of its tensors batched.
    """
    if isinstance(operators, Operator | str) or hasattr(operators, "sample_inputs"):
        operators = [operators]
    depth = Depth.EXHAUSTIVE if exhaustive else Depth.SLICE
    # The checks of one operator share its loop's results, which are dropped at the next operator.
    subjects = functools.lru_cache(maxsize=1)(prepared)
    found: list[Comparison] = []
    for name, operator in by_name(operators).items():
        place = operator.device if device is None else str(torch.device(device))
        scope = Scope(place, guarded=place != "cpu" and isinstance(operator, Registered))
        for title in operator.checks:
            found.append(Comparison(f"{name}-{title}", operator, title, depth, scope, subjects))
    return found


def by_name(entries: Iterable[Any]) -> dict[str, Operator]:
    """The second operator of one name, as of two lambdas, is "name#2"."""
    seen: Counter[str] = Counter()
    operators = {}
    for operator in map(as_operator, entries):
        seen[name := operator.name] += 1
        operators[name if seen[name] == 1 else f"{name}#{seen[name]}"] = operator
    return operators


def check(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Checks that `fn` gives under vmap what it gives in a loop, and so do its derivatives.

    `args` and `kwargs` are the arguments of one call, without a batch dim. Batches are made of
    variations of their tensors, which are left unchanged. PyTorch's loop fallback is off. If `fn`
    holds tensors, as a closure or a module does, the arguments keep their dtypes and their device.
    A derivative is skipped only if the loop lacks it too. The logger "batchrules" gets the reason,
    at the level INFO.

    Raises `AssertionError`, naming the failing case, if vmap and the loop disagree. Raises
    `ValueError` if there is no tensor argument, or if `fn` rejects the arguments without vmap.
    """
    operator = Operator(fn, [(args, kwargs)])
    scope = Scope(operator.device)
    (subject,) = prepared(operator, scope)
    if error := subject.error:
        raise ValueError(f"{operator.name} raises without vmap: {error}") from error
    report = run(operator, [subject], Depth.EXHAUSTIVE, 0, scope)
    for title, reason in report.skips:
        logging.getLogger("batchrules").info("%s: %s skips: %s", operator.name, title, reason)
    if report.failures:
        raise AssertionError(report.summary())
