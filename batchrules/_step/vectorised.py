"""Many samples at once: vmap over a gradient transform.

The transforms are entered by hand because `torch.func.grad` keeps the graph for a second
derivative, and forbids the saved-tensor hooks that activation checkpointing is made of.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._compat._torch import graph_nodes
from batchrules._isolation import interrupts, swaps
from batchrules._isolation.escapes import Escapes
from batchrules._isolation.model import is_small
from batchrules._isolation.watch import KEPT, OWN, REFUSED, Watch, unwatched
from batchrules._reductions import arithmetic
from batchrules._step import factors, jacobian
from batchrules._step.batch import Rows
from batchrules._step.consumer import Consumer, Outlook, Part, Transaction
from batchrules._step.plan import (
    COPIED_FACTORS,
    MODES,
    NEW_GRAPHS,
    OWN_INPUTS,
    OWN_SEEDS,
    OWN_STATE,
    SCRATCH,
    SELECTIONS,
    VALUES,
    Notes,
    Plan,
)
from batchrules._step.problem import Problem, parameter_write
from batchrules._step.streaming import Stream
from batchrules._step.workarounds import padding
from batchrules._step.workarounds.branches import Branches, physical
from batchrules._step.workarounds.python_values import PythonValues
from batchrules._step.workarounds.scratch import OwnScratch
from batchrules._step.workarounds.selections import EqualSelections


@contextmanager
def transforms(size: int) -> Iterator[tuple[int, int]]:
    """Gives the levels of the vmap and of the gradient transform inside it."""
    caching = torch.is_autocast_cache_enabled()
    with (
        _torch.vmap_increment_nesting(size, "different") as vmap_level,
        _torch.grad_increment_nesting() as grad_level,
        _torch.enable_inplace_requires_grad(True),
    ):
        try:
            torch.set_autocast_cache_enabled(False)  # It would keep transformed weights.
            yield vmap_level, grad_level
        finally:
            torch.set_autocast_cache_enabled(caching)


class Target(NamedTuple):
    consumer: Consumer
    is_checked: Callable[[], bool] = bool  # After the forward pass: whether this run will be.
    begun: Transaction | None = None  # That of an earlier run, if it wants another pass.


class Run:
    """A write that the plan does not allow raises before it happens, so a run can be repeated."""

    def __init__(
        self, problem: Problem, plan: Plan, branches: Branches, kept: Sequence[Tensor] = ()
    ) -> None:
        self._problem, self._plan, self._branches, self._kept = problem, plan, branches, kept
        self.notes, self.escapes = Notes(), Escapes()

    def part(self, rows: Rows, target: Target) -> Part:
        problem, model, size = self._problem, self._problem.model, len(rows)
        outside = [leaf for ref in self._plan.leaves if (leaf := ref()) is not None]
        originals = [*model.parameters, *outside]
        weights = [problem.alias(tensor) for tensor in originals]
        inputs = [problem.alias(tensor) for tensor in problem.batch.rows(rows)]
        shared, own = self._written_state(size)

        with (
            transforms(size) as (level, grad_level),
            self._branches.watching(level),
            padding.in_one_run(level, self._branches, self._plan, self.notes),
            ExitStack() as stack,
        ):
            self.escapes.start()
            watch = stack.enter_context(
                self._watching(inputs, [*shared.values(), *own.values()], level)
            )
            leaves = (_torch.tracked(weight, grad_level).requires_grad_() for weight in weights)
            contents = {t: swaps.imitate(t, leaf) for t, leaf in zip(originals, leaves)}
            contents |= {t: _torch.tracked(copy, grad_level) for t, copy in shared.items()}
            for tensor, copy in own.items():
                contents[tensor] = _torch.tracked(_torch.batched(copy, level), grad_level)
            sample = [_torch.batched(tensor, level).unsqueeze(0) for tensor in inputs]
            if OWN_INPUTS in self._plan.aids:
                sample = [tensor.clone() for tensor in sample]
            for tensor, original in zip(sample, problem.batch.tensors):
                if original.requires_grad:
                    tensor.requires_grad_()

            stack.enter_context(swaps.swapped(model, list(contents), list(contents.values())))
            self._enter_aids(stack, sample[0], level)
            with interrupts.Allowed():
                loss, aux = problem.evaluate(sample)
                transaction: Transaction
                if target.consumer.takes_factors:
                    transaction = self._streamed(loss, rows, level, target, watch)
                else:
                    found = self._gradients(loss)

        losses = _torch.unbatched(loss, level, size)
        _refuse_hidden_parameters(problem, weights, losses)
        if not target.consumer.takes_factors:
            transaction = target.consumer.begin(rows, Outlook())
            transaction.end_pass(
                [g if g is None else _torch.unbatched(g, level, size) for g in found]
            )
        if aux is not None:
            stacked = lambda tensor: problem.alias(_torch.unbatched(tensor, level, size))
            aux = _torch.pytree.tree_map_only(Tensor, stacked, aux)
        return Part(transaction, problem.alias(losses), aux)

    def _written_state(self, size: int) -> tuple[dict[Tensor, Tensor], dict[Tensor, Tensor]]:
        """Copies that the samples share, and copies with a row for each."""
        state, is_own = self._problem.model.state, OWN_STATE in self._plan.aids
        written = [state[name] for name in self._plan.state if name in state]
        if not written:
            return {}, {}
        own = [tensor for tensor in written if is_own and is_small(tensor)]
        shared = [tensor for tensor in written if not (is_own and is_small(tensor))]
        return dict(zip(shared, swaps.copies(shared))), dict(zip(own, swaps.copies(own, size)))

    @contextmanager
    def _watching(self, inputs: list[Tensor], copies: list[Tensor], level: int) -> Iterator[Watch]:
        problem, model, notes = self._problem, self._problem.model, self.notes
        guarded = dict(model.state)
        if not problem.may_write_parameters:
            guarded |= dict(zip(model.names, model.parameters)) | model.frozen
        refused = [*guarded.values(), *inputs]
        roles = REFUSED * len(refused) + OWN * len(copies) + KEPT * len(self._kept)
        watch = Watch(level, leaves=bool(self._plan.aids & MODES), isolates=problem.bounded)
        try:
            with watch.over([*refused, *copies, *self._kept], roles):
                yield watch
        finally:
            notes.seen, notes.leaves = watch.seen, list(watch.leaves.values())
            notes.own_generator = bool(watch.generators)
            if watch.seen.writes:
                self._note_writes(list(guarded), [index for index, _ in watch.seen.writes])

    def _note_writes(self, names: list[str], indices: list[int]) -> None:
        """The watched tensors are those of these names, and then the inputs."""
        state = frozenset(names[index] for index in indices if index < len(names))
        self.notes.wishes = replace(self.notes.wishes, state=state)
        if max(indices) >= len(names):
            self.notes.wish(OWN_INPUTS)
        for name in state - self._problem.model.state.keys():
            raise parameter_write(self._problem, name) from None

    def _enter_aids(self, stack: ExitStack, batched: Tensor, level: int) -> None:
        aids, notes = self._plan.aids, self.notes
        if SELECTIONS in aids:
            stack.enter_context(EqualSelections(level, notes))
        if VALUES in aids:
            stack.enter_context(PythonValues(notes))
        if SCRATCH in aids:
            stack.enter_context(OwnScratch(batched, level, self._plan, notes))

    def _gradients(self, loss: Tensor) -> Sequence[Tensor | None]:
        leaves = tuple(self._problem.model.parameters)
        if not loss.requires_grad:
            return [None] * len(leaves)
        return _torch.gradients(loss, leaves, self._problem.create_graph)

    def _streamed(
        self, loss: Tensor, rows: Rows, level: int, target: Target, watch: Watch
    ) -> Stream:
        model, narrow = self._problem.model, watch.so_far().narrow
        frozen = model.frozen.values()
        outlook, mixed = factors.divert(loss, model.parameters, frozen, len(rows), narrow)
        outputs = len(loss) if self._problem.jacobian else 1
        outlook = outlook._replace(outputs=outputs, checked=target.is_checked())
        with unwatched():
            stream = cast(Stream, target.begun or target.consumer.begin(rows, outlook))
        aids, notes = self._plan.aids, self.notes
        passes, copied = 1 if NEW_GRAPHS in aids else stream.passes, COPIED_FACTORS in aids
        if passes > 1:
            notes.wish(NEW_GRAPHS)
            if any(map(_torch.function_of, graph_nodes(loss))):
                raise RuntimeError("an autograd.Function may use up what it has kept for backward")
        if shared := mixed and OWN_SEEDS not in aids:
            notes.wish(OWN_SEEDS)
        seed = seed_for(loss, shared)
        for left in reversed(range(passes)):
            try:
                if self._problem.jacobian:
                    rest = jacobian.streamed(loss, model.parameters, stream, copied, level)
                else:
                    rest = backward(loss, seed, model.parameters, stream, level, copied, left > 0)
            except factors.Overwritten:
                notes.wish(COPIED_FACTORS)
                raise
            with unwatched():
                stream.end_pass(rest)
        return stream


def seed_for(loss: Tensor, shared: bool) -> Tensor:
    """From a seed that the samples share, the gradient of a penalty is computed and held once."""
    return torch.ones((), dtype=loss.dtype, device=loss.device) if shared else torch.ones_like(loss)


def backward(
    loss: Tensor,
    seed: Tensor,
    leaves: Sequence[Tensor],
    stream: Stream,
    level: int,
    copied: bool = False,
    retain: bool = False,
) -> list[Tensor | None]:
    """One pass through a rewired graph. Returns the gradients that did not go to the stream."""
    if not loss.requires_grad:
        return [None] * len(leaves)
    tile = arithmetic.tile_size(leaves[0].device) * stream.takes_bundles
    with factors.sent_to(stream, copied, stream.size, tile):
        rest = _torch.gradients(loss, tuple(leaves), False, seed, retain)
    return [g if g is None else _samples_first(g, level) for g in rest]


def _samples_first(gradient: Tensor, level: int) -> Tensor:
    """[B or 1, *S], inside the transforms."""
    with unwatched():
        if (rows := physical(gradient, level)) is not None:
            return rows.detach()
        while _torch.level_of(gradient) > level:
            gradient = _torch.unwrapped(gradient)[0]
        return gradient.detach()[None]


def _refuse_hidden_parameters(problem: Problem, weights: list[Tensor], tensor: Tensor) -> None:
    """A tensor that was computed from a parameter before the call has a graph of its own."""
    if not tensor.requires_grad:
        return
    names = dict(zip(map(id, problem.model.parameters), problem.model.names))
    for node in graph_nodes(tensor, stop={weight.grad_fn for weight in weights}):
        if name := names.get(id(getattr(node, "variable", None))):
            raise RuntimeError(
                f"the parameter {name} is used through a tensor that was computed from it before "
                "the call, such as a stored view. Compute that in the forward pass."
            )
