"""Every reduction, against its meaning on the loop's gradients."""

import torch
from per_sample import assert_same, loop_gradients
from projection import project

from batchrules import clipped_grad, lazy_grad


def flat(gradients):
    rows = [g.reshape(len(g), -1) for g in gradients.values()]
    return torch.cat(
        [torch.view_as_real(r).flatten(1) if r.is_complex() else r for r in rows], 1
    ).double()


def weighted(gradients, weights):
    return {k: torch.tensordot(weights.to(g.dtype), g, 1) for k, g in gradients.items()}


def clipped_sum(gradients, max_norm):
    return weighted(gradients, (max_norm / flat(gradients).norm(dim=1)).clamp(max=1))


def assert_near(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


def factored_names(result):
    return {name for name, gradient in result._gradients.items() if gradient.is_factored}


def check_reductions(model, loss, *batch, tolerance=1e-4, strict=True):
    """Returns the result of lazy_grad."""
    expected = loop_gradients(model, loss, *batch)
    rows, size = flat(expected), len(batch[0])
    gradients_of = lazy_grad(model, loss, strict=strict)
    g = gradients_of(*batch)

    assert_near(g.norms(), rows.norm(dim=1), tolerance)
    assert_same(
        g.norms(True),
        {k: flat({k: e}).norm(dim=1).to(g.norms().dtype) for k, e in expected.items()},
        tolerance,
    )
    weights = torch.randn(size)
    assert_same(g.sum(weights), weighted(expected, weights), tolerance)
    assert_same(
        g.sum_of_squares(), {k: e.abs().square().sum(0) for k, e in expected.items()}, 2 * tolerance
    )
    for count in (1, 7):
        queries = {k: e[torch.arange(count) % size] for k, e in expected.items()}
        assert_near(g.dot(queries), rows @ flat(queries).T, tolerance)
    assert_near(g.gram(), rows @ rows.T, tolerance)
    assert_near(g.gram(gradients_of(*(t[1:] for t in batch))), rows @ rows[1:].T, tolerance)
    for dim in (5, 64):
        assert_near(g.project(dim, seed=3), project(expected, dim, 3), tolerance)
    assert_same(g.dense(), expected, tolerance)

    max_norm = float(rows.norm(dim=1).median())
    for chunk_size in (None, 2):
        c = clipped_grad(model, loss, max_norm, chunk_size=chunk_size, strict=strict)(*batch)
        assert_same(c.sum, clipped_sum(expected, max_norm), tolerance)
        assert_near(c.norms, rows.norm(dim=1), tolerance)
        assert_near(c.losses, g.losses, tolerance)
    return g


def length(sums):
    return float(flat({name: total[None] for name, total in sums.items()}).norm())


def assert_bounded(model, loss, batch, max_norm, rounding=1e-5, **options):
    """Each sample alone adds at most the bound, and the batch gives what they add up to."""
    clipped = clipped_grad(model, loss, max_norm, strict=True, **options)
    whole = clipped(*batch)
    max_norm = whole.sensitivity
    alone = [clipped(*(t[i : i + 1] for t in batch)).sum for i in range(len(batch[0]))]
    assert max(map(length, alone)) <= max_norm * (1 + rounding)
    for i in range(len(alone)):
        rest = clipped(*(torch.cat([t[:i], t[i + 1 :]]) for t in batch)).sum
        moved = {name: total.double() - rest[name].double() for name, total in whole.sum.items()}
        assert length(moved) <= max_norm * (1 + len(alone) * rounding)
    return whole


def given_gradient(model, x, grad):
    return (model(x) * grad).sum()
