"""The ways in which the loop differentiates one sample's loss, by ordinary autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from batchrules._compat import _torch
from batchrules._compat._torch import graph_nodes
from batchrules._fallback import lints
from batchrules._isolation.watch import Watch, unwatched
from batchrules._reductions import arithmetic
from batchrules._step import jacobian

Gradients = Sequence[Tensor | None]


class Backward:
    def __init__(self, parameters: Sequence[Tensor], watch: Watch) -> None:
        self._leaves, self._watch = tuple(parameters), watch
        self.functions: list[Any] = []  # The autograd.Function classes that were met.
        self.loses_class_weights = False
        self._plain_count = -1  # Of the operators of a run whose graph needed no care.

    def gradients(self, loss: Tensor, create_graph: bool = False) -> Gradients:
        if self._prepare(loss) and not create_graph:
            return self._accumulated(loss)
        return _torch.gradients(loss, self._leaves, create_graph)

    def jacobian(self, outputs: Tensor) -> Gradients:
        leaves = self._leaves
        if self._prepare(outputs):
            return jacobian.by_loop(outputs, leaves, partial(self._accumulated, retain=True))
        retained = lambda one: _torch.gradients(one, leaves, False, retain=True)
        return jacobian.by_loop(outputs, leaves, retained)

    def one_by_one(self, loss: Tensor, take: Callable[[int, Tensor], None]) -> None:
        """Hands over each parameter's gradient as soon as it is complete, and keeps none."""
        devices = {leaf.device.type for leaf in self._leaves}

        def hand_over(number: int, gradients: Any) -> tuple[None]:
            if gradients[0] is not None:
                with unwatched(), arithmetic.plain(*devices):
                    take(number, gradients[0].to_dense())
            return (None,)

        if not loss.requires_grad:
            return
        if self._prepare(loss):  # Under a reentrant checkpoint, no use is known to be the last.
            for number, gradient in enumerate(self._accumulated(loss)):
                hand_over(number, [gradient])
            return
        numbers = {id(leaf): i for i, leaf in enumerate(self._leaves)}
        handles = [
            node.register_prehook(partial(hand_over, numbers[id(node.variable)]))
            for node in graph_nodes(loss)
            if id(getattr(node, "variable", None)) in numbers
        ]
        try:
            _torch.accumulate(loss, self._leaves)
        finally:
            for handle in handles:
                handle.remove()

    def _accumulated(self, loss: Tensor, retain: bool = False) -> Gradients:
        """Reentrant checkpointing refuses every way of differentiating but `backward()`."""
        before = [leaf.grad for leaf in self._leaves]
        try:
            for leaf in self._leaves:
                leaf.grad = None
            loss.backward(retain_graph=retain)
            return [leaf.grad for leaf in self._leaves]
        finally:
            for leaf, gradient in zip(self._leaves, before):
                leaf.grad = gradient

    def _prepare(self, loss: Tensor) -> bool:
        """Tells whether the graph has a reentrant checkpoint."""
        count = self._watch.so_far().operators
        if count == self._plain_count:
            return False
        self._plain_count, reentrant = count, False
        for node in graph_nodes(loss):
            if function := _torch.function_of(node):
                self.functions += [function] * (function not in self.functions)
                reentrant |= function is CheckpointFunction
            elif isinstance(node, _torch.BatchNormNode):
                # For one sample, PyTorch's CPU kernel misreads a channels-last gradient.
                node.register_prehook(
                    lambda grads: tuple(g if g is None else g.contiguous() for g in grads)
                )
            else:
                self.loses_class_weights |= lints.loses_class_weights(node)
                continue
            self._plain_count = -1
        return reentrant


def digest(gradient: Tensor | None) -> Tensor | None:
    """A fixed random sum of its rows. Gradients differ about as much as their digests do."""
    if gradient is None or gradient.dim() < 2:
        return gradient
    rows = gradient.flatten(1).to(torch.promote_types(gradient.dtype, torch.float32))
    generator = torch.Generator("cpu").manual_seed(0)
    weights = torch.randn(len(rows), generator=generator, dtype=torch.float32, device="cpu")
    with arithmetic.plain(rows.device.type):
        return weights.to(rows) @ rows
