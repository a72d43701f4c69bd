"""The loop for a clipped sum on a sharded model. One sample's whole gradient would not fit."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._compat._torch import graph_nodes
from batchrules._fallback.loop import Loop, Sample, accumulated
from batchrules._isolation.random_state import PythonRandomState, TorchRandomState
from batchrules._isolation.watch import unwatched
from batchrules._reductions import arithmetic
from batchrules._sharding import shards
from batchrules._step.batch import Rows
from batchrules._step.consumer import Consumer, Outlook, Part
from batchrules._step.problem import Problem
from batchrules._step.streaming import Stream


def kind_for(problem: Problem) -> type[Loop]:
    sharded = shards.current()
    return LeanLoop if problem.bounded and sharded and sharded.wholes else Loop


class LeanLoop(Loop):
    """Its `sample` has digests of the gradients, which are only to be compared."""

    def comparable(self, gradient: Tensor | None) -> Tensor | None:
        """A fixed random sum of its rows. Gradients differ about as much as these do."""
        if gradient is None or gradient.dim() < 2:
            return gradient
        rows = gradient.flatten(1).to(torch.promote_types(gradient.dtype, torch.float32))
        generator = torch.Generator("cpu").manual_seed(0)
        weights = torch.randn(len(rows), generator=generator, dtype=torch.float32, device="cpu")
        with arithmetic.plain(rows.device.type):
            return weights.to(rows) @ rows

    def _differentiate(self, sample: list[Tensor]) -> Sample:
        loss, aux = self._problem.evaluate(sample)
        digests: list[Tensor | None] = [None] * len(self._trainable)
        self._backward(loss, lambda i, gradient: digests.__setitem__(i, self.comparable(gradient)))
        return Sample(digests, loss.detach(), aux)

    def parts(self, rows: Rows, consumer: Consumer) -> Iterator[tuple[Rows, Part]]:
        for row in rows:
            yield [row], self._streamed(row, consumer)

    def _streamed(self, row: int, consumer: Consumer) -> Part:
        """A second pass repeats the forward too, as a backward pass may overwrite its inputs."""
        problem, streams = self._problem, list[Stream]()
        avoidable = {i: layout.nbytes for i, layout in enumerate(consumer.layouts)}

        def one_pass(sample: list[Tensor], is_first: bool) -> Sample:
            loss, aux = problem.evaluate(sample)
            if is_first:
                outlook = Outlook(self.watch.so_far().narrow, avoidable)
                with unwatched():
                    streams[:] = [cast(Stream, consumer.begin([row], outlook))]
            stream = streams.pop()  # A second pass that is cut short cannot start again.
            self._backward(loss, lambda i, gradient: stream.finish(i, gradient[None]))
            with unwatched():
                stream.end_pass([None] * len(self._trainable))
            streams.append(stream)
            return Sample((), loss.detach(), aux)

        python = PythonRandomState(problem.loss, self._snapshot.contents)
        states, noise, self.watch.generators = python.save(), TorchRandomState(), {}
        sample = self.run(row, partial(one_pass, is_first=True))
        if streams[0].passes > 1:
            python.load(states)
            noise.rewind()
            for generator, state in self.watch.generators.values():
                generator.set_state(state)
            self.run(row, partial(one_pass, is_first=False))
        return Part(streams[0], *self._outputs([sample]))

    def _backward(self, loss: Tensor, take: Callable[[int, Tensor], None]) -> None:
        """Hands over each parameter's gradient as soon as it is complete, and keeps none."""
        parameters = self._trainable
        devices = {parameter.device.type for parameter in parameters}

        def hand_over(number: int, gradients: Any) -> tuple[None]:
            if gradients[0] is not None:
                with unwatched(), arithmetic.plain(*devices):
                    take(number, gradients[0].to_dense())
            return (None,)

        if not loss.requires_grad:
            return
        if self._prepare(loss):  # Under a reentrant checkpoint, no use is known to be the last.
            for number, gradient in enumerate(accumulated(loss, parameters)):
                hand_over(number, [gradient])
            return
        numbers = {id(parameter): i for i, parameter in enumerate(parameters)}
        handles = [
            node.register_prehook(partial(hand_over, numbers[id(node.variable)]))
            for node in graph_nodes(loss)
            if id(getattr(node, "variable", None)) in numbers
        ]
        try:
            _torch.accumulate(loss, parameters)
        finally:
            for handle in handles:
                handle.remove()
