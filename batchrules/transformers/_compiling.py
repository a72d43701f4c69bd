"""Which buckets of a run are compiled, and what the model must leave out for that."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from accelerate.utils.other import is_compiled_module
from torch import nn

from batchrules.transformers._buckets import COMPILED_LENGTHS, Bucket

# For reentrant checkpoints, these make the output of frozen embeddings require a gradient. Dynamo
# refuses that, and its own checkpoints do not need it.
_INPUT_HOOKS = "make_inputs_require_grads", "make_inputs_require_grad"


def is_wanted(trainer: Any) -> bool:
    """By the Trainer's setting, by `torch.compile(layer)` or by `layer.compile()`."""
    return trainer.args.torch_compile or any(
        is_compiled_module(layer) or getattr(layer, "_compiled_call_impl", None) is not None
        for layer in trainer.model.modules()
    )


def _require_grad_unless_traced(layer: nn.Module, inputs: Any, output: torch.Tensor) -> None:
    if not torch.compiler.is_compiling():
        output.requires_grad_()


class Compiled:
    """The compiled function of a run."""

    def __init__(self, model: nn.Module, clipped: Callable[..., Any]) -> None:
        self._clipped = clipped
        self._kinds: set[Hashable] = set()  # Of the buckets that have a graph.
        self._model = model

    def takes(self, bucket: Bucket) -> bool:
        """Records that cannot be padded may have any number of shapes. Only a few are compiled."""
        if bucket.kind and len(self._kinds) < len(COMPILED_LENGTHS):
            self._kinds.add(bucket.kind)
        return bucket.kind in self._kinds

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            for layer in self._model.modules():
                hooks = layer._forward_hooks
                if keys := [k for k in hooks if getattr(hooks[k], "__name__", "") in _INPUT_HOOKS]:
                    # An evaluation may add more of them. The graph must see the same one each time.
                    own = OrderedDict((k, hooks[k]) for k in hooks if k not in keys)
                    own[-1] = _require_grad_unless_traced
                    undo.callback(setattr, layer, "_forward_hooks", hooks)
                    layer._forward_hooks = own
            return self._clipped(*args, **kwargs)
