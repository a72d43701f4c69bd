"""`clipped_grad`: the sum of clipped per-sample gradients, for private training."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from batchrules._api import bounds, scattered
from batchrules._api.bounds import MaxNorm
from batchrules._api.clippers import Clipper, LargeGroup, WholeGroups
from batchrules._api.compiling import Compiling
from batchrules._api.runner import Call, Runner, check_chunk_size, chunks
from batchrules._compat import _torch
from batchrules._isolation.model import Model
from batchrules._isolation.random_state import TorchRandomState
from batchrules._reductions.clipped_sum import Clipped, Totals
from batchrules._reductions.clipping import Bound
from batchrules._reductions.doubts import AtOnce, AtTheEnd, Pace
from batchrules._step.batch import Rows

_NAME = "clipped_grad"


@dataclass(frozen=True, eq=False)
class ClippedGradients:
    """What the function from `clipped_grad` returns. Only `sum` is bounded, and it has no noise.

    Attributes:
        sum: The sum of the clipped gradients, by the parameter's name, in at least float32.
            That of a sharded parameter is over all ranks, and is a DTensor that is sharded alike.
        sensitivity: The most that adding or removing one sample, or one group, moves `sum`, in the
            Euclidean norm over all parameters.
        norms: Those of the whole gradients before clipping: one a sample, or one a group.
        losses: One a sample.
        aux: With `has_aux`, the samples' tensors, stacked. Otherwise None. It is not private.
        groups: With `group_by`, the id of each entry of `norms`, in rising order. Otherwise None.
        parameters: The model's own parameters, by the same names as `sum`.
    """

    sum: dict[str, Tensor]
    sensitivity: float
    norms: Tensor
    losses: Tensor
    aux: Any
    groups: list[int] | None
    parameters: dict[str, Tensor] = field(repr=False)


def _groups(ids: object, name: str, size: int) -> dict[int, list[int]]:
    """The rows of each id, by rising id."""
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.is_complex():
        found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"{_NAME}: {name} must be a tensor of integer ids, not {found}")
    if ids.shape != (size,):
        raise ValueError(
            f"{_NAME}: {name} must have one id for each of {size} rows, "
            f"but has the shape {list(ids.shape)}"
        )
    groups: dict[int, list[int]] = {}
    for row, key in enumerate(ids.tolist()):
        groups.setdefault(key, []).append(row)
    return dict(sorted(groups.items()))


def _packed(groups: dict[int, list[int]], most: int) -> Iterator[dict[int, list[int]]]:
    """Chunks of whole groups. Those of one size stay together, as they are clipped together."""
    chunk: dict[int, list[int]] = {}
    filled = 0
    for number, rows in sorted(groups.items(), key=lambda item: len(item[1])):
        if filled + len(rows) > most:
            yield chunk
            chunk, filled = {}, 0
        chunk[number] = rows
        filled += len(rows)
    if chunk:
        yield chunk


def _run_groups(call: Call, clipper: Clipper, members: list[list[int]], most: int) -> None:
    for number, rows in enumerate(members):
        if len(rows) > most:
            large = LargeGroup(clipper, number)
            for chunk in chunks(len(rows), most):
                call.run(rows[chunk.start : chunk.stop], large)
            large.close()
    for some in _packed({i: rows for i, rows in enumerate(members) if len(rows) <= most}, most):
        whole = WholeGroups(clipper, some)
        call.run(sorted(row for rows in some.values() for row in rows), whole)
        whole.close()


class ClippedGrad:
    """The function of a batch that `clipped_grad` returns."""

    # Set this if the loss and `max_norm` are scaled. The 0.01 of `normalize` is scaled with them.
    loss_scale = 1.0

    def __init__(
        self,
        runner: Runner,
        compiling: Compiling,
        normalize: bool,
        has_aux: bool,
        chunk_size: int | None,
        group_by: str | None,
    ) -> None:
        self._runner, self._compiling, self._pace = runner, compiling, Pace()
        self._normalize, self._has_aux = normalize, has_aux
        self._chunk_size, self._group_by = chunk_size, group_by

    @property
    def max_norm(self) -> MaxNorm:
        """Assign to it for later calls. What has been learnt about the model stays."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, value: MaxNorm) -> None:
        self._max_norm = bounds.checked(value)

    @_torch.graph_break
    def __call__(self, /, *args: Any, **kwargs: Any) -> ClippedGradients:
        with self._runner.on_all_ranks((self._max_norm, self._normalize)) as shards:
            ids = self._take_ids(kwargs)
            for totals in scattered.tries(shards):
                with self._runner.call(args, kwargs) as call:
                    model, size = call.problem.model, call.problem.batch.size
                    owners, limits = bounds.groups_of(self._max_norm, model)
                    groups = None if self._group_by is None else _groups(ids, self._group_by, size)
                    first, normalize = model.parameters[0], self._normalize * self.loss_scale
                    bound = Bound.of_limits(tuple(limits), normalize, first.device, first.dtype)
                    eagerly = partial(self._eagerly, call, bound, owners, groups, totals)
                    finish: Callable[[], Clipped]
                    if self._compiling.is_wanted(call):
                        options = bound, owners, self._chunk_size, groups is not None
                        finish = self._compiling.run(call, *options, eagerly)
                    else:
                        finish = eagerly(range(size)).finish
            sums, norms, losses, aux = finish()
            if self._has_aux and not size:
                aux = self._runner.empty_aux(args, kwargs)
            return ClippedGradients(
                sum=dict(zip(model.names, sums)),
                sensitivity=math.hypot(*limits),
                norms=norms,
                losses=losses,
                aux=aux,
                groups=None if groups is None else list(groups),
                parameters=dict(zip(model.names, (shards or model).parameters)),
            )

    def _take_ids(self, kwargs: dict[str, Any]) -> object:
        group_by = self._group_by
        if group_by is not None and group_by not in kwargs:
            raise TypeError(
                f"{_NAME}: the call lacks the keyword argument {group_by}, which group_by names"
            )
        return None if group_by is None else kwargs.pop(group_by)

    def _eagerly(
        self,
        call: Call,
        bound: Bound,
        owners: list[int],
        groups: dict[int, list[int]] | None,
        totals: Totals,
        rows: Rows,
    ) -> Clipper:
        """On a device it waits once, at the end, unless samples have been in doubt."""
        parameters, size = call.problem.model.parameters, call.problem.batch.size

        def run(looks: AtOnce) -> Clipper:
            totals.clear()
            count = size if groups is None else len(groups)
            clipper = Clipper(parameters, size, count, owners, bound, totals, looks)
            if groups is not None:
                _run_groups(call, clipper, list(groups.values()), self._chunk_size or size)
            for chunk in chunks(len(rows), self._chunk_size) if groups is None else ():
                call.run(rows[chunk.start : chunk.stop], clipper)
            return clipper

        if self._pace.may_look_late and not parameters[0].is_cpu and call.can_repeat:
            noise, clipper = TorchRandomState(), run(late := AtTheEnd())
            if not self._pace.note(late):
                return clipper
            del clipper
            noise.rewind()
        clipper = run(looks := AtOnce())
        self._pace.note(looks)
        return clipper


@_torch.graph_break
def clipped_grad(
    model: nn.Module,
    loss: Callable[..., Any],
    max_norm: MaxNorm,
    *,
    normalize: bool = False,
    has_aux: bool = False,
    chunk_size: int | None = None,
    strict: bool = False,
    group_by: str | None = None,
    compile: bool | None = None,
) -> ClippedGrad:
    """Returns a function of a batch that gives the `sum` of its clipped per-sample gradients.

    Adding or removing one sample, or one group, moves that sum by at most the result's
    `sensitivity`, in every precision. What is clipped together and is not finite adds nothing. No
    noise is added.

    Args:
        model, loss, strict, has_aux: As for `per_sample_grad`.
        max_norm: The bound on the norm of each gradient, over all trainable parameters. Or a
            mapping from parameters' names or modules' paths to the bounds of those parts, which
            must cover each trainable parameter once. The function has it as an attribute.
        normalize: Automatic clipping: scale every gradient by `max_norm / (norm + 0.01)`.
        chunk_size: Run at most this many samples at once, which bounds the memory.
        group_by: The name of a keyword argument with an integer id for each row. The rows of an id
            are summed and clipped as one. It is not passed to the loss.
        compile: Run the whole step through PyTorch's compiler, which spares the host most of its
            work. By default that is done if the model is under `torch.compile`. What cannot be
            compiled runs eagerly with a warning, or raises if this and `strict` are both true.
    """
    if group_by is not None and not isinstance(group_by, str):
        raise TypeError(
            f"{_NAME}: group_by must name a keyword argument, not be a {type(group_by).__name__}"
        )
    if compile is not None and not isinstance(compile, bool):
        raise TypeError(f"{_NAME}: compile must be True, False or None, not {compile!r}")
    check_chunk_size(_NAME, chunk_size)
    runner = Runner(_NAME, model, loss, strict, private=True, has_aux=has_aux)
    compiling = Compiling(compile, strict)
    clipped = ClippedGrad(runner, compiling, bool(normalize), has_aux, chunk_size, group_by)
    clipped.max_norm = max_norm
    if not isinstance(clipped.max_norm, float):
        bounds.groups_of(clipped.max_norm, Model(model, _NAME))
    return clipped
