"""What transformers' models need in order to run on many samples at once."""

import inspect
from collections.abc import Callable, Collection, Iterator
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from batchrules._compat import _torch, scope

_lacking_hooks = WeakKeyDictionary[nn.Module, Callable[[nn.Module], None]]()


def may_hide_masks() -> bool:
    return scope.thread.hides is not None or scope.transformed()


def is_tracing(stock: Callable[..., bool], tensor: Any = None) -> bool:
    """transformers drops a mask that hides nothing, which is a branch on a sample's values.

    It keeps the mask unread if it believes that it is being traced. The values are the same.
    """
    hides = scope.thread.hides or _torch.is_batched
    return stock(tensor) or (isinstance(tensor, Tensor) and hides(tensor))


def is_exporting(stock: Callable[[], bool]) -> bool:
    """For export, the kernels of packages such as mamba_ssm give way to their plain twins.

    The twins would ignore the boundaries of packed sequences, so those calls keep their kernel.
    """
    frame: Any = inspect.currentframe()
    kwargs = frame.f_back.f_back.f_locals.get("kwargs", {})  # Those of the kernel's wrapper.
    return stock() or all(kwargs.get(name) is None for name in ("cu_seqlens", "seq_idx"))


def note_output_hooks(stock: Callable[[nn.Module], None], model: nn.Module) -> None:
    """A model hooks its layers when it is first asked for hidden states or the like."""
    if not getattr(model, "_output_capturing_hooks_installed", False):
        _lacking_hooks[model] = stock
    stock(model)


def keep_output_hooks(modules: Collection[nn.Module]) -> bool:
    """Dynamo cannot trace that, and the end of each run undoes it. Tells whether any were added."""
    lacking = [model for model in _lacking_hooks if model in modules] if _lacking_hooks else []
    for model in lacking:
        _lacking_hooks.pop(model)(model)
    return bool(lacking)


def kernel_holders(module: nn.Module) -> Iterator[nn.Module]:
    """The layers whose forward `use_kernels` may replace. It makes one for each function too."""
    if hasattr(type(module), "kernel_layer_name"):
        yield module
    yield from vars(module).get("_kernel_funcs", {}).values()


def without_kernel(layer: nn.Module) -> dict[str, Any]:
    if "_kernel_repo" not in vars(layer):
        return {}
    name = "_old_forward" if "_hf_hook" in vars(layer) else "forward"  # Accelerate's hook stays.
    return {name: MethodType(type(layer).forward, layer)}
