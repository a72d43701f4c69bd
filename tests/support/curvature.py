"""select, covariances, transformed and to, against their meaning in a loop."""

import copy
import pickle

import torch
import torch.nn.functional as F
from per_sample import assert_same, loop_gradients
from projection import project
from reductions import assert_near, flat
from torch import nn

from batchrules import lazy_grad


def patches(layer, images):
    window = layer.kernel_size, layer.dilation, layer.padding, layer.stride
    return F.unfold(images, *window).mT.flatten(0, 1)


def factors_of(layer, a, g):
    """Rows for the weight's two sides, [T, R] and [T, C] for each group, and the gradient's."""
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        pixels = lambda images: images.movedim(1, -1).flatten(0, -2)
        turned = isinstance(layer, nn.ConvTranspose2d)
        sides = (pixels(a), patches(layer, g)) if turned else (pixels(g), patches(layer, a))
        pairs = list(zip(*(side.chunk(layer.groups, 1) for side in sides)))
    else:
        turned, a, g = type(layer).__name__ == "Conv1D", a.flatten(0, -2), g.flatten(0, -2)
        pairs = [(a, g) if turned else (g, a)]
    return [(*pair, pair[turned]) for pair in pairs]


def loop_covariances(model, loss, *batch):
    """From hooks on the layers, in float64."""
    model, sums = copy.deepcopy(model), {}
    names = {parameter: name for name, parameter in model.named_parameters()}

    def add(layer, a, g):
        groups = factors_of(layer, a.double(), g.double())
        kept = [(left[g.any(1)], right[g.any(1)]) for left, right, g in groups]
        left = torch.block_diag(*(left.T @ left for left, _ in kept))
        right = sum(right.T @ right for _, right in kept)
        before = sums.get(names[layer.weight], (0, 0))
        sums[names[layer.weight]] = before[0] + left, before[1] + right

    def hook(layer, inputs, output):
        a = inputs[0].detach().clone()
        output.register_hook(lambda g: add(layer, a, g))

    for layer in model.modules():
        if type(layer).__name__ in ("Linear", "Conv1D", "Conv2d", "ConvTranspose2d"):
            layer.register_forward_hook(hook)
    for i in range(len(batch[0])):
        loss(model, *(t[i : i + 1] for t in batch)).backward()
    return sums


def assert_covariances(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys() and found
    for name, pair in expected.items():
        for actual, wanted in zip(found[name], pair, strict=True):
            assert_near(actual.to(wanted.device), wanted, tolerance)


def as_matrices(gradients):
    return gradients.reshape(len(gradients), gradients.shape[1] if gradients.dim() > 2 else 1, -1)


def assert_result(g, expected, tolerance=1e-4):
    """All its reductions are those of these gradients."""
    rows = flat(expected)
    dense = {name: each.to(expected[name]) for name, each in g.dense().items()}
    assert_same(dense, expected, tolerance)
    assert_near(g.norms().to(rows.device), rows.norm(dim=1), tolerance)
    assert_near(g.gram().to(rows.device), rows @ rows.T, tolerance)
    assert_near(g.dot(expected).to(rows.device), rows @ rows.T, tolerance)
    assert_near(g.project(16, seed=1).to(rows.device), project(expected, 16, 1), tolerance)
    whole = lambda sums: flat({name: total[None].to(rows.device) for name, total in sums.items()})[
        0
    ]
    assert_near(whole(g.sum()), rows.sum(0), tolerance)
    assert_near(whole(g.sum_of_squares()), rows.square().sum(0), tolerance)


def check_transformed(g, expected, tolerance=1e-4):
    for with_left, with_right in (True, True), (True, False), (False, True):
        maps, wanted = {}, dict(expected)
        for name, gradients in expected.items():
            matrices = as_matrices(gradients).double()
            left = torch.randn(3, matrices.shape[1]) if with_left else None
            right = torch.randn(23, matrices.shape[2]) if with_right else None
            maps[name] = left, right
            matrices = left.double() @ matrices if with_left else matrices
            matrices = matrices @ right.double().T if with_right else matrices
            if not with_right and gradients.dim() > 2:
                matrices = matrices.unflatten(2, gradients.shape[2:])
            wanted[name] = (
                matrices if with_left or gradients.dim() > 2 else matrices[:, 0]
            ).float()
        assert_result(g.transformed(maps), wanted, tolerance)


def check_curvature(model, loss, *batch, tables=(), tolerance=1e-4):
    """`tables` are the weights of layers that get no covariances."""
    expected = loop_gradients(model, loss, *batch)
    covariances = loop_covariances(model, loss, *batch)
    kept = lazy_grad(model, loss, strict=True, keep_factors=True)(*batch)
    assert_covariances(kept.covariances(max_side=1000), covariances, tolerance)
    assert kept.covariances().keys() == covariances.keys() - set(tables)
    some = list(expected)[::2]
    for g in kept, lazy_grad(model, loss, strict=True)(*batch):
        assert_result(g.select(some), {name: expected[name] for name in some}, tolerance)
        check_transformed(g, expected, tolerance)
    moved = pickle.loads(pickle.dumps(kept.to("cpu")))
    for g in moved, moved.to(batch[0].device):
        assert_result(g, expected, tolerance)
        assert_covariances(g.covariances(max_side=1000), covariances, tolerance)
