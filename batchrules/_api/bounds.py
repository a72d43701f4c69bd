"""The `max_norm` of `clipped_grad`: one bound, or one for each group of parameters."""

import math
from collections.abc import Mapping
from numbers import Real
from types import MappingProxyType

from torch import Tensor

from batchrules._isolation.model import Model

MaxNorm = float | Mapping[str, float]


def checked(max_norm: object) -> MaxNorm:
    """A mapping is copied, so that a bound changes only by assignment."""
    if not isinstance(max_norm, Mapping):
        return _number("max_norm", max_norm)
    return MappingProxyType({key: _number(f"max_norm[{key!r}]", n) for key, n in max_norm.items()})


def _number(what: str, value: object) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"clipped_grad: {what} must be a positive, finite number, not {value!r}")
    return float(value)


def groups_of(max_norm: MaxNorm, model: Model) -> tuple[list[int], list[float]]:
    """The group of each trainable parameter, and each group's bound.

    A key that has only frozen parameters makes no group. A tied parameter goes by all its names.
    """
    if not isinstance(max_norm, Mapping):
        return [0] * len(model.parameters), [max_norm]
    keys: dict[int, set[str]] = {}
    known = {path for path, _ in model.module.named_modules(remove_duplicate=False)}
    for name, parameter in model.module.named_parameters(remove_duplicate=False):
        known.add(name)
        steps = name.split(".")
        paths = (".".join(steps[:count]) for count in range(len(steps) + 1))
        keys.setdefault(id(parameter), set()).update(path for path in paths if path in max_norm)
    for key in max_norm:
        if key not in known:
            raise ValueError(
                f"clipped_grad: max_norm has the key {key!r}, which is neither a parameter's name "
                "nor a module's path in this model"
            )
    numbers: dict[str, int] = {}
    owners = []
    for name, identity in zip(model.names, map(id, model.parameters)):
        found = sorted(keys[identity])
        if len(found) != 1:
            how = f"the keys {' and '.join(map(repr, found))} cover" if found else "no key covers"
            raise ValueError(
                f"clipped_grad: max_norm must cover each trainable parameter once, but {how} {name}"
            )
        owners.append(numbers.setdefault(found[0], len(numbers)))
    return owners, [max_norm[key] for key in numbers]
