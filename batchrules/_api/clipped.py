"""`clipped_grad`: the sum of clipped per-sample gradients, for private training."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from batchrules._api.gathered import Gathered, gradients_in
from batchrules._reductions import arithmetic, gradient, linear
from batchrules._reductions.clipping import ClippedSum
from batchrules._reductions.gradient import Gradient, Layout
from batchrules._runner.batch import Rows
from batchrules._runner.isolation.model import Model
from batchrules._runner.problem import Part
from batchrules._runner.runner import Runner, check_chunk_size, chunks
from batchrules._runner.scheduler import Job

_NAME = "clipped_grad"


@dataclass(frozen=True, eq=False)
class ClippedGradients:
    """What the function from `clipped_grad` returns. Only `sum` is bounded, and it has no noise.

    Attributes:
        sum: The sum of the clipped gradients, by the parameter's name.
        sensitivity: The most that adding or removing one sample, or one group, moves `sum`, in the
            Euclidean norm over all parameters.
        norms: Those of the whole gradients before clipping: one a sample, or one a group.
        losses: One a sample.
        groups: With `group_by`, the id of each entry of `norms`, in rising order. Otherwise None.
        parameters: The model's own parameters, by the same names as `sum`.
    """

    sum: dict[str, Tensor]
    sensitivity: float
    norms: Tensor
    losses: Tensor
    groups: list[int] | None
    parameters: dict[str, Tensor] = field(repr=False)


class _Column:
    """Numbers that arrive in any order."""

    def __init__(self) -> None:
        self._places: list[int] = []
        self._values: list[Tensor] = []

    def add(self, places: Rows, values: Tensor) -> None:
        self._places += places
        self._values.append(values)

    def finish(self, empty: Tensor) -> Tensor:
        values = torch.cat(self._values or [empty])
        if self._places == sorted(self._places):
            return values
        return values[torch.tensor(self._places, device=values.device).argsort()]


class _Clipper:
    """The consumer. It clips each part as it comes, and keeps nothing of it but the sum.

    It must not keep the job, which keeps it: the sum would live until a garbage collection.
    """

    factored = True

    def __init__(self, model: Model, max_norm: float) -> None:
        self._max_norm, self._parameters = max_norm, dict(zip(model.names, model.parameters))
        self.layouts = list(map(Layout.of, model.parameters))
        self._devices = {layout.device.type for layout in self.layouts}
        self._sum = ClippedSum(self.layouts, max_norm)
        self._norms, self._losses = _Column(), _Column()

    def add(self, rows: Rows, part: Part) -> None:
        self._losses.add(rows, part.losses)
        with arithmetic.plain(*self._devices):
            self._norms.add(rows, self._sum.add(gradients_in(part, self.layouts)))

    def add_groups(self, job: Job, groups: dict[int, list[int]]) -> None:
        """The rows of whole groups, by their numbers. They run as one chunk."""
        gathered = Gathered(self.layouts)
        job.run(sorted(row for rows in groups.values() for row in rows), gathered)
        gradients, losses = gathered.finish()
        self._losses.add(gathered.rows, losses)
        place = {row: i for i, row in enumerate(gathered.rows)}
        length = lambda number: len(groups[number])
        with arithmetic.plain(*self._devices):
            for count, alike in itertools.groupby(sorted(groups, key=length), length):
                numbers = list(alike)
                members = torch.tensor([place[row] for number in numbers for row in groups[number]])
                merged = [
                    gradient.summed(g.of(members.to(g.layout.device)), count) for g in gradients
                ]
                self._norms.add(numbers, self._sum.add(merged))

    def add_large_group(self, job: Job, number: int, rows: list[int], chunk_size: int) -> None:
        """Its gradient is summed chunk by chunk, and so formed once."""
        total = _Total(self.layouts, self._losses)
        for start in range(0, len(rows), chunk_size):
            job.run(rows[start : start + chunk_size], total)
        with arithmetic.plain(*self._devices):
            self._norms.add([number], self._sum.add(total.finish()))

    def finish(self, groups: list[int] | None = None) -> ClippedGradients:
        dtype, empty = gradient.widest(self.layouts), self.layouts[0].zeros(0)
        sums = dict(zip(self._parameters, self._sum.finish()))
        return ClippedGradients(
            sums,
            self._max_norm,
            self._norms.finish(empty).to(dtype),
            self._losses.finish(empty),
            groups,
            self._parameters,
        )


class _Total:
    """The consumer of a plain sum."""

    factored = True

    def __init__(self, layouts: list[Layout], losses: _Column) -> None:
        self._layouts, self._losses = layouts, losses
        self._sums: dict[int, Tensor] = {}

    def add(self, rows: Rows, part: Part) -> None:
        self._losses.add(rows, part.losses)
        with arithmetic.plain(part.losses.device.type):
            for i, each in enumerate(gradients_in(part, self._layouts)):
                ones = each.layout.zeros(len(rows)) + 1
                self._sums[i] = linear.weighted_sum(each, ones, self._sums.get(i))

    def finish(self) -> list[Gradient]:
        return [Gradient(each, 1, self._sums.pop(i)[None]) for i, each in enumerate(self._layouts)]


def _groups(ids: object, name: str, size: int) -> list[list[int]]:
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
    return [groups[key] for key in sorted(groups)]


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


def clipped_grad(
    model: nn.Module,
    loss: Callable[..., Tensor],
    max_norm: float,
    *,
    chunk_size: int | None = None,
    strict: bool = False,
    group_by: str | None = None,
) -> Callable[..., ClippedGradients]:
    """Returns a function of a batch that gives the `sum` of its clipped per-sample gradients.

    Adding or removing one sample, or one group, moves that sum by at most `max_norm`. A sample
    whose gradient is not finite adds nothing. The result also has `norms` and `losses`, which are
    not private. No noise is added.

    Args:
        model, loss, strict: As for `per_sample_grad`.
        max_norm: The bound on the norm of each gradient, over all trainable parameters.
        chunk_size: Run at most this many samples at once, which bounds the memory.
        group_by: The name of a keyword argument with an integer id for each row. The rows of an id
            are summed and clipped as one. It is not passed to the loss.
    """
    if isinstance(max_norm, Tensor) and max_norm.numel() == 1:
        max_norm = max_norm.item()
    if (
        isinstance(max_norm, bool)
        or not isinstance(max_norm, Real)
        or not 0 < float(max_norm) < math.inf
    ):
        raise ValueError(f"{_NAME}: max_norm must be a positive, finite number, not {max_norm!r}")
    if group_by is not None and not isinstance(group_by, str):
        raise TypeError(
            f"{_NAME}: group_by must name a keyword argument, not be a {type(group_by).__name__}"
        )
    check_chunk_size(_NAME, chunk_size)
    runner = Runner(_NAME, model, loss, strict, private=True)

    def clipped(*args: Any, **kwargs: Any) -> ClippedGradients:
        if group_by is not None and group_by not in kwargs:
            raise TypeError(
                f"{_NAME}: the call lacks the keyword argument {group_by}, which group_by names"
            )
        ids: Any = None if group_by is None else kwargs.pop(group_by)
        with runner.job(args, kwargs) as job:
            clipper = _Clipper(job.problem.model, float(max_norm))
            size = job.problem.batch.size
            if group_by is None:
                for chunk in chunks(size, chunk_size):
                    job.run(chunk, clipper)
                return clipper.finish()
            groups, most = dict(enumerate(_groups(ids, group_by, size))), chunk_size or size
            for number in [number for number, rows in groups.items() if len(rows) > most]:
                clipper.add_large_group(job, number, groups.pop(number), most)
            for some in _packed(groups, most):
                clipper.add_groups(job, some)
            return clipper.finish(sorted(set(ids.tolist())))

    return clipped
