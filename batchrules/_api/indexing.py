"""The rows that `gradients[index]` stands for."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor


def chosen(index: Any, size: int) -> range | Tensor:
    """A rising range stays one, since it gives views. Other rows are int64 on the CPU."""
    if isinstance(index, slice):
        rows = range(size)[index]
        return rows if rows.step > 0 else as_tensor(rows)
    if isinstance(index, str):
        raise TypeError(f"LazyGradients takes rows as its index. For {index!r}, use select.")
    return torch.arange(size, device="cpu")[_integers_or_mask(index)]


def as_tensor(rows: range | Tensor) -> Tensor:
    return rows if isinstance(rows, Tensor) else torch.tensor(rows, dtype=torch.int64, device="cpu")


def _integers_or_mask(index: Any) -> Tensor:
    with suppress(TypeError, ValueError, RuntimeError):
        # PyTorch refuses a reversed array of NumPy's, such as `argsort()[::-1]`.
        is_array = hasattr(index, "__array_interface__")
        given = torch.as_tensor(index.tolist() if is_array else index, device="cpu")
        is_mask = given.dtype == torch.bool
        # An empty list counts as one of floats.
        is_whole = not given.numel() or not (given.is_floating_point() or given.is_complex())
        if is_whole and given.dim() in (is_mask, 1) and not isinstance(index, tuple):
            return given if is_mask else given.long().reshape(-1)
    raise TypeError(
        "LazyGradients takes an integer, a slice, or integers or a mask of one dimension as its "
        f"index, not {index!r}"
    )
