"""Runs of single samples whose results are only compared, and how far two such results differ."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from batchrules._fallback.loop import Loop, Sample
from batchrules._isolation import random_state
from batchrules._isolation.snapshot import Snapshot
from batchrules._step.problem import Problem

SEED = 0x5EED_BA7C

Values = Sequence[Tensor | None]  # A sample's loss, and then its gradients.


class Trials:
    """They leave the model and the generators as they were."""

    def __init__(self, problem: Problem, snapshot: Snapshot, written: frozenset[str]) -> None:
        self._problem = problem
        self.python = random_state.PythonRandomState(problem.loss, snapshot.contents)
        self.loop = Loop(problem, snapshot, written, leaves=True)
        self.loop.copy_all()
        self.named: list[torch.Generator] = []  # Those that the loss passes by name.

    @contextmanager
    def forked(self, seed: int = SEED) -> Iterator[None]:
        watch, known = self.loop.watch, [(each, each.get_state()) for each in self.named]
        watch.generators = {}
        try:
            with self.python.forked():
                random_state.seed(seed)
                yield
        finally:
            for generator, state in [*watch.generators.values(), *known]:
                generator.set_state(state)
            self.named = [each for each, _ in watch.generators.values()] or self.named

    def precision(self) -> float:
        """Of the last run."""
        if self.loop.watch.seen.narrow:
            return 2.0**-8
        if any(p.is_cuda for p in self._problem.model.parameters):  # Convolutions use TF32.
            return 2.0**-11
        return 2.0**-24


def values(sample: Sample) -> Values:
    return [None if t is None else t.detach().to_dense() for t in (sample.loss, *sample.gradients)]


def _gap(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """Its norm as two factors, since squares could overflow."""
    gap = b if a is None else a if b is None else a - b
    if gap is None or gap.numel() == 0:
        return None
    gap = gap.detach().abs()
    largest = gap.amax()
    rest = torch.linalg.vector_norm((gap / largest).float()).where(largest != 0, 0)
    return torch.stack([largest, rest])


def distances(a: Iterator[Tensor | None] | Values, b: Values | None = None) -> Tensor:
    """From `b` or else from zero, on the CPU in float64. It waits once for each device."""
    gaps = [_gap(each, None if b is None else b[i]) for i, each in enumerate(a)]
    result = torch.zeros(len(gaps), dtype=torch.float64, device="cpu")
    for device in {gap.device for gap in gaps if gap is not None}:
        found = {i: gap for i, gap in enumerate(gaps) if gap is not None and gap.device == device}
        pairs = torch.stack(list(found.values())).cpu().double()
        result[list(found)] = pairs.prod(1)
    return result


def tells_something(sizes: Tensor) -> bool:
    """Whether a sample with values of these norms is worth comparing."""
    return bool(sizes.isfinite().all() and sizes[1:].any())
