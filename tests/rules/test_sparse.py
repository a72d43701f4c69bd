"""Products with a sparse matrix that all samples share."""

import pytest
import torch
import torch.nn.functional as F
from against_loop import assert_like_loop, loop, randn
from torch.func import grad, hessian, jacfwd, vmap
from torch.testing import assert_close

import batchrules

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]
# Of a matrix [4, 5] and x: [5, 3].
PRODUCTS = {
    "matmul": lambda a, x: a @ x,
    "mm": torch.mm,
    "sparse.mm": torch.sparse.mm,
    "vector": lambda a, x: a @ x[:, 0],
    "mv": lambda a, x: torch.mv(a, x[:, 0]),
    "on the right": lambda a, x: x[1:].T @ a,
    "addmm": lambda a, x: torch.addmm(x[0], a, x, beta=2, alpha=3),
    "sparse.addmm": lambda a, x: torch.sparse.addmm(x[1:], a, x),
    "weight": lambda a, x: F.linear(x.T, a, x[1:, 0]),
    "input": lambda a, x: F.linear(a, x.T),
}


def matrix():
    return randn(4, 5) * (torch.rand(4, 5) < 0.5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_agrees_with_the_dense_product(name, layout):
    dense, x = matrix(), randn(2, 5, 3)
    sparse = dense.to_sparse(layout=layout)
    f = lambda x: PRODUCTS[name](sparse, x)
    g = lambda x: (PRODUCTS[name.removeprefix("sparse.")])(dense, x)
    if name == "sparse.addmm":
        g = lambda x: x[1:] + dense @ x
    loss = lambda f: lambda x: f(x).sin().sum()
    for transform in (lambda f: f, jacfwd, lambda f: grad(loss(f)), lambda f: hessian(loss(f))):
        with batchrules.strict():
            assert_close(vmap(transform(f))(x), loop(transform(g))(x))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cotangents_through_a_product_outside_the_transforms(layout):
    x = randn(5, 3).requires_grad_()
    y = (matrix().to_sparse(layout=layout) @ x).sin()
    assert_like_loop(lambda v: torch.autograd.grad(y, x, v, retain_graph=True), randn(2, 4, 3))


def test_a_matrix_that_is_written_before_the_backward_pass_is_refused():
    sparse, x = matrix().to_sparse(), randn(2, 5, 3).requires_grad_()
    y = vmap(lambda x: sparse @ x)(x)
    sparse.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_learned_matrix_still_gets_its_gradient():
    dense, x = matrix(), randn(5, 3)
    found = grad(lambda a: torch.sparse.mm(a, x).sum())(dense.to_sparse())
    assert_close(found.to_dense(), x.sum(1) * (dense != 0))
