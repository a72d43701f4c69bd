"""Compositions of torch.func's transforms, each beside the loop that it stands for."""

import torch
from torch.func import grad, hessian, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

import batchrules


def _rows(function):
    return lambda w, x: torch.stack([function(w, row) for row in x])


def _plain_grad(function):
    def gradient(w, x):
        w = w if w.requires_grad else w.detach().requires_grad_()
        return torch.autograd.grad(function(w, x), w, create_graph=True, materialize_grads=True)[0]

    return gradient


def _total(function):
    return lambda w, x: function(w, x).sin().sum()


def _each(function):
    return vmap(function, (None, 0))


def _jacobian(function):
    return lambda w, x: torch.autograd.functional.jacobian(lambda w: function(w, x), w)


def _along_w(function):
    return lambda w, x: jvp(lambda w: function(w, x), (w,), (w.cos(),))[1]


def _by_vjp(function):
    def gradient(w, x):
        value, pull_back = vjp(lambda w: function(w, x), w)
        return pull_back(torch.ones_like(value))[0]

    return gradient


def _first(function):
    return lambda w, x: function(w, x[0])


# Each takes f(w, row) -> scalar, and gives a function of w and all rows: by transforms, by a loop.
FIRST_ORDER = {
    "vmap": (_each, _rows),
    "grad": (lambda f: _first(grad(f)), lambda f: _first(_plain_grad(f))),
    "vmap(grad)": (lambda f: _each(grad(f)), lambda f: _rows(_plain_grad(f))),
    "vmap(vjp)": (lambda f: _each(_by_vjp(f)), lambda f: _rows(_plain_grad(f))),
    "grad(vmap)": (lambda f: grad(_total(_each(f))), lambda f: _plain_grad(_total(_rows(f)))),
    "jacrev(vmap)": (lambda f: jacrev(_each(f)), lambda f: _jacobian(_rows(f))),
    "backward(vmap)": (
        lambda f: _plain_grad(_total(_each(f))),
        lambda f: _plain_grad(_total(_rows(f))),
    ),
    "vmap(vmap(grad))": (
        lambda f: lambda w, x: _each(_each(grad(f)))(w, x.unflatten(0, (2, -1))).flatten(0, 1),
        lambda f: _rows(_plain_grad(f)),
    ),
}
_of_gradients = lambda f: _plain_grad(_total(_rows(_plain_grad(f))))
SECOND_ORDER = {
    "grad(vmap(grad))": (lambda f: grad(_total(_each(grad(f)))), _of_gradients),
    "backward(vmap(grad))": (lambda f: _plain_grad(_total(_each(grad(f)))), _of_gradients),
    "vmap(jacrev(jacrev))": (
        lambda f: _each(jacrev(jacrev(f))),
        lambda f: _rows(_jacobian(_plain_grad(f))),
    ),
}
FORWARD_MODE = {
    "vmap(jvp)": (
        lambda f: _each(_along_w(f)),
        lambda f: _rows(lambda w, x: (_plain_grad(f)(w, x) * w.cos()).sum()),
    ),
    "vmap(hessian)": (lambda f: _each(hessian(f)), lambda f: _rows(_jacobian(_plain_grad(f)))),
}
ALL = FIRST_ORDER | SECOND_ORDER | FORWARD_MODE


def agree(name, function, plain=None):
    """`function(w, row)` under these transforms gives what `plain` gives in a loop."""
    w, x = torch.randn(3, 3, dtype=torch.float64), torch.randn(6, 3, dtype=torch.float64)
    transformed, looped = ALL[name]
    expected = looped(plain or function)(w, x)
    assert expected.abs().sum() > 0
    with batchrules.strict():
        assert_close(transformed(function)(w, x), expected)
