"""Runs operators in worker processes, which a crash or a device-side assertion may spoil."""

import multiprocessing
import queue
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

import torch

from ._case import Case
from ._lookup import find
from ._plan import Depth
from ._run import Report, Scope, run_operator, run_set_aside


def _process() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, torch.set_num_threads, (1,))


def run_named(name: str, table: str | None, depth: Depth, seed: int, scope: Scope) -> Report:
    """A function may not be picklable, so each process finds the operator by its name."""
    return replace(run_operator(find(name, table), depth, seed, scope), name=name)


def _run_set_aside(
    name: str, table: str | None, number: int, case: Case, op_db: bool
) -> str | None:
    return run_set_aside(find(name, table), number, case, op_db)


def _finish(report: Report, table: str | None, scope: Scope) -> None:
    """Gives each case that was set aside a process of its own."""
    for number, case in report.set_aside:
        with _process() as process:
            try:
                arguments = report.name, table, number, case, scope.op_db
                failure = process.submit(_run_set_aside, *arguments).result()
            except BrokenProcessPool:
                failure = "the process crashed"
        report.counts[case.check, "failed" if failure else "passed"] += 1
        if failure:
            report.failures.append(f"{report.name}, sample {number}\n  {failure}\n  {case!r}")


def reports(
    names: Sequence[str],
    depth: Depth,
    seed: int,
    scope: Scope,
    jobs: int,
    seconds: float,
    table: str | None = None,
) -> Iterator[Report]:
    """In the order of the names. Operators that have not started after `seconds` fail."""
    deadline = time.monotonic() + seconds
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(_process())

    def one(name: str) -> Report:
        if time.monotonic() > deadline:
            return Report(name, failures=[f"{name}: the time ran out before its turn"])
        worker = idle.get()
        try:
            report = worker.submit(run_named, name, table, depth, seed, scope).result()
        except Exception as error:
            report = Report(name, failures=[f"{name}: {error!r}"], spoilt=True)
        if report.spoilt:
            worker.shutdown()
            worker = _process()
        idle.put(worker)
        _finish(report, table, scope)
        return report

    try:
        with ThreadPoolExecutor(jobs) as threads:
            yield from threads.map(one, names)
    finally:
        while not idle.empty():
            idle.get().shutdown()
