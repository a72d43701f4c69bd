"""Puts back what a run has set on a model, so that no sample sees another's traces."""

from collections import deque
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from batchrules import _torch
from batchrules._per_sample.model import LONGEST_CONTAINER, Model

_grad_of = attrgetter("grad")


class Snapshot:
    """Of attributes, containers and each `.grad`. Writes into tensors are `stand_ins`' matter.

    It is restored after every sample of a loop, so finding that nothing has changed is made quick.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.take()

    def take(self) -> None:
        model = self._model
        containers = [*map(vars, [*model.modules.values(), *model.parameters]), *model.containers]
        self._empty = [each for each in containers if not each]
        self._long = [(each, len(each)) for each in containers if len(each) > LONGEST_CONTAINER]
        short = [each for each in containers if 0 < len(each) <= LONGEST_CONTAINER]
        self._copies = [(each, each.copy()) for each in short]
        # Live views of the contents, and those contents as they are now.
        self._views = [each.values() if isinstance(each, dict) else each for each in short]
        self.contents = list(chain.from_iterable(self._views))
        self._grads = list(map(_grad_of, model.parameters))
        self._scripted = {module: _torch.script_attributes(module) for module in model.scripted}

    def restore(self) -> None:
        if any(self._empty):
            for container in self._empty:
                container.clear()
        now = list(chain.from_iterable(self._views))
        if len(now) != len(self.contents) or not all(map(is_, now, self.contents)):
            for container, contents in self._copies:
                _refill(container, contents)
        for container, length in self._long:  # Of these, only what was appended is known.
            while len(container) > length and not isinstance(container, set):
                container.popitem() if isinstance(container, dict) else container.pop()
        if not all(map(is_, map(_grad_of, self._model.parameters), self._grads)):
            for parameter, grad in zip(self._model.parameters, self._grads):
                parameter.grad = grad
        for module, attributes in self._scripted.items():
            _torch.set_script_attributes(module, attributes)
        if _torch.cached_parametrizations():
            take_cached_weights(self._model)


def take_cached_weights(model: Model) -> dict[Any, Any]:
    """Inside `parametrize.cached()`, a weight of one run would be used in the next."""
    cache = _torch.cached_parametrizations()
    ours = set(map(id, model.modules.values())) if cache else ()
    return {key: cache.pop(key) for key in list(cache) if key[0] in ours}


def _refill(container: Any, contents: Any) -> None:
    """In place, as the handles of hooks and the caller may refer to the container."""
    unchanged = len(container) == len(contents) and all(map(is_, container, contents))
    if unchanged and isinstance(container, dict):
        unchanged = all(map(is_, container.values(), contents.values()))
    if unchanged:
        return
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)
