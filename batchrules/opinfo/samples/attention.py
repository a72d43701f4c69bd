"""Attention on the CPU, and the inference paths of the transformer layers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import Mask, S, Sample, Spec, T, Table

aten = torch.ops.aten
Q, KV = T(2, 2, 3, 4), T(2, 2, 5, 4)  # [N, heads, length, features]
EMBED, HEADS = 4, 2


def W(*shape: int) -> Spec:
    return T(*shape).map(lambda t: t / 2).param()


def _math(*args: Any, **kwargs: Any) -> Tensor:
    """The CPU flash kernel has no second or forward-mode derivative, and none for the mask."""
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def _flash_backward(op: Any, grad: Tensor, *qkv: Tensor, causal: bool = False, **rest: Any) -> Any:
    dense = [tensor.contiguous() for tensor in qkv]  # the eager kernel misreads other strides
    saved = aten._scaled_dot_product_flash_attention_for_cpu(*dense, 0.0, causal, **rest)
    return op(grad, *qkv, *saved, 0.0, causal, **rest)


def _padding(*shape: int) -> Spec:
    """True hides a key. The first is always visible."""
    return Mask(*shape).map(lambda mask: mask.index_fill(-1, torch.tensor(0), False))


def _projections() -> list[Spec]:
    return [W(3 * EMBED, EMBED), W(3 * EMBED), W(EMBED, EMBED), W(EMBED)]


def _self_attention(op: Any, x: Tensor, *rest: Any) -> Any:
    return op(x, x, x, *rest)


def _encoder(gelu: bool, norm_first: bool, *mask: object, features: int = EMBED) -> Sample:
    norms = [W(EMBED) for _ in range(4)]
    feed_forward = [W(6, EMBED), W(6), W(EMBED, 6), W(EMBED)]
    attention = [T(2, 5, features), EMBED, HEADS, *_projections()]
    return S(*attention, gelu, norm_first, 1e-2, *norms, *feed_forward, *mask).no_grad()


X = T(2, 5, EMBED)

SAMPLES: Table = {
    "scaled_dot_product_attention": [
        S(Q, KV, KV).reaches("Attention", "AttentionBackward"),
        S(Q, KV, KV, is_causal=True, scale=0.3).against(_math),
        S(*[T(1, 2, 2, 3, 4)] * 3, is_causal=True, scale=-0.5),
        S(Q, KV, KV, T(3, 5).param()).against(_math),
        S(Q, KV, KV, Mask(2, 1, 3, 5)).against(_math),
        S(T(1, 4, 3, 4), T(1, 2, 5, 4), T(1, 2, 5, 4), enable_gqa=True).against(_math),
        S(T(2, 3, 4), T(1, 5, 4), T(2, 5, 2)),
        S(T(3, 4), T(5, 4), T(5, 4)),
        S(Q, KV, KV, dropout_p=0.5),
        S(Q, T(2, 2, 5, 2), KV).rejected(),
        S(Q, KV, KV, T(4, 5)).rejected(),
        S(T(1, 4, 3, 4), T(1, 2, 5, 4), T(1, 2, 5, 4)).rejected(),
        S(T(4), T(4), T(4)).rejected(),
    ],
    "_scaled_dot_product_flash_attention_for_cpu": [
        S(Q, KV, KV),
        S(T(1, 4, 3, 4), T(1, 2, 5, 4), T(1, 2, 5, 4), 0.0, True, scale=0.3),
        S(Q, KV, KV, attn_mask=T(3, 5).param().no_grad()),
        S(Q, KV, KV, attn_mask=T(2, 1, 1, 5).param().no_grad()),
        S(T(2, 3, 4), T(2, 5, 4), T(2, 5, 4)).rejected(),
        S(Q, KV, T(2, 2, 5, 2)).rejected(),
    ],
    "_scaled_dot_product_flash_attention_for_cpu_backward": [
        S(Q, Q, KV, KV).via(_flash_backward),
        S(Q, Q, KV, KV, causal=True, scale=0.3).via(_flash_backward),
        S(Q, Q, KV, KV, attn_mask=T(1, 2, 3, 5).param()).via(_flash_backward),
        S(T(1, 4, 3, 4), T(1, 4, 3, 4), T(1, 2, 5, 4), T(1, 2, 5, 4)).via(_flash_backward),
    ],
    "_native_multi_head_attention": [
        S(X, EMBED, HEADS, *_projections()).via(_self_attention).no_grad(),
        S(X, X, X, EMBED, HEADS, *_projections(), None, False).outputs(0).no_grad(),
        S(X, EMBED, HEADS, *_projections(), _padding(2, 5), True, False, 1)
        .via(_self_attention)
        .no_grad(),
        S(X, EMBED, HEADS, *_projections(), _padding(5, 5), True, True, 0)
        .via(_self_attention)
        .no_grad(),
        S(X, EMBED, 3, *_projections()).via(_self_attention).rejected(),
        S(T(5, EMBED), EMBED, HEADS, *_projections()).via(_self_attention).rejected(),
    ],
    "_transformer_encoder_layer_fwd": [
        _encoder(False, False),
        _encoder(True, True, _padding(2, 5), 1),
        _encoder(True, False, _padding(2, HEADS, 5, 5), 2),
        _encoder(False, False, features=6).rejected(),
    ],
}
