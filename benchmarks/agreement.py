"""Compare whole models with a loop, in float32 and under autocast to float16 and bfloat16."""

import argparse
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

import batchrules

from . import clipping, command
from .methods import STORED, Gradients, Step, norms, one_call, vmap_grad
from .tasks import TASKS, UNTIMED, Task

# The error allowed in each result, relative to its norm, on top of four times the loop's own.
_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2}
_LOOP_ERRORS = 4
_PROJECTED = 1024


@dataclass(frozen=True)
class Call:
    """One of our entry points, and how its result follows from per-sample gradients."""

    prepare: Callable[[Task], Step]
    from_loop: Callable[[Gradients], Gradients] = lambda gradients: gradients


def _lazy(task: Task) -> Step:
    lazy, batch = batchrules.lazy_grad(task.model, task.loss, strict=True), task.batch()

    def step() -> Gradients:
        g = lazy(*batch)
        products = g.dot({name: total[None] for name, total in g.sum().items()})
        return g.sum_of_squares() | {"norms": g.norms(), "gram": g.gram(), "dot": products}

    return step


def _reduced(gradients: Gradients) -> Gradients:
    gram = torch.stack([g.flatten(1) @ g.flatten(1).T for g in gradients.values()]).sum(0)
    squares = {name: each.square().sum(0) for name, each in gradients.items()}
    return squares | {"norms": norms(gradients.values()), "gram": gram, "dot": gram.sum(1, True)}


def _projected(task: Task) -> Step:
    lazy, batch = batchrules.lazy_grad(task.model, task.loss, strict=True), task.batch()
    return lambda: {"projections": lazy(*batch).project(_PROJECTED)}


def _projected_on_the_cpu(gradients: Gradients) -> Gradients:
    """Through a linear loss that has these gradients, so that they are held densely."""
    model = nn.Module()
    for name, each in gradients.items():
        owner, (*path, last) = model, name.split(".")
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = getattr(owner, step)
        owner.register_parameter(last, nn.Parameter(torch.zeros_like(each[0], device="cpu")))

    def loss(model: nn.Module, rows: Gradients) -> Tensor:
        return torch.stack([(p * rows[name]).sum() for name, p in model.named_parameters()]).sum()

    found = batchrules.lazy_grad(model, loss)({name: g.cpu() for name, g in gradients.items()})
    return {"projections": found.project(_PROJECTED).to(next(iter(gradients.values())).device)}


CALLS = {
    "vmap(grad)": Call(vmap_grad),
    "per_sample_grad": Call(one_call),
    "clipped_grad": Call(clipping.clipped_grad, clipping.clip_and_sum),
    "lazy_grad": Call(_lazy, _reduced),
    "project": Call(_projected, _projected_on_the_cpu),
}


def _exact_loop(task: Task) -> Gradients:
    def draw(count: int) -> Tensor:
        inputs = task.draw(count)
        return inputs.double() if inputs.is_floating_point() else inputs

    wide = replace(task, model=deepcopy(task.model).double(), draw=draw, autocast=None)
    return STORED.loop.prepare(wide)()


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
            loop = STORED.loop.prepare(cast)()
        except RuntimeError as error:
            print(command.row([label, dtype, f"no loop: {command.first_line(error)}"]))
            continue
        cells = []
        for name, call in CALLS.items():
            try:
                cells.append(f"{_judge(call, cast, loop, exact, tolerance):.2f}")
            except Exception as error:
                cells.append("FAILED")
                failures.append(f"- {label}, {dtype}, {name}: {command.first_line(error)}")
        print(command.row([label, dtype, *cells]), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreement", description=__doc__)
    known = {label: make for label, make in (UNTIMED | TASKS).items() if "bfloat16" not in label}
    options = command.parse(parser, known)
    notes: list[str] = []
    failures: list[str] = []
    print(command.header("Error / allowed", "dtype", *CALLS))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for label in options.tasks or known:
            try:
                torch.manual_seed(0)
                _compare(label, known[label]().on(options.device), failures)
            except ModuleNotFoundError as error:
                notes.append(f"- {label} is left out: {error.name} is not installed")
            except Exception as error:
                failures.append(f"- {label}: {command.first_line(error)}")
    print("", *notes, *failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
