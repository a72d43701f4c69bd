"""The pure step: from rows, weights and bounds to sums, norms and flags, as one compiled graph.

It is the eager step's own code, traced on tensors without data. So it cannot wait for the device or
branch on a value. A sample in doubt gets no weight, and is flagged for the caller to settle.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from batchrules._compat import _compiler, _torch
from batchrules._compile import kernels
from batchrules._compile.capture import Graph
from batchrules._compile.forward import Forward, Scratch
from batchrules._compile.refusal import Refusal
from batchrules._isolation import interrupts
from batchrules._isolation.model import FROZEN
from batchrules._isolation.watch import REFUSED, Watch, unwatched
from batchrules._plan import causes
from batchrules._reductions import arithmetic
from batchrules._reductions.clipped_sum import Clipped
from batchrules._reductions.clipping import Bound
from batchrules._reductions.doubts import Never
from batchrules._step import factors, vectorised
from batchrules._step.batch import Rows
from batchrules._step.consumer import Outlook, Transaction
from batchrules._step.plan import SCRATCH, Notes, Plan
from batchrules._step.problem import Problem
from batchrules._step.streaming import Stream

# A role is the number of a trainable parameter, FROZEN, a `Row`, or None for any other tensor.
Role = Any


class Row(NamedTuple):
    number: int  # Among the tensors of the batch.


class Clipping(Protocol):
    """The consumer of a step."""

    @property
    def devices(self) -> set[str]: ...

    def begin(self, rows: Rows, outlook: Outlook) -> Transaction: ...

    def finish(self) -> Clipped: ...


# From the parameters, the number of rows, each parameter's group, the bound and the looks.
MakeClipper = Callable[[Sequence[Tensor], int, list[int], Bound, Never], Clipping]


def _tensors_of(bound: Bound) -> list[Tensor]:
    return [bound.limits, bound.most, bound.gain, *([] if bound.offset is None else [bound.offset])]


class Step:
    """For one graph of the loss, and one number of rows."""

    def __init__(
        self,
        problem: Problem,
        graph: Graph,
        roles: Sequence[Role],
        make_clipper: MakeClipper,
        owners: list[int],
        arguments: tuple[Tensor, Bound, Sequence[Tensor]],
    ) -> None:
        real, bound, inputs = arguments
        given = [each.detach() for each in (real, *_tensors_of(bound), *inputs)]
        first = len(given) - len(inputs)
        self._is_reused = any(each.is_cuda for each in given)  # The memory of a CUDA graph.

        def flat(real: Tensor, limits: Tensor, most: Tensor, gain: Tensor, *rest: Tensor) -> Any:
            offset = None if bound.offset is None else rest[0]
            own = bound._replace(limits=limits, most=most, gain=gain, offset=offset)
            looks = Never(real)
            with kernels.Kept():
                clipper = make_clipper(problem.model.parameters, len(real), owners, own, looks)
                _run(problem, graph, roles, rest[first - 4 :], len(real), clipper, plan, notes)
                with arithmetic.plain(*clipper.devices):
                    clipped, flags = clipper.finish(), looks.flags()
            leaves, self._structure = _torch.pytree.tree_flatten(clipped.aux)
            self._present = [leaf is not None for leaf in leaves]
            aux = [leaf for leaf in leaves if leaf is not None]
            return flags, clipped.norms, clipped.losses, *aux, *clipped.sums

        weights = {first + i for i, role in enumerate(roles) if isinstance(role, int)}
        plan, notes, module = Plan(), Notes(), None
        try:
            with interrupts.Allowed():
                while module is None:
                    try:
                        module = _compiler.traced(flat, given)
                    except Refusal:  # The loss may have written to a tensor that it has made.
                        if plan == (plan := plan.after(notes)):
                            raise
                with arithmetic.plain(*(each.device.type for each in given)):
                    self._function = _compiler.compiled(module, given, weights)
        except (Refusal, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise Refusal(causes.first_line(error)) from error

    def __call__(
        self, real: Tensor, bound: Bound, inputs: Sequence[Tensor]
    ) -> tuple[Clipped, Tensor]:
        """Also returns the flags of `Never`. Autograd and autocast must be off."""
        outputs = self._function(real, *_tensors_of(bound), *inputs)
        if self._is_reused:
            outputs, theirs = [torch.empty_like(each) for each in outputs], outputs
            for dtype in {each.dtype for each in outputs}:  # One launch for each.
                alike = [i for i, each in enumerate(outputs) if each.dtype == dtype]
                torch._foreach_copy_([outputs[i] for i in alike], [theirs[i] for i in alike])
        flags, norms, losses, *rest = outputs
        found = iter(rest)
        aux = self._structure.unflatten([next(found) if is_in else None for is_in in self._present])
        return Clipped(list(found), norms, losses, aux), flags


def _run(
    problem: Problem,
    graph: Graph,
    roles: Sequence[Role],
    inputs: Sequence[Tensor],
    size: int,
    clipper: Clipping,
    plan: Plan,
    notes: Notes,
) -> None:
    """What `vectorised.Run` does for a model, for its graph."""
    model = problem.model
    weights = [each for each, role in zip(inputs, roles) if isinstance(role, int)]
    frozen = [each for each, role in zip(inputs, roles) if role == FROZEN]
    # The loss may write to its rows and to buffers. The compiler drops a copy that is not needed.
    inputs = [each.clone() if role is None else each for each, role in zip(inputs, roles)]
    by_number = {role: each for each, role in zip(inputs, roles) if isinstance(role, int)}
    originals = [
        by_number[i] if i in by_number else torch.empty(p.shape, dtype=p.dtype, device=p.device)
        for i, p in enumerate(model.parameters)
    ]
    any_rows = originals[0].new_empty(size)
    with vectorised.transforms(size) as (level, grad_level):
        watch = Watch(level)
        with watch.over(weights, REFUSED * len(weights)), ExitStack() as stack:
            leaves = [_torch.tracked(each, grad_level).requires_grad_() for each in originals]

            def transformed(tensor: Tensor, role: Role) -> Tensor:
                if isinstance(role, Row):
                    return _torch.batched(tensor, level).unsqueeze(0).clone()
                is_constant = role in (None, FROZEN)
                return _torch.tracked(tensor, grad_level) if is_constant else leaves[role]

            scratch = Scratch(_torch.batched(any_rows, level), level, plan, notes)
            arguments = list(map(transformed, inputs, roles))
            if SCRATCH in plan.aids:
                stack.enter_context(scratch)
            outputs = Forward(graph.module, scratch).run(*arguments)
            loss, aux = problem.checked(graph.result(outputs))
            del outputs, arguments
            outlook, mixed = factors.divert(loss, leaves, frozen, size, watch.so_far().narrow)
            with unwatched():
                stream = cast(Stream, clipper.begin(range(size), outlook))
            seed = vectorised.seed_for(loss, shared=mixed)
            for left in reversed(range(stream.passes)):
                rest = vectorised.backward(loss, seed, leaves, stream, level, retain=left > 0)
                with unwatched():
                    stream.end_pass(rest)
    stacked = lambda tensor: _torch.unbatched(tensor, level, size).detach()
    stream.commit(stacked(loss), _torch.pytree.tree_map_only(Tensor, stacked, aux))
