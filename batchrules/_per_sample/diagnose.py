"""`diagnose`: what stands between a model and fast per-sample gradients."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from batchrules._per_sample import causes, gradients, interrupts, loop, noise
from batchrules._per_sample.batch import Batch
from batchrules._per_sample.loop import Problem
from batchrules._per_sample.model import Model, lock_of
from batchrules._per_sample.report import COSTS, Obstacle, Report
from batchrules._per_sample.survey import Survey

_SURVEYED = 8
_COMPARED = 4


def diagnose(model: nn.Module, loss: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Report:
    """Reports every obstacle that `per_sample_grad(model, loss)(*args, **kwargs)` would meet.

    Print the result. It also gives the largest difference from a loop on the first few samples,
    and the size of the gradients in memory. The model and the random state are not changed.
    """
    gradients.check_arguments(model, loss)
    with lock_of(model), interrupts.held(), gradients.recording(), noise.forked():
        problem = Problem(Model(model), loss, Batch(args, kwargs))
        if problem.batch.size == 0:
            raise ValueError("diagnose needs at least one sample, and the batch is empty")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _report(problem)


def _report(problem: Problem) -> Report:
    model, size = problem.model, problem.batch.size
    survey = Survey(problem)
    few = problem._replace(batch=problem.batch.head(_COMPARED))
    scheduler = gradients.Scheduler(None, strict=False)
    failure = None
    difference, largest, note = None, None, "the loss raises"
    try:
        for row in range(min(size, _SURVEYED)):
            survey.visit(row)
        difference, largest, note = _compare(few, scheduler)
    except Exception as error:
        failure = Obstacle(
            f"{type(error).__name__}: {causes.first_line(error)}",
            *causes.place(model, causes.stack_of(error)),
            "error",
            "A plain loop over samples fails here too. The loss sees a batch of one sample.",
        )

    found = survey.obstacles()
    if failure:  # The failing call has failed its trial too.
        where = (failure.module, failure.file, failure.line)
        found = [failure, *(o for o in found if (o.module, o.file, o.line) != where)]
    if not any(obstacle.cost == "loop" for obstacle in found):
        # Some obstacles show only in the whole run, such as the backward of an autograd.Function.
        for cause, place in scheduler.loops.items():
            found.append(Obstacle(cause, *place, "loop", causes.GENERAL_REMEDY))
    for path in model.batch_norms():
        found.append(
            Obstacle(gradients.BATCH_NORM, path, "", 0, "none", gradients.BATCH_NORM_REMEDY)
        )
    found.sort(key=lambda obstacle: COSTS.index(obstacle.cost))
    result_bytes = size * sum(parameter.nbytes for parameter in model.parameters)
    compared = 0 if difference is None else few.batch.size
    return Report(found, size, result_bytes, compared, difference, largest, note)


def _compare(
    problem: Problem, scheduler: gradients.Scheduler
) -> tuple[float | None, float | None, str]:
    """The largest difference from a loop, the largest element of its result, and a note."""
    before, note = noise.state(), ""
    actual, _ = scheduler.run(problem)
    with _eval_mode(problem.model, before != noise.state()) as changed:
        if changed:
            before, note = noise.state(), "in eval mode, as training draws random numbers"
            problem = problem._replace(model=Model(problem.model.module))
            actual, _ = scheduler.run(problem)
            if before != noise.state():
                return None, None, "the loss draws random numbers"
        differences, elements = [0.0], [0.0]
        for row in range(problem.batch.size):
            for ours, expected in zip(actual, loop.run(problem, row).gradients):
                if ours.numel():
                    expected = torch.zeros_like(ours[:1]) if expected is None else expected
                    differences.append((ours[row] - expected).abs().max().item())
                    elements.append(expected.abs().max().item())
    # Unlike Python's max, PyTorch's keeps a NaN.
    difference, largest = torch.tensor([differences, elements], dtype=torch.float64).amax(1)
    return difference.item(), largest.item(), note


@contextmanager
def _eval_mode(model: Model, wanted: bool) -> Iterator[bool]:
    training = [module for module in model.modules.values() if wanted and module.training]
    try:
        for module in training:
            module.training = False
        yield wanted
    finally:
        for module in training:
            module.training = True
