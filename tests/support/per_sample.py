"""What the tests of per_sample_grad share: the loop that is its specification."""

import copy
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import batchrules


def weighted_sum(output):
    """Uneven weights, so that a normalised output still has a gradient."""
    output = tree_leaves(output)[0].flatten()
    return (output * torch.linspace(-1, 2, len(output)).sin()).sum()


def output_loss(model, *inputs):
    return weighted_sum(model(*inputs))


def loop_gradients(model, loss, *args, **kwargs):
    """Each sample gets a fresh copy of the model and of its inputs."""
    size = next(len(t) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor))
    rows = []
    for i in range(size):
        own = copy.deepcopy(model)
        own.zero_grad()
        sample = tree_map_only(torch.Tensor, lambda t, i=i: t[i : i + 1].clone(), (args, kwargs))
        loss(own, *sample[0], **sample[1]).backward()
        rows.append(
            {
                name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
                for name, p in own.named_parameters()
                if p.requires_grad
            }
        )
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def in_place_loop(model, loss, *batch):
    """On the model itself, whose state goes on from sample to sample."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    losses = (loss(model, *(t[i : i + 1].clone() for t in batch)) for i in range(len(batch[0])))
    rows = [
        torch.autograd.grad(each, list(named.values()), materialize_grads=True) for each in losses
    ]
    return dict(zip(named, map(torch.stack, zip(*rows))))


def assert_same(actual, expected, tolerance=1e-4):
    """The tolerance is relative to the largest element of each parameter's own gradient.

    Some gradients are zero but for rounding, as that of a bias before a norm. So ten roundings of
    the largest gradient are allowed too.
    """
    assert list(actual) == list(expected)
    scales = {name: gradient.abs().max().item() for name, gradient in expected.items()}
    assert max(scales.values()) > 0
    for name, gradient in expected.items():
        rounding = 10 * torch.finfo(gradient.dtype).eps * max(scales.values())
        allowed = tolerance * scales[name] + rounding
        torch.testing.assert_close(
            actual[name],
            gradient,
            rtol=0,
            atol=allowed,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def check(model, loss, *args, tolerance=1e-4, chunk_size=None, **kwargs):
    """per_sample_grad is vectorised, gives the loop's result and changes nothing."""
    expected = loop_gradients(model, loss, *args, **kwargs)
    before = copy.deepcopy((model.state_dict(), args, kwargs))
    gradients_of = batchrules.per_sample_grad(model, loss, strict=True, chunk_size=chunk_size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*BatchNorm in train mode")
        for _ in range(2):  # The second call uses what the first has learnt.
            assert_same(gradients_of(*args, **kwargs), expected, tolerance)
    for now, then in zip(tree_leaves((model.state_dict(), args, kwargs)), tree_leaves(before)):
        assert torch.equal(now, then) if isinstance(now, torch.Tensor) else now == then


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")


def counted(loss):
    """The loss, with a list `runs` that gets an entry at each call."""

    def wrapper(*args, **kwargs):
        wrapper.runs.append(None)
        return loss(*args, **kwargs)

    wrapper.runs = []
    return wrapper


class NumpyDouble(torch.autograd.Function):
    """Its data leaves PyTorch, so no transform can run it."""

    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2
