"""The bounds that make_private is given, in the terms of `clipped_grad`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

MODES = "flat", "per_layer", "adaptive", "automatic"


def by_layer(clipping: str, bound: Any, parameters: list[Tensor]) -> dict[Any, float] | None:
    """The bounds by parameter, or by name. None if there is one for all."""
    if clipping not in MODES:
        raise ValueError(f"make_private: clipping must be one of {MODES}, not {clipping!r}")
    several = isinstance(bound, Sequence | Mapping) or getattr(bound, "ndim", 0) > 0
    if several != (clipping == "per_layer") and (bound is not None or clipping == "per_layer"):
        raise ValueError(
            "make_private: max_grad_norm must be a list or a mapping with clipping='per_layer', "
            "and a number otherwise"
        )
    if bound is None and clipping == "adaptive":
        raise ValueError("make_private: adaptive clipping needs a max_grad_norm to start from")
    if not several:
        values, layers = [] if bound is None else [bound], None
    elif isinstance(bound, Mapping):
        values, layers = list(bound.values()), bound
    elif len(bound) == len(parameters):
        values, layers = bound, dict(zip(parameters, bound))
    else:
        raise ValueError(
            f"make_private: max_grad_norm has {len(bound)} bounds, but the optimizer has "
            f"{len(parameters)} trainable parameters"
        )
    if not all(0 < value < math.inf for value in values):
        raise ValueError(f"make_private: max_grad_norm must be positive and finite, not {bound!r}")
    return None if layers is None else {key: float(value) for key, value in layers.items()}


def max_norm(
    model: nn.Module, total: float, layers: dict[Any, float] | None
) -> float | dict[str, float]:
    """The layers' bounds keep their proportions, and have the norm `total`."""
    if layers is None:
        return total
    names: dict[Any, str] = {parameter: name for name, parameter in model.named_parameters()}
    factor = total / math.hypot(*layers.values())
    return {names.get(key, key): bound * factor for key, bound in layers.items()}


@contextmanager
def training_only(model: nn.Module, parameters: list[Tensor]) -> Iterator[None]:
    """As in Opacus, a norm covers the optimizer's parameters alone."""
    held = set(parameters)
    others = [each for each in model.parameters() if each.requires_grad and each not in held]
    try:
        for each in others:
            each.requires_grad_(False)
        yield
    finally:
        for each in others:
            each.requires_grad_(True)
