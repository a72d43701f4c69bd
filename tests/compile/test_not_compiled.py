"""What cannot be compiled runs eagerly, with one warning that names the cause and the line."""

import random
import warnings

import pytest
import torch
from compiling import assert_as_eager, compiled, graphs  # noqa: F401
from per_sample import output_loss
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from batchrules import clipped_grad

pytestmark = pytest.mark.usefixtures("graphs")
LOG = []


def branch(model, x):
    if x.sum() > 0:  # here
        return model(x).sum()
    return model(x).square().sum()


def selection(model, x):
    return model(x)[x.abs() >= 0].square().sum()  # here


def log(model, x):
    LOG.append(model(x).detach())  # here
    return output_loss(model, x)


def transform(model, x):
    return torch.vmap(model)(x).square().sum()  # here


def repeat(model, x):
    return torch.while_loop(lambda y: y.norm() > 9, lambda y: (y / 2,), (model(x),))[0].sum()


def derivative(model, x):
    y = model(x.requires_grad_()).tanh().sum()
    return torch.autograd.grad(y, x, create_graph=True)[0].square().sum()


def warnings_of(clipped, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [clipped(*args, **kwargs) for _ in range(3)]
    return results[-1], [each for each in caught if "cannot be compiled" in str(each.message)]


@pytest.mark.parametrize("loss", [branch, selection, log, transform, repeat, derivative])
def test_the_cause_and_the_line(loss):
    model, x = nn.Linear(3, 3), torch.randn(6, 3)
    found, [warning] = warnings_of(clipped_grad(model, loss, 0.5, compile=True), x)
    assert_as_eager(found, model, loss, x)
    line = int(str(warning.message).rpartition(f"{__file__}:")[2].rstrip(")"))
    assert line - loss.__code__.co_firstlineno in ((1, 2) if loss is derivative else (1,))
    assert warning.filename == __file__
    with pytest.raises(RuntimeError, match="cannot compile this loss, and is strict"):
        compiled(model, loss)(x)


def test_rows_of_many_shapes_get_one_warning(monkeypatch):
    monkeypatch.setattr("batchrules._compile.batches._MOST_SHAPES", 1)
    clipped = clipped_grad(nn.Linear(3, 3), branch, 0.5, compile=True)
    assert [len(warnings_of(clipped, torch.randn(2, n, 3))[1]) for n in (1, 2)] == [1, 0]


def test_strict_alone_does_not_demand_that_a_compiled_model_compiles():
    clipped = clipped_grad(torch.compile(nn.Linear(3, 3)), branch, 0.5, strict=True)
    assert len(warnings_of(clipped, torch.randn(6, 3))[1]) == 1


def test_groups_run_eagerly():
    model, x, user = nn.Linear(3, 3), torch.randn(6, 3), torch.arange(6) // 2
    clipped = clipped_grad(model, output_loss, 0.5, compile=True, group_by="user")
    found, [warning] = warnings_of(clipped, x, user=user)
    assert "group_by" in str(warning.message)
    assert_as_eager(found, model, output_loss, x, options={"group_by": "user"}, user=user)


def test_noise_from_python_is_not_shared_by_the_samples():
    loss = lambda model, x: model(x).sum() * random.random()
    clipped = clipped_grad(nn.Linear(3, 1), loss, 0.5, compile=True)
    found, [warning] = warnings_of(clipped, torch.ones(6, 3))
    assert "random" in str(warning.message) and len(set(found.losses.tolist())) == 6


def test_a_hook_that_a_parameter_gets_later_is_called():
    model, x = nn.Linear(3, 3), torch.randn(6, 3)
    clipped = clipped_grad(model, output_loss, 0.5, compile=True)
    clipped(x)
    with model.bias.register_hook(lambda grad: 0 * grad):
        found, [warning] = warnings_of(clipped, x)
    assert "hook" in str(warning.message) and not found.sum["bias"].any()


def test_a_passing_obstacle_does_not_end_the_compiling():
    model, ids = nn.Embedding(5, 3), torch.randint(5, (6, 3))
    clipped = compiled(model, output_loss)
    clipped(ids[:, :2])
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        clipped(ids + 5)
    with model.weight.register_hook(torch.neg), pytest.raises(RuntimeError, match="hook"):
        clipped(ids)
    assert_as_eager(clipped(ids), model, output_loss, ids)


def test_a_refusal_inside_a_block_of_the_loss_leaves_that_block():
    def loss(model, x):
        with torch.no_grad(), torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH):
            scale = x[x.abs() >= 0].sum()
        return output_loss(model, x) * scale

    model, x = nn.Linear(3, 3), torch.randn(6, 3)
    with pytest.warns(match="cannot be compiled"):
        found = clipped_grad(model, loss, 0.5, compile=True)(x)
    assert torch.backends.cuda.flash_sdp_enabled() and not torch.is_autocast_enabled("cpu")
    assert_as_eager(found, model, loss, x)


def test_a_loss_that_turns_to_another_model_warns():
    models, x = [nn.Linear(3, 3), nn.Linear(3, 3)], torch.randn(6, 3)
    clipped = compiled(models[0], lambda _, x: output_loss(models[0], x))
    clipped(x)
    models.reverse()
    with pytest.warns(match="does not depend on any trainable"):
        clipped(x)


def test_a_write_to_a_parameter_that_begins_later_is_refused():
    def loss(model, x):
        if model.projects:
            model.weight.data.clamp_(-0.01, 0.01)
        return output_loss(model, x)

    model, x = nn.Linear(3, 3), torch.randn(6, 3)
    model.projects, before = False, model.weight.detach().clone()
    clipped = clipped_grad(model, loss, 0.5, compile=True)
    clipped(x)
    model.projects = True
    with pytest.raises(RuntimeError, match="writes to the parameter weight"):
        clipped(x)
    assert torch.equal(model.weight, before)


def test_a_number_that_changes_at_every_call_ends_in_a_warning():
    model, x, step = nn.Linear(3, 3), torch.randn(6, 3), [0]
    loss = lambda model, x: output_loss(model, x) * 0.9 ** step[0]
    clipped = clipped_grad(model, loss, 0.5, compile=True)
    with torch._dynamo.config.patch(recompile_limit=2), pytest.warns(match="in a tensor"):
        for step[0] in range(4):
            assert_as_eager(clipped(x), model, loss, x)


@pytest.mark.filterwarnings("error")
def test_the_compilers_own_switch_is_obeyed(graphs):  # noqa: F811
    model, x = nn.Linear(3, 3), torch.randn(6, 3)
    with torch.compiler.set_stance("force_eager"):
        assert_as_eager(compiled(model, output_loss)(x), model, output_loss, x)
    assert not graphs


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="compile must be True, False or None"):
        clipped_grad(nn.Linear(3, 3), output_loss, 1.0, compile="max-autotune")
