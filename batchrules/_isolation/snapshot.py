"""Puts back what a run has set on a model, so that no sample sees another's traces."""

from collections import deque
from functools import reduce
from itertools import chain, filterfalse, islice, repeat
from operator import attrgetter, iadd, is_
from typing import Any

from batchrules._compat import _torch
from batchrules._isolation.model import Model
from batchrules._isolation.nested import is_table, values_of

_grad_of = attrgetter("grad")


class Snapshot:
    """Of attributes, containers and each `.grad`. Writes into tensors are `swaps`' matter.

    It is restored after every sample of a loop, so finding that nothing has changed is made quick.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._takes = model, 0
        self.take()

    def take(self) -> None:
        model = self._model
        self._takes += 1
        # What is learnt about a model holds until this changes.
        self.mode = hash((*(module.training for module in model.modules.values()), *model.names))
        attributes = list(map(vars, [*model.modules.values(), *model.parameters]))
        self._empty = list(filterfalse(None, chain(attributes, model.containers)))
        filled = list(filter(None, model.containers))
        self._long = [(each, len(each)) for each in filter(is_table, filled)]
        short = [
            *filter(None, attributes),
            *(filterfalse(is_table, filled) if self._long else filled),
        ]
        self._dicts = [each for each in short if type(each) is dict]
        others = [each for each in short if type(each) is not dict]
        self._copies = [(each, each.copy()) for each in others]
        # The many plain dicts are noted in flat lists. An object for each would outlive young
        # collections, and so bring on full ones, which take a large part of a second.
        self._keys = list(chain.from_iterable(self._dicts))
        self._lengths = list(map(len, self._dicts))
        self._views = list(map(values_of, others))
        self.contents = self._contents()
        self._scripted = {module: _torch.script_attributes(module) for module in model.scripted}

    def _contents(self) -> list[Any]:
        return reduce(iadd, chain(map(dict.values, self._dicts), self._views), [])

    def _has_same_contents(self) -> bool:
        now = self._contents()
        return len(now) == len(self.contents) and all(map(is_, now, self.contents))

    def is_current(self) -> bool:
        """Whether the model is as it was, but for the values in its tensors and each `.grad`."""
        return (
            not (self._takes > 1 or self._scripted or any(self._empty))
            and self._has_same_contents()
            and self._keys == reduce(iadd, self._dicts, [])
            and all(len(container) == length for container, length in self._long)
            and self._model.trains_the_same()
        )

    def restore(self) -> None:
        if any(self._empty):
            for container in self._empty:
                container.clear()
        if not self._has_same_contents():
            items = zip(self._keys, self.contents)
            for container, length in zip(self._dicts, self._lengths):
                refill(container, dict(islice(items, length)))
            for container, contents in self._copies:
                refill(container, contents)
        for container, length in self._long:  # Of these, only what was appended is known.
            while len(container) > length and not isinstance(container, set):
                container.popitem() if isinstance(container, dict) else container.pop()
        parameters, grads = self._model.leaves.values(), self._model.grads
        before = map(grads.get, parameters) if grads else repeat(None)
        if not all(map(is_, map(_grad_of, parameters), before)):
            for parameter in parameters:
                parameter.grad = grads.get(parameter)
        for module, attributes in self._scripted.items():
            _torch.set_script_attributes(module, attributes)
        if _torch.cached_parametrizations():
            take_cached_weights(self._model)


def take_cached_weights(model: Model) -> dict[Any, Any]:
    """Inside `parametrize.cached()`, a weight of one run would be used in the next."""
    cache = _torch.cached_parametrizations()
    ours = set(map(id, model.modules.values())) if cache else ()
    return {key: cache.pop(key) for key in list(cache) if key[0] in ours}


def refill(container: Any, contents: Any) -> None:
    """In place, as the handles of hooks and the caller may refer to the container."""
    unchanged = len(container) == len(contents) and all(map(is_, container, contents))
    if unchanged and isinstance(container, dict):
        unchanged = all(map(is_, container.values(), contents.values()))
    if unchanged:
        return
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)
