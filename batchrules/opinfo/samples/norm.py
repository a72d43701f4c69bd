"""Layer, group, batch, instance and RMS norm."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import MASKS, Pos, S, Sample, Spec, T, Table

aten = torch.ops.aten
EPS = 1e-2
X = T(2, 4, 5)
ALL = [True, True, True]


def _pushed(op: Any, x: Tensor, *rest: Any) -> Any:
    """In forward mode, which reaches the kernel of the second-order terms."""
    return torch.func.jvp(lambda x: op(x, *rest), (x.clone(),), (x.sin(),))[1]


def W(*shape: int) -> Spec:
    return T(*shape).param()


def Var(*shape: int) -> Spec:
    return Pos(*shape).param()


# A backward operator's derivatives assume that the saved statistics are those of the input. These
# callers compute them. Samples with unrelated statistics are marked `no_grad`.
def _layer(op: Any, grad: Tensor, x: Tensor, shape: Any, w: Any, b: Any, mask: Any) -> Any:
    _, mean, rstd = aten.native_layer_norm(x, shape, w, b, EPS)
    return op(grad, x, shape, mean.detach(), rstd.detach(), w, b, mask)


def _group(op: Any, grad: Tensor, x: Tensor, w: Any, groups: int, mask: Any) -> Any:
    sizes = (*x.shape[:2], x.shape[2:].numel(), groups)
    _, mean, rstd = aten.native_group_norm(x.contiguous(), w, None, *sizes, EPS)
    return op(grad, x, mean.detach(), rstd.detach(), w, *sizes, mask)


def _batch(op: Any, grad: Tensor, x: Tensor, w: Any, mask: Any) -> Any:
    _, mean, invstd = aten.native_batch_norm(x, w, None, None, None, True, 0.1, EPS)
    return op(grad, x, w, None, None, mean.detach(), invstd.detach(), True, EPS, mask)


def _batch_unified(op: Any, grad: Tensor, x: Tensor, w: Tensor, mask: Any) -> Any:
    _, mean, invstd = aten.native_batch_norm(x, w, None, None, None, True, 0.1, EPS)
    saved = mean.detach(), invstd.detach()
    return op(grad, x, w, None, None, *saved, True, EPS, mask, x.new_empty(0, dtype=torch.uint8))


def _rms(op: Any, grad: Tensor, x: Tensor, shape: Any, w: Any, mask: Any) -> Any:
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    rstd = (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + EPS).rsqrt()
    return op(grad, x, shape, rstd, w, mask)


def _rms_backward(grad: Tensor, x: Tensor, shape: Any, rstd: Tensor, w: Any, mask: Any) -> Any:
    """Stands in for the CUDA kernel."""
    unit, scaled = x * rstd, grad.to(rstd.dtype) * (1 if w is None else w)
    along = (scaled * unit).mean(list(range(-len(shape), 0)), keepdim=True)
    found = (scaled - unit * along) * rstd, (grad * unit).sum_to_size(shape)
    return tuple(g.to(x.dtype) if wanted else None for g, wanted in zip(found, mask, strict=True))


def dense_unless_batched(sample: Sample) -> Sample:
    """With nothing batched, the call reaches PyTorch's kernel, which may refuse other strides.
    So does its forward-mode formula up to torch 2.13, which runs above vmap."""
    others = ["strided", "channels_last"]
    return sample.unless(batched=((),), layout=others).unless(check="vmap(jvp)", layout=others)


def _plus(samples: list[Sample], *extra: object) -> list[Sample]:
    return [replace(sample, args=sample.args + extra) for sample in samples]


def _without(samples: list[Sample], *slots: int) -> list[Sample]:
    return [
        replace(sample, args=tuple(a for i, a in enumerate(sample.args) if i not in slots))
        for sample in samples
    ]


def _eager(sample: Sample) -> Sample:
    """PyTorch's backward operators take saved statistics for constants in their own second
    derivative, and widen their results in forward mode."""
    return sample.unless(check="grad(grad)").unless(check="vmap(jvp)", dtype="mixed")


def _exact(sample: Sample, split: Any, dims: list[int], shape: list[int]) -> Sample:
    """Against the definition: `split(x)` is normalised over `dims`, and w has this `shape`."""

    def norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        centred = split(x) - split(x).mean(dims, keepdim=True)
        unit = centred * (centred.square().mean(dims, keepdim=True) + EPS).rsqrt()
        return unit.view_as(x) * w.view(shape) + b.view(shape)

    def reference(grad: Tensor, x: Tensor, *rest: Any) -> Any:
        w = next(t for t in rest if isinstance(t, Tensor) and t.shape == (max(shape),))
        return torch.func.vjp(norm, x, w, torch.zeros_like(w))[1](grad)

    # That check records PyTorch's own derivative, before any transform is entered.
    sample = sample.unless(check="vmap(backward)")
    return sample.against(reference).only(dtype=["float64", "float32"])


def _layer_raw(mask: list[bool]) -> Sample:
    return S(T(2, 5), T(2, 5), [5], W(2, 1), Var(2, 1), W(5), W(5), mask).no_grad()


def _group_raw(mask: list[bool]) -> Sample:
    return S(X, X, W(2, 2), Var(2, 2), W(4), 2, 4, 5, 2, mask).no_grad()


def _batch_raw(mask: list[bool]) -> Sample:
    return S(X, X, W(4), None, None, W(4), Var(4), True, EPS, mask).no_grad()


# With a bias and no weight, PyTorch's second derivative is wrong. Finite differences check ours.
LAYER = [
    S(T(2, 5), [5], W(5), W(5), EPS).reaches("RowNorm", "RowNormBackward"),
    S(T(2, 3, 4, 5), [4, 5], W(4, 5), None, EPS),
    S(T(4, 19), [19], None, W(19), EPS).unless(check="grad(grad)"),
    S(T(6), [6], None, None, EPS),
    S(T(0, 4), [4], W(4), W(4), EPS),
    S(T(4), [3, 4], None, None, EPS).rejected(),
    S(T(2, 4), [4], W(1), None, EPS).rejected(),
    S(T(2, 4), [4], W(4), W(2, 4), EPS).rejected(),
    S(T(), [], None, None, EPS).rejected(),
]

# (input, weight, bias, running_mean, running_var, training, momentum, eps)
TRAIN = [
    S(X, W(4), W(4), W(4), Var(4), True, 0.1, EPS),
    S(T(2, 3, 2, 4), W(3), W(3), None, None, True, 0.1, EPS),
    S(T(6, 2), None, None, W(2), Var(2), True, 0.3, EPS),
    S(T(1, 2, 19), None, W(2), None, None, True, 0.1, EPS).unless(check="grad(grad)"),
]
EVAL = [
    S(X, W(4), W(4), W(4), Var(4), False, 0.1, EPS),
    S(T(1, 2, 3, 3), None, None, W(2), Var(2), False, 0.1, EPS),
]
BAD_CHANNELS = [
    S(X, W(2), W(4), None, None, True, 0.1, EPS).rejected(),
    S(X, W(4), W(1), None, None, True, 0.1, EPS).rejected(),
    S(X, None, None, W(2), Var(2), False, 0.1, EPS).rejected(),
    S(X, None, None, None, None, False, 0.1, EPS).rejected(),
    S(T(4), None, None, None, None, True, 0.1, EPS).rejected(),
]
INSTANCE = [*TRAIN[:2], S(T(2, 2, 6), None, None, W(2), Var(2), True, 0.3, EPS), TRAIN[3], *EVAL]

CPU_KERNELS = {"_fused_rms_norm_backward": _rms_backward}

SAMPLES: Table = {
    "layer_norm": [
        *LAYER,
        S(T(2, 5), [5], W(5), W(5), EPS)
        .via(_pushed)
        .reaches("RowNormChanges")
        .only(check="kernels"),
    ],
    "native_layer_norm": LAYER,
    "native_layer_norm_backward": [
        _eager(S(T(2, 5), T(2, 5), [5], W(5), W(5), ALL).via(_layer)),
        _eager(S(T(2, 3, 4), T(2, 3, 4), [3, 4], W(3, 4), None, [True, True, False]).via(_layer)),
        _eager(S(T(19), T(19), [19], None, None, [True, False, False]).via(_layer)),
        _exact(S(X, X, [5], W(5), W(5), ALL).via(_layer), lambda x: x, [2], [5]),
        _layer_raw(ALL),
        *(S(T(2, 5), T(2, 5), [5], W(5), W(5), m).via(_layer).no_grad() for m in MASKS[1:-1]),
        S(T(2, 5), T(2, 5), [3, 2, 5], W(1), Var(1), None, None, MASKS[3]).rejected(),
        S(T(2, 5), T(2, 5), [5], W(2, 1), Var(2, 1), W(4), W(5), ALL).rejected(),
    ],
    "group_norm": [
        S(X, 2, W(4), W(4), EPS),
        S(T(2, 4, 17), 2, W(4), W(4), EPS).reaches("ChannelNorm", "ChannelNormBackward"),
        S(T(2, 4, 17), 2, W(4), W(4), EPS)
        .via(_pushed)
        .reaches("ChannelNormChanges")
        .only(check="kernels"),
        S(T(1, 6, 3, 3), 3, W(6), None, EPS),
        S(T(2, 4, 2, 2, 2), 4, None, W(4), EPS),
        S(T(3, 4), 1, None, None, EPS),
        S(T(0, 4, 2), 2, W(4), W(4), EPS),
        S(X, 3).rejected(),
        S(X, 2, W(2)).rejected(),
        S(X, 2, W(4), W(1, 4)).rejected(),
        S(T(4), 2).rejected(),
    ],
    "native_group_norm": [
        dense_unless_batched(S(X, W(4), W(4), 2, 4, 5, 2, EPS)),
        dense_unless_batched(S(T(1, 6, 3, 3), W(6), None, 1, 6, 9, 3, EPS)),
        dense_unless_batched(S(T(3, 4), None, None, 3, 4, 1, 1, EPS)),
        S(X, W(2), None, 2, 4, 5, 2, EPS).rejected(),
        S(X, None, None, 2, 4, 5, 3, EPS).rejected(),
        S(X, None, None, 2, 4, 7, 2, EPS).rejected(),
    ],
    "native_group_norm_backward": [
        S(X, X, W(4), 2, ALL).via(_group),
        S(T(1, 6, 3, 3), T(1, 6, 3, 3), None, 3, [True, False, False]).via(_group),
        _exact(S(X, X, W(4), 2, ALL).via(_group), lambda x: x.reshape(2, 2, 10), [2], [4, 1]),
        _group_raw(ALL),
        *(S(X, X, W(4), 2, m).via(_group).no_grad() for m in MASKS[1:-1]),
        S(X, X, W(2, 1), Var(2, 2), W(4), 2, 4, 5, 2, ALL).rejected(),
    ],
    "batch_norm": _plus(TRAIN + EVAL + BAD_CHANNELS, False),
    "instance_norm": _plus(INSTANCE + BAD_CHANNELS, False),
    "native_batch_norm": TRAIN + EVAL,
    "_native_batch_norm_legit": [TRAIN[0], TRAIN[2], EVAL[0]],
    # The meta kernel widens low-precision running statistics, and the real ones do not.
    "_native_batch_norm_legit_functional": [
        sample.unless(check=["meta", "fake cuda"], dtype=["bfloat16", "float16"])
        for sample in (TRAIN[0], TRAIN[2], EVAL[0])
    ],
    "_native_batch_norm_legit.no_stats": _without([TRAIN[1], TRAIN[3]], 3, 4),
    "_native_batch_norm_legit_no_training _batch_norm_no_update": _without(EVAL, 5),
    "_batch_norm_with_update": _without([TRAIN[0], TRAIN[2]], 5),
    "batch_norm_backward": [
        _eager(S(X, X, W(4), ALL).via(_batch_unified)),
        S(T(6, 2), T(6, 2), W(2), [False, True, False]).requested().via(_batch_unified).no_grad(),
    ],
    "_fused_rms_norm_backward": [
        sample.via(_rms).no_grad().only(dtype=["float64", "float32", "bfloat16", "float16"])
        for sample in (
            S(T(2, 5), T(2, 5), [5], W(5), [True, True]),
            S(T(2, 3, 4), T(2, 3, 4), [3, 4], None, [True, False]),
            S(T(2, 5), T(2, 5), [5], W(5), [False, True]),
        )
    ],
    "native_batch_norm_backward": [
        _eager(S(X, X, W(4), ALL).via(_batch)),
        S(T(6, 2), T(6, 2), None, ALL).via(_batch),
        _eager(S(T(2, 3, 2, 2), T(2, 3, 2, 2), W(3), W(3), Var(3), None, None, False, EPS, ALL)),
        _exact(S(X, X, W(4), ALL).via(_batch), lambda x: x, [0, 2], [4, 1]),
        _batch_raw(ALL),
        *(S(X, X, W(4), m).requested().via(_batch).no_grad() for m in MASKS[1:-1]),
    ],
    "rms_norm": [
        S(T(2, 5), [5], W(5), EPS),
        S(T(2, 3, 4, 5), [4, 5], W(4, 5), EPS),
        S(T(19), [19]),
        S(T(0, 4), [4], W(4), EPS),
        S(T(4), [3, 4]).rejected(),
        S(T(2, 4), [4], W(1)).rejected(),
    ],
}
