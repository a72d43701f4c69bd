"""What PyTorch's CUDA kernels take for granted, as checks that need no GPU.

Each was read in the source file that it names. Meta kernels check none of this, and several of the
real kernels do not either: they misread the argument.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._compat._torch import TorchDispatchMode
from ._compare import Mismatch

GRID = 65535  # The most blocks along a grid's second or third side.
INT32 = 2**31 - 1

Demand = Callable[[Any], None]
_DEMANDS: dict[str, list[Demand]] = {}


def _of(*operators: str) -> Callable[[Demand], Demand]:
    def register(demand: Demand) -> Demand:
        for operator in operators:
            _DEMANDS.setdefault(operator, []).append(demand)
        return demand

    return register


def _need(holds: object, what: str) -> None:
    if not holds:
        raise Mismatch(what)


def _contiguous(call: Any, *names: str) -> None:
    for name in names:
        tensor = getattr(call, name, None)
        _need(tensor is None or tensor.is_contiguous(), f"a contiguous {name}")


def _of_dtype(dtype: torch.dtype, call: Any, *names: str) -> None:
    for name in names:
        tensor = getattr(call, name, None)
        _need(tensor is None or tensor.dtype == dtype, f"a {name} of {dtype}")


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _aligned(tensor: Tensor) -> bool:
    """Each row is contiguous, and starts at a multiple of 16 bytes."""
    steps = [step for size, step in zip(tensor.shape[:-1], tensor.stride()) if size > 1]
    starts = (step * tensor.itemsize % 16 for step in (*steps, tensor.storage_offset()))
    return (tensor.stride(-1) == 1 or tensor.size(-1) == 1) and not any(starts)


_ATTENTION = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]


@_of(*_ATTENTION, *(f"{name}_backward" for name in _ATTENTION))
def _attention(call: Any) -> None:
    """attention_backward.cu, and mem_eff_attention/kernel_forward.h and kernel_backward.h."""
    for name in ("query", "key", "value", "attn_bias"):
        tensor = getattr(call, name, None)
        _need(tensor is None or _aligned(tensor), f"aligned rows in {name}")
    _contiguous(call, "logsumexp")
    _need(call.query.size(0) <= GRID, f"a batch of at most {GRID}")


@_of("_scaled_dot_product_efficient_attention_backward")
def _efficient_attention_output(call: Any) -> None:
    """kernel_backward.h computes the row stride of `out`, and never asks for it."""
    _, heads, rows, width = call.out.shape
    _need(_aligned(call.out), "aligned rows in out")
    _need(rows == 1 or call.out.stride(2) == heads * width, "an out laid out as [N, T, H, E]")


@_of("native_group_norm", "native_group_norm_backward")
def _group_norm(call: Any) -> None:
    """group_norm_kernel.cu reads every tensor through a bare pointer of the input's type."""
    names = ("grad_out", "input", "mean", "rstd", "weight", "bias")
    _contiguous(call, *names)
    _of_dtype(call.input.dtype, call, *names)


@_of("native_group_norm_backward")
def _group_norm_grid(call: Any) -> None:
    _need(call.group <= GRID, f"at most {GRID} groups")
    _need(call.input.numel(), "an input with elements")


@_of("native_batch_norm", "native_batch_norm_backward")
def _batch_norm(call: Any) -> None:
    """Normalization.cu and Normalization.cuh."""
    names = ("weight", "bias", "running_mean", "running_var")
    dtypes = {tensor.dtype for name in names if (tensor := getattr(call, name, None)) is not None}
    _need(dtypes <= {call.input.dtype} or dtypes == {_wide(call.input)}, "parameters of one dtype")
    _of_dtype(_wide(call.input), call, "save_mean", "save_invstd")
    _of_dtype(call.input.dtype, call, "grad_out")
    for name in ("save_mean", "save_invstd"):
        _need(getattr(call, name, True) is not None, f"a {name}, even in eval mode")


@_of("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm_backward")
def _row_norm(call: Any) -> None:
    """layer_norm_kernel.cu makes only the input and the parameters contiguous."""
    _contiguous(call, "grad_out", "mean", "rstd")
    _of_dtype(call.input.dtype, call, "grad_out", "weight", "bias")
    _of_dtype(_wide(call.input), call, "mean", "rstd")


@_of(
    "_thnn_fused_lstm_cell",
    "_thnn_fused_lstm_cell_backward_impl",
    "_thnn_fused_gru_cell",
    "_thnn_fused_gru_cell_backward",
)
def _cell(call: Any) -> None:
    """RNN.cu follows any strides, but chooses 32-bit offsets by the workspace alone."""
    tensors = [value for value in vars(call).values() if isinstance(value, Tensor)]
    _need(len({tensor.dtype for tensor in tensors}) == 1, "tensors of one dtype")
    _need(len({t.size(0) for t in tensors if t.dim() == 2}) == 1, "matrices of one height")
    for tensor in tensors:
        _need(tensor.dim() <= 2, "matrices")
        reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        _need(reach <= INT32 or tensor.is_contiguous(), "strides within 32 bits")


@_of("nll_loss_backward")
def _nll_loss(call: Any) -> None:
    """Loss.cu reads only the shape of the scores, but copies them first if they are strided."""
    _contiguous(call, "self")


@_of("_ctc_loss_backward")
def _ctc_loss(call: Any) -> None:
    """LossCTC.cu is given the strides of every tensor but this one."""
    _contiguous(call, "neg_log_likelihood")


@_of("_grouped_mm")
def _grouped_mm(call: Any) -> None:
    """GroupMM.cu prepares each group in one thread of one block."""
    groups = call.self.size(0) if call.offs is None else call.offs.size(0)
    _need(groups < 1024, "fewer than 1024 groups")
    _contiguous(call, "offs")


@_of("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(call: Any) -> None:
    """EmbeddingBag.cu."""
    _contiguous(call, "indices", "offsets")


@_of("max_pool2d_with_indices_backward")
def _max_pool_indices(call: Any) -> None:
    """DilatedMaxPool2d.cu walks the indices in the layout that it chooses for the input."""
    interleaved = call.self.dim() == 4 and call.self.stride(1) == 1 and call.self.size(1) > 1
    last = interleaved and call.indices.is_contiguous(memory_format=torch.channels_last)
    _need(last or call.indices.is_contiguous(), "indices in the layout of the input")


@_of("adaptive_max_pool2d_backward")
def _adaptive_max_pool_indices(call: Any) -> None:
    """AdaptiveMaxPooling2d.cu."""
    _contiguous(call, "indices")


@_of("fractional_max_pool2d", "fractional_max_pool2d_backward")
def _fractional_max_pool(call: Any) -> None:
    """FractionalMaxPool2d.cu launches a grid of places x channels x images."""
    _need(max(call.self.shape[:-2]) <= GRID, f"at most {GRID} images and channels")


@_of("reflection_pad1d_backward")
def _reflection_pad(call: Any) -> None:
    """ReflectionPad.cu launches a grid of places x channels x images."""
    _need(max(call.self.shape[:-1]) <= GRID, f"at most {GRID} images and channels")


@_of(
    "convolution",
    "convolution_backward",
    "_adaptive_avg_pool2d_backward",
    "reflection_pad2d_backward",
    "max_pool2d_with_indices",
    "max_pool2d_with_indices_backward",
    "max_unpool2d",
    "_upsample_nearest_exact2d",
    "_upsample_nearest_exact2d_backward",
)
def _counted_in_int32(call: Any) -> None:
    """DepthwiseConv2d.cu, AdaptiveAveragePooling.cu, ReflectionPad.cu, DilatedMaxPool2d.cu,
    MaxUnpooling.cu and UpSampleNearest2d.cu."""
    sizes = (value.numel() for value in vars(call).values() if isinstance(value, Tensor))
    _need(max(sizes) <= INT32, "fewer than 2^31 elements")


def enforce(operator: Any, args: Any, kwargs: Any) -> None:
    """Raises `Mismatch` if the CUDA kernel of this `torch.ops` overload could not take the call."""
    name = operator.overloadpacket.__name__
    names = [argument.name for argument in operator._schema.arguments]
    call = SimpleNamespace(**dict.fromkeys(names) | dict(zip(names, args)) | kwargs)
    for demand in _DEMANDS.get(name, ()):
        try:
            demand(call)
        except Mismatch as unmet:
            raise Mismatch(f"the CUDA kernel of {name} needs {unmet}") from None


class CudaDemands(TorchDispatchMode):
    """Enforces the demands on every kernel that is called inside it, and lists the calls."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.append(func.overloadpacket.__name__)
        enforce(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
