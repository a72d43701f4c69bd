"""Many samples at once: vmap over a gradient transform.

The transforms are entered by hand because `torch.func.grad` keeps the graph for a second
derivative, and forbids the saved-tensor hooks that activation checkpointing is made of.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.eager_transforms import enable_inplace_requires_grad, grad_increment_nesting
from torch._functorch.vmap import vmap_increment_nesting
from torch.autograd.graph import _engine_run_backward

from batchrules._per_sample import interrupts
from batchrules._per_sample.batch import Rows
from batchrules._per_sample.branches import Branches
from batchrules._per_sample.loop import Part, Problem, graph_nodes, hooked
from batchrules._per_sample.model import is_small
from batchrules._per_sample.needs import Needs, Notes
from batchrules._per_sample.scratch import OwnScratch
from batchrules._per_sample.selections import EqualSelections


@contextmanager
def _transforms(size: int, branches: Branches) -> Iterator[tuple[int, int]]:
    with (
        vmap_increment_nesting(size, "different") as vmap_level,
        branches.watching(vmap_level),
        grad_increment_nesting() as grad_level,
        enable_inplace_requires_grad(True),
        torch.autograd.set_multithreading_enabled(False),  # Backward may branch too.
    ):
        yield vmap_level, grad_level


def run(problem: Problem, rows: Rows, branches: Branches, needs: Needs, notes: Notes) -> Part:
    """A write that `needs` does not allow raises first, so a run can always be repeated."""
    model, size = problem.model, len(rows)
    weights = [problem.stand_in(parameter) for parameter in model.parameters]
    inputs = [problem.stand_in(tensor) for tensor in problem.batch.rows(rows)]
    own = [needs.writable and is_small(buffer) for buffer in model.buffers]
    buffers = [(b.expand(size, *b.shape) if o else b).clone() for b, o in zip(model.buffers, own)]

    with _transforms(size, branches) as (vmap_level, grad_level), ExitStack() as aids:
        leaves = [_functorch._wrap_for_grad(w, grad_level).requires_grad_() for w in weights]
        sample = [_functorch._add_batch_dim(t, 0, vmap_level).unsqueeze(0) for t in inputs]
        if needs.writable:
            sample = [tensor.clone() for tensor in sample]
            buffers = [
                _functorch._add_batch_dim(b, 0, vmap_level) if o else b
                for b, o in zip(buffers, own)
            ]
        buffers = [_functorch._wrap_for_grad(buffer, grad_level) for buffer in buffers]
        for tensor, original in zip(sample, problem.batch.tensors):
            if original.requires_grad:
                tensor.requires_grad_()
        aids.enter_context(model.using(leaves, buffers))
        if needs.selections:
            aids.enter_context(EqualSelections(vmap_level, notes))
        if needs.writable:
            aids.enter_context(OwnScratch(sample[0], branches, needs, notes))
        with interrupts.allowed():
            loss = problem.evaluate(sample)
            found = hooked(model.parameters, _gradients(loss, leaves, problem.create_graph))

    def stacked(tensor: Tensor) -> Tensor:
        # The gradient transform has ended, and its wrappers with it.
        return _functorch._remove_batch_dim(_functorch.unwrap_if_dead(tensor), vmap_level, size, 0)

    losses = stacked(loss)
    _refuse_hidden_parameters(problem, weights, losses)
    return Part([None if g is None else stacked(g) for g in found], problem.stand_in(losses))


def _gradients(loss: Tensor, leaves: list[Tensor], create_graph: bool) -> Sequence[Tensor | None]:
    if not loss.requires_grad:
        return [None] * len(leaves)
    # torch.autograd.grad would switch off the function modes, which a checkpoint needs again.
    return _engine_run_backward(
        (loss,),
        (torch.ones_like(loss),),
        create_graph,
        create_graph,
        tuple(leaves),
        allow_unreachable=True,
        accumulate_grad=False,
    )


def _refuse_hidden_parameters(problem: Problem, weights: list[Tensor], tensor: Tensor) -> None:
    """A use of a parameter itself, not of its stand-in, would be missing from the gradient."""
    if not tensor.requires_grad:
        return
    names = dict(zip(map(id, problem.model.parameters), problem.model.names))
    nodes = graph_nodes(tensor, stop={weight.grad_fn for weight in weights})
    for used in [tensor, *(getattr(node, "variable", None) for node in nodes)]:
        if name := names.get(id(used)):
            raise RuntimeError(
                f"the parameter {name} is used through a reference kept outside the model, "
                "such as a closure. Read it from the model at each call."
            )
