"""The net for what nobody listed: one sample by ordinary autograd, beside the vectorised result."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from batchrules._reductions import gradient
from batchrules._runner.isolation import swaps
from batchrules._runner.isolation.random_state import PythonRandomState, TorchRandomState
from batchrules._runner.isolation.snapshot import Snapshot
from batchrules._runner.loop import Loop, Sample
from batchrules._runner.problem import Part, Problem

PYTHON_NOISE = "It draws from random or numpy.random. Draw with PyTorch instead."
_SEEDED = "It seeds a generator, so that every sample draws the same numbers. Draw them beforehand."
_UNSTEADY = "Two runs of one sample differ, by noise or state that is not PyTorch's."
_SEED = 0x5EED_BA7C  # Of the trial runs. If it is gone afterwards, the loss has set its own.

Values = Sequence[Tensor | None]  # A sample's loss, and then its gradients.


class Check:
    """Its runs leave the model and the generators as they were."""

    def __init__(self, problem: Problem, snapshot: Snapshot, written: frozenset[str]) -> None:
        self._problem, self._snapshot = problem, snapshot
        self.python = PythonRandomState(problem.loss, snapshot.contents)
        self.loop = Loop(problem, snapshot, written, leaves=True)
        self.loop.copy_all()
        self._row = -1
        self._reference: Values = ()
        self._noisy = False

    def refer_to(self, row: int) -> str | None:
        """Runs this sample. Returns a reason to run every sample by itself, if there is one."""
        generators = self.loop.watch.generators
        before = self.python.state()
        with self.python.forked():
            torch.default_generator.manual_seed(_SEED)
            noise = TorchRandomState()
            try:
                self._row, self._reference = row, _values(self.loop.sample(row))
                generators = self.loop.watch.generators
                self._noisy = noise.was_drawn() or bool(generators)
                if self.python.state() != before:
                    return PYTHON_NOISE
                if torch.initial_seed() != _SEED or (generators and self._draws_again(row)):
                    return _SEEDED
            finally:
                for generator, state in generators.values():
                    generator.set_state(state)
                generators.clear()
        return None

    def _draws_again(self, row: int) -> bool:
        """Whether a second run starts a generator of the model's own where the first one did."""
        watch = self.loop.watch
        first, watch.generators = watch.generators, {}
        self.loop.sample(row)
        second, watch.generators = watch.generators, first
        return any(torch.equal(a, b) for (_, a), (_, b) in zip(first.values(), second.values()))

    def fault(self, row: int, place: int, part: Part) -> str | None:
        """Why the part cannot be trusted, judging by its row `place`, which is sample `row`."""
        if row != self._row and (reason := self.refer_to(row)):
            return reason
        if self._noisy or not all(t is None or t.isfinite().all() for t in self._reference):
            return None
        model = self._problem.model
        sizes = _distances(self._reference, [None] * len(self._reference))
        # Some gradients are zero but for rounding, so each has a share of the whole to spare.
        sizes[1:] += 0.01 * sizes[1:].norm()
        allowed = self._precision() ** 0.5 * 3 * sizes
        errors = torch.zeros_like(sizes)
        errors[0] = _distance(part.losses[place], self._reference[0])
        for i, parameter in enumerate(model.parameters):
            ours = gradient.of(parameter, part.gradients[i], part.terms.get(i, ()), place)
            errors[i + 1] = _distance(ours, self._reference[i + 1])
        if (errors <= allowed).all():
            return None

        with self.python.forked():
            if not (self._deviation(0) <= allowed).all():
                return _UNSTEADY
            # A value near a kink, or a sum that cancels, magnifies rounding.
            for step in _steps(self._precision()):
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

    def forget(self) -> None:
        self._row, self._reference = -1, ()

    def _precision(self) -> float:
        parameters = self._problem.model.parameters
        if self.loop.watch.record.narrow:
            return 2.0**-8
        if any(p.is_cuda for p in parameters):  # Convolutions use TF32.
            return 2.0**-11
        return 2.0**-24

    def _deviation(self, step: float) -> Tensor:
        """How far the sample's values move if every number is changed by about this share."""
        problem, generator = self._problem, torch.Generator().manual_seed(0)

        def moved(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                return tensor
            change = step * torch.randn(tensor.shape, generator=generator).to(tensor.device)
            return tensor.detach().addcmul(tensor.detach(), change).to(tensor.dtype)

        batch = problem.batch.of(list(map(moved, problem.batch.rows([self._row]))))
        weights = [moved(p).detach().requires_grad_() for p in problem.model.parameters]
        for weight, parameter in zip(weights, problem.model.parameters):
            swaps.imitate(parameter, weight)
        with swaps.swapped(problem.model, problem.model.parameters, weights):
            loop = Loop(problem._replace(batch=batch), self._snapshot, self.loop.written)
            return _distances(_values(loop.sample(0)), self._reference)


def _steps(precision: float) -> list[float]:
    """Rising, since rounding builds up over many layers before it carries a value over a kink."""
    sizes = [4 * precision, *(n * precision for n in (64, 1024) if n * precision < 1e-4)]
    return [sign * size for size in sizes for sign in (1, -1)]


def _values(sample: Sample) -> Values:
    return [None if t is None else t.detach().to_dense() for t in (sample.loss, *sample.gradients)]


def _distance(a: Tensor | None, b: Tensor | None) -> float:
    gap = b if a is None else a if b is None else a - b
    if gap is None or gap.numel() == 0:
        return 0.0
    gap = gap.detach().abs()
    largest = float(gap.amax())  # Squares could overflow.
    return largest and largest * float(torch.linalg.vector_norm((gap / largest).float()))


def _distances(a: Values, b: Values) -> Tensor:
    return torch.tensor(list(map(_distance, a, b)), dtype=torch.float64, device="cpu")
