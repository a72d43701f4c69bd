"""EK-FAC: the Fisher matrix of each weight, as a diagonal in the eigenbasis of its covariances."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules import LazyGradients


class Curvature(NamedTuple):
    bases: dict[str, tuple[Tensor, Tensor]]  # [R, R] and [C, C], with an eigenvector in each row.
    eigenvalues: dict[str, Tensor]  # In the weight's shape.


def fit(results: Callable[[], Iterable[LazyGradients]]) -> Curvature:
    """Two passes over the batches' gradients, which must have kept their factors."""
    sums = _covariances(results())
    # Each sum is freed as its eigenvectors arrive.
    bases = {name: _bases(*sums.pop(name)) for name in list(sums)}
    squares: dict[str, Tensor] = {}
    count = 0
    for gradients in results():
        count += len(gradients.losses)
        for name, pair in bases.items():  # One at a time, so that little else is in memory.
            found = gradients.select(name).transformed({name: pair}).sum_of_squares()[name]
            squares[name] = squares[name].add_(found) if name in squares else found
        del gradients  # Before the next batch's are computed.
    return Curvature(bases, {name: total.div_(count) for name, total in squares.items()})


def _covariances(results: Iterable[LazyGradients]) -> dict[str, tuple[Tensor, Tensor]]:
    sums: dict[str, tuple[Tensor, Tensor]] = {}
    for gradients in results:
        for name in gradients.names:
            if pair := gradients.select(name).covariances().get(name):
                if name in sums:
                    pair = sums[name][0].add_(pair[0]), sums[name][1].add_(pair[1])
                sums[name] = pair
        del gradients
    return sums


def _bases(*covariances: Tensor) -> tuple[Tensor, Tensor]:
    left, right = (torch.linalg.eigh(each.double()).eigenvectors.T.float() for each in covariances)
    return left, right


def preconditioned(
    queries: LazyGradients, curvature: Curvature, damping: float
) -> dict[str, Tensor]:
    """{name: [Q, *shape]}: the inverse of the damped Fisher matrix, times each query's gradient.

    The damping is a share of each weight's mean eigenvalue.
    """
    results = {}
    for name, (left, right) in curvature.bases.items():
        values = curvature.eigenvalues[name]
        damped = values + (damping * values.mean()).clamp(min=1e-30)
        rotated = queries.select(name).transformed({name: (left, right)}).dense()[name] / damped
        results[name] = (left.T @ rotated.flatten(2) @ right).view_as(rotated)
    return results
