"""The one policy for precision.

Factors are multiplied as the plain step multiplies them: in bfloat16, float16 or TF32 where the
device does, and otherwise in the *wide* dtype, which is at least float32. Every product is summed
and returned in the wide dtype. A product of two 16-bit or TF32 numbers is exact in float32, so the
only new rounding is that of a factor which is scaled, and `scaling.py` accounts for that.
"""

import functools

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._loader import library

TF32_BITS, BFLOAT16_BITS = 11, 8  # Of the significand.


@functools.cache
def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype.to_real(), torch.float32)


def is_fused(device: torch.device) -> bool:
    """Whether our CPU kernels may run."""
    return device.type == "cpu" and not library.is_on(library.Mode.PORTABLE)


def _setting(device: torch.device) -> str:
    """How PyTorch has been told to multiply float32 matrices: "tf32", "bf16", or else in full."""
    return _torch.product_precision("cuda" if device.type in ("cuda", "meta") else "mkldnn")


@functools.cache
def _has_bfloat16_unit() -> bool:
    return bool(torch.ops.batchrules._multiplies_bfloat16())


def operand_dtype(given: torch.dtype, result: torch.dtype, device: torch.device) -> torch.dtype:
    """That in which numbers of the dtype `given` enter a product whose result is wide."""
    if result != torch.float32:
        return result
    if given.itemsize != 2 or (given == torch.float16 and _setting(device) == "bf16"):
        return result
    if not is_fused(device) or (given == torch.bfloat16 and _has_bfloat16_unit()):
        return given
    return result  # The processor would widen them anyway, and slowly.


def rounds_by_itself(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a product may drop bits of operands of this dtype."""
    return dtype == torch.float32 and _setting(device) in ("tf32", "bf16")


def as_operand(tensor: Tensor, out: Tensor | None = None) -> Tensor:
    """Numbers that every product takes as they are. Kernels differ in how they would round."""
    if not rounds_by_itself(tensor.dtype, tensor.device):
        return tensor
    if _setting(tensor.device) == "bf16":
        return tensor.bfloat16().float()
    return truncated(tensor, TF32_BITS, out)


def rounding(dtype: torch.dtype, device: torch.device) -> float:
    """The largest share by which an operand changes when it is scaled, or 0 in full precision."""
    if dtype.itemsize == 2:
        return torch.finfo(dtype).eps / 2
    if not rounds_by_itself(dtype, device):
        return 0
    return 2.0 ** (-BFLOAT16_BITS if _setting(device) == "bf16" else 1 - TF32_BITS)


def rounds(device: torch.device, narrow: bool) -> bool:
    """Whether scaling may round the factors of a run. It is `narrow` if it met 16-bit numbers."""
    given = torch.bfloat16 if narrow else torch.float32
    return rounding(operand_dtype(given, torch.float32, device), device) > 0


def summing_error(depth: int, dtype: torch.dtype, device: torch.device) -> float:
    """Of an inner product of so many terms, as a share of their size.

    Roundings add up as a random walk. A matrix unit may also truncate, once for 16 terms.
    """
    steps = depth**0.5 + (depth / 16 if rounding(dtype, device) else 0)
    return steps * torch.finfo(wide(dtype)).eps


def truncated(tensor: Tensor, bits: int, out: Tensor | None = None) -> Tensor:
    """float32 or float64 numbers, cut towards zero to so many bits."""
    integers, spare = (torch.int32, 24 - bits) if tensor.itemsize == 4 else (torch.int64, 53 - bits)
    into = None if out is None else out.view(integers)
    return torch.bitwise_and(tensor.view(integers), -1 << spare, out=into).view(tensor.dtype)
