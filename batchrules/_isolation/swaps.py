"""Puts other contents under a tensor's own Python object, for the length of a run.

So the model, its closures and any set or dict of parameters all see those contents.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._isolation.model import Model
from batchrules._loader import library


@contextmanager
def swapped(model: Model, tensors: Sequence[Tensor], contents: Sequence[Tensor]) -> Iterator[None]:
    done = []
    grads = (
        model.grads
    )  # A parameter refers to the contents of its .grad, not to the Python object.
    try:
        torch.clear_autocast_cache()  # No cast crosses into the run, or out of it.
        for pair in zip(tensors, contents):
            library.swap_contents(*pair)
            done.append(pair)
        _refresh(model, grads)
        yield
    finally:
        torch.clear_autocast_cache()
        for pair in done:
            library.swap_contents(*pair)
        _refresh(model, grads)


def imitate(parameter: Tensor, leaf: Tensor) -> Tensor:
    """Gives a leaf the parameter's hooks."""
    _torch.copy_hooks(parameter, leaf)
    return leaf


def _refresh(model: Model, grads: Mapping[Tensor, Tensor | None]) -> None:
    for parameter, grad in grads.items():
        parameter.grad = grad
    for module, attributes in model.scripted.items():
        tensors = {name: value for name, value in attributes.items() if isinstance(value, Tensor)}
        _torch.set_script_attributes(module, tensors)


def copies(tensors: Sequence[Tensor], count: int | None = None) -> list[Tensor]:
    """Copies that overlap as the tensors do. With `count`, each is [count, *S]."""
    sharing = defaultdict(list)
    for tensor in tensors:
        sharing[_torch.storage_id(tensor)].append(tensor.detach())
    made = {key: iter(_copy_together(group, count)) for key, group in sharing.items()}
    return [next(made[_torch.storage_id(tensor)]) for tensor in tensors]


def _copy_together(group: list[Tensor], count: int | None) -> list[Tensor]:
    first = group[0]
    if len(group) == 1:
        return [(first if count is None else first.expand(count, *first.shape)).clone()]
    memory = first.new_empty(0, dtype=torch.uint8).set_(first.untyped_storage())
    memory = torch.nn.functional.pad(memory, (0, -len(memory) % 16))  # Aligned for any dtype.
    rows = memory.repeat(count or 1, 1)
    views = [
        rows.view(t.dtype).as_strided(
            (len(rows), *t.shape), (len(memory) // t.itemsize, *t.stride()), t.storage_offset()
        )
        for t in group
    ]
    return [(view[0] if count is None else view).detach() for view in views]
