"""A sample bound to its function, and what a few eager calls reveal about the pair."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_is_leaf, tree_leaves, tree_unflatten

import batchrules

from ._case import DTYPES
from ._sample import Function, Sample
from ._tensors import Like, Spec, T
from ._values import Entry, Values, dtypes_of

Results = dict[str, Tensor]  # by name, so that a missing or extra tensor shows
Flat = Callable[..., Results]  # takes the tensor arguments alone
_REDRAWS = 8  # Two draws of a small mask are often equal.


class Subject:
    def __init__(
        self, function: Function, sample: Sample, rule: str | None = None, device: str = "cpu"
    ) -> None:
        self.function, self.sample, self.rule = function, sample, rule
        self._device = device  # of the eager calls made here
        leaves, self._tree = tree_flatten((sample.args, sample.kwargs))
        self._is_flat = all(map(tree_is_leaf, (*sample.args, *sample.kwargs.values())))
        self._leaves = [Like(x) if isinstance(x, Tensor) else x for x in leaves]
        self._slots = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, Spec)]
        self.specs: list[Spec] = [self._leaves[i] for i in self._slots]
        floats = [i for i, spec in enumerate(self.specs) if spec.dtype is None]
        if len(floats) > 1 and not any(spec.parameter for spec in self.specs):
            self.specs[floats[-1]] = self.specs[floats[-1]].param()  # so that "mixed" mixes
        self.values = Values()
        self.guarded = False  # no case that may end in a device-side assertion is run
        self.loop_results: dict[tuple[object, ...], Results | Exception] = {}

        self.error: Exception | None = None  # why the loop rejects it in every dtype
        self.draws = False  # it advances the random generator
        self.random = False  # and its results depend on that
        self.mutated: tuple[int, ...] = ()
        self.differentiable: tuple[int, ...] = ()
        self.no_derivative = "no result depends differentiably on an argument"  # if none does
        self.cotangents: dict[str, Spec] = {}  # for each result that has a derivative
        with batchrules.disabled(), torch.enable_grad():
            self._probe()

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(self._leaves)
        for slot, tensor in zip(self._slots, tensors, strict=True):
            leaves[slot] = tensor
        if self._is_flat:
            count = len(self.sample.args)
            return tuple(leaves[:count]), dict(zip(self.sample.kwargs, leaves[count:]))
        args, kwargs = tree_unflatten(leaves, self._tree)
        return args, kwargs

    def flat(self, in_loop: bool) -> Flat:
        """The function, from tensors to named tensors."""
        sample = self.sample
        function = (sample.reference if in_loop else None) or self.function

        def call(*tensors: Tensor) -> Results:
            args, kwargs = self.arguments(tensors)
            if sample.caller:
                result = sample.caller(function, *args, **kwargs)
            else:
                result = function(*args, **kwargs)
            outputs = [result] if isinstance(result, Tensor) else tree_leaves(result)
            return {
                f"output {i}": output
                for i, output in enumerate(outputs)
                if isinstance(output, Tensor)
                and (sample.kept_outputs is None or i in sample.kept_outputs)
            }

        return call

    def pure(self, in_loop: bool) -> Flat:
        """As `flat`, but it writes to copies of its arguments and returns them too."""
        flat = self.flat(in_loop)

        def call(*tensors: Tensor) -> Results:
            copies = [t.clone() if i in self.mutated else t for i, t in enumerate(tensors)]
            return flat(*copies) | {f"argument {i}": copies[i] for i in self.mutated}

        return call

    def _example(self, dtype: str, number: int = 0) -> list[Tensor]:
        pairs = enumerate(zip(self.specs, dtypes_of(self.specs, dtype), strict=True))
        values = (self.values.get(spec, i, Entry(number), d) for i, (spec, d) in pairs)
        return [value.to(self._device, copy=True) for value in values]

    def _generator_state(self) -> Tensor:
        if self._device == "cpu":
            return torch.get_rng_state()
        return torch.get_device_module(self._device).get_rng_state(self._device)

    def _probe(self) -> None:
        """In the first dtype that the function takes, and for a derivative also in the others."""
        dtypes = [str(dtype) for dtype in self.sample.selection.get("dtype", DTYPES)]
        for place, dtype in enumerate(dtypes):
            try:
                self._probe_effects(dtype)
            except Exception as error:
                self.error = self.error or error
                continue
            self.error = None
            if not self.sample.is_differentiable:
                self.no_derivative = "the sample is marked as having no derivative"
                return
            for each in dtypes[place : place + 1 if self.rule else None]:
                if self._probe_derivatives(each):
                    break
            return

    def _probe_effects(self, dtype: str) -> None:
        call, mutated = self.flat(in_loop=True), set()
        for number in range(3):
            before, after = self._example(dtype, number), self._example(dtype, number)
            versions, state = [t._version for t in after], self._generator_state()
            results = call(*after)
            self.draws |= not torch.equal(state, self._generator_state())
            for i, tensor in enumerate(after):
                if tensor._version != versions[i] or not identical(tensor, before[i]):
                    mutated.add(i)
            for _ in range(_REDRAWS if self.draws and not self.random else 0):
                again = call(*self._example(dtype, number))
                self.random |= not all(identical(results[k], again[k]) for k in results)
        self.mutated = tuple(sorted(mutated))

    def _probe_derivatives(self, dtype: str) -> bool:
        """By ordinary autograd. False if that only raised, so that another dtype may do better."""
        errors = []
        for i, spec in enumerate(self.specs):
            tensors = self._example(dtype)
            if not (spec.differentiable and (spec.floating or tensors[i].is_complex())):
                continue
            tensors[i].requires_grad_()
            try:
                results = self.pure(in_loop=True)(*tensors)
                live = {k: as_real(r) for k, r in results.items() if r.requires_grad}
                ones = [torch.ones_like(result) for result in live.values()]
                if live:
                    torch.autograd.grad(list(live.values()), tensors[i], ones)
                    self.differentiable += (i,)
                    self.cotangents |= {k: T(*result.shape) for k, result in live.items()}
            except Exception as error:
                errors.append(error)
        if errors:
            self.no_derivative = f"the loop has no derivative: {first_line(errors[0])}"
        return bool(self.differentiable) or not errors


def as_real(tensor: Tensor) -> Tensor:
    """The two parts of a complex number lie along a new last dim, so a batch dim stays first."""
    return torch.stack([tensor.real, tensor.imag], -1) if tensor.is_complex() else tensor


def first_line(error: BaseException | None) -> str:
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:200]


def identical(a: Tensor, b: Tensor) -> bool:
    """Equal, with NaN equal to NaN."""
    return a.shape == b.shape and (
        torch.equal(a, b) or bool(((a == b) | (a != a) & (b != b)).all())
    )
