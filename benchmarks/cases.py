"""Pairs of steps: a feature off and on, and the cases in which we lose."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import batchrules
from batchrules._loader import library

from . import clipping, measure, methods
from .contest import Contest
from .measure import Timed
from .methods import Gradients, Step
from .tasks import TASKS, Task, Unavailable, resized

OFF, ON, OTHER, OURS = "Off", "On", "Other way", "batchrules"
_SAMPLES, _TOKENS = 8, 64


def _token_network(weight_of_padding: float) -> Step:
    """A clipped sum, of a loss that gives the second half of each sample's tokens this weight."""
    torch.manual_seed(0)
    blocks = [(nn.Linear(384, 1024), nn.GELU(), nn.Linear(1024, 384)) for _ in range(2)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    weights = torch.where(torch.arange(_TOKENS) < _TOKENS // 2, 1.0, weight_of_padding)
    loss = lambda model, x: (model(x).square().mean(-1) * weights).sum()
    clipped = batchrules.clipped_grad(model, loss, 1.0, strict=True)
    inputs = torch.randn(_SAMPLES, _TOKENS, 384)
    return lambda: clipped(inputs).sum


def _switched(off: Step, on: Step) -> Contest:
    measure.check(on(), off(), 1e-3, by_sample=False)
    return Contest({OFF: off, ON: on}, _SAMPLES)


def _amx() -> Contest:
    if not library.allow_amx(True):
        raise Unavailable("a processor with AMX")
    step = _token_network(1.0)

    def without() -> Gradients:
        library.allow_amx(False)
        try:
            return step()
        finally:
            library.allow_amx(True)

    return _switched(without, step)


def _zero_tokens() -> Contest:
    """A tiny weight in place of zero leaves the same sum, and nothing to skip."""
    return _switched(_token_network(1e-6), _token_network(0.0))


def _secure_mode(draw: Callable[[Any], object]) -> Contest:
    from batchrules.opacus._randomness import Randomness  # It needs Opacus.

    step = lambda secure: draw(Randomness(None, secure))
    return Contest({OFF: partial(step, False), ON: partial(step, True)}, 1)


def _secure_noise() -> Contest:
    total = torch.zeros(10**6)
    return _secure_mode(lambda source: source.noised(total, 1.0))


def _secure_sampling() -> Contest:
    return _secure_mode(lambda source: source.chosen(10**6, 1e-3))


def _one_sample() -> Contest:
    task = resized(TASKS["CNN"](), 0)
    plain = clipping.CLIPPED.base.prepare(task)
    return Contest({OTHER: plain, OURS: clipping.clipped_grad(task)}, task.size)


def _first_call() -> Contest:
    task = TASKS["CNN"]()
    steps: dict[str, Timed] = {
        OTHER: clipping.clipped_grad(task),
        OURS: lambda: clipping.clipped_grad(task)(),
    }
    return Contest(steps, task.size)


class _ScaledByNumpy(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / float(x.detach().numpy().max())


def _looping() -> Contest:
    tiny = TASKS["Tiny MLP"]()
    task = Task(nn.Sequential(_ScaledByNumpy(), tiny.model), tiny.draw, tiny.size)
    ours = partial(batchrules.per_sample_grad(task.model, task.loss), *task.batch())
    loop = methods.STORED.loop.prepare(task)
    measure.check(ours(), loop(), task.tolerance, by_sample=True)
    return Contest({OTHER: loop, OURS: ours}, task.size)


def _against_stock(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Contest:
    def run(setting: Callable[[], object]) -> Tensor:
        setting()
        try:
            return mapped(inputs)
        finally:
            batchrules.enable()

    mapped = torch.vmap(function)
    stock, ours = partial(run, batchrules.disable), partial(run, batchrules.enable)
    torch.testing.assert_close(ours(), stock())
    return Contest({OTHER: stock, OURS: ours}, len(inputs))


def _hessians() -> Contest:
    layers = nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    model = nn.Sequential(*layers).requires_grad_(False)
    return _against_stock(torch.func.jacrev(torch.func.jacrev(model)), torch.randn(64, 16))


def _few_elements() -> Contest:
    weight = torch.randn(4, 4)

    def layers(x: Tensor) -> Tensor:
        for _ in range(20):
            x = nn.functional.linear(x, weight).softmax(-1)
        return x

    return _against_stock(layers, torch.randn(2, 4))


FEATURES = {
    "AMX": _amx,
    "Skipping zero tokens, half of them padding": _zero_tokens,
    "`secure_mode`, noise for a million weights": _secure_noise,
    "`secure_mode`, sampling from a million records": _secure_sampling,
}
LOSSES = {
    "Clipped sum of one sample of the CNN, against a plain step": _one_sample,
    "First clipped sum of the CNN, against a later one": _first_call,
    "Tiny MLP that must loop, against a hand-written loop": _looping,
    "`jacrev` twice through a small MLP, against PyTorch's rules": _hessians,
    "40 operators on four elements, against PyTorch's rules": _few_elements,
}
