"""Runs the planned cases, and reports on them."""

import logging
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

import batchrules

from . import _catalog
from ._batch import Batch
from ._case import Case
from ._checks import CHECKS
from ._compare import Mismatch
from ._execute import Skip
from ._plan import Depth, plan
from ._subject import Subject


@dataclass
class Report:
    """The outcome for one operator."""

    name: str
    replayable: bool = False  # the samples can be found by the name
    # (check, outcome) -> cases. An outcome is "passed", "failed", "skipped" or "xfailed".
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)  # the first of each sample and check

    def summary(self, limit: int = 3) -> str:
        more = len(self.failures) - limit
        return "\n\n".join(self.failures[:limit] + [f"... and {more} more"] * (more > 0))


@contextmanager
def quietly() -> Iterator[None]:
    """Seeded, without warnings, and without a trace on the caller's random generator."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")  # logs each error that it raises
    logger.disabled, was_disabled = True, logger.disabled
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(range(torch.cuda.device_count())):
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            yield
    finally:
        logger.disabled = was_disabled


def _subjects(name: str) -> list[Subject]:
    operator, rule = _catalog.resolve(name), name if name in batchrules.rules() else None
    if operator is None:
        raise LookupError(f"PyTorch has no operator {name}")
    return [Subject(operator, sample, rule) for sample in _catalog.samples_of(name)]


def run_operator(
    name: str, depth: Depth = Depth.SLICE, seed: int = 0, device: str = "cpu"
) -> Report:
    with quietly(), _catalog.cpu_kernels(name):
        try:
            subjects = _subjects(name)
        except LookupError as error:
            return Report(name, failures=[f"{name}: {error}"])
        if not subjects:
            return Report(name, failures=[f"{name} has no samples in batchrules/opinfo/samples"])
        return run(Report(name, replayable=True), subjects, depth, seed, device)


def run(
    report: Report, subjects: Sequence[Subject], depth: Depth, seed: int, device: str
) -> Report:
    """Fills in the report."""
    name = report.name
    for number, cases in enumerate(plan(subjects, depth, f"{name} {seed}", device)):
        _run_sample(report, number, subjects[number], cases)
    if not report.failures and not any(outcome == "passed" for _, outcome in report.counts):
        report.failures.append(f"{name}: no case could be compared with the loop")
    return report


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
        try:
            CHECKS[case.check].run(subject, case)
            outcome = "passed"
        except Skip:
            outcome = "skipped"
        except Exception as error:
            outcome = "xfailed" if reason and case.within(excused) else "failed"
            xfailed |= outcome == "xfailed"
            if outcome == "failed" and case.check not in failed:
                failed.add(case.check)
                report.failures.append(
                    f"{title}\n{_describe(report, number, subject, case, error)}"
                )
        report.counts[case.check, outcome] += 1
    if reason and not xfailed and any(case.within(excused) for case in cases):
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


def replay(name: str, number: int, case: Case) -> None:
    """Runs one case of one sample, and lets its exception through."""
    with quietly(), _catalog.cpu_kernels(name):
        CHECKS[case.check].run(_subjects(name)[number], case)
