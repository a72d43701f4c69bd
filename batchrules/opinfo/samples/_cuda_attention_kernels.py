"""CPU kernels for the attention operators that exist on CUDA alone, from their meaning.

They insist on the shapes that the real kernels need, and the backward kernels use the saved
output, logsumexp and seed, so a rule that folds any of them wrongly gives wrong values. Strides
and limits are refused by `_cuda_demands.py`.
"""

from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 32  # of the logsumexp of efficient attention


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    """[N, H, L, E], [N, H, S, E] -> [N, H, L, S], in at least float32."""
    if q.dim() != 4 or k.dim() != 4 or q.shape[:2] != k.shape[:2] or q.dtype != k.dtype:
        raise RuntimeError("attention needs 4-D inputs of one dtype, batch size and head count")
    scores = _wide(q) @ _wide(k).mT * scale
    if bias is not None:
        if bias.dim() != 4 or bias.dtype != q.dtype:
            raise RuntimeError("attention needs a 4-D bias of the query's dtype")
        scores = scores + bias.expand_as(scores)
    if causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:]).tril().bool(), -torch.inf)
    return scores


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _scale(q: Tensor, scale: float | None) -> float:
    return q.size(-1) ** -0.5 if scale is None else scale


def _dropout(scores: Tensor, p: float, seed: Tensor) -> Tensor:
    """The factor on each probability. It depends on the seed and on the position alone."""
    if p == 0:
        return torch.ones_like(scores)
    generator = torch.Generator().manual_seed(int(seed.flatten()[0]))
    return (torch.rand(scores.shape, generator=generator) >= p).to(scores.dtype) / (1 - p)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, p: float, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the logsumexp [N, H, L] and the seed."""
    if v.shape[:3] != k.shape[:3] or v.dtype != k.dtype:
        raise RuntimeError("attention needs a value for each key, of its dtype")
    scores = _scores(q, k, bias, causal, _scale(q, scale))
    seed = torch.randint(2**31, ()) if p else torch.tensor(0)
    output = scores.softmax(-1) * _dropout(scores, p, seed) @ _wide(v)
    by_rows = output.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    return by_rows, scores.logsumexp(-1).contiguous(), seed


def _backward(
    grad: Tensor, saved: tuple[Any, ...], p: float, causal: bool, scale: float | None
) -> tuple[Tensor, ...]:
    """The gradients of the query, the key, the value and the scores."""
    q, k, v, bias, output, logsumexp, seed = saved
    if logsumexp.shape != q.shape[:3] or grad.shape != output.shape:
        raise RuntimeError("attention's saved tensors do not fit its inputs")
    scale, grad = _scale(q, scale), _wide(grad)
    probabilities = (_scores(q, k, bias, causal, scale) - logsumexp[..., None]).exp()
    kept = _dropout(probabilities, p, seed)
    scores = probabilities * (grad @ _wide(v).mT * kept - (grad * output).sum(-1, keepdim=True))
    values = (probabilities * kept).mT @ grad
    found = scores @ _wide(k) * scale, scores.mT @ _wide(q) * scale, values, scores
    return tuple(tensor.to(q.dtype) for tensor in found)


def _given(args: tuple[Any, ...], *defaults: object) -> tuple[Any, ...]:
    """The dispatcher leaves out trailing arguments that have their default value."""
    return args + defaults[len(args) :]


def flash(q: Tensor, k: Tensor, v: Tensor, *args: Any, scale: float | None = None) -> Any:
    p, causal, _ = _given(args, 0.0, False, False)
    output, logsumexp, seed = _forward(q, k, v, None, p, causal, scale)
    state = seed.repeat(2), torch.tensor(0)
    return output, logsumexp, None, None, q.size(2), k.size(2), *state, q.new_empty(0)


def flash_backward(grad: Tensor, *args: Any, scale: float | None = None) -> Any:
    q, k, v, output, logsumexp, _, _, _, _, p, causal, seed, _ = args
    return _backward(grad, (q, k, v, None, output, logsumexp, seed), p, causal, scale)[:3]


def efficient(q: Tensor, k: Tensor, v: Tensor, *args: Any, scale: float | None = None) -> Any:
    bias, saves, p, causal = _given(args, None, False, 0.0, False)
    if bias is not None and bias.shape != (*q.shape[:3], k.size(2)):
        raise RuntimeError("efficient attention does not broadcast its bias")
    output, logsumexp, seed = _forward(q, k, v, bias, p, causal, scale)
    padded = torch.nn.functional.pad(logsumexp, (0, -q.size(2) % _ALIGNMENT))
    return output, padded if saves else padded[..., :0], seed, torch.tensor(0)


def efficient_backward(grad: Tensor, *args: Any, scale: float | None = None) -> Any:
    q, k, v, bias, output, logsumexp, seed, _, p, wanted, causal = _given(args, *[False] * 11)
    saved = (q, k, v, bias, output, logsumexp[..., : q.size(2)], seed)
    found = _backward(grad, saved, p, causal, scale)
    return *found[:3], found[3] if bias is not None and wanted[3] else None


def cudnn(q: Tensor, k: Tensor, v: Tensor, *args: Any, scale: float | None = None) -> Any:
    bias, _, p, causal, _ = _given(args, None, False, 0.0, False, False)
    output, logsumexp, seed = _forward(q, k, v, bias, p, causal, scale)
    sizes = q.size(2), k.size(2)
    return output, logsumexp[..., None], None, None, *sizes, seed, torch.tensor(0), None


def cudnn_backward(grad: Tensor, *args: Any, scale: float | None = None) -> Any:
    q, k, v, output, logsumexp, seed, _, bias, _, _, _, _, p, causal = args
    saved = (q, k, v, bias, output, logsumexp.squeeze(3), seed)
    return _backward(grad, saved, p, causal, scale)[:3]
