"""Operators that draw numbers, other than those of layers."""

from typing import Any

import torch
from torch import Tensor

from . import OneOf, Pos, Prob, S, Sample, T, Table


def _likes(*bounds: Any, **options: Any) -> list[Sample]:
    return [
        S(T(2, 4, 2, 5), *bounds, memory_format=torch.channels_last, **options),
        S(T(4, 5), *bounds, memory_format=torch.contiguous_format, **options),
        S(T(4, 5), *bounds, **options),
    ]


def _is_permutation(outputs: list[Tensor], *_: Any, **__: Any) -> bool:
    return outputs[0].sort().values.tolist() == list(range(len(outputs[0])))


def _is_possible(outputs: list[Tensor], weights: Tensor, *_: Any) -> bool:
    return bool(weights.gather(-1, outputs[0]).all())


def _permutation(**options: Any) -> Sample:
    return S(T(9)).via(lambda op, x: op(len(x), device=x.device, **options)).holds(_is_permutation)


HIGH = OneOf(50).shared()
WEIGHTS = OneOf([[0.0, 1.0, 1.0], [1.0, 1.0, 0.0]], [[1.0, 0.0, 1.0]] * 2)
# PyTorch refuses the same numbers for batched parameters.
APART = {"randomness": ["different", "error"]}

SAMPLES: Table = {
    "rand_like randn_like": _likes(),
    "rand_like.generator randn_like.generator": _likes(generator=None),
    "randint_like": _likes(50),
    "randint_like.generator": _likes(50, generator=None),
    "randint_like.low_dtype": _likes(5, 50),
    "randint_like.low_generator_dtype": _likes(5, 50, generator=None),
    "randint_like.Tensor": _likes(HIGH),
    "randint_like.Tensor_generator": _likes(HIGH, generator=None),
    "uniform normal_functional exponential cauchy log_normal random": [S(T(4, 5)).no_grad()],
    "geometric": [S(T(4, 5), 0.25).no_grad()],
    "random.from": [S(T(4, 5), 5, 50).no_grad()],
    "random.to": [S(T(4, 5), 50).no_grad()],
    "randperm": [_permutation()],
    "randperm.generator": [_permutation(generator=None)],
    "normal.Tensor_Tensor": [
        S(T(2, 4), Pos(*shape)).no_grad().only(**APART) for shape in ([4], [])
    ],
    "multinomial": [
        S(WEIGHTS, 5, True).holds(_is_possible).only(**APART),
        S(Pos(), 1).rejected().only(**APART),
    ],
    "bernoulli_.Tensor": [
        S(T(4, 5), Prob(5)).no_grad().only(**APART),
        S(T(5), Prob(1, 5)).rejected().only(**APART),
    ],
}
