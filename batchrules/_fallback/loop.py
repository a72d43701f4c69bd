"""Samples through ordinary autograd, one at a time: the fallback, and the specification."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._fallback.backward import Backward, digest
from batchrules._isolation import interrupts, swaps
from batchrules._isolation.model import is_small
from batchrules._isolation.random_state import PythonRandomState, TorchRandomState
from batchrules._isolation.snapshot import Snapshot
from batchrules._isolation.watch import NOTED, OWN, REFUSED, Watch, unwatched
from batchrules._step.batch import Rows, select
from batchrules._step.consumer import Consumer, Outlook, Part
from batchrules._step.problem import Problem, parameter_write
from batchrules._step.streaming import Stream

_PART_BYTES = 2**24  # Small gradients are handed on together.
_NOTHING = nullcontext()


class Sample(NamedTuple):
    gradients: Sequence[Tensor | None]
    loss: Tensor
    aux: Any


class Loop:
    """Each sample finds the model as it was, unless an earlier one has written to a parameter.

    Then all that it wrote stays, as when a layer initialises itself and notes that it has.

    Under sharding, one sample's whole gradient would not fit. There `parts` streams each gradient
    as soon as it is complete, and `sample` gives digests, which are only to be compared.
    """

    def __init__(
        self,
        problem: Problem,
        snapshot: Snapshot,
        written: Iterable[str] = (),
        leaves: bool = False,
    ) -> None:
        self._problem, self._snapshot = problem, snapshot
        self.watch = Watch(leaves=leaves, isolates=problem.bounded)
        model = problem.model
        self._trainable = tuple(model.parameters)
        self._parameters = dict(zip(model.names, model.parameters)) | model.frozen
        self.written = set(written)  # The state that runs are known to write to.
        self.undone: set[str] = set()  # The state that they have changed, in vain.
        self._has_run = False
        self.changed: list[Tensor] = []  # The parameters that the last run has changed.
        self.backward = Backward(self._trainable, self.watch)
        self._interruptible = interrupts.Allowed()
        self._copy(self.written)

    def copy_all(self) -> None:
        """All small state is copied, so that a run can show which of it is written to."""
        state = self._problem.model.state
        small = (name for name, t in state.items() if is_small(t) and not name.endswith(".grad"))
        self._copy({*self.written, *small})

    def _copy(self, names: Container[str]) -> None:
        state, count = self._problem.model.state, len(self._parameters)
        self._copied = {i: t for i, (name, t) in enumerate(state.items(), count) if name in names}
        self._watched = [*self._parameters.values(), *state.values()]
        self._roles = (NOTED if self._problem.may_write_parameters else REFUSED) * count
        self._roles += "".join(NOTED if name in names else REFUSED for name in state)

    def parts(self, rows: Rows, consumer: Consumer) -> Iterator[tuple[Rows, Part]]:
        if self._problem.sharded:
            yield from (([row], self._streamed(row, consumer)) for row in rows)
            return
        size = sum(parameter.nbytes for parameter in self._trainable)
        step = 1 if self._problem.jacobian else max(1, _PART_BYTES // max(size, 1))
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            yield some, self.part(some, [self.sample(row) for row in some], consumer)

    def part(self, rows: Rows, samples: list[Sample], consumer: Consumer) -> Part:
        columns = zip(self._trainable, zip(*(sample.gradients for sample in samples)))
        gradients = [_stacked(parameter, column) for parameter, column in columns]
        if self._problem.jacobian:  # One sample's [1, K, *shape] are K rows.
            gradients = [each if each is None else each[0] for each in gradients]
        outlook = Outlook(self.watch.seen.narrow, looped=True, outputs=samples[0].loss.numel())
        outputs, transaction = self._outputs(samples), consumer.begin(rows, outlook)
        samples.clear()
        transaction.end_pass(gradients)
        return Part(transaction, *outputs)

    def _outputs(self, samples: list[Sample]) -> tuple[Tensor, Any]:
        """The losses and the aux, stacked."""
        losses = self._problem.alias(torch.stack([sample.loss for sample in samples]))
        if not self._problem.has_aux:
            return losses, None
        join = lambda *rows: None if rows[0] is None else self._problem.alias(torch.stack(rows))
        return losses, _torch.pytree.tree_map(join, *(sample.aux for sample in samples))

    def sample(self, row: int) -> Sample:
        return self.run(row, self._differentiate)

    def comparable(self, gradient: Tensor | None) -> Tensor | None:
        """In the form of those of `sample`."""
        return digest(gradient) if self._problem.sharded else gradient

    def run(self, row: int, work: Callable[[list[Tensor]], Any]) -> Any:
        """`work` on a copy of one sample's tensors. A write to the state is refused and retried."""
        while True:
            fresh = swaps.copies(list(self._copied.values())) if self._copied else []
            try:
                result = self._run(row, work, fresh)
            except Exception:
                if self._settle(fresh, finished=False):
                    raise
            else:
                if self._settle(fresh, finished=True):
                    if not self._has_run and not self.changed:
                        self.undone |= self._problem.model.replaced_buffers()
                    self._has_run = True
                    return result
            finally:
                self._snapshot.restore()

    def _run(self, row: int, work: Callable[[list[Tensor]], Any], fresh: list[Tensor]) -> Any:
        problem = self._problem
        sample = [_own_copy(problem, tensor, row) for tensor in problem.batch.tensors]
        watched = [*self._watched, *sample]
        for (index, tensor), copy in zip(self._copied.items(), fresh):
            watched[index] = copy.requires_grad_(tensor.requires_grad)
        with (
            self.watch.over(watched, self._roles + OWN * len(sample)),
            swaps.swapped(problem.model, list(self._copied.values()), fresh) if fresh else _NOTHING,
            self._interruptible,
        ):
            result = work(sample)
            if problem.bounded and self.watch.so_far().will_undo:  # It may be in that memory.
                return _torch.pytree.tree_map_only(Tensor, Tensor.clone, result)
            return result

    def _settle(self, fresh: list[Tensor], finished: bool) -> bool:
        """Deals with the run's writes, and tells whether it counts."""
        self.changed = []
        if not self.watch.seen.writes:
            return True
        writes = dict(self.watch.seen.writes)
        names = [*self._parameters, *self._problem.model.state]
        count = len(self._parameters)
        self.written.update(names[i] for i in writes if i >= count)
        if refused := [i for i in writes if self._roles[i] == REFUSED]:
            if refused[0] < count:
                raise parameter_write(self._problem, names[refused[0]]) from None
            self.copy_all()
            return False
        tensors = list(self._parameters.values())
        self.changed = [tensors[i] for i, changes in writes.items() if i < count and changes]
        if self.changed and finished:
            for (index, tensor), copy in zip(self._copied.items(), fresh):
                if index in writes and tensor.shape == copy.shape:
                    tensor.data.copy_(copy.detach())
                elif index in writes:
                    tensor.data = copy.detach()
            self._snapshot.take()
        elif finished:
            for (index, tensor), copy in zip(self._copied.items(), fresh):
                if index in writes and names[index] not in self.undone and _differ(tensor, copy):
                    self.undone.add(names[index])
        return True

    def _differentiate(self, sample: list[Tensor]) -> Sample:
        problem = self._problem
        loss, aux = problem.evaluate(sample)
        if not loss.requires_grad:
            return Sample([None] * len(self._trainable), loss, aux)
        if problem.jacobian:
            return Sample(self.backward.jacobian(loss), loss.detach(), aux)
        if problem.sharded:
            found: list[Tensor | None] = [None] * len(self._trainable)
            self.backward.one_by_one(loss, lambda i, whole: found.__setitem__(i, digest(whole)))
            return Sample(found, loss.detach(), aux)
        gradients = self.backward.gradients(loss, problem.create_graph)
        # The graph's nodes are freed while they are in the cache.
        return Sample(gradients, problem.alias(loss), aux)

    def _streamed(self, row: int, consumer: Consumer) -> Part:
        """A second pass repeats the forward too, as a backward pass may overwrite its inputs."""
        problem, streams = self._problem, list[Stream]()
        avoidable = {i: layout.nbytes for i, layout in enumerate(consumer.layouts)}

        def one_pass(sample: list[Tensor], is_first: bool) -> Sample:
            loss, aux = problem.evaluate(sample)
            if is_first:
                outlook = Outlook(self.watch.so_far().narrow, avoidable, looped=True)
                with unwatched():
                    streams[:] = [cast(Stream, consumer.begin([row], outlook))]
            stream = streams.pop()  # A second pass that is cut short cannot start again.
            self.backward.one_by_one(loss, lambda i, gradient: stream.finish(i, gradient[None]))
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


def _differ(a: Tensor, b: Tensor) -> bool:
    return a.layout != torch.strided or a.is_meta or a.dtype != b.dtype or not torch.equal(a, b)


def _own_copy(problem: Problem, tensor: Tensor, row: int) -> Tensor:
    """A row that the loss may write to, or differentiate by."""
    if tensor.requires_grad:
        return problem.alias(select(tensor, range(row, row + 1))).clone().requires_grad_()
    if not tensor.is_sparse and tensor.is_contiguous():
        return tensor.narrow_copy(0, row, 1)
    return select(tensor, range(row, row + 1)).clone()


def _stacked(parameter: Tensor, rows: Sequence[Tensor | None]) -> Tensor | None:
    dense = [
        row if row.layout is torch.strided else row.to_dense() for row in rows if row is not None
    ]
    if not dense:
        return None
    if len(dense) < len(rows):
        zeros, found = torch.zeros_like(parameter), iter(dense)
        dense = [zeros if row is None else next(found) for row in rows]
    return torch.stack(dense) if len(dense) > 1 else dense[0][None]
