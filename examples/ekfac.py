"""EK-FAC: the Fisher matrix of each weight, as a diagonal in the eigenbasis of its covariances."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules import LazyGradients

Vectors = dict[str, Tensor]  # {name: [Q, *shape]}
Pass = Callable[[], Iterable[LazyGradients]]  # Once over the set, a batch at a time.


class Curvature(NamedTuple):
    bases: dict[str, tuple[Tensor, Tensor]]  # [R, R] and [C, C], with an eigenvector in each row.
    eigenvalues: dict[str, Tensor]  # In the weight's shape.


def fit(results: Pass, count: int) -> Curvature:
    """Two passes over the gradients of `count` samples, which must have kept their factors."""
    sums = _covariances(results())
    # Each sum is freed as its eigenvectors arrive.
    bases = {name: _bases(*sums.pop(name)) for name in list(sums)}
    squares: dict[str, Tensor] = {}
    for gradients in results():
        for name, pair in bases.items():  # One at a time, so that little else is in memory.
            found = gradients.select(name).transformed({name: pair}).sum_of_squares()[name]
            squares[name] = squares[name].add_(found) if name in squares else found
        del gradients  # Before the next batch's are computed.
    return Curvature(bases, {name: total.div_(count) for name, total in squares.items()})


def _covariances(results: Iterable[LazyGradients]) -> dict[str, tuple[Tensor, Tensor]]:
    sums: dict[str, tuple[Tensor, Tensor]] = {}
    for gradients in results:
        for name in gradients.names:
            pair = None
            with suppress(ValueError):  # A bias or an embedding has no covariances.
                pair = gradients.select(name).covariances().get(name)
            if pair:
                if name in sums:
                    pair = sums[name][0].add_(pair[0]), sums[name][1].add_(pair[1])
                sums[name] = pair
        del gradients
    return sums


def _bases(*covariances: Tensor) -> tuple[Tensor, Tensor]:
    left, right = (torch.linalg.eigh(each.double()).eigenvectors.T.float() for each in covariances)
    return left, right


def _ridge(eigenvalues: Tensor, damping: float) -> Tensor:
    """The damping is a share of each weight's mean eigenvalue."""
    return (damping * eigenvalues.mean()).clamp(min=1e-30)


def preconditioned(vectors: Vectors, curvature: Curvature, damping: float) -> Vectors:
    """EK-FAC's inverse of the damped Fisher matrix, times each vector."""
    results = {}
    for name, (left, right) in curvature.bases.items():
        values = curvature.eigenvalues[name].flatten(1)
        rotated = left @ vectors[name].flatten(2) @ right.T / (values + _ridge(values, damping))
        results[name] = (left.T @ rotated @ right).view_as(vectors[name])
    return results


def refined(
    queries: Vectors, curvature: Curvature, damping: float, results: Pass, count: int, steps: int
) -> Vectors:
    """The same for the whole Fisher matrix, by conjugate gradients with EK-FAC to precondition.

    Each step is one pass over the set. The first only rescales EK-FAC's answer.
    """
    direction = preconditioned(queries, curvature, damping)
    if not steps:
        return direction
    residual = {name: queries[name].clone() for name in direction}
    solution = {name: torch.zeros_like(each) for name, each in direction.items()}
    error = _inner(residual, direction)
    for _ in range(steps):
        product = _fisher_times(direction, results, count)
        for name, values in curvature.eigenvalues.items():
            product[name].addcmul_(direction[name], _ridge(values, damping))
        length = _ratio(error, _inner(direction, product))
        _add(solution, length, direction)
        _add(residual, -length, product)
        del product
        fresh = preconditioned(residual, curvature, damping)
        before, error = error, _inner(residual, fresh)
        _add(fresh, _ratio(error, before), direction)
        direction = fresh
    return solution


def _fisher_times(vectors: Vectors, results: Pass, count: int) -> Vectors:
    """The mean of g g^T v: `dot` gives each row's g^T v, and `sum` weighs the rows by them."""
    totals = {name: torch.zeros_like(each) for name, each in vectors.items()}
    for gradients in results():
        weights = gradients.select(vectors).dot(vectors) / count
        for name, total in totals.items():
            total += gradients.select(name).sum(weights)[name]
        del gradients
    return totals


def _inner(a: Vectors, b: Vectors) -> Tensor:
    """[Q]"""
    return torch.stack([(a[name] * b[name]).flatten(1).sum(1).double() for name in a]).sum(0)


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """It is zero for a query that has converged."""
    return (a / b).where(b > 0, 0).float()


def _add(totals: Vectors, scales: Tensor, vectors: Vectors) -> None:
    for name, total in totals.items():
        total.addcmul_(vectors[name], scales.view(-1, *[1] * (total.dim() - 1)))
