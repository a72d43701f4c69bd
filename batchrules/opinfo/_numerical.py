"""Checks derivatives of a whole vmap against finite differences, in float64."""

from collections.abc import Callable

import torch
from torch import Tensor

import batchrules

from ._batch import Batch
from ._case import Case
from ._execute import Skip, conditions, reseed
from ._subject import Flat, Subject, first_line
from ._transforms import require_graph, restrict


def _verify(
    checker: Callable[..., bool], whole: Flat, tensors: list[Tensor], subject: Subject, case: Case
) -> None:
    function, primals, _ = restrict(whole, subject, case, tensors)

    def seeded(*primals: Tensor) -> tuple[Tensor, ...]:
        if not subject.draws:
            return tuple(function(*primals).values())
        with torch.random.fork_rng([]):
            reseed()
            return tuple(function(*primals).values())

    leaves = [primal.detach().requires_grad_() for primal in primals]
    require_graph(seeded(*leaves))
    reseed()
    checker(seeded, leaves, fast_mode=True, check_undefined_grad=False, nondet_tol=1e-12)


def finite_differences(checker: Callable[..., bool], subject: Subject, case: Case) -> None:
    """`checker` is gradcheck or gradgradcheck. What fails it in the loop too is skipped."""
    batch = Batch(subject, case)
    try:
        with conditions(case):
            _verify(
                checker, batch.vmap(subject.pure(in_loop=False)), batch.tensors(), subject, case
            )
    except RuntimeError:
        try:
            with batchrules.disabled():
                for point in batch.points():
                    _verify(checker, subject.pure(in_loop=True), batch.sample(point), subject, case)
        except RuntimeError as error:
            raise Skip(f"the loop fails it too: {first_line(error)}") from error
        raise
