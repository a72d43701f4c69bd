"""Pairs of steps for research jobs: losses with a derivative, scores by token, and kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, jvp, vjp, vmap

import batchrules

from . import clipping, measure
from .cases import OTHER, OURS
from .contest import Contest
from .measure import Timed
from .methods import Gradients
from .tasks import CLASSES, TASKS

Loss = Callable[[nn.Module, Tensor], Tensor]
Kernel = Callable[[nn.Module, Tensor, Tensor], Tensor]  # -> [B, K, B', K]


def _perceptron(inputs: int, outputs: int) -> nn.Module:
    hidden = [layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.Tanh())]
    return nn.Sequential(nn.Linear(inputs, 256), nn.Tanh(), *hidden, nn.Linear(256, outputs))


def _slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def _penalty(model: nn.Module, x: Tensor) -> Tensor:
    y = model(x.requires_grad_())
    return y.sum() + (_slope(y, x).norm(dim=1) - 1).square().sum()


def _poisson(model: nn.Module, x: Tensor) -> Tensor:
    u = model(x.requires_grad_())
    first = _slope(u, x)
    laplacian = _slope(first[:, 0], x)[:, 0] + _slope(first[:, 1], x)[:, 1]
    return (laplacian - 1).square().sum() + u.square().sum()


def clipped_sum(loss: Loss, inputs: int, size: int = 512) -> Contest:
    torch.manual_seed(0)
    model, x = _perceptron(inputs, 1), torch.randn(size, inputs)
    named = dict(model.named_parameters())

    def plain(x: Tensor) -> Gradients:
        with batchrules.disabled():
            return dict(zip(named, torch.autograd.grad(loss(model, x.detach()), [*named.values()])))

    clipped = batchrules.clipped_grad(model, loss, 1.0, strict=True)
    rows = [plain(row) for row in x[:16].split(1)]
    stored = {name: torch.stack([row[name] for row in rows]) for name in named}
    measure.check(clipped(x[:16]).sum, clipping.clip_and_sum(stored), 0.02, by_sample=False)
    return Contest({OTHER: partial(plain, x), OURS: lambda: clipped(x).sum}, size)


def by_token(count: int, size: int = 32) -> Contest:
    """On the encoder's weight matrices, for so many queries."""
    torch.manual_seed(0)
    task = replace(TASKS["Transformer"](), size=size)
    names = [name for name, p in task.parameters().items() if p.dim() > 1 and "body" in name]
    lazy = batchrules.lazy_grad(task.model, task.loss, strict=True, keep_factors=True)
    gradients = lazy(*task.batch()).select(names)
    whole = partial(gradients.dot, gradients[:count].dense())
    split = partial(whole, by_token=True)
    measure.check({"": split().sum(1)}, {"": whole()}, 1e-3, by_sample=False)
    return Contest({OTHER: whole, OURS: split}, task.size)


def _functional(model: nn.Module) -> tuple[Callable[[Gradients, Tensor], Tensor], Gradients]:
    weights = {name: p.detach() for name, p in model.named_parameters()}
    return lambda weights, x: functional_call(model, weights, x[None])[0], weights


def _by_contraction(model: nn.Module, a: Tensor, b: Tensor) -> Tensor:
    """Both Jacobians are stored, and then multiplied."""
    outputs, weights = _functional(model)
    ours, theirs = (vmap(jacrev(outputs), (None, 0))(weights, x) for x in (a, b))
    pairs = ((ours[name].flatten(2), theirs[name].flatten(2)) for name in weights)
    return torch.stack([torch.tensordot(x, y, ([2], [2])) for x, y in pairs]).sum(0)


def _by_products(model: nn.Module, a: Tensor, b: Tensor) -> Tensor:
    """For each pair of samples and each output, a backward pass and then one in forward mode."""
    outputs, weights = _functional(model)

    def block(x: Tensor, other: Tensor) -> Tensor:
        pull = vjp(lambda weights: outputs(weights, other), weights)[1]
        column = lambda seed: jvp(lambda weights: outputs(weights, x), (weights,), pull(seed))[1]
        found: Tensor = vmap(column, out_dims=1)(torch.eye(CLASSES))
        return found

    kernel: Tensor = vmap(vmap(block, (None, 0), out_dims=1), (0, None))(a, b)
    return kernel


def _convnet() -> nn.Module:
    first, second, third = (nn.Conv2d(channels, 32, 3) for channels in (3, 32, 32))
    head = nn.Linear(32 * 26 * 26, CLASSES)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third, nn.Flatten(), head)


def tangent_kernel(make: Callable[[], nn.Module], shape: tuple[int, ...], size: int) -> Contest:
    """Of a batch with a quarter as many other samples, against the faster of the two recipes."""
    torch.manual_seed(0)
    model, a, b = make(), torch.randn(size, *shape), torch.randn(size // 4, *shape)
    rows_of = batchrules.lazy_jacobian(model, lambda model, x: model(x), strict=True)
    ours = lambda: rows_of(a).gram(rows_of(b)).view(len(a), CLASSES, len(b), CLASSES)

    def stock(recipe: Kernel) -> Tensor:
        with batchrules.disabled():
            return recipe(model, a, b)

    recipes: list[Timed] = []
    for recipe in _by_contraction, _by_products:
        measure.check({"": ours()}, {"": stock(recipe)}, 0.02, by_sample=False)
        recipes.append(partial(stock, recipe))
    return Contest(
        {OTHER: min(recipes, key=lambda step: measure.lap(step, "cpu")), OURS: ours}, size
    )


_MLP = partial(_perceptron, 64, CLASSES)
JOBS: dict[str, Callable[[], Contest]] = {
    "Clipped sum of a gradient penalty, against a plain step": partial(clipped_sum, _penalty, 16),
    "Clipped sum of a Laplacian, against a plain step": partial(clipped_sum, _poisson, 2),
    "Scores by token for one query, against `dot`": partial(by_token, 1),
    "Scores by token for eight queries, against `dot`": partial(by_token, 8),
    "NTK of an MLP, against PyTorch's faster recipe": partial(tangent_kernel, _MLP, (64,), size=32),
    "NTK of a CNN, against PyTorch's faster recipe": partial(
        tangent_kernel, _convnet, (3, 32, 32), size=20
    ),
}
