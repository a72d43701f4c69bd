"""Switches on, for the length of a call, what `_compat/table.py` does for a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from batchrules._compat import _torch, modules, scope, table
from batchrules._isolation.model import Model
from batchrules._isolation.snapshot import take_cached_weights

# Each is found by one walk over the modules, which a call with the same `Model` need not repeat.
_overrides: WeakKeyDictionary[Model, modules.Overrides] = WeakKeyDictionary()
_iterations: WeakKeyDictionary[Model, list[modules.PowerIteration]] = WeakKeyDictionary()


@contextmanager
def applied(model: Model) -> Iterator[bool]:
    """Tells whether any module has other attributes inside."""
    if model not in _overrides:
        _overrides[model] = modules.Overrides(table.OVERRIDES, model.modules.values())
    cached = take_cached_weights(model)
    try:
        with _overrides[model] as changed, scope.in_call():
            yield changed
    finally:
        _torch.cached_parametrizations().update(cached)


def advance_state(model: Model) -> set[str]:
    """Updates the state that depends on no sample, whatever the batch was. Returns its names."""
    if model not in _iterations:
        _iterations[model] = list(modules.power_iterations(model.modules.values()))
    moved = {id(vector) for each in _iterations[model] for vector in each.advance()}
    return {name for name, tensor in model.state.items() if id(tensor) in moved} if moved else set()
