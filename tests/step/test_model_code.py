"""per_sample_grad on code as people write it: closures, caches, hooks, handlers and Functions."""

import copy
import functools
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from per_sample import (
    assert_same,
    check,
    counted,
    in_place_loop,
    loop_gradients,
    needs_torchscript,
    output_loss,
)
from torch import nn

from batchrules import per_sample_grad
from batchrules._compat import _torch

pytestmark = pytest.mark.any_device


@pytest.fixture
def net():
    return nn.Sequential(nn.Linear(3, 6), nn.Softsign(), nn.Linear(6, 2))


@pytest.fixture
def x():
    return torch.randn(5, 3)


def vectorised(model, loss, *batch):
    """For losses that refer to this very model, so that the loop cannot copy it."""
    expected = in_place_loop(model, loss, *batch)
    gradients_of = per_sample_grad(model, loss, strict=True)
    for _ in range(2):
        assert_same(gradients_of(*batch), expected)


# Parameters keep their identity.


@pytest.mark.parametrize("during", [False, True])
def test_a_profiler_may_refer_to_the_parameters(during):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    loss = lambda model, x: model(x).square().sum()
    gradients_of = per_sample_grad(model, loss, strict=True)
    expected = gradients_of(x)
    state = lambda: [(p._cdata, sys.getrefcount(p)) for p in model.parameters()]
    before = state()
    with torch.profiler.profile(record_shapes=True) as profile:
        found = gradients_of(x) if during else model(x).detach()
    torch.testing.assert_close(found if during else gradients_of(x), expected)
    assert state() == before and profile.events()


def test_parameters_as_keys(net, x):
    rates = {net[0].weight: 0.5, net[2].bias: 2.0}
    penalty = lambda m: sum(rates.get(p, 0) * p.abs().sum() for p in m.parameters())
    vectorised(net, lambda m, x: output_loss(m, x) + penalty(m), x)


def test_a_parameter_in_a_closure(net, x):
    weight = net[0].weight
    vectorised(net, lambda m, x: output_loss(m, x) + weight.square().sum(), x)


def test_an_inner_gradient_by_a_saved_list(net, x):
    saved = list(net.parameters())
    slopes = lambda m, x: torch.autograd.grad(output_loss(m, x), saved, create_graph=True)
    vectorised(net, lambda m, x: sum(slope.sin().sum() for slope in slopes(m, x)), x)


def test_hooks_run_in_an_inner_backward_pass(net, x):
    net[0].weight.register_hook(torch.tanh)
    slope = lambda m, x: torch.autograd.grad(output_loss(m, x), m[0].weight, create_graph=True)[0]
    vectorised(net, lambda m, x: slope(m, x).square().sum(), x)


def test_the_loss_reads_an_earlier_grad(net, x):
    net[2].bias.grad = before = torch.tensor([2.0, -1.0])
    vectorised(net, lambda m, x: (m(x) @ m[2].bias.grad).sum(), x)
    assert net[2].bias.grad is before and net[2].weight.grad is None


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
def test_a_backward_call_in_the_loss_leaves_no_grad(net, x):
    def loss(model, x):
        model(x).sum().backward()
        return output_loss(model, x)

    net[2].bias.grad = torch.ones(2)
    assert_same(per_sample_grad(net, loss)(x), loop_gradients(net, output_loss, x))
    assert net[2].bias.grad.tolist() == [1, 1] and net[0].weight.grad is None


@pytest.mark.parametrize("held", ["by the model", "by the loss"])
def test_a_derivative_by_shared_points(net, x, held):
    points = torch.randn(4, 3, requires_grad=True)
    if held == "by the model":
        net.points = points

    def loss(model, x):
        (slope,) = torch.autograd.grad(
            model(points).sum(), points, create_graph=True, materialize_grads=True
        )
        return output_loss(model, x) * slope.square().sum()

    vectorised(net, loss, x)
    assert points.grad is None


def test_a_view_that_was_made_before_the_call(net, x):
    turned = net[0].weight.T
    loss = lambda m, x: output_loss(m, x) + (x @ turned).sin().sum()
    with pytest.warns(UserWarning, match="0.weight is used through a tensor"):
        assert_same(per_sample_grad(net, loss)(x), in_place_loop(net, loss, x))


def test_inside_autocast_that_has_cached_the_weights(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        expected = in_place_loop(net, output_loss, x)
        assert_same(per_sample_grad(net, output_loss, strict=True)(x), expected, 2e-2)


# Errors that the model catches.


@pytest.mark.parametrize("bad", [0, 2, 4])
def test_one_sample_takes_the_handler(net, bad):
    def loss(model, x, kernel):
        try:
            factor = torch.linalg.cholesky(kernel)
        except RuntimeError:
            factor = kernel
        return output_loss(model, x) * factor.sum()

    batch = torch.randn(5, 3), torch.full((5, 1, 1), 4.0).index_fill(0, torch.tensor(bad), -1)
    gradients_of = per_sample_grad(net, runs := counted(loss))
    with pytest.warns(UserWarning, match="catches an error"):
        assert_same(gradients_of(*batch), loop_gradients(net, loss, *batch))
    runs.runs.clear()
    gradients_of(batch[0], batch[1].abs())
    assert len(runs.runs) == 2  # One such batch does not condemn the next. One is the check.


def test_an_error_that_every_sample_catches_costs_nothing(net, x):
    def loss(model, x):
        turned = model[0](x).view(2, 3).T
        try:
            return output_loss(model[2], turned.view(6))
        except RuntimeError:
            return output_loss(model[2], turned.reshape(6))

    check(net, loss, x)


# Writes.


class ActNorm(nn.Module):
    def __init__(self, flag):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))
        self.register_buffer("done", torch.tensor(0)) if flag == "buffer" else setattr(
            self, "done", 0
        )

    def forward(self, x):
        if not self.done:
            self.scale.data.div_(x.detach().std(1)[0])
            self.done += 1
        return x * self.scale


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("flag", ["buffer", "attribute"])
def test_a_layer_initialises_itself_once(flag, chunk_size):
    model, x = ActNorm(flag), torch.randn(4, 6, 3)
    twin = copy.deepcopy(model)
    gradients_of = per_sample_grad(model, output_loss, strict=True, chunk_size=chunk_size)
    for _ in range(2):
        assert_same(gradients_of(x), in_place_loop(twin, output_loss, x))
        assert torch.equal(model.scale, twin.scale) and model.done == 1
        for each in (model, twin):
            each.scale.data += 0.25  # A step of training, which must last.


@pytest.mark.parametrize("settles", [True, False])
def test_a_forward_pass_that_changes_a_weight(net, x, settles):
    def loss(model, x):
        with torch.no_grad():
            model[0].weight.clamp_(-0.2, 0.2) if settles else model[0].weight.mul_(0.9)
        return output_loss(model, x)

    twin = copy.deepcopy(net)
    expected = in_place_loop(twin, loss, x)
    if settles:
        assert_same(per_sample_grad(net, loss, strict=True)(x), expected)
    else:
        with pytest.warns(UserWarning, match="changes a parameter"):
            assert_same(per_sample_grad(net, loss)(x), expected)
    assert torch.equal(net[0].weight, twin[0].weight)


def test_an_embedding_with_max_norm():
    model, ids = nn.Embedding(20, 3, max_norm=0.5), torch.arange(12).view(4, 3)
    expected = in_place_loop(copy.deepcopy(model), output_loss, ids)
    assert_same(per_sample_grad(model, output_loss, strict=True)(ids), expected)


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
@pytest.mark.parametrize("write", [lambda x: x.data.add_(1), lambda x: x.detach()[0].neg_()])
def test_a_hidden_write_reaches_only_a_copy_of_the_batch(net, x, write):
    def loss(model, x):
        write(x)
        return output_loss(model, x if x[0, 0] > 0 else -x)

    before = x.clone()
    assert_same(per_sample_grad(net, loss)(x), loop_gradients(net, loss, before))
    assert torch.equal(x, before)


def test_state_that_shares_memory_still_does(net, x):
    net.register_buffer("whole", torch.ones(6))
    net.tail = net.whole[3:]

    def loss(model, x):
        model.tail.add_(x[0])
        return output_loss(model[2], model[0](x) * model.whole.clone())

    check(net, loss, x)
    assert net.whole.tolist() == [1] * 6


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
@pytest.mark.parametrize("size", [3, 2**20 + 1])
@pytest.mark.parametrize("how", ["data", "in place"])
def test_state_that_only_a_later_sample_writes(net, size, how):
    def loss(model, x):
        if x[0, 0] > 0 and how == "data":
            model.bank.data = model.bank + x.sum()
        elif x[0, 0] > 0:
            model.bank[:3] += x[0]
        return output_loss(model, x) * model.bank[1].clone()

    net.register_buffer("bank", torch.ones(size))
    x = torch.randn(4, 3).abs() * torch.tensor([[-1], [1], [1], [-1]])
    assert_same(per_sample_grad(net, loss)(x), loop_gradients(net, loss, x))
    assert net.bank.eq(1).all()


def test_state_that_is_only_read_is_not_copied(net, x):
    def loss(model, x):
        addresses.append(_torch.address_of(model.mask))
        model.count += x.sum()
        return output_loss(model, torch.zeros(1, 3).copy_(x)) * model.mask[0]

    addresses = []
    net.register_buffer("mask", torch.ones(4))
    net.register_buffer("count", torch.ones(()))
    per_sample_grad(net, loss, strict=True)(x)
    assert set(addresses[1:]) == {_torch.address_of(net.mask)}  # The first run is the check.


def test_gradients_that_overlap_can_be_scaled_in_place():
    model = nn.ParameterDict({"places": torch.randn(5, 2), "last": torch.randn(1, 2)})
    loss = lambda m, x: (torch.cat([x[0], m["last"]]) + m["places"]).cos().sum()
    x = torch.randn(3, 4, 2)
    gradients = per_sample_grad(model, loss)(x)
    torch._foreach_mul_(list(gradients.values()), 3)
    assert_same(gradients, {k: 3 * g for k, g in loop_gradients(model, loss, x).items()})


# Nothing transformed outlives a call.


def test_what_a_model_keeps_elsewhere_is_plain_afterwards(net, x):
    kept = types.SimpleNamespace(table=torch.arange(3.0), seen=[])
    ramp = functools.lru_cache(lambda n: torch.ones(n).cumsum(0))

    def loss(model, x):
        kept.table = kept.table.to(x.device)
        scratch = torch.empty(1, 3)
        scratch[0] = x[0] * kept.table * ramp(3)
        kept.seen.append(scratch)
        return output_loss(model, scratch)

    gradients_of = per_sample_grad(net, loss, strict=True)
    for _ in range(2):
        ramp.cache_clear()
        gradients_of(x)
    assert copy.deepcopy(ramp(3)).tolist() == [1, 2, 3]
    assert copy.deepcopy(kept).table.tolist() == [0, 1, 2]
    assert torch.equal(kept.seen[-1], x[-1:] * kept.table * ramp(3))


class Accumulates(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.total, self.calls = nn.Linear(3, 3), torch.ones(1, 3), 0

    def forward(self, x):
        self.calls += 1
        self.total = self.total + x * self.calls
        return self.inner(self.total)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@needs_torchscript
def test_attributes_of_a_scripted_module(x):
    model = Accumulates()
    scripted = torch.jit.script(copy.deepcopy(model))
    actual = per_sample_grad(scripted, output_loss, strict=True)(x)
    assert_same(actual, loop_gradients(model, output_loss, x))
    assert scripted.calls == 0 and scripted.total.tolist() == [[1, 1, 1]]


def test_a_long_container_loses_only_what_was_appended(net, x):
    net.log, net.words = list(range(1000)), dict.fromkeys(range(1000))

    def loss(model, x):
        model.log.append(x)
        model.words[len(model.words)] = x
        return output_loss(model, x) * len(model.log) * len(model.words)

    check(net, loss, x)
    assert net.log == list(net.words) == list(range(1000))


@pytest.mark.parametrize("called_before", [False, True])
def test_a_compiled_model_runs_eagerly_and_stays_compiled(net, x, called_before):
    torch.compiler.reset()
    model = torch.compile(net, backend="aot_eager")
    if called_before:
        model(x)
    expected = {f"_orig_mod.{k}": g for k, g in loop_gradients(net, output_loss, x).items()}
    assert_same(per_sample_grad(model, output_loss, strict=True)(x), expected)
    assert "Compiled" in type(model(x).grad_fn).__name__


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_suit_cudnn(kind, monkeypatch):
    """It needs data pointers to flatten weights, and has no backward pass in eval mode."""
    layer, x = kind(3, 2, num_layers=2, dropout=0.5).eval(), torch.randn(4, 5, 3)
    expected = loop_gradients(layer, output_loss, x)
    name, modes = kind.__name__.lower(), []
    operator = getattr(torch._VF, name)
    spy = lambda *args: modes.append(args[5:7]) or operator(*args)
    monkeypatch.setattr(torch._VF, name, spy, raising=False)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda m: m.weight_ih_l0.data_ptr())
    loss = lambda model, x: model.flatten_parameters() or output_loss(model, x)
    assert_same(per_sample_grad(layer, loss, strict=True)(x), expected)
    assert set(modes) == {(0, True)} and not layer.training and layer.dropout == 0.5


# What needs no loop.


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, width=1.0):
        ctx.width = width
        ctx.save_for_backward(x.abs())
        return (x > 0).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad / (ctx.width + ctx.saved_tensors[0]), None


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: -grad)


@torch.library.custom_op("batchrules_tests::bent", mutates_args=())
def bent(x: torch.Tensor) -> torch.Tensor:
    return x.sinh()


bent.register_vmap(lambda info, dims, x: (bent(x), dims[0]))
bent.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cosh(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
STEPS = {
    "old style": lambda h: Spike.apply(h, 2.0),
    "bound beforehand": functools.partial(lambda apply, h: apply(h, 0.5), Spike.apply),
    "without a vmap rule": Reversed.apply,
    "custom_op": bent,
    "tensor of elements": lambda h: h * torch.tensor([[h[0, 1].detach(), 2, *h[0, :4].detach()]]),
    "cond": lambda h: torch.cond(h.sum() > 0, lambda t: t.tanh(), lambda t: t.exp(), (h,)),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_that_pytorchs_vmap_refuses(net, x, name):
    check(net, lambda m, x: output_loss(m[2], STEPS[name](m[0](x))), x)


def test_a_full_backward_hook(net, x):
    net[2].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 3,))
    vectorised(net, output_loss, x)


@pytest.mark.parametrize("kind", [torch.distributions.Beta, torch.distributions.Gamma])
def test_reparameterised_draws(net, kind):
    loss = lambda m, x: kind(*m(x).exp().T).rsample().sum()
    gradients = per_sample_grad(net, loss, strict=True)(torch.ones(5, 3))["2.bias"]
    assert gradients.isfinite().all() and len(gradients.unique(dim=0)) == 5


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.cpu_only
def test_a_sparse_adjacency(net, layout):
    net.register_buffer("edges", torch.ones(4, 4).triu().to_sparse(layout=layout))
    vectorised(
        net, lambda m, x: torch.sparse.mm(m.edges, m(x[0])).sin().sum(), torch.randn(3, 4, 3)
    )


def test_tensordict(net, x):
    tensordict = pytest.importorskip("tensordict")
    net[0].extra = tensordict.TensorDictParams(
        tensordict.TensorDict({"gain": nn.Parameter(torch.ones(3))})
    )
    loss = lambda m, x: output_loss(m, x * m[0].extra["gain"])
    batch = tensordict.TensorDict({"inner": {"x": x}}, [len(x)])
    actual = per_sample_grad(net, lambda m, b: loss(m, b[0]["inner", "x"]), strict=True)(batch)
    assert_same(actual, in_place_loop(net, loss, x))


# has_aux.


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(
    "factor", [lambda x: 1, lambda x: 1 + bool(x[0, 0] > 0), lambda x: len(x.unique())]
)
def test_aux_comes_last_with_a_row_a_sample(net, x, factor, chunk_size):
    def loss(model, x):
        logits = model(x)
        return F.logsigmoid(logits).sum() * factor(x), {"logits": logits[0], "same": torch.ones(2)}

    options = {"has_aux": True, "chunk_size": chunk_size}
    gradients, losses, aux = per_sample_grad(net, loss, return_losses=True, **options)(x)
    assert_same(gradients, loop_gradients(net, lambda m, x: loss(m, x)[0], x))
    torch.testing.assert_close(aux, {"logits": net(x), "same": torch.ones(5, 2)})
    assert losses.shape == (5,) and not aux["logits"].requires_grad
    assert per_sample_grad(net, loss, **options)(x[:0])[1]["logits"].shape == (0, 2)


@pytest.mark.parametrize(
    ("aux", "message"),
    [
        (lambda loss, x: loss, "must return a pair"),
        (lambda loss, x: (loss, "text"), "must hold tensors, not str"),
        (lambda loss, x: (loss, x[:, : 1 + bool(x[0, 0] > 0)]), "one shape"),
    ],
)
def test_bad_aux(net, aux, message):
    x = torch.tensor([[1.0], [1], [-1], [-1]]).expand(4, 3)
    with pytest.raises(ValueError, match=message):
        per_sample_grad(net, lambda m, x: aux(output_loss(m, x), x), has_aux=True)(x)


def test_a_loss_and_an_aux_that_are_the_models_own_tensors(net, x):
    net.register_buffer("total", torch.zeros(()))

    def loss(model, x):
        model.total += output_loss(model, x)
        return model.total, model.total

    gradients, losses, aux = per_sample_grad(net, loss, return_losses=True, has_aux=True)(x)
    assert_same(gradients, loop_gradients(net, output_loss, x))
    expected = torch.stack([output_loss(net, row[None]) for row in x]).detach()
    torch.testing.assert_close((losses, aux), (expected, expected))


def test_a_recurrent_layer_that_has_been_under_a_transform():
    model, x = nn.RNN(3, 2, batch_first=True), torch.randn(4, 5, 3)
    loss = lambda m, x: m(x)[0].sum()
    expected = in_place_loop(model, loss, x)
    call = lambda weights, x: torch.func.functional_call(model, weights, x)[0].sum()
    torch.func.vmap(torch.func.grad(call), (None, 0))(dict(model.named_parameters()), x)
    assert_same(per_sample_grad(model, loss, strict=True)(x), expected)
