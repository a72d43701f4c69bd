"""Spectral norm's power iteration depends on no sample, so a call may keep one step of it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from batchrules._compat import _torch
from batchrules._isolation.model import Model


def _layers(model: Model) -> Iterator[tuple[str, Callable[[], Any]]]:
    """The name of each left vector in the model's state, and what takes a step."""
    for name in model.state:
        if not name.endswith("_u") or not (owner := model.owner_of(name)):
            continue
        path, key = owner
        module = model.modules[path]
        if module.training and isinstance(module, _torch.SpectralNorm):
            yield name, model.modules[path.rpartition(".")[0]]
        for hook in _torch.pre_hooks(module).values() if module.training else ():
            if isinstance(hook, _torch.SpectralNormHook) and key == f"{hook.name}_u":
                yield name, partial(hook.compute_weight, module, do_power_iteration=True)


def advance(model: Model) -> set[str]:
    """Whatever the batch was, an empty one too. Returns the names of the state that has moved."""
    moved = set()
    for name, step in _layers(model):
        with torch.no_grad():
            step()
        moved |= {name, f"{name.removesuffix('u')}v"}
    return moved
