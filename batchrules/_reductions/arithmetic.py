"""Products and norms, in a precision that a bound can rest on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from batchrules._loader import library

_RUN = 1024  # The CPU sums squares one after another, so a long row is cut into runs.


@contextmanager
def plain(*devices: str) -> Iterator[None]:
    """Without a graph, and without the caller's autocast."""
    with torch.no_grad(), ExitStack() as stack:
        for device in {"cpu", *devices} - {"meta"}:
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype to compute in."""
    return torch.promote_types(dtype.to_real(), torch.float32)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As `to`, which is slow to find that it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def has_kernels(tensor: Tensor) -> bool:
    fits = tensor.is_cpu and tensor.dtype == torch.float32
    return fits and not library.is_on(library.Mode.PORTABLE)


def _is_rounded(tensor: Tensor) -> bool:
    """Whether PyTorch has been told to multiply float32 matrices in TF32 or bfloat16."""
    backend = torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn
    return tensor.dtype == torch.float32 and backend.matmul.fp32_precision in ("tf32", "bf16")


def product(a: Tensor, b: Tensor) -> Tensor:
    """[L or 1, M, K] x [L or 1, K, N] -> [L, M, N]"""
    if _is_rounded(a):
        return product(a.double(), b.double()).float()
    return torch.ops.batchrules.linear.default(a, b.mT, None, True)


def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[0] == 1 and not _is_rounded(a):  # BLAS is best at one row.
        return a.mm(b)
    return product(a[None], b[None])[0]


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.add_(matrix_product(a, b)) if _is_rounded(a) else total.addmm_(a, b)


def weighted_product(
    left: Tensor, right: Tensor, weights: Tensor, total: Tensor | None = None
) -> Tensor:
    """The sum of weights[b] left[b]^T right[b]. Added to `total` in place, if there is one."""
    if has_kernels(left) and not _is_rounded(left):
        result = left.new_empty(left.shape[2], right.shape[2]) if total is None else total
        torch.ops.batchrules._weighted_product.default(
            result, left, right, weights, total is not None
        )
        return result
    if left.shape[2] < right.shape[2]:
        left = left * weights[:, None, None]
    else:
        right = right * weights[:, None, None]
    left, right = left.flatten(0, 1).T, right.flatten(0, 1)
    if total is None:
        return matrix_product(left, right)
    add_product(total, left, right)
    return total


def squared_norms(rows: Tensor) -> Tensor:
    """[B, *] -> [B] in float64. A square beyond the range of the rows' dtype is infinite."""
    if has_kernels(rows):
        return torch.ops.batchrules._row_squares.default(rows)
    rows = rows.flatten(1)
    size, length = rows.shape
    if length <= 8 * _RUN or not rows.is_cpu:
        return torch.linalg.vector_norm(rows, dim=1).double().square_()
    whole = length // _RUN * _RUN
    runs = torch.linalg.vector_norm(rows[:, :whole].view(size, -1, _RUN), dim=2)
    total = runs.double().square_().sum(1)
    return total if whole == length else total + squared_norms(rows[:, whole:])


def careful_norm(tensor: Tensor) -> Tensor:
    """In float64, with no square that could overflow or vanish."""
    largest = tensor.abs().amax().double() if tensor.numel() else tensor.new_zeros(()).double()
    unit = torch.where(largest > 0, largest, 1).nan_to_num(1, 1)
    return unit * torch.linalg.vector_norm(tensor.double() / unit)
