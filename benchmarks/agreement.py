"""Compare whole models with a loop, in float32 and under autocast to float16 and bfloat16."""

import argparse
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import batchrules

from . import command
from .methods import METHODS, Gradients, Step, one_call, vmap_grad
from .tasks import TASKS, UNTIMED, Task

# The error allowed in each result, relative to its norm, on top of four times the loop's own.
_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2}
_LOOP_ERRORS = 4


@dataclass(frozen=True)
class Call:
    """One of our entry points, and how its result follows from per-sample gradients."""

    prepare: Callable[[Task], Step]
    from_loop: Callable[[Gradients], Gradients] = lambda gradients: gradients


CALLS = {"vmap(grad)": Call(vmap_grad), "per_sample_grad": Call(one_call)}


def _exact_loop(task: Task) -> Gradients:
    def draw(count: int) -> Tensor:
        inputs = task.draw(count)
        return inputs.double() if inputs.is_floating_point() else inputs

    wide = replace(task, model=deepcopy(task.model).double(), draw=draw, autocast=None)
    return METHODS["Loop"].prepare(wide)()


def _errors(found: Gradients, exact: Gradients) -> dict[str, float]:
    """Relative to each result's norm. One that should be zero gets a share of the largest."""
    least = 1e-4 * max(float(each.norm()) for each in exact.values())
    return {
        name: float((found[name] - each).norm()) / max(float(each.norm()), least)
        for name, each in exact.items()
    }


def _judge(call: Call, task: Task, loop: Gradients, exact: Gradients, tolerance: float) -> float:
    """The largest error as a share of what is allowed. Raises if that is above 1."""
    with batchrules.strict():
        found = call.prepare(task)()
    loop, exact = call.from_loop(loop), call.from_loop(exact)
    for name, each in loop.items():
        if (found[name].shape, found[name].dtype) != (each.shape, each.dtype):
            raise ValueError(f"{name} is {found[name].dtype} {list(found[name].shape)}")
    ours, own = _errors(found, exact), _errors(loop, exact)
    shares = {name: ours[name] / (tolerance + _LOOP_ERRORS * own[name]) for name in ours}
    for name, share in shares.items():
        if not share <= 1:
            raise ValueError(f"{name} is off by {ours[name]:.1e}, and the loop by {own[name]:.1e}")
    return max(shares.values())


def _compare(label: str, task: Task, failures: list[str]) -> None:
    exact = _exact_loop(task)
    for dtype, tolerance in _TOLERANCES.items():
        cast = replace(task, autocast=None if dtype == "float32" else getattr(torch, dtype))
        try:
            loop = METHODS["Loop"].prepare(cast)()
        except RuntimeError as error:
            command.row([label, dtype, f"no loop: {command.first_line(error)}"])
            continue
        cells = []
        for name, call in CALLS.items():
            try:
                cells.append(f"{_judge(call, cast, loop, exact, tolerance):.2f}")
            except Exception as error:
                cells.append("FAILED")
                failures.append(f"- {label}, {dtype}, {name}: {command.first_line(error)}")
        command.row([label, dtype, *cells])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreement", description=__doc__)
    known = {label: make for label, make in (UNTIMED | TASKS).items() if "bfloat16" not in label}
    options = command.parse(parser, known)
    notes: list[str] = []
    failures: list[str] = []
    command.header("Error / allowed", "dtype", *CALLS)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for label, task in command.build(options.tasks, options.device, notes):
            _compare(label, task, failures)
    print("", *notes, *failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
