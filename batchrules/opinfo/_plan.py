"""Chooses the cases that are run."""

import enum
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ._case import DTYPES, LAYOUTS, PATHS, POSITIONS, Case
from ._checks import CHECKS, OF_OUR_RULES
from ._subject import Subject

Subset = tuple[int, ...]
Axes = dict[str, Sequence[Any]]

_ALL_SUBSETS_UP_TO = 6  # tensors


class Depth(enum.Enum):
    SLICE = "every sample, and for each operator every check and every value of every axis"
    EXHAUSTIVE = "every sample with every check and every subset; the other axes take turns"
    PRODUCT = "every combination of all axes"


def _subsets(tensors: Sequence[int], depth: Depth) -> list[Subset]:
    """Non-empty subsets. Of many tensors: each alone, each left out, and each run to an end."""
    if len(tensors) <= _ALL_SUBSETS_UP_TO or depth is Depth.PRODUCT:
        counts = range(len(tensors), 0, -1)
        return [subset for n in counts for subset in itertools.combinations(tensors, n)]
    found: list[Sequence[int]] = []
    for i, tensor in enumerate(tensors):
        found += [tensors[i:], tensors[: i + 1], [tensor], [*tensors[:i], *tensors[i + 1 :]]]
    return list(dict.fromkeys(map(tuple, found)))


def _batched(subject: Subject, check: str, depth: Depth) -> list[tuple[Subset, ...]]:
    tensors = tuple(i for i, spec in enumerate(subject.specs) if spec.batchable)
    kind, subsets = CHECKS[check].batched, _subsets(tensors, depth)
    if kind == "none":
        return [((),)]
    if kind == "first":
        return [(tensors[:1],)]
    if kind == "all":
        return [(tensors,)] if tensors else []
    if kind == "any":
        subsets.append(())
    if check != "vmap":  # writing to a shared tensor is an error, which that check covers
        subsets = list(dict.fromkeys(tuple(sorted({*s, *subject.mutated})) for s in subsets))
    if kind != "nested":
        return [(subset,) for subset in subsets]
    if depth is Depth.PRODUCT or len(subsets) <= 3:
        return list(itertools.product(subsets, subsets))
    return list(zip(subsets, random.Random(0).sample(subsets, len(subsets)), strict=True))


def _axes(subject: Subject, check: str, depth: Depth, device: str, dtypes: Sequence[str]) -> Axes:
    """The values of each axis. One that is listed twice gets more turns."""
    dims = [size for spec in subject.specs for size in spec.shape if 1 < size <= 8 and size != 3]
    equal = list(dict.fromkeys(dims[:1] + dims[-1:])) or [2]
    wrt = subject.differentiable
    axes: Axes = {
        "batched": _batched(subject, check, depth),
        "sizes": [(3,), (0,), (1,), (equal[0],), (equal[-1],)],
        "position": POSITIONS,
        "layout": LAYOUTS,
        "dtype": DTYPES if any(spec.dtype is None for spec in subject.specs) else DTYPES[:1],
        "path": ("fused", *PATHS),
        "grad_mode": (True, False),
        "wrt": [wrt, wrt, wrt[1:] or wrt, *((i,) for i in wrt[:1] + wrt[-1:])],
        "vectors_batched": (True, True, False),
        "randomness": ("different", "same") if subject.draws else ("error",),
        "device": (device,),
    }
    if CHECKS[check].batched == "nested":
        axes["sizes"] = [(2, 3), (2, 2), (3, 2), (1, 2), (2, 0)]
    if check in ("vmap", "nested", "nan", "meta", "fake cuda", "random"):
        axes |= {"wrt": [()], "vectors_batched": [True]}
    if check in OF_OUR_RULES:
        axes |= {"wrt": [wrt], "vectors_batched": [True]}
    axes |= CHECKS[check].selection
    for axis, values in subject.sample.selection.items():
        if axis == "randomness" and not subject.random:
            axes[axis] = values
        elif axis != "check":
            axes[axis] = [value for value in axes[axis] if value in values]
    if device != "cpu":
        axes["device"] = [value for value in axes["device"] if value == device]
    if any(spec.dtype is None for spec in subject.specs):
        axes["dtype"] = [value for value in axes["dtype"] if value in dtypes]
    return axes


def _turns(values: Sequence[Any], seed: str) -> Iterator[Any]:
    """All values, again and again, each time in a new order."""
    generator = random.Random(seed)
    while True:
        yield from generator.sample(values, len(values))


def _case(subject: Subject, check: str, point: dict[str, Any]) -> Case:
    case = Case(check, **point)
    # Something must be batched, and a tangent that is written to must be.
    if not case.batched[0] or subject.mutated:
        return replace(case, vectors_batched=True)
    return case


def _count(check: str, axes: Axes, depth: Depth, samples: int) -> int:
    """The number of cases of one check for one of `samples` samples."""
    if CHECKS[check].costly:
        return 1 if depth is Depth.SLICE or check in OF_OUR_RULES else 2
    if depth is Depth.SLICE:
        return math.ceil({"vmap": 15, "random": 9}.get(check, 5) / samples)
    subsets = len(axes["batched"])
    return max(subsets, 60) if check == "vmap" else max(subsets, 12)


def plan(
    subjects: Sequence[Subject],
    depth: Depth,
    seed: str,
    device: str = "cpu",
    dtypes: Sequence[str] = DTYPES,
    checks: Iterable[str] = CHECKS,
) -> list[list[Case]]:
    """The cases of each sample of one operator."""
    cases: list[list[Case]] = [[] for _ in subjects]
    for check in checks:
        details = CHECKS[check]
        able = [
            i
            for i, subject in enumerate(subjects)
            if not details.obstacle(subject)
            and check in subject.sample.selection.get("check", CHECKS)
        ]
        chosen = able
        if depth is Depth.SLICE and check not in ("vmap", "random", *OF_OUR_RULES):
            limit = 2 if details.costly else 8
            chosen = random.Random(seed + check).sample(able, min(limit, len(able)))
        turns: dict[tuple[object, ...], Iterator[Any]] = {}  # they go on from sample to sample
        for i in able:
            subject = subjects[i]
            # An expected failure is strict, so its failing case must be among those that run.
            pinned = subject.sample.expected_failure and depth is Depth.SLICE
            own_depth = Depth.EXHAUSTIVE if pinned else depth
            axes = _axes(subject, check, own_depth, device, dtypes)
            if not all(axes.values()) or not (pinned or i in chosen):
                continue
            if depth is Depth.PRODUCT:
                rows: Any = itertools.product(*map(dict.fromkeys, axes.values()))
            else:
                own_turns = {} if subject.sample.expected_failure else turns
                prefix = "" if subject.sample.expected_failure else seed
                columns = [
                    own_turns.setdefault((axis, *values), _turns(values, prefix + check + axis))
                    for axis, values in axes.items()
                ]
                count = _count(check, axes, own_depth, len(chosen))
                rows = itertools.islice(zip(*columns, strict=True), count)
            points = (dict(zip(axes, row, strict=True)) for row in rows)
            found = dict.fromkeys(_case(subject, check, point) for point in points)
            cases[i] += [c for c in found if not any(map(c.within, subject.sample.exclusions))]
    return cases
