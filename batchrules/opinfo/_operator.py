"""What the harness tests: a function and its samples, from a user, from PyTorch or from us."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import batchrules

from . import _catalog, _op_db, _source
from ._case import DTYPES
from ._checks import OF_OUR_RULES, TITLES
from ._compare import TOLERANCES
from ._held import holds_tensors, tensors_in
from ._sample import Sample
from ._subject import Subject
from ._tensors import Like, Spec

FLOATS = {getattr(torch, name): name for name in DTYPES if name != "mixed"}


class Operator:
    """A function of tensors, with the calls on which `cases` compares vmap with a loop.

    Args:
        function: Anything that can be called: a custom operator, `Function.apply`, a module.
        samples: For each call a tuple of its arguments, without a batch dim. Keywords come last,
            as in `(x, w, {"dim": 1})` or `((x, w), {"dim": 1})`. Batches are made of variations of
            the tensors.
        name: The start of its cases' names. The default is the function's name.
        dtypes: The floating dtypes to try. The default is all four, and bfloat16 beside float32.
        tolerances: By dtype, the error allowed as a share of a result's largest magnitude.
        expected_failures: By the name of a check, why it fails. It is an error if it passes.
    """

    rule: str | None = None  # Its name in `batchrules.rules()`.
    checks: Sequence[str] = tuple(title for title in TITLES if title not in OF_OUR_RULES)

    def __init__(
        self,
        function: Callable[..., Any],
        samples: Iterable[tuple[Any, ...]],
        *,
        name: str | None = None,
        dtypes: Iterable[torch.dtype] | None = None,
        tolerances: Mapping[torch.dtype, float] | None = None,
        expected_failures: Mapping[str, str] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"Operator needs a function, and got {type(function).__name__}")
        self.function, self.name = function, name or _name_of(function)
        self._calls = [self._call(sample) for sample in samples]
        self.dtypes = None if dtypes is None else list(dtypes)
        self.tolerances, self.expected_failures = dict(tolerances or {}), expected_failures or {}
        if not isinstance(self.expected_failures, Mapping):
            raise TypeError(f"{self.name}: expected_failures maps the name of a check to a reason")
        self._require_among("dtypes", self.dtypes or (), FLOATS)
        self._require_among("tolerances", self.tolerances, TOLERANCES)
        self._require_among("expected_failures", self.expected_failures, self.checks)
        if self.dtypes == []:
            raise ValueError(f"{self.name}: dtypes is empty, so nothing would be tested")

    def __repr__(self) -> str:
        return f"Operator({self.name})"

    def _require_among(self, option: str, given: Iterable[Any], known: Iterable[Any]) -> None:
        for each in given:
            if each not in known:
                choices = ", ".join(map(str, known))
                raise ValueError(f"{self.name}: {option} has {each!r}, which is none of {choices}")

    def _call(self, sample: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not isinstance(sample, tuple):
            raise TypeError(
                f"{self.name}: a sample is a tuple of arguments, such as (x,) or "
                f"(x, {{'dim': 1}}), and not a {type(sample).__name__}"
            )
        tensors = tensors_in(sample)
        if not tensors:
            raise ValueError(f"{self.name} needs a tensor among the arguments of each sample")
        if not all(map(_is_dense, tensors)):
            raise ValueError(f"{self.name} needs dense tensors that hold data as its arguments")
        sample = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), sample)
        if not isinstance(sample[-1], dict):
            return sample, {}
        is_pair = len(sample) == 2 and type(sample[0]) is tuple
        return sample[0] if is_pair else sample[:-1], sample[-1]

    @property
    def device(self) -> str:
        """That of its samples."""
        return str(tensors_in(self._calls)[0].device) if self._calls else "cpu"

    def surroundings(self) -> AbstractContextManager[object]:
        """A block in which it can be called."""
        return nullcontext()

    def subjects(self, device: str, op_db: bool = True) -> list[Subject]:
        """One for each sample. Raises `LookupError` if there is none."""
        if not self._calls:
            raise LookupError(f"{self.name} has no samples")
        return [Subject(self.function, self._sample(*call), device=device) for call in self._calls]

    def _sample(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sample:
        floats = {t.dtype for t in tensors_in((args, kwargs)) if t.is_floating_point()}
        coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)
        holds = holds_tensors(self.function, args, kwargs)

        def describe(tensor: Tensor) -> Spec:
            if holds and tensor.dtype != coarsest:
                return Like(tensor).to(tensor.dtype)
            mixed = len(floats) > 1 and tensor.dtype == torch.float32
            return Like(tensor).param() if mixed else Like(tensor)

        specs = tree_map_only(Tensor, describe, (args, kwargs))
        sample = Sample(specs[0], specs[1], holds_tensors=holds, tolerances=self.tolerances)
        if holds and coarsest:
            return sample.only(dtype=FLOATS.get(coarsest))
        if self.dtypes and floats:
            return sample.only(dtype=[name for d, name in FLOATS.items() if d in self.dtypes])
        return sample

    def source(self, number: int) -> tuple[list[str], str]:
        """Lines of Python, and then two arguments of `replay` that stand for this sample."""
        lines, function = _source.of_function(self.function, self)
        args, kwargs = self._calls[number]
        ends_in_dict = bool(args) and isinstance(args[-1], dict)
        sample = _source.of_value((args, kwargs) if kwargs or ends_in_dict else args)
        given = {"dtypes": self.dtypes, "tolerances": self.tolerances}
        options = "".join(f", {key}={value!r}" for key, value in given.items() if value)
        lines = ["import torch", "from batchrules.opinfo import Operator, replay", *lines]
        return [*lines, f"operator = Operator({function}, [{sample}]{options})"], "operator, 0"


class Registered(Operator):
    """An operator with samples in `samples/`, by a name such as "aten::relu"."""

    checks = tuple(TITLES)

    def __init__(self, name: str) -> None:
        self.name, self.expected_failures, self._calls = _catalog.qualified(name), {}, []
        self.rule = self.name if self.name in _catalog.rules() else None

    def surroundings(self) -> AbstractContextManager[object]:
        return _catalog.cpu_kernels(self.name)

    def subjects(self, device: str, op_db: bool = True) -> list[Subject]:
        """They are probed on the CPU, where a sample with bad values does no harm."""
        if (function := _catalog.resolve(self.name)) is None:
            raise LookupError(f"PyTorch has no operator {self.name}")
        samples = _catalog.samples_of(self.name, op_db)
        if op_db and not samples:
            raise LookupError(f"{self.name} has no samples in batchrules/opinfo/samples")
        return [Subject(function, sample, self.rule) for sample in samples]

    def source(self, number: int) -> tuple[list[str], str]:
        return ["from batchrules.opinfo import replay"], f"{self.name!r}, {number}"


class FromOpInfo(Operator):
    """One of PyTorch's `OpInfo` objects. Its samples are drawn only when a case runs."""

    def __init__(self, info: Any) -> None:
        super().__init__(_op_db.unseeded(info.op), [], name=info.full_name)
        self._info = info

    @property
    def device(self) -> str:
        return "cpu"

    def subjects(self, device: str, op_db: bool = True) -> list[Subject]:
        supported = self._info.supported_dtypes(torch.device(device).type)
        self.dtypes = [dtype for dtype in FLOATS if dtype in supported] or None
        with batchrules.disabled():
            drawn = list(_op_db.inputs(self._info, device))
        dense = [call for call in drawn if {*map(_is_dense, tensors_in(call))} == {True}]
        if not dense:
            raise LookupError(f"{self.name} has no sample of dense tensors, so nothing to batch")
        self._calls = [self._call((args, dict(kwargs))) for args, kwargs in dense]
        # Variations of a sample may leave the function's domain, as those of sorted numbers do.
        pairs = zip(self._calls, super().subjects(device))
        accepted = [(call, subject) for call, subject in pairs if subject.error is None]
        if not accepted:
            raise LookupError(f"{self.name} raises on variations of each of its samples")
        self._calls = [call for call, _ in accepted]
        return [subject for _, subject in accepted]

    def _sample(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sample:
        sample = super()._sample(args, kwargs)
        return replace(sample, is_differentiable=bool(self._info.supports_autograd))

    def source(self, number: int) -> tuple[list[str], str]:
        if found := _source.of_entry(self._info):  # Its samples are drawn under a fixed seed.
            return ["from batchrules.opinfo import replay", found[0]], f"{found[1]}, {number}"
        return super().source(number)


def as_operator(entry: Any) -> Operator:
    """From an `Operator`, an `OpInfo`, or the name of an operator with samples here or there."""
    if isinstance(entry, Operator):
        return entry
    if hasattr(entry, "sample_inputs"):
        return FromOpInfo(entry)
    if not isinstance(entry, str):
        raise TypeError(f"expected an Operator, an OpInfo or a name, and got {entry!r}")
    if _catalog.knows(_catalog.qualified(entry)):
        return Registered(entry)
    try:
        return FromOpInfo(_op_db.info_for(entry))
    except LookupError:
        raise LookupError(f"no rule and no sample for {_catalog.qualified(entry)}") from None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)


def _name_of(function: Callable[..., Any]) -> str:
    """It is the same in every process, as pytest-xdist demands of a test's name."""
    if name := _source.operator_name(function):
        return name
    if isinstance(owner := getattr(function, "__self__", None), type):  # Function.apply
        return owner.__name__
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)
