"""Runs the planned cases, and reports on them."""

import logging
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

import batchrules

from . import _catalog
from ._batch import Batch
from ._case import DTYPES, Case
from ._checks import CHECKS
from ._compare import Mismatch
from ._execute import Deferred, SetAside, Skip, conditions, must_raise, synchronise
from ._plan import Depth, plan
from ._subject import Subject
from .samples._guards import GUARDS


@dataclass
class Report:
    """The outcome for one operator."""

    name: str
    replayable: bool = False  # the samples can be found by the name
    # (check, outcome) -> cases. An outcome is "passed", "failed", "skipped" or "xfailed".
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)  # the first of each sample and check
    # For each sample whose values the loop rejects, its number and one case that is yet to run.
    set_aside: list[tuple[int, Case]] = field(default_factory=list)
    deferred: bool = False  # the rule handed some sample to PyTorch's
    spoilt: bool = False  # the process can no longer use its device

    def summary(self, limit: int = 3) -> str:
        more = len(self.failures) - limit
        return "\n\n".join(self.failures[:limit] + [f"... and {more} more"] * (more > 0))


@dataclass(frozen=True)
class Scope:
    """What is run, beside the depth."""

    device: str = "cpu"
    dtypes: Sequence[str] = DTYPES
    op_db: bool = True  # with the samples that PyTorch's own tests give
    guarded: bool = False  # cases that may end in a device-side assertion are set aside

    @property
    def is_whole(self) -> bool:
        """Every operator then has a case that can be compared."""
        return self.device == "cpu" and self.op_db and set(self.dtypes) == set(DTYPES)


WHOLE = Scope()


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
                torch.manual_seed(0)
                yield
    finally:
        logger.disabled = was_disabled


def _subjects(name: str, op_db: bool = True) -> list[Subject]:
    operator, rule = _catalog.resolve(name), name if name in batchrules.rules() else None
    if operator is None:
        raise LookupError(f"PyTorch has no operator {name}")
    return [Subject(operator, sample, rule) for sample in _catalog.samples_of(name, op_db)]


def run_operator(
    name: str, depth: Depth = Depth.SLICE, seed: int = 0, scope: Scope = WHOLE
) -> Report:
    report = Report(name, replayable=True)
    with _unless_spoilt(report), quietly(), _catalog.cpu_kernels(name):
        try:
            subjects = _subjects(name, scope.op_db)
        except LookupError as error:
            return Report(name, failures=[f"{name}: {error}"])
        if not subjects and scope.op_db:
            return Report(name, failures=[f"{name} has no samples in batchrules/opinfo/samples"])
        run(report, subjects, depth, seed, scope)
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
    report: Report, subjects: Sequence[Subject], depth: Depth, seed: int, scope: Scope
) -> Report:
    """Fills in the report."""
    name = report.name
    planned = plan(subjects, depth, f"{name} {seed}", scope.device, scope.dtypes)
    for number, (subject, cases) in enumerate(zip(subjects, planned, strict=True)):
        subject.guarded = scope.guarded
        _run_sample(report, number, subject, cases)
    passed = report.set_aside or any(outcome == "passed" for _, outcome in report.counts)
    if scope.is_whole and not report.failures and not passed:
        report.failures.append(f"{name}: no case could be compared with the loop")
    untested = report.deferred and not report.counts["ran", "passed"]
    if scope.is_whole and untested and name.removeprefix("aten::") not in GUARDS:
        report.failures.append(f"{name}: the rule handed every sample to PyTorch's")
    return report


def _run_case(report: Report, title: str, subject: Subject, case: Case) -> None:
    try:
        CHECKS[case.check].run(subject, case)
    finally:
        try:
            synchronise()
        except RuntimeError as error:
            report.spoilt = True
            report.failures.append(f"{title}\n  {str(error).splitlines()[0]}\n  {case!r}")


def _run_sample(report: Report, number: int, subject: Subject, cases: Sequence[Case]) -> None:
    sample = subject.sample
    title = f"{report.name}, sample {number} {sample}"
    if sample.is_rejected != (subject.error is not None):
        problem = f"rejects it: {subject.error}" if subject.error else "does not reject it"
        report.failures.append(f"{title}: the loop {problem}")
        return
    reason, excused = sample.expected_failure or (None, {})
    failed, xfailed = set(), False
    for case in cases:
        if report.spoilt:
            return
        try:
            _run_case(report, title, subject, case)
            outcome = "passed"
        except SetAside:
            if number not in dict(report.set_aside):
                report.set_aside.append((number, case))
                continue
            outcome = "skipped"
        except Skip as skip:
            report.deferred |= isinstance(skip, Deferred)
            outcome = "skipped"
        except Exception as error:
            outcome = "xfailed" if reason and case.within(excused) else "failed"
            xfailed |= outcome == "xfailed"
            if outcome == "failed" and case.check not in failed and not report.spoilt:
                failed.add(case.check)
                report.failures.append(
                    f"{title}\n{_describe(report, number, subject, case, error)}"
                )
        report.counts[case.check, outcome] += 1
    if reason and not (xfailed or subject.guarded) and any(case.within(excused) for case in cases):
        report.failures.append(f"{title} passes, but is expected to fail: {reason}")
    subject.loop_results.clear()


def _describe(report: Report, number: int, subject: Subject, case: Case, error: Exception) -> str:
    raised = "" if isinstance(error, Mismatch) else f"vmap raises {type(error).__name__}: "
    lines = [f"{case.check}: {raised}{str(error)[:600]}", repr(case)]
    batch = Batch(subject, case)
    for i, tensor in enumerate(batch.tensors()):
        dims = ", ".join(str(level[i]) for level in batch.in_dims)
        layout = f"{tensor.dtype} {list(tensor.shape)}, strides {list(tensor.stride())}"
        lines.append(f"tensor {i}: {layout}, in_dim {dims}")
    if report.replayable:
        del lines[1]
        lines += [
            "To reproduce:",
            "    from batchrules.opinfo._run import Case, replay",
            f"    replay({report.name!r}, {number}, {case!r})",
        ]
    return textwrap.indent("\n".join(lines), "  ")


def run_set_aside(name: str, number: int, case: Case, op_db: bool = True) -> str | None:
    """Runs a case that vmap must reject, and says what went wrong. It may spoil the process."""
    warnings.simplefilter("ignore")
    with _catalog.cpu_kernels(name):
        batch = Batch(_subjects(name, op_db)[number], case)
        mapped, tensors = batch.vmap(batch.subject.pure(in_loop=False)), batch.tensors()
        try:
            with conditions(case):
                must_raise(lambda: mapped(*tensors), "the loop on the CPU rejects the values")
        except Exception as error:
            return str(error)
    return None


def replay(name: str, number: int, case: Case) -> None:
    """Runs one case of one sample, and lets its exception through."""
    with quietly(), _catalog.cpu_kernels(name):
        CHECKS[case.check].run(_subjects(name)[number], case)
