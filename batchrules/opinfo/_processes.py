"""Runs operators in worker processes, which a crash or a device-side assertion may spoil."""

import multiprocessing
import queue
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from ._plan import Depth
from ._run import Report, Scope, run_operator, run_set_aside


def _process() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, torch.set_num_threads, (1,))


def _finish(report: Report, scope: Scope) -> None:
    """Gives each case that was set aside a process of its own."""
    for number, case in report.set_aside:
        with _process() as process:
            try:
                running = process.submit(run_set_aside, report.name, number, case, scope.op_db)
                failure = running.result()
            except BrokenProcessPool:
                failure = "the process crashed"
        report.counts[case.check, "failed" if failure else "passed"] += 1
        if failure:
            report.failures.append(f"{report.name}, sample {number}\n  {failure}\n  {case!r}")


def reports(
    names: Sequence[str], depth: Depth, seed: int, scope: Scope, jobs: int, seconds: float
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
            report = worker.submit(run_operator, name, depth, seed, scope).result()
        except Exception as error:
            report = Report(name, failures=[f"{name}: {error!r}"], spoilt=True)
        if report.spoilt:
            worker.shutdown()
            worker = _process()
        idle.put(worker)
        _finish(report, scope)
        return report

    try:
        with ThreadPoolExecutor(jobs) as threads:
            yield from threads.map(one, names)
    finally:
        while not idle.empty():
            idle.get().shutdown()
