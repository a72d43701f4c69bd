"""The steps of one row, made ready to be measured."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch

from . import command, measure
from .measure import Timed
from .methods import Gradients, Method, Step, Suite
from .tasks import Task


@dataclass(frozen=True)
class Contest:
    """The first step is the base. A method that cannot run has an error instead of a step."""

    steps: dict[str, Timed]
    batch: int
    errors: dict[str, str] = field(default_factory=dict)


def _layers(task: Task) -> list[type]:
    return [type(module) for module in task.model.modules()]


def _best_step(suite: Suite, method: Method, task: Task, expected: Gradients) -> Step:
    """The fastest set-up that agrees with the loop. If there is none, the first one's error."""
    if method.adapt:
        original, task = task, method.adapt(task)
        if _layers(task) != _layers(original):
            expected = suite.loop.prepare(task)()
    steps, times, errors = {}, {}, []
    for setup in range(len(method.setups)):
        try:
            step = method.prepare(task, setup)
            check = lambda step=step: measure.check(
                step(), expected, task.tolerance, suite.by_sample
            )
            times[str(setup)], steps[str(setup)] = measure.lap(check, task.device), step
        except Exception as error:
            errors.append(error)
    if not steps:
        raise errors[0]
    if len(steps) > 1 and (min(times.values()) < measure.LONG or task.device != "cpu"):
        times = measure.seconds(steps, 1, task.device)  # A first call says little of such steps.
    return steps[min(times, key=times.__getitem__)]


def of_task(suite: Suite, make: Callable[[], Task], names: Collection[str], device: str) -> Contest:
    """The suite's base, and those of the named methods that agree with the loop."""
    torch.manual_seed(0)
    task = make().on(device)
    expected = suite.loop.prepare(task)()
    contest = Contest({suite.base_name: suite.base.prepare(task)}, task.size)
    for name in names:
        try:
            contest.steps[name] = _best_step(suite, suite.methods[name], task, expected)
        except Exception as error:
            contest.errors[name] = command.first_line(error)
    return contest
