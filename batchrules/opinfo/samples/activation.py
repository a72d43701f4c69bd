"""Activations, softmax and dropout, with their backward operators."""

import torch
from torch import Tensor

from . import Mask, Prob, S, T, Table, Uniform

WIDE = Uniform(-5.0, 5.0, 2, 3)  # crosses the corners at -3 and 3
UNARY = [S(WIDE), S(T())]
BACKWARD = [S(T(2, 3), WIDE), S(T(), T())]


def _slopes_in_range(outputs: list[Tensor], x: Tensor, *_: object) -> bool:
    slopes = outputs[0].double() / x.double()
    return bool(torch.where(x > 0, slopes == 1, (slopes > 0.09) & (slopes < 0.41)).all())


def _masked_and_scaled(outputs: list[Tensor], x: Tensor, p: float, *_: object) -> bool:
    return torch.allclose(outputs[0], x * outputs[1] / (1 - p))


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.func.vjp(lambda x: x * x.sigmoid(), x)[1](grad)[0]


def _mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.func.vjp(lambda x: x * x.exp().log1p().tanh(), x)[1](grad)[0]


# Outside a transform these two stay as PyTorch has them, without a derivative.
TRANSFORMED = {
    "dtype": ["float64", "float32"],
    "check": ["vmap(grad)", "vjp(vmap)", "backward(vmap)", "vmap(jvp)", "jacrev", "grad(grad)"],
}

SAMPLES: Table = {
    "relu relu_ silu silu_ mish mish_ tanh tanh_ sigmoid sigmoid_": UNARY,
    "hardsigmoid hardsigmoid_ hardswish hardswish_": UNARY,
    "gelu gelu_": [*UNARY, S(T(2, 3), approximate="tanh")],
    "threshold threshold_": [S(T(2, 3), 0.25, -1.0), S(T(), 0.25, -1.0)],
    "leaky_relu leaky_relu_": [S(T(2, 3), 0.2), S(T())],
    "elu elu_": [S(T(2, 3), 0.5, 1.5, 2.0), S(T())],
    "softplus": [S(T(2, 3), 2.0, 1.0), S(T())],
    "_prelu_kernel": [S(T(2, 3, 2), T(3, 1)), S(T(), T())],
    "glu": [S(T(2, 4)), S(T(4, 3), 0), S(T()).rejected(), S(T(2, 3)).rejected()],
    "rrelu rrelu_": [
        S(T(2, 3)),
        S(T(2, 3), 0.4, 0.1).rejected(),
    ],
    "rrelu": [S(T(4, 8), 0.1, 0.4, True).holds(_slopes_in_range)],
    "rrelu_with_noise rrelu_with_noise_": [
        S(T(2, 3)).via(lambda op, x: op(x, torch.zeros_like(x)))
    ],
    "tanh_backward sigmoid_backward hardswish_backward": [*BACKWARD, S(T(3), T(2, 1))],
    "hardsigmoid_backward": [*BACKWARD, S(T(3), T(2, 1))],
    "silu_backward": [
        *BACKWARD,
        S(T(3), T(2, 3)),
        *(sample.against(_silu_backward).only(**TRANSFORMED) for sample in BACKWARD),
    ],
    "mish_backward": [
        *BACKWARD,
        S(T(3), T(2, 3)),
        *(sample.against(_mish_backward).only(**TRANSFORMED) for sample in BACKWARD),
    ],
    "gelu_backward": [
        *BACKWARD,
        S(T(3), T(2, 3), approximate="tanh"),
        S(T(2, 3), T(3)).only(dtype="float64"),
    ],
    "threshold_backward hardshrink_backward softshrink_backward": [
        S(T(2, 3), T(2, 3), 0.25),
        S(T(1), T(3), 0.25),
    ],
    "hardtanh_backward": [S(T(2, 3), T(2, 3), -0.5, 0.5), S(T(), T(3), -0.5, 0.5)],
    "logit_backward": [S(T(2, 3), Prob(2, 3)), S(T(), Prob(3), 0.2)],
    "leaky_relu_backward": [S(T(2, 3), T(2, 3), 0.2, False), S(T(), T(3), 0.2, True)],
    "elu_backward": [
        S(T(2, 3), 0.5, 1.5, 2.0, False, T(2, 3)),
        S(T(), 0.5, 1.5, 2.0, True, T(3)),
    ],
    "softplus_backward": [S(T(2, 3), T(2, 3), 2.0, 1.0), S(T(), T(3), 1.0, 20.0)],
    "_prelu_kernel_backward": [S(T(2, 3, 2), T(2, 3, 2), T(3, 1)), S(T(), T(), T())],
    "glu_backward": [S(T(2, 2), T(2, 4), -1), S(T(2, 3), T(4, 3), 0)],
    "glu_jvp": [S(T(2, 2), T(2, 4), T(2, 4), 1)],
    "glu_backward_jvp": [S(T(4), T(2), T(4), T(2), T(4), 0)],
    "rrelu_with_noise_backward": [
        S(T(2, 3), T(2, 3).no_grad(), Prob(2, 3).no_grad(), 0.1, 0.4, training, False).only(
            dtype=["float64", "float32", "bfloat16", "float16"]
        )
        for training in (False, True)
    ],
    "_softmax _log_softmax": [
        S(T(2, 3), -1, False),
        S(T(2, 3, 2), 1, False),
        S(T(), 0, False),
        S(T(0, 2), 0, False),
        S(T(2), 1, False).rejected(),
        S(T(2), -2, False).rejected(),
    ],
    "_softmax_backward_data _log_softmax_backward_data": [
        S(T(*shape), Prob(*shape), dim)
        .via(lambda op, g, y, dim: op(g, y, dim, y.dtype))
        .reaches("SoftmaxBackward")
        for shape, dim in [((2, 3), -1), ((2, 3, 2), 0), ((), 0)]
    ],
    "native_dropout": [
        S(T(4, 8), 0.5, True).holds(_masked_and_scaled),
        S(T(), 0.5, None).holds(_masked_and_scaled),
        S(T(2, 3), 0.5, False),
    ],
    "native_dropout_backward": [S(T(2, 3), Mask(2, 3), 2.0), S(T(), Mask(), 2.0)],
}
