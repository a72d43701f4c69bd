"""The table of checks, and the part of each axis on which a check has a meaning."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch.autograd import gradcheck, gradgradcheck

from .._loader import library
from ._against_loop import (
    cotangents_alone,
    forward,
    isolated,
    mapped,
    through_vmap,
)
from ._case import Case, Selection, select
from ._numerical import finite_differences
from ._random import gradient_follows_draws, randomness
from ._rule_ran import kernels_ran, rule_ran
from ._subject import Subject
from ._transforms import FORWARD, GRAD, GRAD_GRAD, JVP, VJP, by_autograd, by_vjp
from ._without_data import shapes_agree


@dataclass(frozen=True)
class Check:
    run: Callable[[Subject, Case], None]
    obstacle: Callable[[Subject], str | None]  # why it has no meaning for a sample
    # What is batched: "some" of the tensors, "any" (or none), "all", "first", "none", or "nested".
    batched: str = "some"
    selection: Selection = field(default_factory=dict)
    costly: bool = False  # gets a few cases, and not one for each subset of the tensors


def _deterministic(subject: Subject) -> str | None:
    return "it draws random numbers, which no loop can predict" if subject.random else None


def _accepted(subject: Subject) -> str | None:
    return None if subject.error is None else "the loop rejects the sample"


def _predictable(subject: Subject) -> str | None:
    return _accepted(subject) or _deterministic(subject)


def _has_derivative(subject: Subject) -> str | None:
    return _accepted(subject) or (None if subject.differentiable else subject.no_derivative)


def _differentiable(subject: Subject) -> str | None:
    return _has_derivative(subject) or _deterministic(subject)


def _random(subject: Subject) -> str | None:
    return None if subject.random else "it draws no random numbers"


def _random_differentiable(subject: Subject) -> str | None:
    return _has_derivative(subject) or _random(subject)


def _movable(subject: Subject) -> str | None:
    holds = subject.sample.holds_tensors
    return "the function holds tensors, which cannot be moved" if holds else _accepted(subject)


def _movable_differentiable(subject: Subject) -> str | None:
    return _movable(subject) or _differentiable(subject)


def _has_rule(subject: Subject) -> str | None:
    return _accepted(subject) if subject.rule else "batchrules has no rule for it"


def _names_kernels(subject: Subject) -> str | None:
    if library.vector_path() == "baseline":
        return "without vector instructions, most kernels leave the work to PyTorch's"
    return None if subject.sample.kernels else "the sample names no fused kernel"


def _only(**axes: object) -> Selection:
    return select(axes)


_VECTORS = _only(vectors_batched=True)
_WIDE = _only(dtype=["float64", "float32"])
_DUAL = _only(layout=["contiguous", "strided", "channels_last"])  # duals cannot overlap in memory
_POISONED = _only(sizes=(3,), layout=["contiguous", "strided", "channels_last"])
_NUMERICAL = _only(sizes=(2,), dtype="float64", layout="contiguous", grad_mode=True)
_PLAIN = _only(sizes=(3,), position="first", layout="contiguous", grad_mode=True, path="fused")
_KERNEL = _only(dtype="float32", device="cpu")
_NO_DATA = _only(device="cpu", path="fused")
_MODES = _only(randomness=["different", "same", "error"])

CHECKS = {
    "vmap": Check(forward, _deterministic),
    "ran": Check(rule_ran, _has_rule, "all", _PLAIN | _WIDE, True),
    "kernels": Check(kernels_ran, _names_kernels, "first", _PLAIN | _KERNEL, True),
    "vmap(vjp)": Check(partial(mapped, VJP), _differentiable),
    "vmap(grad)": Check(partial(mapped, GRAD), _differentiable),
    "vjp(vmap)": Check(partial(through_vmap, by_vjp), _differentiable, "some", _VECTORS),
    "backward(vmap)": Check(partial(through_vmap, by_autograd), _differentiable, "some", _VECTORS),
    "vmap(jvp)": Check(partial(mapped, JVP), _differentiable, "any", _DUAL),
    "jacrev": Check(partial(cotangents_alone, by_vjp), _differentiable, "none"),
    "vmap(backward)": Check(partial(cotangents_alone, by_autograd), _differentiable, "none"),
    "nested": Check(partial(mapped, FORWARD), _deterministic, "nested"),
    "nested(grad)": Check(partial(mapped, GRAD), _differentiable, "nested"),
    "grad(grad)": Check(partial(mapped, GRAD_GRAD), _differentiable, "some", _WIDE),
    "gradgradcheck": Check(
        partial(finite_differences, gradgradcheck), _differentiable, "some", _NUMERICAL, True
    ),
    "nan": Check(partial(isolated, FORWARD), _predictable, "some", _POISONED),
    "nan(grad)": Check(partial(isolated, GRAD), _differentiable, "some", _POISONED),
    "meta": Check(partial(shapes_agree, "meta", FORWARD), _movable, "some", _NO_DATA, True),
    "meta(grad)": Check(
        partial(shapes_agree, "meta", GRAD), _movable_differentiable, "some", _NO_DATA, True
    ),
    "fake cuda": Check(partial(shapes_agree, "cuda", FORWARD), _movable, "some", _NO_DATA, True),
    "random": Check(randomness, _random, "any", _MODES),
    "random(vjp)": Check(gradient_follows_draws, _random_differentiable, "some", _NUMERICAL),
    "gradcheck": Check(
        partial(finite_differences, gradcheck), _random_differentiable, "some", _NUMERICAL, True
    ),
}

OF_OUR_RULES = "ran", "kernels"  # They read counters in the library.
# For a function that draws random numbers, these take the place of the checks that they name.
_STANDS_FOR = {"random": "vmap", "random(vjp)": "vmap(vjp)", "gradcheck": "vjp(vmap)"}
# What `cases` calls a check, and the checks that it then runs.
TITLES = {
    title: [check for check in CHECKS if _STANDS_FOR.get(check, check) == title]
    for title in CHECKS
    if title not in _STANDS_FOR
}
