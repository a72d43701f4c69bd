"""One small model of each kind, as a pure function, for the tests of fitting in with PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

import batchrules  # noqa: F401


class LastStep(nn.Module):
    def forward(self, output):
        return output[0][:, -1]


def _mlp():
    return [nn.Linear(5, 6), nn.LayerNorm(6), nn.GELU(), nn.PReLU(6)], (5,)


def _cnn():
    first = [nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU()]
    second = [nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU()]
    return [*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten()], (2, 5, 5)


def _transformer():
    block = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    return [block, nn.RMSNorm(6), nn.Flatten(), nn.Linear(12, 6)], (2, 6)


def _lstm():
    return [nn.LSTM(5, 6, batch_first=True), LastStep()], (2, 5)


KINDS = {"mlp": _mlp, "cnn": _cnn, "transformer": _transformer, "lstm": _lstm}


class Small(NamedTuple):
    module: nn.Module
    shape: tuple[int, ...]

    @classmethod
    def of(cls, kind, seed=0):
        torch.manual_seed(seed)
        layers, shape = KINDS[kind]()
        return cls(nn.Sequential(*layers, nn.Linear(6, 3)).eval(), shape)

    def parameters(self):
        return {name: p.detach() for name, p in self.module.named_parameters()}

    def batch(self, size=4):
        return torch.randn(size, *self.shape), torch.randint(3, (size,))

    def predict(self, parameters, x):
        return functional_call(self.module, parameters, x[None])[0]

    def loss(self, parameters, x, y):
        return F.cross_entropy(self.predict(parameters, x)[None], y[None])

    def per_sample(self, parameters, x, y, **options):
        return vmap(grad(self.loss), in_dims=(None, 0, 0), **options)(parameters, x, y)

    def loop(self, x, y):
        names, parameters = zip(*self.module.named_parameters())
        losses = (F.cross_entropy(self.module(a[None]), b[None]) for a, b in zip(x, y))
        rows = [torch.autograd.grad(loss, parameters) for loss in losses]
        return dict(zip(names, map(torch.stack, zip(*rows))))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)
