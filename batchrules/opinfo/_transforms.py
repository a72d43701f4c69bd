"""The functions that are mapped: the subject itself, and its derivatives."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._case import Case
from ._subject import Flat, Results, Subject, as_real
from ._tensors import Spec, T

Builder = Callable[[Flat, Subject, Case], Flat]
PullBack = Callable[[Results], Sequence[Tensor]]
Differentiate = Callable[[Flat, list[Tensor]], tuple[Results, PullBack]]
Loss = Callable[[list[Tensor]], Tensor]


class NoDerivative(RuntimeError):
    """A result came without its derivative, which `torch.func` would report as zeros."""


@dataclass(frozen=True, eq=False)
class Transform:
    """`build` gives a function of the subject's tensors followed by `vectors`, by `torch.func`."""

    build: Builder
    vectors: Callable[[Subject, Case], list[Spec]]
    by_autograd: Builder | None = None

    def of_one(self, subject: Subject, case: Case, tensors: Sequence[Tensor]) -> Results:
        """What the loop computes for one entry.

        Ordinary autograd comes first, since `torch.func` refuses some functions that have a
        derivative, such as custom operators. It is the other way round for a few of PyTorch's.
        """
        function = subject.pure(in_loop=True)
        if self.by_autograd is None:
            return self.build(function, subject, case)(*tensors)
        try:
            return self.by_autograd(function, subject, case)(*tensors)
        except NoDerivative:
            raise
        except Exception:
            with suppress(Exception):
                return self.build(function, subject, case)(*tensors)
            raise


def restrict(
    function: Flat, subject: Subject, case: Case, tensors: Sequence[Tensor]
) -> tuple[Flat, list[Tensor], Sequence[Tensor]]:
    """The differentiable results as a function of `case.wrt` alone, those tensors, the vectors."""
    count = len(subject.specs)

    def restricted(*primals: Tensor) -> Results:
        given = dict(zip(case.wrt, primals, strict=True))
        results = function(*(given.get(i, tensors[i]) for i in range(count)))
        return {name: as_real(results[name]) for name in subject.cotangents}

    return restricted, [tensors[i] for i in case.wrt], tensors[count:]


def matching(results: Results, vectors: Sequence[Tensor]) -> Results:
    return {k: v.to(r.dtype) for (k, r), v in zip(results.items(), vectors, strict=True)}


def gradients(case: Case, tensors: Sequence[Tensor]) -> Results:
    return {f"gradient {i}": tensor for i, tensor in zip(case.wrt, tensors, strict=True)}


def _half_square(tensors: Sequence[Tensor]) -> Tensor:
    first, *rest = ((tensor * tensor).sum() for tensor in map(as_real, tensors))
    return sum(rest, first) * 0.5


def require_graph(results: Iterable[Tensor]) -> None:
    if not any(result.requires_grad for result in results):
        raise NoDerivative("no result requires grad, so the gradient has been lost")


def by_vjp(function: Flat, primals: list[Tensor]) -> tuple[Results, PullBack]:
    return torch.func.vjp(function, *primals)[:2]


def by_autograd(function: Flat, primals: list[Tensor]) -> tuple[Results, PullBack]:
    """Ordinary autograd, which no transform sees until the backward operators run."""
    leaves = [primal.detach().requires_grad_() for primal in primals]
    with torch.enable_grad():
        results = function(*leaves)

    def pull_back(cotangents: Results) -> Sequence[Tensor]:
        live = [name for name, result in results.items() if result.requires_grad]
        require_graph(results.values())
        outputs, vectors = [results[k] for k in live], [cotangents[k] for k in live]
        graph = torch.is_grad_enabled()  # as vjp does: it decides which formulas run
        found = torch.autograd.grad(outputs, leaves, vectors, create_graph=graph, allow_unused=True)
        return [torch.zeros_like(x) if g is None else g for g, x in zip(found, leaves, strict=True)]

    return results, pull_back


def _vjp(differentiate: Differentiate, function: Flat, subject: Subject, case: Case) -> Flat:
    def call(*tensors: Tensor) -> Results:
        restricted, primals, vectors = restrict(function, subject, case, tensors)
        results, pull_back = differentiate(restricted, primals)
        return results | gradients(case, pull_back(matching(results, vectors)))

    return call


def _func_grad(loss: Loss, primals: list[Tensor]) -> Sequence[Tensor]:
    return torch.func.grad(loss)(primals)


def _autograd_grad(loss: Loss, primals: list[Tensor]) -> Sequence[Tensor]:
    leaves = [each if each.requires_grad else each.detach().requires_grad_() for each in primals]
    with torch.enable_grad():
        return torch.autograd.grad(loss(leaves), leaves, create_graph=True)


def _grad(
    grad: Callable[[Loss, list[Tensor]], Sequence[Tensor]],
    order: int,
    function: Flat,
    subject: Subject,
    case: Case,
) -> Flat:
    def call(*tensors: Tensor) -> Results:
        restricted, primals, vectors = restrict(function, subject, case, tensors)

        def loss(primals: list[Tensor]) -> Tensor:
            results = restricted(*primals)
            return _half_square([results[k] - v for k, v in matching(results, vectors).items()])

        def penalty(primals: list[Tensor]) -> Tensor:
            return _half_square(grad(loss, primals))

        return gradients(case, grad(loss if order == 1 else penalty, primals))

    return call


def _dual_jvp(
    function: Flat, primals: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[Results, Results]:
    with forward_ad.dual_level():
        duals = function(*map(forward_ad.make_dual, primals, tangents))
        pairs = {name: forward_ad.unpack_dual(dual) for name, dual in duals.items()}
    if all(tangent is None for _, tangent in pairs.values()):
        raise NoDerivative("no result has a tangent, so there is no forward derivative")
    pushed = {k: torch.zeros_like(r) if t is None else t for k, (r, t) in pairs.items()}
    return {name: result for name, (result, _) in pairs.items()}, pushed


def _jvp(jvp: Callable[..., Any], function: Flat, subject: Subject, case: Case) -> Flat:
    def call(*tensors: Tensor) -> Results:
        restricted, primals, vectors = restrict(function, subject, case, tensors)
        tangents = tuple(v.to(p.dtype) for p, v in zip(primals, vectors, strict=True))
        results, pushed = jvp(restricted, tuple(primals), tangents)
        # Some eager formulas leave a tangent wider than its primal, which specifies nothing.
        return results | {f"tangent of {k}": t.to(results[k].dtype) for k, t in pushed.items()}

    return call


def _cotangents(subject: Subject, case: Case) -> list[Spec]:
    return list(subject.cotangents.values())


def _tangents(subject: Subject, case: Case) -> list[Spec]:
    return [T(*subject.specs[i].shape) for i in case.wrt]


FORWARD = Transform(lambda function, subject, case: function, lambda subject, case: [])
VJP = Transform(partial(_vjp, by_vjp), _cotangents, partial(_vjp, by_autograd))
GRAD, GRAD_GRAD = (
    Transform(partial(_grad, _func_grad, n), _cotangents, partial(_grad, _autograd_grad, n))
    for n in (1, 2)
)
JVP = Transform(partial(_jvp, torch.func.jvp), _tangents, partial(_jvp, _dual_jvp))
