"""The other users of vmap's rules: Jacobians, Hessians, ensembles and custom operators."""

import functorch
import pytest
import torch
import torch.nn.functional as F
from small_models import KINDS, Small, assert_close
from torch.autograd import functional
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, stack_module_state, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

import batchrules


@pytest.fixture(params=KINDS)
def small(request):
    with batchrules.strict():
        yield Small.of(request.param)


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_jacobians(small, jacobian):
    x, _ = small.batch(2)
    predict = lambda x: small.module(x[None])[0]
    expected = torch.stack([functional.jacobian(predict, row) for row in x])
    assert_close(jacobian(predict)(x[0]), expected[0])
    assert_close(vmap(jacobian(predict))(x), expected)


def test_hessian(small):
    x, y = small.batch(1)
    loss = lambda x: F.cross_entropy(small.module(x), y)
    with sdpa_kernel(SDPBackend.MATH):  # PyTorch's fused attention has no second derivative.
        expected = functional.hessian(loss, x)
    assert_close(hessian(loss)(x), expected)


def test_chunk_size(small):
    x, y = small.batch(5)
    assert_close(small.per_sample(small.parameters(), x, y, chunk_size=2), small.loop(x, y))


@pytest.mark.parametrize("kind", KINDS)
def test_ensemble(kind):
    members = [Small.of(kind, seed) for seed in range(3)]
    x, y = members[0].batch()
    parameters, buffers = stack_module_state([member.module for member in members])
    loss = lambda *state: F.cross_entropy(functional_call(members[0].module, state, x), y)
    rows = [member.loop(x, y) for member in members]
    expected = {name: torch.stack([row[name].mean(0) for row in rows]) for name in parameters}
    with batchrules.strict():
        assert_close(vmap(grad(loss))(parameters, buffers), expected)
        vmap(loss)(parameters, buffers).sum().backward()
    assert_close({name: p.grad for name, p in parameters.items()}, expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("kind", KINDS)
def test_batched_cotangents_of_ordinary_autograd(kind):
    small = Small.of(kind)
    x, y = small.batch()
    names, parameters = zip(*small.module.named_parameters())
    losses = F.cross_entropy(small.module(x), y, reduction="none")
    actual = torch.autograd.grad(losses, parameters, torch.eye(len(x)), is_grads_batched=True)
    assert_close(dict(zip(names, actual)), small.loop(x, y))


def test_inference_mode(small):
    x, _ = small.batch()
    with torch.inference_mode():
        actual = vmap(small.predict, in_dims=(None, 0))(small.parameters(), x)
    assert_close(actual, small.module(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_functorch_names(small):
    x, y = small.batch()
    function, parameters, buffers = functorch.make_functional_with_buffers(small.module)
    loss = lambda p, x, y: F.cross_entropy(function(p, buffers, x[None]), y[None])
    actual = functorch.vmap(functorch.grad(loss), (None, 0, 0))(parameters, x, y)
    assert_close(actual, tuple(small.loop(x, y).values()))


class Generated(torch.autograd.Function):
    """A layer norm whose derivative is, on purpose, not the true one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return F.layer_norm(x, x.shape[-1:])

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad * F.silu(ctx.saved_tensors[0])


class HandBatched(Generated):
    generate_vmap_rule = False

    @staticmethod
    def vmap(info, in_dims, x):
        return HandBatched.apply(x.movedim(in_dims[0], 0)), 0


@pytest.mark.parametrize("function", [Generated, HandBatched])
def test_an_autograd_function(function):
    x = torch.randn(3, 5, requires_grad=True)
    loss = lambda x: function.apply(F.gelu(x)).sin().sum()
    with batchrules.strict():
        assert_close(vmap(grad(loss))(x), torch.autograd.grad(loss(x), x)[0])


@torch.library.custom_op("batchrules_tests::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(-1)


@running_sum.register_vmap
def _(info, in_dims, x):
    return running_sum(x.movedim(in_dims[0], 0)), 0


def test_a_registered_vmap_rule():
    x = torch.randn(5, 3)
    function = lambda x: running_sum(F.layer_norm(x, (5,))).softmax(-1)
    with batchrules.strict():
        assert_close(vmap(function, in_dims=1)(x), function(x.T))


@pytest.mark.parametrize("inner", [jacrev, jacfwd])
@pytest.mark.parametrize("outer", [jacrev, jacfwd])
def test_hessian_of_a_determinant_where_singular_values_tie(outer, inner):
    tied = torch.stack([torch.eye(3), 1e-3 * torch.eye(3).roll(1, 0), torch.randn(3, 3)]).double()
    by_formula = lambda a: a[0] @ torch.linalg.cross(a[1], a[2])
    expected = torch.stack([functional.hessian(by_formula, a) for a in tied])
    with batchrules.strict():
        assert_close(vmap(outer(inner(torch.det)))(tied), expected)


@pytest.mark.parametrize("quantile", [torch.quantile, torch.nanquantile])
def test_a_quantile_out_of_range_is_refused_under_grad(quantile):
    with pytest.raises(RuntimeError, match=r"quantile.*range \[0, 1\]"):
        vmap(grad(quantile))(torch.randn(2, 5), torch.tensor([0.5, -0.1]))


def test_a_singular_matrix_keeps_its_gradient_beside_regular_ones():
    matrices = torch.diag_embed(torch.tensor([[2.0, 3.0, 0.0], [1.0, 1.0, 1.0]])).requires_grad_()
    expected = torch.diag_embed(torch.tensor([[0.0, 0.0, 6.0], [1.0, 1.0, 1.0]]))
    assert_close(vmap(grad(torch.det))(matrices), expected)


@pytest.mark.parametrize("bias", [False, True])
def test_cotangents_through_an_lstm_outside_the_transforms(bias):
    layer, x = torch.nn.LSTM(3, 4, 2, bias, bidirectional=True), torch.randn(5, 2, 3)
    y, seeds = layer(x)[0], torch.randn(3, 5, 2, 8)
    pull = lambda seed: torch.autograd.grad(y, list(layer.parameters()), seed, retain_graph=True)
    with batchrules.strict():
        found = vmap(pull)(seeds)
    torch.testing.assert_close(found, [torch.stack(each) for each in zip(*map(pull, seeds))])
