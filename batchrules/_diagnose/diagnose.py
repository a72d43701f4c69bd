"""`diagnose`: what stands between a model and fast per-sample gradients."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from batchrules._api.gathered import Gathered
from batchrules._api.outputs import Outputs
from batchrules._api.runner import Runner
from batchrules._api.stored import Stored
from batchrules._diagnose import coupling
from batchrules._diagnose.report import COSTS, Obstacle, Report
from batchrules._diagnose.survey import Survey
from batchrules._fallback.loop import Loop
from batchrules._isolation.random_state import PythonRandomState, TorchRandomState
from batchrules._isolation.snapshot import Snapshot
from batchrules._plan import causes
from batchrules._plan.notices import BATCH_NORM, BATCH_NORM_REMEDY
from batchrules._plan.scheduler import Scheduler
from batchrules._reductions.gradient import is_shared
from batchrules._sharding import units
from batchrules._step.problem import ParameterWrite, Problem

_SURVEYED = 8
_COMPARED = 4


def diagnose(model: nn.Module, loss: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Report:
    """Reports every obstacle that `per_sample_grad(model, loss)(*args, **kwargs)` would meet.

    Print the result. It also gives the largest difference from a loop on the first few samples,
    and the size of the gradients in memory. The model and the random state are not changed.
    """
    runner = Runner("diagnose", model, loss, strict=False)
    if units.of(model):
        raise ValueError("diagnose: the model is sharded. Diagnose it before fully_shard.")
    with runner.prepared(args, kwargs) as (problem, snapshot), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if problem.batch.size == 0:
            raise ValueError("diagnose needs at least one sample, and the batch is empty")
        with PythonRandomState(loss, snapshot.contents).forked(), _undone(problem, snapshot):
            return _report(problem, snapshot, runner.scheduler)


def _report(problem: Problem, snapshot: Snapshot, scheduler: Scheduler) -> Report:
    model, size = problem.model, problem.batch.size
    survey = Survey(problem, snapshot)
    few = problem._replace(batch=problem.batch.head(_COMPARED))
    failure, coupled, dense = None, [], {}
    difference, largest, note = None, None, "the loss raises"
    try:
        for row in range(min(size, _SURVEYED)):
            survey.visit(row)
        difference, largest, note = _compare(few, snapshot, scheduler)
        surveyed = problem._replace(batch=problem.batch.head(_SURVEYED))
        dense = _held_densely(surveyed, snapshot, scheduler, size)
        with _eval_mode(few, snapshot, dropout_only=True):
            coupled = list(coupling.obstacles(few, snapshot))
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
    elif not scheduler.loops:  # A call may fail alone, and yet run as a part of the whole.
        found = [obstacle for obstacle in found if obstacle.cost != "loop"]
    if not any(obstacle.cost == "loop" for obstacle in found):
        # Some obstacles show only in the whole run, such as the backward of an autograd.Function.
        for cause, place in scheduler.loops.items():
            found.append(Obstacle(cause, *place, "loop", causes.GENERAL_REMEDY))
    for path in model.batch_norms:
        found.append(Obstacle(BATCH_NORM, path, "", 0, "none", BATCH_NORM_REMEDY))
    found = sorted(found + coupled, key=lambda obstacle: COSTS.index(obstacle.cost))
    result_bytes = size * sum(parameter.nbytes for parameter in model.parameters)
    compared = 0 if difference is None else few.batch.size
    return Report(found, size, result_bytes, compared, difference, largest, note, dense)


def _compare(
    problem: Problem, snapshot: Snapshot, scheduler: Scheduler
) -> tuple[float | None, float | None, str]:
    """The largest difference from a loop, the largest element of its result, and a note."""
    actual, noisy = _gradients(problem, snapshot, scheduler)
    if not noisy:
        return *_difference(problem, snapshot, actual), ""
    with _eval_mode(problem, snapshot):
        actual, noisy = _gradients(problem, snapshot, scheduler)
        if noisy:
            return None, None, "the loss draws random numbers"
        return *_difference(
            problem, snapshot, actual
        ), "in eval mode, as training draws random numbers"


def _gradients(
    problem: Problem, snapshot: Snapshot, scheduler: Scheduler
) -> tuple[list[Tensor], bool]:
    """And whether any generator was drawn from."""
    python = PythonRandomState(problem.loss, snapshot.contents)
    before, noise = python.state(), TorchRandomState()
    stored = Stored(problem.model.parameters, problem.batch.size)
    job = scheduler.start(problem, snapshot)
    job.run(range(problem.batch.size), stored)
    job.expect_parameters()
    return stored.finish(), noise.was_drawn() or python.state() != before


def _difference(problem: Problem, snapshot: Snapshot, actual: list[Tensor]) -> tuple[float, float]:
    loop = Loop(problem, snapshot)
    differences, elements = [0.0], [0.0]
    for row in range(problem.batch.size):
        for ours, found in zip(actual, loop.sample(row).gradients):
            if ours.numel():
                expected = torch.zeros_like(ours[0]) if found is None else found.to_dense()
                differences.append((ours[row] - expected).abs().max().item())
                elements.append(expected.abs().max().item())
    # Unlike Python's max, PyTorch's keeps a NaN.
    difference, largest = torch.tensor([differences, elements], dtype=torch.float64).amax(1)
    return difference.item(), largest.item()


def _held_densely(
    problem: Problem, snapshot: Snapshot, scheduler: Scheduler, size: int
) -> dict[str, int]:
    model = problem.model
    gathered = Gathered(model.parameters, Outputs(problem.batch.size))
    scheduler.start(problem, snapshot).run(range(problem.batch.size), gathered)
    return {
        name: parameter.nbytes * (1 if is_shared(gradient.dense) else size)
        for name, parameter, gradient in zip(model.names, model.parameters, gathered.finish())
        if gradient.dense is not None
    }


@contextmanager
def _eval_mode(problem: Problem, snapshot: Snapshot, dropout_only: bool = False) -> Iterator[None]:
    modules = problem.model.modules.values()
    training = [module for module in modules if module.training]
    if dropout_only:
        training = [m for m in training if "Dropout" in type(m).__name__ or hasattr(m, "dropout")]
    try:
        for module in training:
            module.training = False
        snapshot.take()
        yield
    finally:
        for module in training:
            module.training = True
        snapshot.take()


@contextmanager
def _undone(problem: Problem, snapshot: Snapshot) -> Iterator[None]:
    """A run that writes to a parameter keeps all its writes, which a diagnosis must not."""
    model, before = problem.model, Snapshot(problem.model)
    saved = []
    try:
        Loop(problem._replace(may_write_parameters=False), snapshot).run(0, problem.evaluate)
    except ParameterWrite:
        tensors = [*model.parameters, *model.frozen.values(), *model.state.values()]
        saved = [(tensor, tensor.detach().clone()) for tensor in tensors]
    except Exception:  # The report will say so.
        pass
    try:
        yield
    finally:
        for tensor, values in saved:
            tensor.data.copy_(values)
        before.restore()
