"""The functions that are mapped: the subject itself, and its derivatives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ._case import Case
from ._subject import Flat, Results, Subject
from ._tensors import Spec, T


@dataclass(frozen=True)
class Transform:
    """`build` gives a function of the subject's tensors followed by `vectors`."""

    build: Callable[[Flat, Subject, Case], Flat]
    vectors: Callable[[Subject, Case], list[Spec]]


def restrict(
    function: Flat, subject: Subject, case: Case, tensors: Sequence[Tensor]
) -> tuple[Flat, list[Tensor], Sequence[Tensor]]:
    """The differentiable results as a function of `case.wrt` alone, those tensors, the vectors."""
    count = len(subject.specs)

    def restricted(*primals: Tensor) -> Results:
        given = dict(zip(case.wrt, primals, strict=True))
        results = function(*(given.get(i, tensors[i]) for i in range(count)))
        return {name: results[name] for name in subject.cotangents}

    return restricted, [tensors[i] for i in case.wrt], tensors[count:]


def matching(results: Results, vectors: Sequence[Tensor]) -> Results:
    return {k: v.to(r.dtype) for (k, r), v in zip(results.items(), vectors, strict=True)}


def gradients(case: Case, tensors: Sequence[Tensor]) -> Results:
    return {f"gradient {i}": tensor for i, tensor in zip(case.wrt, tensors, strict=True)}


def _half_square(tensors: Sequence[Tensor]) -> Tensor:
    first, *rest = ((tensor * tensor).sum() for tensor in tensors)
    return sum(rest, first) * 0.5


def _vjp(function: Flat, subject: Subject, case: Case) -> Flat:
    def call(*tensors: Tensor) -> Results:
        restricted, primals, vectors = restrict(function, subject, case, tensors)
        results, pull_back = torch.func.vjp(restricted, *primals)[:2]
        return results | gradients(case, pull_back(matching(results, vectors)))

    return call


def _grad(function: Flat, subject: Subject, case: Case, order: int = 1) -> Flat:
    def call(*tensors: Tensor) -> Results:
        restricted, primals, vectors = restrict(function, subject, case, tensors)

        def loss(primals: list[Tensor]) -> Tensor:
            results = restricted(*primals)
            return _half_square([results[k] - v for k, v in matching(results, vectors).items()])

        def penalty(primals: list[Tensor]) -> Tensor:
            return _half_square(torch.func.grad(loss)(primals))

        return gradients(case, torch.func.grad(loss if order == 1 else penalty)(primals))

    return call


def _jvp(function: Flat, subject: Subject, case: Case) -> Flat:
    def call(*tensors: Tensor) -> Results:
        restricted, primals, vectors = restrict(function, subject, case, tensors)
        tangents = tuple(v.to(p.dtype) for p, v in zip(primals, vectors, strict=True))
        results, pushed = torch.func.jvp(restricted, tuple(primals), tangents)[:2]
        # Some eager formulas leave a tangent wider than its primal, which specifies nothing.
        return results | {f"tangent of {k}": t.to(results[k].dtype) for k, t in pushed.items()}

    return call


def _cotangents(subject: Subject, case: Case) -> list[Spec]:
    return list(subject.cotangents.values())


def _tangents(subject: Subject, case: Case) -> list[Spec]:
    return [T(*subject.specs[i].shape) for i in case.wrt]


FORWARD = Transform(lambda function, subject, case: function, lambda subject, case: [])
VJP = Transform(_vjp, _cotangents)
GRAD = Transform(_grad, _cotangents)
GRAD_GRAD = Transform(partial(_grad, order=2), _cotangents)
JVP = Transform(_jvp, _tangents)
