"""Runs a batch through compiled steps: cut and filled to their sizes, with one wait at the end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._compile.capture import Capture, Graph
from batchrules._compile.refusal import Refusal
from batchrules._compile.sizes import Budget, Sizes
from batchrules._compile.step import MakeClipper, Role, Row, Step
from batchrules._isolation.random_state import TorchRandomState
from batchrules._isolation.snapshot import Snapshot
from batchrules._loader import library, switch
from batchrules._reductions import arithmetic, precision
from batchrules._reductions.clipped_sum import Clipped
from batchrules._reductions.clipping import Bound
from batchrules._step.problem import Problem

_MOST_SHAPES = 16
_TRIES = 3
_SHAPES = (
    f"Its rows have come in more than {_MOST_SHAPES} shapes, and each needs a graph. Pad them to "
    "a few lengths."
)


@dataclass
class _Shape:
    """What has been compiled for one shape of a row."""

    sizes: Sizes
    # Of each tensor's first row. Along a size of 1 any stride is contiguous, and Dynamo guards it.
    strides: list[tuple[int, ...]]
    capture: Capture = field(default_factory=Capture)
    steps: dict[Any, dict[int, Step]] = field(default_factory=dict)
    refusal: str | None = None


class Compiled:
    def __init__(self, make_clipper: MakeClipper) -> None:
        self._make_clipper = make_clipper
        self._shapes: dict[Any, _Shape] = {}
        self._budget = Budget()

    def run(
        self,
        problem: Problem,
        snapshot: Snapshot,
        bound: Bound,
        owners: list[int],
        chunk_size: int | None,
    ) -> tuple[Clipped, list[int]] | None:
        """The result, and the rows that it has left out, which are to be run eagerly.

        It is None if they all are.
        """
        tensors = list(map(_plain, problem.batch.tensors))
        if any(map(_torch.hooks_of, problem.model.parameters)):
            raise Refusal("A parameter has a hook.")
        hooks = problem.model.hooked, _torch.count_global_hooks()  # Dynamo would miss a first one.
        key = snapshot.mode, hooks, *((t.shape[1:], t.dtype) for t in tensors)
        if key not in self._shapes:
            if len(self._shapes) == _MOST_SHAPES:
                raise Refusal(_SHAPES, None)
            strides = [torch.empty(each[:1].shape, device="meta").stride() for each in tensors]
            self._shapes[key] = _Shape(Sizes(self._budget), strides)
        shape = self._shapes[key]
        if shape.refusal:
            raise Refusal(shape.refusal, None)
        try:
            sample = [t.as_strided((1, *t.shape[1:]), s) for t, s in zip(tensors, shape.strides)]
            graph, inputs = shape.capture(problem, snapshot, sample)
            roles = _roles(problem, sample, inputs)
            unused = _unused(problem, roles)
            if len(unused) == len(problem.model.parameters):  # The eager call warns of that.
                return None
            runs = shape.sizes.cover(problem.batch.size, chunk_size)
            batch = _Batch(problem, tensors, graph, list(inputs), roles, bound)
            settings = graph, roles, unused, tuple(owners), _settings(bound)
            steps = shape.steps.setdefault(settings, {})
            for size in set(runs) - steps.keys():
                arguments = batch.arguments(range(min(size, problem.batch.size)), size)
                steps[size] = Step(problem, graph, roles, self._make_clipper, owners, arguments)
        except Refusal as refusal:
            shape.refusal = str(refusal)
            raise
        with arithmetic.plain(bound.limits.device.type):
            return batch.through([(size, steps[size]) for size in runs])


def _plain(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        raise Refusal("Its batch holds a sparse tensor.", None)
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous()


def _settings(bound: Bound) -> tuple[Any, ...]:
    """What a traced step depends on, and Dynamo's guards do not see."""
    limits, switches = bound.limits, (library.is_on(library.Mode.PORTABLE), switch.is_enabled())
    form = limits.shape, limits.dtype, bound.offset is None, bound.negligible
    return form, switches, precision.rounding(torch.float32, limits.device)


def _roles(problem: Problem, sample: list[Tensor], inputs: Sequence[Tensor]) -> tuple[Role, ...]:
    """Dynamo's guards pass for other tensors of the same kind, so each call looks again."""
    model = problem.model
    known = model.numbers | {id(tensor): Row(i) for i, tensor in enumerate(sample)}
    roles = tuple(map(known.get, map(id, inputs)))
    for tensor in [each for each, role in zip(inputs, roles) if role is None]:
        if tensor.grad_fn is not None:
            raise Refusal("It reads a tensor that has a graph from before the call.")
    return roles


def _unused(problem: Problem, roles: Sequence[Role]) -> tuple[Any, ...]:
    """Dynamo has no guard for a parameter that the loss does not read. Its sum is of zeros."""
    parameters = problem.model.parameters
    unused = (parameters[i] for i in sorted(set(range(len(parameters))).difference(roles)))
    return tuple((each.shape, each.dtype, each.device) for each in unused)


@dataclass
class _Batch:
    problem: Problem
    tensors: list[Tensor]
    graph: Graph
    inputs: list[Tensor]
    roles: Sequence[Role]
    bound: Bound

    def arguments(
        self, rows: range, size: int, left_out: frozenset[int] = frozenset()
    ) -> tuple[Tensor, Bound, list[Tensor]]:
        """A filler is a copy of a real row, since the loss may not be finite on any other."""
        is_real = (True,) * len(rows) if not left_out else tuple(r not in left_out for r in rows)
        is_real += (False,) * (size - len(rows))
        if len(rows) == size == self.problem.batch.size and not left_out:
            tensors = self.tensors
        elif all(is_real):
            tensors = [each[rows.start : rows.stop] for each in self.tensors]
        else:
            filler = next(row for row in range(self.problem.batch.size) if row not in left_out)
            places = [rows.start + i if kept else filler for i, kept in enumerate(is_real)]
            index = {d: arithmetic.upload(places, d) for d in {t.device for t in self.tensors}}
            tensors = [each.index_select(0, index[each.device]) for each in self.tensors]
        inputs = [
            tensors[role.number] if type(role) is Row else each
            for each, role in zip(self.inputs, self.roles)
        ]
        real = arithmetic.constant(is_real, self.bound.limits.device, torch.bool)
        return real, self.bound, inputs

    def through(self, steps: list[tuple[int, Step]]) -> tuple[Clipped, list[int]] | None:
        """A sample that is not finite spoils the sum, which is then made again without it.

        The shapes and the noise stay, so that every other sample adds what it would have.
        """
        noise, left_out = TorchRandomState(), frozenset[int]()
        for _ in range(_TRIES):
            clipped, doubts, is_spoiled = self._once(steps, left_out)
            left_out |= doubts
            if not is_spoiled:
                return clipped, sorted(left_out)
            del clipped
            noise.rewind()
            if len(left_out) == self.problem.batch.size:
                break
        return None

    def _once(
        self, steps: list[tuple[int, Step]], left_out: frozenset[int]
    ) -> tuple[Clipped, set[int], bool]:
        total, start = self.problem.batch.size, 0
        sums: list[Tensor] = []
        columns, flags = [], []
        for size, step in steps:
            rows = range(start, min(start + size, total))
            clipped, flagged = step(*self.arguments(rows, size, left_out))
            if sums:
                torch._foreach_add_(sums, clipped.sums)
            sums, start = sums or clipped.sums, rows.stop
            columns.append(clipped[1:])
            flags.append(flagged)
            del clipped
        if len(steps) > 1 or steps[0][0] > total:
            join = lambda *parts: parts[0] if parts[0] is None else torch.cat(parts)[:total]
            columns = [_torch.pytree.tree_map(join, *columns)]
        read = (torch.cat(flags) if len(flags) > 1 else flags[0]).tolist()  # The one wait.
        doubts, is_spoiled, start = set(), False, 0
        for number, (size, _) in enumerate(steps) if any(read) else ():
            own = read[start + number : start + number + size + 1]
            doubts |= {start + i for i in range(min(size, total - start)) if own[i]}
            is_spoiled, start = is_spoiled or own[-1], start + size
        return Clipped(sums, *columns[0]), doubts, is_spoiled
