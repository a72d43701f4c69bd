"""Convolution in one, two and three dimensions."""

from typing import NamedTuple

import torch

from . import MASKS, S, Sample, T, Table


class Conv(NamedTuple):
    input: tuple[int, ...]
    weight: tuple[int, ...]
    bias: bool = True
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    transposed: bool = False
    output_padding: int = 0
    groups: int = 1

    @property
    def channels(self) -> int:
        return self.weight[1] * self.groups if self.transposed else self.weight[0]

    def options(self) -> tuple[object, ...]:
        values = (self.stride, self.padding, self.dilation, self.output_padding)
        stride, padding, dilation, extra = ([value] * (len(self.weight) - 2) for value in values)
        return stride, padding, dilation, self.transposed, extra, self.groups

    def output(self) -> tuple[int, ...]:
        spans = [self.dilation * (size - 1) + 1 - 2 * self.padding for size in self.weight[2:]]
        pairs = zip(self.input[2:], spans, strict=True)
        if self.transposed:
            sizes = [(size - 1) * self.stride + span + self.output_padding for size, span in pairs]
        else:
            sizes = [(size - span) // self.stride + 1 for size, span in pairs]
        return (self.input[0], self.channels, *sizes)

    def forward(self) -> Sample:
        bias = T(self.channels).param() if self.bias else None
        return S(T(*self.input), T(*self.weight).param(), bias, *self.options())

    def backward(self, mask: list[bool] | None = None) -> Sample:
        mask = mask or [True, True, self.bias]
        tensors = T(*self.output()), T(*self.input), T(*self.weight).param()
        return S(
            *tensors, [self.channels] if self.bias else None, *self.options(), mask
        ).requested()


LAYERS = [
    Conv((2, 2, 7), (4, 2, 3), stride=2, padding=1),
    Conv((1, 3, 5, 4), (4, 3, 3, 3), padding=1),
    Conv((2, 4, 6, 5), (6, 2, 2, 3), bias=False, padding=1, dilation=2, groups=2),
    Conv((1, 4, 5, 5), (4, 1, 3, 3), stride=2, padding=1, groups=4),  # depthwise
    Conv((2, 4, 3, 2), (5, 4, 1, 1), bias=False),  # pointwise
    Conv((1, 2, 3, 4, 3), (2, 2, 2, 3, 1), padding=1),
    Conv((2, 4, 3), (4, 3, 2), stride=2, transposed=True, output_padding=1, groups=2),
    Conv((1, 2, 3, 4), (2, 3, 3, 2), stride=2, padding=1, dilation=2, transposed=True),
    Conv((2, 5, 3, 3), (8, 5, 2, 3)),  # fewer places than filters
    Conv((1, 2, 2, 2, 3), (2, 1, 2, 2, 2), bias=False, transposed=True, groups=2),
]
EMPTY = Conv((0, 2, 4), (4, 2, 3))  # eager kernels check no dtypes here
PLANES = Conv((1, 2, 18), (2, 2, 3))
PLAIN = Conv((2, 2, 5), (4, 2, 3))
DOUBLE_BIAS = (T(2, 2, 5).to(torch.float32), T(4, 2, 3).to(torch.float32), T(4).to(torch.float64))

SAMPLES: Table = {
    "convolution": [
        *(layer.forward() for layer in LAYERS),
        Conv((3, 9, 4), (17, 9, 3)).forward().reaches("Convolution", "FilterGradient"),
        PLANES.forward().reaches("OnPlanes<Convolution>", "OnPlanes<FilterGradient>"),
        EMPTY.forward().unless(dtype="mixed"),
        S(T(1, 2, 5, 6), T(2, 2, 3, 2), None, [2, 1], [0, 2], [1, 2], False, [0, 0], 1),
        S(T(1, 2, 4, 4), T(2, 2, 3, 3), None, [1], [1], [1], False, [0], 1),
        Conv((2, 4, 5), (4, 2, 3)).forward().rejected(),
        Conv((2, 4, 5), (3, 2, 3), groups=2).forward().rejected(),
        Conv((2, 2, 2), (4, 2, 3)).forward().rejected(),
        Conv((2, 5), (4, 2, 3)).forward().rejected(),
        Conv((2, 2, 5), (4, 2, 3), stride=0).forward().rejected(),
        S(T(2, 2, 5), T(4, 2, 3), T(1), *PLAIN.options()).rejected(),
        S(*DOUBLE_BIAS, *PLAIN.options()).rejected(),
    ],
    "_convolution": [S(*LAYERS[i].forward().args, False, False, True, True) for i in (0, 2, 6)],
    "convolution_backward": [
        *(layer.backward() for layer in LAYERS),
        EMPTY.backward().unless(dtype="mixed"),
        *(LAYERS[1].backward(mask).no_grad() for mask in MASKS[1:-1]),
        S(T(2, 4, 3), T(2, 4, 5), T(4, 2, 3), [4], *PLAIN.options(), MASKS[0]).rejected(),
        S(T(4, 3), T(2, 2, 5), T(4, 2, 3), [4], *PLAIN.options(), MASKS[0]).rejected(),
    ],
}
