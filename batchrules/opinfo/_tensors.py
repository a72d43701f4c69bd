"""Descriptions of tensor arguments. Each can draw any number of distinct entries."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor


@dataclass(frozen=True, repr=False, eq=False)
class Spec:
    """One tensor argument of one sample, without a batch dim."""

    label: str
    shape: tuple[int, ...]
    draw: Callable[[Generator], Tensor]
    dtype: torch.dtype | None = None  # None: floating, and set by the case
    independent: bool = True  # any element may repeat, so the tensor may be expanded
    parameter: bool = False
    differentiable: bool = True
    batchable: bool = True

    def __repr__(self) -> str:
        dtype = "" if self.dtype is None else ":" + str(self.dtype).removeprefix("torch.")
        return f"{self.label}{list(self.shape)}{dtype}"

    @property
    def floating(self) -> bool:
        return self.dtype is None or self.dtype.is_floating_point

    def to(self, dtype: torch.dtype) -> "Spec":
        """Has this dtype in every case."""
        return replace(self, dtype=dtype)

    def param(self) -> "Spec":
        """Stays float32 in the mixed-precision cases."""
        return replace(self, parameter=True)

    def no_grad(self) -> "Spec":
        """No derivative is taken with respect to it."""
        return replace(self, differentiable=False)

    def shared(self) -> "Spec":
        """Is never batched."""
        return replace(self, batchable=False)

    def map(self, fn: Callable[[Tensor], Tensor]) -> "Spec":
        """Each entry goes through `fn`: sorted, normalised, made positive definite."""

        def draw(generator: Generator) -> Tensor:
            return fn(self.draw(generator))

        example = draw(Generator())
        keeps = example.is_floating_point() and self.floating
        dtype = self.dtype if keeps else None if example.is_floating_point() else example.dtype
        return replace(self, shape=tuple(example.shape), draw=draw, dtype=dtype, independent=False)


def T(*shape: int) -> Spec:
    """Standard normal values."""
    return Spec("T", shape, lambda g: torch.randn(shape, generator=g, dtype=torch.float64))


def Uniform(low: float, high: float, *shape: int) -> Spec:
    """Values between `low` and `high`."""

    def draw(generator: Generator) -> Tensor:
        return torch.empty(shape, dtype=torch.float64).uniform_(low, high, generator=generator)

    return Spec("Uniform", shape, draw)


def Pos(*shape: int) -> Spec:
    """Positive values, away from zero."""
    return replace(Uniform(0.5, 2.0, *shape), label="Pos")


def Prob(*shape: int) -> Spec:
    """Probabilities, away from 0 and 1."""
    return replace(Uniform(0.1, 0.9, *shape), label="Prob")


def Index(high: int, *shape: int, low: int = 0) -> Spec:
    """int64 values in [low, high)."""
    return Spec("Index", shape, lambda g: torch.randint(low, high, shape, generator=g), torch.int64)


def Distinct(high: int, *shape: int, spatial: int = 1) -> Spec:
    """Places below `high` that do not repeat within the last `spatial` dims."""
    planes, count = shape[:-spatial], torch.Size(shape[-spatial:]).numel()
    return T(*planes, high).map(lambda x: x.argsort()[..., :count].reshape(shape))


def Mask(*shape: int) -> Spec:
    """Booleans."""
    return Spec("Mask", shape, lambda g: torch.rand(shape, generator=g) < 0.6, torch.bool)


def OneOf(*choices: object) -> Spec:
    """Each entry is one of these tensors or nested lists, all of one shape."""
    values = [torch.as_tensor(choice) for choice in choices]

    def draw(generator: Generator) -> Tensor:
        return values[generator.initial_seed() % len(values)]  # seeds of entries are consecutive

    dtype = None if values[0].is_floating_point() else values[0].dtype
    return Spec("OneOf", tuple(values[0].shape), draw, dtype, independent=False)


def Like(example: Tensor) -> Spec:
    """Variations of `example` that stay in its domain.

    Floats shrink towards zero by up to a half. Integers and booleans are shuffled, unless they
    may be offsets: integers in one dimension that rise from zero.
    """
    example = example.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
    shape, flat = tuple(example.shape), example.flatten()

    def shrink(generator: Generator) -> Tensor:
        factor = 1 - torch.rand(shape, generator=generator, dtype=torch.float64) / 2
        return example * factor if example.any() else 1 - factor

    def shuffle(generator: Generator) -> Tensor:
        return flat[torch.randperm(len(flat), generator=generator)].view(shape)

    if example.is_floating_point():
        return Spec("Like", shape, shrink, independent=False)
    if example.is_complex():
        return Spec("Like", shape, shrink, example.dtype, independent=False)
    rises = example.dim() == 1 and not flat[:1].any() and bool((flat[1:] >= flat[:-1]).all())
    draw = (lambda _: example) if rises and example.dtype != torch.bool else shuffle
    return Spec("Like", shape, draw, example.dtype, independent=False)
