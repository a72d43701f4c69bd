"""PyTorch's private Python names, and all that differs between its releases."""

import torch

from batchrules import _build

try:
    from torch._C import _functorch
    from torch._functorch.predispatch import lazy_load_decompositions
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
except ImportError as error:
    raise _build.unsuited(str(torch.__version__), str(error)) from None


def register_stock_rules() -> None:
    """PyTorch registers a few of its rules only at the first vmap call."""
    lazy_load_decompositions()


def allow_fallback(allowed: bool) -> bool:
    """Switches vmap's loop fallback for the whole process, and returns the earlier setting."""
    before = bool(_functorch._is_vmap_fallback_enabled())  # type: ignore[attr-defined]
    _functorch._set_vmap_fallback_enabled(allowed)  # type: ignore[attr-defined]
    return before
