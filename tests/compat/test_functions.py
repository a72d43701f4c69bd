"""Derivatives that users write themselves, under the bare transforms."""

import pytest
import torch
import transforms
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.func import functional_call, grad, hessian, vmap
from torch.testing import assert_close

# No derivative here is the true one, so a level that went through the forward method would show.


class Bent(Function):
    @staticmethod
    def forward(ctx, x, gain, slope=3.0):
        y = (x * gain).tanh()
        ctx.slope, ctx.mask = slope, x > 0
        ctx.save_for_backward(x, y, x.cos())
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, y, cosine = ctx.saved_tensors
        assert ctx.needs_input_grad[0]
        return gradient * (ctx.slope * y + x * cosine * ctx.mask), None


class Several(Function):
    @staticmethod
    def forward(ctx, x):
        order, sign = x.argsort(), x.sign()
        ctx.mark_non_differentiable(sign)
        ctx.set_materialize_grads(False)
        return x * 2, "text", order, sign, x + 1

    @staticmethod
    def backward(ctx, gradient, *others):
        assert others == (None,) * 4
        return 5 * gradient


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.clamp_(min=-0.3))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class Reversed(Function):
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Once(Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(once_differentiable(lambda ctx, gradient: 2 * gradient))


class WithTangent(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x.sin()

    backward = jvp = staticmethod(lambda ctx, change: change * ctx.saved_tensors[0].exp())


class Pooled(Function):
    @classmethod
    def forward(cls, ctx, x):
        ctx.shape = x.shape
        return (x.sum(),) * 2

    @classmethod
    def backward(cls, ctx, first, second):
        return (first + 2 * second).expand(ctx.shape) / ctx.shape.numel()


class Scaled(Function):
    """Its output is shared where its gradient is not."""

    @staticmethod
    def forward(ctx, weight, scale):
        ctx.save_for_backward(scale)
        return weight.clone()

    backward = staticmethod(lambda ctx, gradient: (gradient * ctx.saved_tensors[0], None))


class Recomputing(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.tanh(), x, gradient)


@torch.library.custom_op("batchrules_tests::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_vmap(lambda info, dims, x: (cube(x), dims[0]))
cube.register_autograd(
    lambda ctx, gradient: gradient * cube(ctx.saved_tensors[0]).sin(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def several(h):
    doubled, text, order, sign, _ = Several.apply(h)
    return doubled * sign * order * len(text)


def in_place(h):
    InPlace.apply(h)
    return h


STEPS = {
    "saved input, output and attribute": lambda h: Bent.apply(h, 0.5),
    "several outputs": several,
    "in place": in_place,
    "without a vmap rule": Reversed.apply,
    "custom_op": cube,
    "class methods, a size, and one output twice": lambda h: h * sum(Pooled.apply(h)),
}
through = lambda step: lambda w, x: (step(x @ w) * w[0]).sin().sum()


@pytest.mark.parametrize("name", transforms.FIRST_ORDER | transforms.SECOND_ORDER)
@pytest.mark.parametrize("step", STEPS)
def test_the_loops_values(step, name):
    transforms.agree(name, through(STEPS[step]))


@pytest.mark.parametrize("name", transforms.FORWARD_MODE)
def test_forward_mode_uses_the_jvp_method(name):
    transforms.agree(name, through(WithTangent.apply))


@pytest.mark.parametrize("step", [cube, Reversed.apply, lambda h: Bent.apply(h, 0.5)])
def test_forward_mode_without_a_formula_raises(step):
    with pytest.raises(NotImplementedError, match=r"jvp|forward-mode"):
        vmap(hessian(through(step)), (None, 0))(torch.randn(3, 3), torch.randn(2, 3))


@pytest.mark.parametrize("name", transforms.FIRST_ORDER)
def test_once_differentiable(name):
    transforms.agree(name, through(Once.apply))


@pytest.mark.parametrize("name", transforms.FIRST_ORDER)
def test_a_shared_output_and_a_backward_method_that_takes_a_gradient(name):
    transforms.agree(name, lambda w, x: Recomputing.apply(Scaled.apply(w, x) @ x).sum())


def test_once_differentiable_refuses_a_second_derivative():
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad(grad(lambda x: Once.apply(x).sin()))(torch.tensor(0.7))


def test_the_forward_method_runs_once_and_draws_for_each_sample():
    class Noisy(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.noise = torch.rand_like(x)
            return x * ctx.noise

        backward = staticmethod(lambda ctx, gradient: gradient * ctx.noise)

    x = torch.ones(4, 3, requires_grad=True)
    y = vmap(Noisy.apply, randomness="different")(x)
    assert len(y.unique()) == 12
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_custom_operator_in_a_branch():
    yes, no = lambda h: cube(h * h[0].sqrt()), torch.cos
    step = lambda h: torch.cond(h[0] > 0, yes, no, (h,))
    transforms.agree("vmap(grad)", through(step), through(lambda h: (yes if h[0] > 0 else no)(h)))


def test_a_full_backward_hook():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), torch.randn(4, 3)
    weights = {name: each.detach() for name, each in model.named_parameters()}
    run = vmap(grad(lambda w, x: functional_call(model, w, x).sum()), (None, 0))
    expected = 3 * run(weights, x)["0.weight"]
    model[1].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 3,))
    assert_close(run(weights, x)["0.weight"], expected)
    assert_close(run(dict(model.named_parameters()), x)["0.weight"], expected)
