"""One sample through ordinary autograd: the fallback, and what `diagnose` compares with."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from batchrules._per_sample import interrupts
from batchrules._per_sample.batch import Batch
from batchrules._per_sample.model import Model


class Problem(NamedTuple):
    model: Model
    loss: Callable[..., Tensor]
    batch: Batch
    create_graph: bool = False

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A tensor on the same memory, connected to the original only if a graph is wanted."""
        return tensor.view_as(tensor) if self.create_graph else tensor.detach()

    def evaluate(self, sample: Sequence[Tensor]) -> Tensor:
        return _scalar(self.batch.call(self.loss, self.model.module, sample))


class Part(NamedTuple):
    """The outcome for some samples. A gradient is None where the loss does not use a parameter."""

    gradients: list[Tensor | None]
    losses: Tensor
    functions: Sequence[Any] = ()  # The autograd.Function classes that a loop has met.


class LossError(ValueError):
    """The loss function's result cannot be differentiated."""


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        found = type(loss).__name__
    elif loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}"
    elif not loss.is_floating_point():
        found = f"a tensor of {loss.dtype}"
    else:
        return loss.reshape(()) if loss.dim() else loss
    raise LossError(
        f"per_sample_grad: the loss must be a scalar floating-point tensor, but it is {found}"
    )


def graph_nodes(tensor: Tensor, stop: Container[Any] = ()) -> Iterator[Any]:
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node not in stop:
            seen.add(node)
            yield node
            waiting.extend(child for child, _ in node.next_functions)


def own_copy(problem: Problem, tensor: Tensor) -> Tensor:
    """An input that the loss may write to, or differentiate by."""
    copy = problem.stand_in(tensor).clone()
    return copy.requires_grad_() if tensor.requires_grad else copy


def run(problem: Problem, row: int) -> Part:
    model = problem.model
    leaves = [problem.stand_in(parameter).requires_grad_() for parameter in model.parameters]
    sample = [own_copy(problem, tensor) for tensor in problem.batch.rows(range(row, row + 1))]
    with model.using(leaves, [buffer.clone() for buffer in model.buffers]), interrupts.allowed():
        loss = problem.evaluate(sample)
        functions = _prepare_graph(loss)
        gradients = _gradients(problem, loss, leaves, reentrant=CheckpointFunction in functions)
    rows = [None if gradient is None else gradient.to_dense()[None] for gradient in gradients]
    return Part(rows, problem.stand_in(loss)[None], functions)


def _prepare_graph(loss: Tensor) -> list[Any]:
    """Returns the autograd.Function classes in it."""
    functions: dict[Any, None] = {}
    for node in graph_nodes(loss):
        if function := getattr(node, "_forward_cls", None):
            functions[function] = None
        elif node.name() == "NativeBatchNormBackward0":
            # For one sample, PyTorch's CPU kernel misreads a gradient that has its channels last.
            node.register_prehook(
                lambda grads: tuple(g if g is None else g.contiguous() for g in grads)
            )
    return list(functions)


def _gradients(
    problem: Problem, loss: Tensor, leaves: list[Tensor], reentrant: bool
) -> Sequence[Tensor | None]:
    if not loss.requires_grad:
        return [None] * len(leaves)
    originals = problem.model.parameters
    if problem.create_graph:
        return torch.autograd.grad(loss, originals, create_graph=True, allow_unused=True)
    if reentrant:
        return _accumulated(loss, leaves, originals)
    # The loss may reach a parameter through a reference that is kept outside the model.
    found = torch.autograd.grad(loss, [*leaves, *originals], allow_unused=True)
    return list(map(_sum, hooked(originals, found[: len(leaves)]), found[len(leaves) :]))


def hooked(parameters: list[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients of the stand-ins, as the hooks on the parameters themselves would pass them."""
    results = []
    for parameter, gradient in zip(parameters, gradients):
        if gradient is not None and parameter._backward_hooks:
            for hook in list(parameter._backward_hooks.values()):
                changed = hook(gradient)
                gradient = gradient if changed is None else changed
        results.append(gradient)
    return results


def _accumulated(loss: Tensor, leaves: list[Tensor], originals: list[Tensor]) -> list[Any]:
    """Reentrant checkpointing refuses every way of differentiating but `backward()`."""
    before = [parameter.grad for parameter in originals]
    try:
        for parameter in originals:
            parameter.grad = None
        loss.backward()
        found = hooked(originals, [leaf.grad for leaf in leaves])
        return [_sum(gradient, original.grad) for gradient, original in zip(found, originals)]
    finally:
        for parameter, gradient in zip(originals, before):
            parameter.grad = gradient


def _sum(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b
