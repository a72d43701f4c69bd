"""CPU kernels for the fused LSTM and GRU cells of CUDA, with the same workspaces."""

import functools
from typing import Any

import torch
from torch import Tensor


def _wide(*tensors: Tensor) -> list[Tensor]:
    return [t.to(torch.promote_types(t.dtype, torch.float32)) for t in tensors]


def _narrow(like: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(t.to(like.dtype).contiguous() for t in tensors)


def lstm(from_input: Tensor, from_state: Tensor, c: Tensor, *biases: Tensor) -> Any:
    i, f, g, o = functools.reduce(torch.add, _wide(from_input, from_state, *biases)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_c = f * c + i * g
    return _narrow(c, o * new_c.tanh(), new_c, torch.cat([i, f, g, o], 1))


def lstm_backward(grad_h: Tensor, grad_c: Tensor, c: Tensor, new_c: Tensor, *rest: Any) -> Any:
    i, f, g, o, squashed = _wide(*rest[0].chunk(4, 1), new_c)
    squashed = squashed.tanh()
    total = grad_c + grad_h * o * (1 - squashed**2)
    of_outputs = torch.cat([total * g, total * c, total * i, grad_h * squashed], 1)
    slopes = torch.cat([i - i**2, f - f**2, 1 - g**2, o - o**2], 1)
    return *_narrow(c, of_outputs * slopes, total * f), None


def gru(from_input: Tensor, from_state: Tensor, h: Tensor) -> Any:
    (a_r, a_z, a_n), (b_r, b_z, b_n) = (t.chunk(3, 1) for t in _wide(from_input, from_state))
    r, z = (a_r + b_r).sigmoid(), (a_z + b_z).sigmoid()
    n = (a_n + r * b_n).tanh()
    return _narrow(h, (1 - z) * n + z * h, torch.cat([r, z, n, h, b_n], 1))


def gru_backward(grad: Tensor, workspace: Tensor, _: bool) -> Any:
    r, z, n, h, b_n = _wide(*workspace.chunk(5, 1))
    of_n = grad * (1 - z) * (1 - n**2)
    both = [of_n * b_n * (r - r**2), grad * (h - n) * (z - z**2)]
    sides = torch.cat([*both, of_n], 1), torch.cat([*both, of_n * r], 1)
    return *_narrow(grad, *sides, grad * z), None, None


KERNELS = {
    "_thnn_fused_lstm_cell": lstm,
    "_thnn_fused_lstm_cell_backward_impl": lstm_backward,
    "_thnn_fused_gru_cell": gru,
    "_thnn_fused_gru_cell_backward": gru_backward,
}
