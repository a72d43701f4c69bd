"""Sets aside, for the length of a call, what PyTorch's own modules do for a whole batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from batchrules._compat import _torch
from batchrules._compat.process_wide import ProcessWide
from batchrules._isolation.model import Model
from batchrules._isolation.snapshot import take_cached_weights
from batchrules._step.workarounds import flex

_EAGER = ProcessWide(lambda: torch.compiler.set_stance("force_eager"))
_ABSENT = object()
_KINDS = _torch.BatchNorm, nn.RNNBase, nn.parallel.DistributedDataParallel, nn.DataParallel


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code runs eagerly, and is still compiled afterwards."""
    return _EAGER if _torch.may_have_compiled() else nullcontext()


@contextmanager
def applied(model: Model) -> Iterator[None]:
    cached = take_cached_weights(model)
    undo = []
    try:
        for module in [each for each in model.modules.values() if isinstance(each, _KINDS)]:
            for name, value in _overrides(module).items():
                undo.append((vars(module), name, vars(module).get(name, _ABSENT)))
                vars(module)[name] = value
        with uncompiled(), flex.as_plain_operators():
            yield
    finally:
        for attributes, name, before in undo:
            attributes.pop(name) if before is _ABSENT else attributes.update({name: before})
        _torch.cached_parametrizations().update(cached)


def _overrides(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, _torch.BatchNorm):
        # In train mode it never reads the running statistics, so it need not write them.
        own = module.training and type(module).forward is _torch.BatchNorm.forward
        return {"track_running_stats": False} if own else {}
    if isinstance(module, nn.RNNBase):
        # On CUDA it would ask for data pointers, which transformed tensors lack.
        overrides: dict[str, Any] = {"flatten_parameters": lambda: None}
        own = type(module).forward in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)
        if own and "forward" not in vars(module):
            overrides["forward"] = partial(_differentiable_forward, module)
        return overrides
    return {"forward": partial(_local_forward, module)}


def _local_forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Samples need no other process and no other thread, but they go to the wrapper's device."""
    if wrapper.device_ids:
        held = next(chain(wrapper.module.parameters(), wrapper.module.buffers()), None)
        device = wrapper.src_device_obj if held is None else held.device
        args, kwargs = _torch.pytree.tree_map_only(Tensor, lambda t: t.to(device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


def _differentiable_forward(layer: nn.RNNBase, *args: Any, **kwargs: Any) -> Any:
    """cuDNN has no backward pass in eval mode. Train mode without dropout computes the same."""
    before = {"training": layer.training, "dropout": layer.dropout}
    try:
        vars(layer).update(training=True, dropout=layer.dropout * layer.training)
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        vars(layer).update(before)
