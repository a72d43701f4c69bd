"""Finds a model or a loss that needs the rest of the batch, which no sample sees here."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._diagnose.report import Obstacle
from batchrules._fallback.loop import Loop
from batchrules._isolation.random_state import TorchRandomState
from batchrules._isolation.snapshot import Snapshot
from batchrules._step.problem import Problem

_REMEDY = (
    "Each sample is run alone, so such a term has no per-sample gradient. Make the unit that it "
    "couples one sample, as a query with its own negatives, or hold the others fixed."
)


def obstacles(problem: Problem, snapshot: Snapshot) -> Iterator[Obstacle]:
    """The batch has a few samples."""
    if problem.batch.size < 2:
        return
    code = getattr(inspect.unwrap(problem.loss), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else ("", 0)
    if _is_constant(problem, snapshot):
        what = "the loss of a sample alone is constant, so its gradient is zero"
        yield Obstacle(what, None, file, line, "coupled", _REMEDY)

    # The first sample beside the others, and beside copies of itself.
    size, noise = problem.batch.size, TorchRandomState()
    first, second = (_outputs(problem, snapshot, rows) for rows in ([*range(size)], [0] * size))
    for (path, ours), (other, theirs) in zip(first, second) if not noise.was_drawn() else ():
        alike = (path, ours.shape) == (other, theirs.shape)
        if alike and (ours - theirs).norm() > (1e-3 if ours.itemsize > 2 else 5e-2) * ours.norm():
            what = "a sample's output changes with the rest of the batch"
            yield Obstacle(what, path, "", 0, "coupled", _REMEDY)
            return


def _is_constant(problem: Problem, snapshot: Snapshot) -> bool:
    loop = Loop(problem, snapshot)
    samples = [loop.sample(row) for row in range(problem.batch.size)]
    gradients = [g for sample in samples for g in sample.gradients if g is not None]
    losses = torch.stack([sample.loss.detach() for sample in samples])
    flat = all(not (g.to_dense().abs() > 1e-6).any() for g in gradients)
    return bool(gradients) and flat and torch.allclose(losses, losses[0], equal_nan=True)


def _outputs(problem: Problem, snapshot: Snapshot, rows: list[int]) -> list[tuple[str, Tensor]]:
    """The first row of every output that has one for each sample, as the modules finish."""
    found: list[tuple[str, Tensor]] = []
    paths = {module: path for path, module in problem.model.modules.items()}
    # Batch norm has a line of its own in the report.
    norms = [problem.model.modules[path] for path in problem.model.batch_norms]

    def note(module: Any, inputs: Any, output: Any) -> Any:
        if module in norms:
            return torch.cat([module.forward(row) for row in inputs[0].split(1)])
        for tensor in _torch.pytree.tree_leaves(output):
            if (
                isinstance(tensor, Tensor)
                and tensor.is_floating_point()
                and tensor.shape[:1] == (len(rows),)
            ):
                found.append((paths[module], tensor[0].detach().clone()))
        return None

    def forward(_: object) -> None:
        for module in paths.keys() - problem.model.scripted.keys():
            module.register_forward_hook(note)  # The snapshot takes it off.
        tensors = [tensor.clone() for tensor in problem.batch.rows(rows)]
        with suppress(Exception):  # A loss written for one sample may refuse several.
            problem.batch.call(problem.loss, problem.model.module, tensors)

    Loop(problem, snapshot).run(0, forward)
    return found
