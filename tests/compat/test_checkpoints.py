"""Activation checkpointing under the bare transforms."""

import weakref
from functools import partial

import pytest
import torch
import transforms
from language_models import language_model, padded_batch
from per_sample import assert_same, check, loop_gradients, output_loss
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import batchrules

modern, reentrant = (partial(checkpoint, use_reentrant=kind) for kind in (False, True))
directly = lambda function, *args: function(*args)


def network(run, inner=directly):
    def loss(w, x):
        block = lambda h: inner(lambda h: (h @ w).tanh(), (h @ w).sin()) * h
        return run(block, run(block, x @ w)).exp().sum()

    return loss


@pytest.mark.filterwarnings("ignore:No input of this reentrant")
@pytest.mark.parametrize("name", transforms.ALL)
@pytest.mark.parametrize(
    "runs", [(modern,), (reentrant,), (modern, modern)], ids=["modern", "reentrant", "nested"]
)
def test_the_loops_values(name, runs):
    transforms.agree(name, network(*runs), network(directly))


def test_selective_checkpointing():
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    transforms.agree("vmap(grad)", network(partial(modern, context_fn=contexts)), network(directly))


@pytest.mark.any_device
@pytest.mark.parametrize("name", ["vmap(grad)", "vmap(vjp)", "grad(vmap)", "backward(vmap)"])
@pytest.mark.parametrize("run", [modern, reentrant])
def test_one_blocks_activations_are_held_at_a_time(name, run):
    made, held = [], []

    def block(w, h):
        held.append(sum(ref() is not None for ref in made))
        inside = (h @ w).sin()
        plain = batchrules._compat._torch.innermost(inside)
        made.append(weakref.ref(plain.untyped_storage()))
        return (inside * h).cos() * h

    def loss(w, x):
        h = x @ w
        for _ in range(4):
            h = run(block, w, h)
        return h.sum()

    w, x = torch.randn(3, 3), torch.randn(5, 3)
    if name == "backward(vmap)":
        vmap(loss, (None, 0))(w.requires_grad_(), x).sum().backward()
    else:
        transforms.ALL[name][0](loss)(w, x)
    assert held == [0] * 8


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.LayerNorm(4), nn.GELU())
        self.layers, self.run = nn.Sequential(nn.Linear(4, 4), block(), block()), directly

    def forward(self, x):
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            x = self.run(layer, x)
        return x.sin().sum()


@pytest.mark.any_device
@pytest.mark.parametrize("derivative", [grad, jacrev])
@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("run", [modern, reentrant])
def test_the_second_run_has_the_weights_and_the_noise_of_the_first(derivative, randomness, run):
    model, x = Blocks(), torch.randn(5, 4)
    own = dict(model.named_parameters())
    weights = {name: torch.randn_like(each) for name, each in own.items()}
    loss = lambda weights, x: functional_call(model, weights, x)
    results = []
    for model.run in directly, run:
        torch.manual_seed(1)
        gradients = vmap(derivative(loss), (None, 0), randomness=randomness)(weights, x)
        results.append((gradients, torch.rand(2)))
    assert_close(*results)
    assert all(each is own[name] for name, each in model.named_parameters())


def test_the_second_run_sees_each_calls_tensors_as_that_call_left_them():
    class Scaled(nn.Linear):
        def forward(self, x):
            self.scale = self.scale + 1
            return self.run(
                lambda x: (nn.Linear.forward(self, x) * self.scale * self.gain).sin(), x
            )

    model, x = Scaled(3, 3), torch.randn(4, 3)
    model.scale, model.gain = nn.Buffer(torch.ones(())), torch.ones(())

    def loss(w, x):
        for gain in w[0], w[1]:
            x = functional_call(model, {"weight": w * gain, "scale": w[2], "gain": gain}, x)
        return x.sum()

    w, results = torch.randn(3, 3), []
    for model.run in directly, modern:
        results.append(vmap(grad(loss), (None, 0))(w, x))
    assert_close(*results)
    assert model.scale == model.gain == 1


def test_a_reentrant_checkpoint_of_data_alone_gives_no_gradient_as_in_a_loop():
    loss = lambda w, x: reentrant(lambda x: x @ w, x).sum() + w.sum()
    with pytest.warns(UserWarning, match="use_reentrant=False"):
        found = vmap(grad(loss), (None, 0))(torch.randn(3, 3), torch.randn(2, 3))
    assert_close(found, torch.ones(2, 3, 3))


def test_the_three_functions_vectorise_the_reentrant_kind():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(4)))
    run = lambda m, x: checkpoint_sequential(m[1:], 3, m[0](x), use_reentrant=True)
    check(model, lambda m, x: output_loss(partial(run, m), x), torch.randn(4, 3))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_language_model_with_frozen_embeddings(use_reentrant):
    model, batch = language_model("LlamaForCausalLM").train(), padded_batch()
    model.get_input_embeddings().requires_grad_(False)
    expected = loop_gradients(model, lambda m, batch: m(**batch).loss, batch)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    weights = {name: model.get_parameter(name).detach() for name in expected}
    one = lambda batch: {name: each[None] for name, each in batch.items()}
    loss = lambda weights, batch: functional_call(model, weights, (), one(batch)).loss
    assert_same(vmap(grad(loss), (None, 0))(weights, batch), expected)
    assert_close(
        vmap(partial(loss, weights))(batch)[0], loss(weights, {k: v[0] for k, v in batch.items()})
    )


def test_other_hooks_on_saved_tensors_are_still_refused():
    def loss(x):
        h = modern(torch.sin, x)
        with torch.autograd.graph.save_on_cpu():
            return h.cos()

    with pytest.raises(RuntimeError, match="saved tensor hooks"):
        grad(loss)(torch.ones(()))


@pytest.mark.parametrize("name", ["vmap(grad)", "backward(vmap)", "grad(vmap(grad))"])
@pytest.mark.parametrize("run", [modern, reentrant])
def test_a_derivative_inside_a_checkpoint(name, run):
    def loss(run, w, x):
        slopes = lambda h: jacrev(lambda h: (h @ w).sin())(h.sin()).cos()
        return run(slopes, x @ w).sum()

    transforms.agree(name, partial(loss, run), partial(loss, directly))
