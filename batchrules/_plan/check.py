"""The net for what nobody listed: one sample by ordinary autograd, beside the vectorised result."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch
from torch import Tensor

from batchrules._fallback.loop import Loop
from batchrules._isolation import swaps
from batchrules._isolation.draws import Tape
from batchrules._isolation.random_state import TorchRandomState, has_seed
from batchrules._isolation.snapshot import Snapshot
from batchrules._plan import trials
from batchrules._plan.trials import SEED, Trials, Values, distances
from batchrules._sharding import shards
from batchrules._step.batch import Rows
from batchrules._step.consumer import Part
from batchrules._step.problem import Problem

PYTHON_NOISE = "It draws from random or numpy.random. Draw with PyTorch instead."
_SEEDED = "It seeds a generator, so that every sample draws the same numbers. Draw them beforehand."
_UNSTEADY = "Two runs of one sample differ, by noise or state that is not PyTorch's."
_ROUNDING = 1e-6  # Of a gradient that should be zero.


class Check(Trials):
    def __init__(self, problem: Problem, snapshot: Snapshot, written: frozenset[str]) -> None:
        super().__init__(problem, snapshot, written)
        self._snapshot = snapshot
        self._row = -1
        self._reference: Values = ()
        self._tape: Tape | None = None  # If the sample draws noise.
        self._reason: str | None = None
        # Of the last part: whether a sample had a gradient to compare, and if the loss is constant.
        self.compared = self.constant = False

    def refer_to(self, row: int) -> str | None:
        """Runs this sample. Returns a reason to run every sample by itself, if there is one."""
        if row == self._row:
            return self._reason
        before, self._reference, self._reason = self.python.state(), (), None
        with self.forked():
            noise = TorchRandomState()
            self._row, self._reference = row, trials.values(self.loop.sample(row))
            named = bool(self.loop.watch.generators)
            if not has_seed(SEED) or (named and self._draws_again(row)):
                self._reason = _SEEDED
            if self.python.state() != before:
                self._reason = PYTHON_NOISE
            self._tape = Tape() if named or self._reason or noise.was_drawn() else None
        return self._reason

    def _draws_again(self, row: int) -> bool:
        """Whether a second run starts a generator of the model's own where the first one did."""
        watch = self.loop.watch
        first, watch.generators = watch.generators, {}
        self.loop.sample(row)
        second, watch.generators = watch.generators, first
        return any(torch.equal(a, b) for (_, a), (_, b) in zip(first.values(), second.values()))

    def fault(self, rows: Rows, part: Part, alone: Callable[[int], Part | None]) -> str | None:
        """Why the part cannot be trusted. `alone` runs one row under vmap.

        Samples are tried from the last, until one has a gradient that is finite and not zero.
        """
        self.compared, self.constant = part.losses.is_meta, False
        try:
            for place in () if self.compared else reversed(range(len(rows))):
                reason = self.refer_to(rows[place])
                if reason == _SEEDED or (reason and len(rows) > 1):
                    return reason
                sizes = distances(self._reference)
                if not sizes.isfinite().all():
                    continue
                if reason := self._compare(part, place, alone):
                    return reason
                self.constant = bool(sizes[1:].max() < _ROUNDING) and _are_alike(part.losses)
                self.compared = trials.tells_something(sizes)
                if self.compared:
                    break
            return None
        finally:
            self._row, self._reference, self._tape = -1, (), None

    @contextmanager
    def _repeated(self, seed: int = SEED) -> Iterator[None]:
        with self.forked(seed), self._tape.running() if self._tape else nullcontext():
            yield

    def _compare(self, part: Part, place: int, alone: Callable[[int], Part | None]) -> str | None:
        model = self._problem.model
        if self._tape:
            self._reference = ()
            with self._repeated():
                self._reference = trials.values(self.loop.sample(self._row))
        if self._tape or (gradients := part.transaction.gradients_of(place)) is None:
            with self._repeated():
                again = alone(self._row)
            if again is None or (gradients := again.transaction.gradients_of(0)) is None:
                return None
            part, place = again, 0
        ours = itertools.chain([part.losses[place]], map(self.loop.comparable, gradients))
        sizes, errors = distances(self._reference), distances(ours, self._reference)
        # Some gradients are zero but for rounding, so each has a share of the whole to spare.
        sizes[1:] += 0.01 * sizes[1:].norm()
        allowed = self.precision() ** 0.5 * 3 * sizes
        if (errors <= allowed).all() or not sizes.isfinite().all():
            return None

        if not (self._deviation(0) <= allowed).all():
            return _UNSTEADY
        # Another library's operator may draw in a way that no tape can repeat.
        if self._tape and not (self._deviation(0, SEED + 1) <= allowed).all():
            return None
        # A value near a kink, or a sum that cancels, magnifies rounding.
        for step in _steps(self.precision()):
            with suppress(Exception):
                allowed += 4 * self._deviation(step).nan_to_num(torch.inf)
            if (errors <= allowed).all():
                return None
        worst = int(
            (errors / allowed).nan_to_num(torch.inf).masked_fill(errors <= allowed, 0).argmax()
        )
        what = f"the gradient of {model.names[worst - 1]}" if worst else "the loss"
        return (
            f"For one sample, {what} differs from ordinary autograd's by {errors[worst]:.2g}. "
            "Something here does not work under vmap: a worker thread, a hook on a graph node, or "
            "an error that the model catches."
        )

    def _deviation(self, step: float, seed: int = SEED) -> Tensor:
        """How far the sample's values move if every number is changed by about this share."""
        problem, generator = self._problem, torch.Generator("cpu").manual_seed(0)

        def moved(tensor: Tensor) -> Tensor:
            tensor = tensor.detach()
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                return tensor
            change = step * torch.randn(tensor.shape, generator=generator, device="cpu")
            return tensor.addcmul(tensor, change.to(tensor.device)).to(tensor.dtype)

        def moved_within_range(tensor: Tensor) -> Tensor:
            """On a GPU, a target or an index out of range ends the process."""
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                return tensor
            if torch.equal(tensor, tensor.round()):
                return tensor
            return moved(tensor).clamp(tensor.detach().min(), tensor.detach().max())

        batch = problem.batch.of(list(map(moved_within_range, problem.batch.rows([self._row]))))
        with shards.changed(problem.model.parameters, moved) as parameters:
            weights = [swaps.imitate(p, moved(p).requires_grad_()) for p in parameters]
            with self._repeated(seed), swaps.swapped(problem.model, parameters, weights):
                loop = Loop(problem._replace(batch=batch), self._snapshot, self.loop.written)
                return distances(trials.values(loop.sample(0)), self._reference)


def _are_alike(losses: Tensor) -> bool:
    return len(losses) > 1 and torch.allclose(losses, losses[0], rtol=_ROUNDING, atol=0)


def _steps(precision: float) -> list[float]:
    """Rising, since rounding builds up over many layers before it carries a value over a kink."""
    sizes = [4 * precision, *(n * precision for n in (64, 1024) if n * precision < 1e-4)]
    return [sign * size for size in sizes for sign in (1, -1)]
