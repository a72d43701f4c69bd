"""The flash, efficient and cuDNN attention operators, which have CUDA kernels alone."""

from typing import Any

import torch
from torch import Tensor

from . import S, T, Table
from . import _cuda_attention_kernels as kernels

aten = torch.ops.aten
Q, KV, BIAS = T(2, 2, 4, 8), T(2, 2, 8, 8), T(2, 2, 4, 8)
FLASH, EFFICIENT, CUDNN = (
    f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")
)


def _forward(name: str, *args: Any) -> Any:
    """With nothing batched the call reaches the kernel as it is, which refuses most strides."""
    return getattr(aten, name)(*(x.contiguous() if isinstance(x, Tensor) else x for x in args))


def _flash(op: Any, grad: Tensor, *qkv: Tensor, causal: bool = False) -> Any:
    saved = _forward(FLASH, *qkv, 0.0, causal)
    return op(grad, *qkv, *saved[:6], 0.0, causal, *saved[6:8])


def _efficient(op: Any, grad: Tensor, *inputs: Any, causal: bool = False) -> Any:
    saved = _forward(EFFICIENT, *inputs, True, 0.0, causal)
    return op(grad, *inputs, *saved, 0.0, [True, True, True, inputs[3] is not None], causal)


def _cudnn(op: Any, grad: Tensor, *qkv: Tensor, bias: Any = None, causal: bool = False) -> Any:
    saved = _forward(CUDNN, *qkv, bias, True, 0.0, causal)
    return op(grad, *qkv, *saved[:2], *saved[6:8], bias, *saved[2:6], 0.0, causal)


ONE_MASK = "these kernels cannot repeat a dropout mask, so the rule refuses"

CPU_KERNELS = {
    FLASH: kernels.flash,
    EFFICIENT: kernels.efficient,
    CUDNN: kernels.cudnn,
    f"{FLASH}_backward": kernels.flash_backward,
    f"{EFFICIENT}_backward": kernels.efficient_backward,
    f"{CUDNN}_backward": kernels.cudnn_backward,
}

# Beyond the output, the forward operators return what only their backward can read.
SAMPLES: Table = {
    FLASH: [
        S(Q, KV, KV).outputs(0, 1),
        S(KV, KV, KV, 0.0, True, scale=0.3).outputs(0, 1),
        S(Q, KV, KV, 0.5).outputs(0).xfail(ONE_MASK, randomness="same"),
        S(T(2, 4, 8), T(2, 8, 8), T(2, 8, 8)).rejected(),
    ],
    EFFICIENT: [
        S(Q, KV, KV, BIAS, True).outputs(0),
        S(Q, KV, T(2, 2, 8, 16), None, True, 0.0, True, scale=0.3).outputs(0),
        S(Q, KV, KV, None, False).outputs(0, 1).no_grad(),
        S(Q, KV, KV, None, True, 0.5).outputs(0).xfail(ONE_MASK, randomness="same"),
    ],
    CUDNN: [
        S(Q, KV, KV, None, True, 0.0, True, scale=0.3).outputs(0, 1),
        S(Q, KV, KV, T(1, 1, 4, 8).no_grad(), True).outputs(0, 1),
        S(Q, KV, KV, None, True, 0.5).outputs(0).xfail(ONE_MASK, randomness="same"),
    ],
    f"{FLASH}_backward": [S(Q, Q, KV, KV).via(_flash), S(KV, KV, KV, KV, causal=True).via(_flash)],
    f"{EFFICIENT}_backward": [
        S(Q, Q, KV, KV, BIAS).via(_efficient),
        S(Q, Q, KV, KV, None, causal=True).via(_efficient),
    ],
    f"{CUDNN}_backward": [
        S(Q, Q, KV, KV, causal=True).via(_cudnn),
        S(Q, Q, KV, KV, bias=T(2, 1, 4, 8)).via(_cudnn),
    ],
}
