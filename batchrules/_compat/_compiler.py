"""The private names of PyTorch's compiler. Only `_compile` imports them, as that is slow."""

import logging
import re
import traceback
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.fx.experimental.proxy_tensor import make_fx

from batchrules._compat import _torch

CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
TooManyGraphs = torch._dynamo.exc.FailOnRecompileLimitHit
_OPTIONS = {
    # The bound rests on measuring what was rounded, so no cast to 16 bits may be dropped.
    "emulate_precision_casts": True,
    "reorder_for_locality": False,  # The step frees each factor as early as it can.
    "size_asserts": False,  # Dynamo's guards have seen to the inputs.
}


class _Ignored(str):
    """A set of functions. torch 2.11 writes its settings as JSON, and logs an error at a set."""

    functions: set[Any]

    def __contains__(self, function: object) -> bool:
        return function in self.functions

    def __iter__(self) -> Iterator[Any]:
        return iter(self.functions)


def capture_settings() -> Callable[[], Callable[[], None]]:
    """A function that makes Dynamo's settings for a loss, and returns what undoes them."""
    config: Any = torch._dynamo.config
    # The eager run of a first call has shown these messages. transformers adds two to each logger.
    once = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")} - {None}
    ignored = _Ignored()
    ignored.functions = {*config.ignore_logging_functions, *once, warnings.warn}
    return config._make_closure_patcher(
        # Python's side effects inside a checkpoint happen once. transformers has some.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        allow_rnn=True,  # Recurrent layers are left to our rules.
        ignore_logging_functions=ignored,
    )


def user_stack(error: BaseException) -> Sequence[traceback.FrameSummary]:
    """The frames that Dynamo was tracing when it gave up, from the outermost."""
    return getattr(error, "real_stack", None) or ()


def explanation(error: BaseException) -> str:
    """Dynamo's first line is only a title."""
    return "".join(re.findall(r"^ *Explanation:( .*)", str(error), re.M)[:1])


def enters_a_transform(node: fx.Node) -> bool:
    """Dynamo writes a transform's level into the graph, so it cannot run inside another."""
    return getattr(node.target, "__name__", "").endswith(("_nesting", "_enter_dual_level"))


def is_a_while_loop(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "").startswith("while_loop")


def is_a_setting(node: fx.Node) -> bool:
    """Whether it calls a function that gives no tensor, as to enter or leave autocast."""
    return node.op == "call_function" and not isinstance(node.meta.get("example_value"), Tensor)


def traced(function: Callable[..., Any], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Its ATen operators, found on tensors without data."""
    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


def may_wait(graph: fx.GraphModule) -> bool:
    """Whether an operator may wait for the device, which would break the recording of a CUDA graph.

    On most cards `_grouped_mm` reads its offsets on the host. So may another library's operator.
    """
    operators = {n.target for n in graph.graph.nodes if isinstance(n.target, torch._ops.OpOverload)}
    return torch.ops.aten._grouped_mm.default in operators or any(
        each.namespace not in ("aten", "prims", "batchrules") for each in operators
    )


def compiled(graph: fx.GraphModule, inputs: Sequence[Tensor], weights: Container[int]) -> Any:
    """A CUDA graph reads the inputs at the places `weights` where they lie, and copies the rest."""

    def inner(module: fx.GraphModule, lifted: Sequence[Any], **options: Any) -> Any:
        constants = len(lifted) - len(inputs)  # They have been put in front.
        static = [i for i in range(len(lifted)) if i < constants or i - constants in weights]
        return compile_fx_inner(module, lifted, **{**options, "static_input_idxs": static})

    on_gpu = any(each.is_cuda for each in inputs)
    options = {**_OPTIONS, "triton.cudagraphs": on_gpu and not may_wait(graph)}
    with _torch.without_dispatch_modes():
        return compile_fx(graph, list(inputs), inner_compile=inner, config_patches=options)
