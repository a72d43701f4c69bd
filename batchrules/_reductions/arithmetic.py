"""Products and norms of plain tensors. Operands come in the dtypes that `precision` chooses."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._reductions import precision

_RUN = 1024  # The CPU sums squares one after another, so a long row is cut into runs.
_CPU_TILE, _DEVICE_TILE = 2**19, 2**25


def plain(*devices: str) -> AbstractContextManager[Any]:
    """Without a graph, and without the caller's autocast."""
    if not _torch.any_autocast():
        return torch.no_grad()
    return _uncast(
        [each for each in {"cpu", *devices} - {"meta"} if torch.is_autocast_enabled(each)]
    )


@contextmanager
def _uncast(devices: list[str]) -> Iterator[None]:
    with torch.no_grad(), ExitStack() as stack:
        for device in devices:
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def tile_size(device: torch.device) -> int:
    """Elements to work on at once: as many as the cache holds, or enough to fill a card."""
    return _CPU_TILE if device.type == "cpu" else _DEVICE_TILE


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As `to`, which is slow to find that it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Without waiting for the device. To a tracer, the result is a constant on that device."""
    with _torch.untraced():
        return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


@functools.lru_cache(maxsize=256)
def constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """The same for a small table that each step needs again. It must not be written to."""
    with torch.inference_mode(False):
        return upload(values, device, dtype)


def has_kernels(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and precision.is_fused(tensor.device)


def _has_wide_results(operand: Tensor) -> bool:
    """Whether PyTorch multiplies such 16-bit matrices into float32."""
    if not operand.is_cuda:
        return operand.is_meta
    if operand.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_properties(operand.device).major >= 8


def product(a: Tensor, b: Tensor) -> Tensor:
    """[L or 1, M, K] x [L or 1, K, N] -> [L, M, N], summed and returned in at least float32."""
    if a.itemsize == 2 and a.dtype == b.dtype:
        if _has_wide_results(a):
            lanes = len(b) if len(a) == 1 else len(a)
            if lanes == 1:
                return torch.mm(a[0], b[0], out_dtype=torch.float32)[None]
            a, b = a.expand(lanes, -1, -1), b.expand(lanes, -1, -1)
            return torch.bmm(a, b, out_dtype=torch.float32)
        if a.dtype == torch.bfloat16 and precision.is_fused(a.device):
            return torch.ops.batchrules._bfloat16_product.default(a, b)
    if a.itemsize == 2 or a.dtype != b.dtype:
        dtype = precision.wide(torch.promote_types(a.dtype, b.dtype))
        a, b = cast(a, dtype), cast(b, dtype)
    return product_in_kind(a, b)


def product_in_kind(a: Tensor, b: Tensor) -> Tensor:
    """The same, rounded to the operands' dtype."""
    if a.shape[0] == b.shape[0] > 1 and not precision.is_fused(a.device):
        return torch.bmm(a, b)
    return torch.ops.batchrules.linear.default(a, b.mT, None, True)


def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    is_wide = a.itemsize > 2 and a.dtype == b.dtype
    if is_wide and (a.shape[0] == 1 or not precision.is_fused(a.device)):  # BLAS is best at a row.
        return a.mm(b)
    return product(a[None], b[None])[0]


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """To `total`, in place, if there is one."""
    if total is None:
        return matrix_product(a, b)
    alike = total.dtype == a.dtype == b.dtype
    return total.addmm_(a, b) if alike else total.add_(matrix_product(a, b))


def weighted_product(
    left: Tensor, right: Tensor, weights: Tensor | None, total: Tensor | None = None
) -> Tensor:
    """The sum of weights[b] left[b]^T right[b]. Added to `total` in place, if there is one."""
    if weights is not None:
        if left.dtype == torch.float16 and precision.is_fused(left.device):
            left, right = left.float(), right.float()
        if has_kernels(left):
            result = left.new_empty(left.shape[2], right.shape[2]) if total is None else total
            torch.ops.batchrules._weighted_product.default(
                result, left, right, weights, total is not None
            )
            return result
        left, right = scaled_factors(left, right, weights.view(-1, 1, 1))
    return add_product(total, left.flatten(0, 1).T, right.flatten(0, 1))


def scaled_factors(left: Tensor, right: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The narrower one is multiplied by weights [B, 1, 1]."""
    if left.dtype == torch.float16:  # Its range is too small for any weights.
        left, right = left.float(), right.float()
    weights = cast(weights, left.dtype)
    return (left * weights, right) if left.shape[-1] < right.shape[-1] else (left, right * weights)


def weighted_rows(rows: Tensor, weights: Tensor) -> Tensor:
    """[B, N] and [B] -> [N]. Weights in the dtype of 16-bit rows are multiplied as they are."""
    if rows.itemsize == 2 and precision.is_fused(rows.device):
        return torch.ops.batchrules._weighted_rows.default(rows, weights.float())
    if rows.dtype == torch.bfloat16:
        weights = cast(weights, rows.dtype)
    return matrix_product(weights[None], rows)[0]


def squared_norms(rows: Tensor) -> Tensor:
    """[B, *] -> [B], in at least float32. A square beyond that dtype's range is infinite."""
    if rows.itemsize <= 4 and precision.is_fused(rows.device):
        return torch.ops.batchrules._row_squares.default(rows)
    rows, dtype = rows.flatten(1), precision.wide(rows.dtype)
    size, length = rows.shape
    if length <= 8 * _RUN or rows.device.type in ("cuda", "meta"):
        return torch.linalg.vector_norm(rows, dim=1, dtype=dtype).square_()
    whole = length // _RUN * _RUN
    runs = torch.linalg.vector_norm(rows[:, :whole].view(size, -1, _RUN), dim=2, dtype=dtype)
    total = runs.square_().sum(1)
    return total if whole == length else total + squared_norms(rows[:, whole:])


def careful_norms(rows: Tensor) -> Tensor:
    """[*, N] -> [*] in float64, with no square that could overflow or vanish."""
    if not rows.shape[-1]:
        return rows.new_zeros(rows.shape[:-1], dtype=torch.float64)
    largest = rows.abs().amax(-1, keepdim=True).double()
    units = torch.where(largest > 0, largest, 1).nan_to_num(1, 1)
    return units[..., 0] * torch.linalg.vector_norm(rows / units, dim=-1)
