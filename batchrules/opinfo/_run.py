"""Runs the planned cases, and reports on them."""

import logging
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ._batch import Batch
from ._case import DTYPES, Case
from ._checks import CHECKS, TITLES
from ._compare import Mismatch
from ._execute import Deferred, SetAside, Skip, conditions, must_raise, reseed, synchronise
from ._operator import Operator, as_operator
from ._plan import Depth, plan
from ._subject import Subject, first_line
from .samples._guards import GUARDS


@dataclass
class Report:
    """The outcome for one operator."""

    name: str
    # (check, outcome) -> cases. An outcome is "passed", "failed", "skipped" or "xfailed".
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)  # the first of each sample and check
    skips: Counter[tuple[str, str]] = field(default_factory=Counter)  # by check and reason
    # For each sample whose values the loop rejects, its number and one case that is yet to run.
    set_aside: list[tuple[int, Case]] = field(default_factory=list)
    deferred: bool = False  # the rule handed some sample to PyTorch's
    spoilt: bool = False  # the process can no longer use its device

    @property
    def passed(self) -> bool:
        """Whether any case did."""
        return any(outcome == "passed" for _, outcome in self.counts)

    def summary(self, limit: int = 3) -> str:
        more = len(self.failures) - limit
        return "\n\n".join(self.failures[:limit] + [f"... and {more} more"] * (more > 0))


@dataclass(frozen=True)
class Scope:
    """What is run, beside the depth."""

    device: str = "cpu"
    dtypes: tuple[str, ...] = DTYPES
    op_db: bool = True  # with the samples that PyTorch's own tests give
    guarded: bool = False  # cases that may end in a device-side assertion are set aside

    @property
    def is_whole(self) -> bool:
        """Every operator then has a case that can be compared."""
        return self.device == "cpu" and self.op_db and set(self.dtypes) == set(DTYPES)


WHOLE = Scope()
_LEFT_OUT = "the check needs a dtype, a device or a layout that is left out here"


@contextmanager
def quietly() -> Iterator[None]:
    """Seeded, without warnings or TF32, and without a trace on the caller's random generator."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")  # logs each error that it raises
    logger.disabled, was_disabled = True, logger.disabled
    gpus = range(torch.cuda.device_count())
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if gpus else nullcontext()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.random.fork_rng(gpus[:1]), exact:
                reseed()
                yield
    finally:
        logger.disabled = was_disabled


def prepared(operator: Operator, scope: Scope) -> list[Subject]:
    """Its samples, each probed by a few eager calls."""
    with quietly(), operator.surroundings():
        return operator.subjects(scope.device, scope.op_db)


def run_operator(
    entry: Operator | str, depth: Depth = Depth.SLICE, seed: int = 0, scope: Scope = WHOLE
) -> Report:
    """All checks of one operator."""
    operator = as_operator(entry)
    try:
        subjects = prepared(operator, scope)
    except LookupError as error:
        return Report(operator.name, failures=[str(error)])
    report = run(operator, subjects, depth, seed, scope)
    excused = report.set_aside or operator.expected_failures
    if scope.is_whole and not (report.failures or report.passed or excused):
        report.failures.append(f"{operator.name}: no case could be compared with the loop")
    return report


@contextmanager
def _unless_spoilt(report: Report) -> Iterator[None]:
    """After a device-side error every call on the device raises, even those that tidy up."""
    try:
        yield
    except RuntimeError:
        if not report.spoilt:
            raise


def run(
    operator: Operator,
    subjects: Sequence[Subject],
    depth: Depth,
    seed: int,
    scope: Scope,
    titles: Iterable[str] | None = None,
) -> Report:
    """Runs the checks that have these titles, by default all that suit the operator."""
    name, report = operator.name, Report(operator.name)
    for number, subject in enumerate(subjects):
        subject.guarded = scope.guarded
        if subject.sample.is_rejected != (subject.error is not None):
            problem = f"rejects it: {subject.error}" if subject.error else "does not reject it"
            report.failures.append(f"{_title(operator, number, subject)}: the loop {problem}")
    if report.failures:
        return report

    for title in titles or operator.checks:
        checks = TITLES[title]
        planned = plan(subjects, depth, f"{name} {seed}", scope.device, scope.dtypes, checks)
        if not any(planned):
            reasons = dict.fromkeys(CHECKS[title].obstacle(each) or _LEFT_OUT for each in subjects)
            report.skips.update((title, reason) for reason in reasons)
            continue
        excuse = operator.expected_failures.get(title)
        with _unless_spoilt(report), quietly(), operator.surroundings():
            for number, (subject, cases) in enumerate(zip(subjects, planned, strict=True)):
                _run_sample(report, operator, number, subject, cases, excuse)
        outcomes = {outcome for check, outcome in report.counts if check in checks}
        if excuse and "passed" in outcomes and "xfailed" not in outcomes:
            report.failures.append(f"{name} passes {title}, but is expected to fail: {excuse}")

    untested = report.deferred and not report.counts["ran", "passed"]
    if scope.is_whole and untested and name.removeprefix("aten::") not in GUARDS:
        report.failures.append(f"{name}: the rule handed every sample to PyTorch's")
    return report


def _title(operator: Operator, number: int, subject: Subject) -> str:
    return f"{operator.name}, sample {number} {subject.sample}"


def _run_case(report: Report, title: str, subject: Subject, case: Case) -> None:
    try:
        CHECKS[case.check].run(subject, case)
    finally:
        try:
            synchronise()
        except RuntimeError as error:
            report.spoilt = True
            report.failures.append(f"{title}\n  {first_line(error)}\n  {case!r}")


def _run_sample(
    report: Report,
    operator: Operator,
    number: int,
    subject: Subject,
    cases: Sequence[Case],
    excuse: str | None,
) -> None:
    """With an `excuse`, every case may fail. The sample may have one of its own for some."""
    title = _title(operator, number, subject) if cases else ""
    reason, excused = subject.sample.expected_failure or (None, {})
    failed, xfailed = set(), False
    for case in cases:
        if report.spoilt:
            return
        try:
            _run_case(report, title, subject, case)
            outcome = "passed"
        except Skip as skip:
            if isinstance(skip, SetAside) and number not in dict(report.set_aside):
                report.set_aside.append((number, case))
                continue
            report.deferred |= isinstance(skip, Deferred)
            report.skips[case.check, str(skip)] += 1
            outcome = "skipped"
        except Exception as error:
            outcome = "xfailed" if excuse or (reason and case.within(excused)) else "failed"
            xfailed |= outcome == "xfailed"
            if outcome == "xfailed":
                report.skips[case.check, f"expected failure: {excuse or reason}"] += 1
            elif case.check not in failed and not report.spoilt:
                failed.add(case.check)
                description = _describe(operator, number, subject, case, error)
                report.failures.append(f"{title}\n{description}")
        report.counts[case.check, outcome] += 1
    # A failure that names no check is expected of the plain vmap, and allowed in the others.
    strict = {"check": tuple(TITLES["vmap"])} | excused
    if reason and not (xfailed or subject.guarded) and any(case.within(strict) for case in cases):
        report.failures.append(f"{title} passes, but is expected to fail: {reason}")


def _describe(
    operator: Operator, number: int, subject: Subject, case: Case, error: Exception
) -> str:
    raised = "" if isinstance(error, Mismatch) else f"vmap raises {type(error).__name__}: "
    lines = [f"{case.check}: {raised}{str(error)[:600]}"]
    batch = Batch(subject, case)
    for i, tensor in enumerate(batch.tensors()):
        dims = ", ".join(str(level[i]) for level in batch.in_dims)
        layout = f"{tensor.dtype} {list(tensor.shape)}, strides {list(tensor.stride())}"
        lines.append(f"tensor {i}: {layout}, in_dim {dims}")
    set_up, which = operator.source(number)
    snippet = [*set_up, f"replay({which}, {case.axes()})"]
    lines += ["To reproduce:", *(f"    {line}" for line in snippet)]
    return textwrap.indent("\n".join(lines), "  ")


def run_set_aside(entry: Operator | str, number: int, case: Case, op_db: bool = True) -> str | None:
    """Runs a case that vmap must reject, and says what went wrong. It may spoil the process."""
    warnings.simplefilter("ignore")
    operator = as_operator(entry)
    with operator.surroundings():
        batch = Batch(operator.subjects(case.device, op_db)[number], case)
        mapped, tensors = batch.vmap(batch.subject.pure(in_loop=False)), batch.tensors()
        try:
            with conditions(case):
                must_raise(lambda: mapped(*tensors), "the loop on the CPU rejects the values")
        except Exception as error:
            return str(error)
    return None


def replay(operator: Any, sample: int, /, **axes: Any) -> None:
    """Runs the one comparison that a failure's snippet names, and lets its exception through."""
    operator, case = as_operator(operator), Case(**axes)
    subject = prepared(operator, Scope(case.device))[sample]
    with quietly(), operator.surroundings():
        CHECKS[case.check].run(subject, case)
