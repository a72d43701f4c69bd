"""The interface of per_sample_grad: arguments, results, errors and the loop fallback."""

import collections
import dataclasses
import itertools
import signal
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from per_sample import NumpyDouble, assert_same, check, counted, loop_gradients, output_loss
from torch import nn

import batchrules
from batchrules import per_sample_grad
from batchrules._loader import library

pytestmark = pytest.mark.any_device


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


@pytest.fixture
def x(model):
    return torch.randn(5, 3)


@torch.library.custom_op("batchrules_tests::without_rule", mutates_args=())
def without_rule(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@pytest.mark.parametrize("chunk_size", [None, 1, 2, 5, 9, np.int64(3)])
def test_matches_a_loop(model, x, chunk_size):
    loss = lambda model, x, y: F.cross_entropy(model(x), y)
    check(model, loss, x, torch.tensor([0, 1, 1, 0, 1]), chunk_size=chunk_size)


@pytest.mark.parametrize(("chunk_size", "runs"), [(None, 1), (2, 3)])
def test_runs_the_model_once_a_chunk(model, x, chunk_size, runs):
    loss = counted(output_loss)
    gradients_of = per_sample_grad(model, loss, chunk_size=chunk_size)
    gradients_of(x), gradients_of(x)
    assert len(loss.runs) == 1 + 2 * runs  # The first call checks one sample.


def test_nested_and_keyword_arguments(model, x):
    def loss(model, pair, *, extra, scale, label):
        assert label == "shared"
        return (model(pair[0] + pair[1]["b"]) * extra[0]).sum() * scale

    check(model, loss, (x, {"b": x.flip(0)}), extra=[x[:, :2]], scale=2.0, label="shared")


def test_containers_keep_their_type(model, x):
    @dataclasses.dataclass(frozen=True)
    class Record:
        x: torch.Tensor

    def loss(model, mapping, record):
        assert isinstance(mapping, collections.UserDict) and isinstance(record, Record)
        return output_loss(model, mapping["x"] + record.x)

    mapping = collections.UserDict(x=x)
    actual = per_sample_grad(model, loss, strict=True)(mapping, Record(x))
    assert_same(actual, loop_gradients(model, output_loss, 2 * x))
    assert mapping["x"] is x


def test_namespaces_list_subclasses_and_sizes(model, x):
    class Views(list):
        pass

    def loss(model, fields, views, size):
        assert isinstance(views, Views) and size.numel() == 2
        return output_loss(model, fields.x + views[0])

    batch = types.SimpleNamespace(x=x), Views([x]), torch.Size([1, 2])
    actual = per_sample_grad(model, loss, strict=True)(*batch)
    assert_same(actual, loop_gradients(model, output_loss, 2 * x))


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
@pytest.mark.cpu_only
def test_a_sparse_batch(model, x):
    actual = per_sample_grad(model, lambda m, x: output_loss(m, x.to_dense()))(x.to_sparse())
    assert_same(actual, loop_gradients(model, output_loss, x))


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
@pytest.mark.parametrize("step", [torch.sin, NumpyDouble.apply])
def test_hooks_on_parameters_run(model, x, step):
    loss = lambda model, x: step(model(x)).sum()
    expected = loop_gradients(model, loss, x)
    expected["0.weight"].clamp_(-0.01, 0.01)
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    assert_same(per_sample_grad(model, loss)(x), expected)


def test_a_parameter_in_a_plain_list(model, x):
    model.penalised = [model[0].weight]
    check(model, lambda m, x: output_loss(m, x) + m.penalised[0].square().sum(), x)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_losses(model, x, chunk_size):
    _, losses = per_sample_grad(model, output_loss, chunk_size=chunk_size, return_losses=True)(x)
    torch.testing.assert_close(losses, torch.stack([output_loss(model, row[None]) for row in x]))
    assert not losses.requires_grad


def test_empty_batch(model, x):
    gradients, losses = per_sample_grad(model, output_loss, return_losses=True)(x[:0])
    assert {name: g.shape for name, g in gradients.items()} == {
        name: (0, *p.shape) for name, p in model.named_parameters()
    }
    assert losses.shape == (0,)


def test_reads_the_parameters_at_each_call(model, x):
    gradients_of = per_sample_grad(model, output_loss)
    gradients_of(x)
    model[0].weight.data.mul_(2)
    model[2].weight = nn.Parameter(torch.randn(2, 4))
    model[0].bias.requires_grad_(False)
    assert_same(gradients_of(x), loop_gradients(model, output_loss, x))
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_tied_frozen_and_unused_parameters(x, chunk_size):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2))
    check(model, output_loss, x, chunk_size=chunk_size)


def test_parameters_keep_their_type_and_attributes(model, x):
    def loss(model, x):
        assert isinstance(model[0].weight, nn.Parameter)
        return output_loss(model, x) * model[0].weight.factor

    model[0].weight.factor = 2
    actual = per_sample_grad(model, loss, strict=True)(x)
    assert_same(actual, {name: 2 * g for name, g in loop_gradients(model, output_loss, x).items()})


def test_the_result_can_be_clipped_in_place(x):
    model = nn.ParameterList([torch.ones(3) for _ in range(4)])
    loss = lambda p, x: ((p[0] + p[1]) * x).sum() + p[2].sum()
    gradients = per_sample_grad(model, loss)(x)
    factors = torch.rand(5, 1)
    for gradient in gradients.values():
        gradient.mul_(factors)
    assert_same(gradients, {k: g * factors for k, g in loop_gradients(model, loss, x).items()})


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_with_autograd_off(model, x, context):
    with context():
        actual = per_sample_grad(model, output_loss, strict=True)(x * 1)
    assert_same(actual, loop_gradients(model, output_loss, x))


def test_autocast(model, x):
    check(model, torch.autocast("cpu", torch.bfloat16)(output_loss), x, tolerance=2e-2)


def test_a_loss_that_differentiates_by_its_input(model, x):
    def loss(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().sum()

    check(model, loss, x)


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("step", [torch.sin, NumpyDouble.apply])
def test_second_derivative(model, x, chunk_size, step):
    loss = lambda model, x: step(model(x)).square().sum()
    x.requires_grad_()
    parameters = list(model.parameters())
    assert not any(g.requires_grad for g in per_sample_grad(model, loss)(x).values())

    kept = per_sample_grad(model, loss, chunk_size=chunk_size, create_graph=True)(x).values()
    rows = [torch.autograd.grad(loss(model, row[None]), parameters, create_graph=True) for row in x]
    actual, expected = (
        torch.autograd.grad(sum(g.square().sum() for g in gradients), [x, *parameters])
        for gradients in (kept, sum(rows, ()))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_activations_are_freed_as_backward_goes(model, x):
    alive = []

    def loss(model, x):
        early = model(x)
        late = early.exp()
        watched = weakref.ref(late)
        early.register_hook(lambda _: alive.append(watched() is not None))
        return late.sin().sum()

    per_sample_grad(model, loss, strict=True)(x)
    assert alive == [False, False]


def test_threads_may_share_a_model(model, x):
    expected, results = loop_gradients(model, output_loss, x), []

    def work():
        gradients_of = per_sample_grad(model, output_loss)
        results.extend(gradients_of(x) for _ in range(20))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 60
    for result in results:
        assert_same(result, expected)


OBSTACLES = {
    "NumpyDouble": lambda model, x: NumpyDouble.apply(model(x)).sum(),
    "dynamic shape": lambda model, x: model(x)[x[:, :2] > 0].sum(),
    "data pointer": lambda model, x: model(torch.from_numpy(x.numpy() * 2)).sum(),
    "without_rule": lambda model, x: model(without_rule(x)).sum(),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_a_loop_warns_once_and_names_the_cause(model, x, cause):
    gradients_of = per_sample_grad(model, OBSTACLES[cause], chunk_size=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [gradients_of(x), gradients_of(x)]
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename == __file__
    for result in results:
        assert_same(result, loop_gradients(model, OBSTACLES[cause], x))
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("cause", OBSTACLES)
def test_strict_raises_instead(model, x, cause):
    with pytest.raises(RuntimeError, match=cause):
        per_sample_grad(model, OBSTACLES[cause], strict=True)(x)
    with batchrules.strict(), pytest.raises(RuntimeError, match=cause):
        per_sample_grad(model, OBSTACLES[cause])(x)


@pytest.mark.filterwarnings("ignore:per_sample_grad")
@pytest.mark.parametrize(("step", "factor"), [(torch.clone, 1), (NumpyDouble.apply, 2)])
def test_batch_norm_before_tokens(step, factor):
    """A plain loop gets this wrong, so the expected value is worked out here."""
    weights = torch.randn(1, 9, 4)
    loss = lambda m, x: (step(m(x)).flatten(2).mT * weights).sum()
    gradients = per_sample_grad(nn.BatchNorm2d(4), loss)(torch.randn(2, 4, 3, 3))
    torch.testing.assert_close(gradients["bias"], factor * weights.sum(1).expand(2, 4))


def test_another_model_in_the_loss_is_no_obstacle(model, x):
    teacher = nn.Linear(3, 2)
    check(model, lambda model, x: F.mse_loss(model(x), teacher(x)), x)


@pytest.mark.parametrize("strict", [False, True])
def test_a_mistake_in_the_loss_surfaces_as_in_a_loop(model, x, strict):
    with pytest.raises(RuntimeError, match=r"cannot be multiplied \(1x2 and 3x4\)"):
        per_sample_grad(model, output_loss, strict=strict)(x[:, :2])
    labels = torch.tensor([0, 1, 0, 7, 1])
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        per_sample_grad(model, lambda m, x, y: F.cross_entropy(m(x), y), strict=strict)(x, labels)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError, RuntimeError])
@pytest.mark.parametrize("in_backward", [False, True])
def test_an_exception_leaves_everything_as_it_was(x, error, in_backward):
    model = nn.Sequential(nn.Linear(3, 4), nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2))
    before = [*model.parameters(), *model.buffers()]

    def fail(*_):
        raise error("mine")

    def loss(model, x):
        model.leftover = output = model(x)
        output.register_hook(fail) if in_backward else fail()
        return output.sum()

    with pytest.raises(error, match=r"^mine$"):
        per_sample_grad(model, loss, strict=True)(x)
    assert list(map(id, [*model.parameters(), *model.buffers()])) == list(map(id, before))
    assert not hasattr(model, "leftover") and model[2].num_batches_tracked == 0
    assert torch._C._functorch.peek_interpreter_stack() is None
    assert torch._C._functorch._is_vmap_fallback_enabled()
    assert batchrules.is_enabled() and torch.is_grad_enabled()
    assert not library.load().batchrules_set_mode(library.Mode.BRANCH_ON_VALUES, 0)


def test_ctrl_c_at_any_moment(x):
    def interrupt(frame, event, argument):
        nonlocal calls
        calls -= event == "call"
        if calls == 0:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    model = nn.Linear(3, 2)
    weight, gradients_of = model.weight, per_sample_grad(model, output_loss, strict=True)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    for moment in itertools.count(1):
        calls = moment
        try:
            sys.setprofile(interrupt)
            gradients_of(x)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            assert model.weight is weight and torch._C._functorch.peek_interpreter_stack() is None
            assert torch._C._functorch._is_vmap_fallback_enabled()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert calls > 0 and moment > 50  # The call that finished was not interrupted.


@pytest.mark.parametrize(
    ("loss", "batch", "message"),
    [
        (output_loss, [torch.ones(2, 3), {"y": torch.ones(4)}], r"has 2, args\[1\]\['y'\] has 4"),
        (output_loss, [torch.ones(2, 3), torch.ones(())], r"args\[1\] has no batch dimension"),
        (
            output_loss,
            [torch.nested.as_nested_tensor([torch.ones(2)], layout=torch.jagged)],
            "nested",
        ),
        (output_loss, [3], "holds no tensor"),
        (lambda m, x: m(x), [torch.ones(2, 3)], r"must be a scalar.*shape \[1, 2\]"),
        (lambda m, x: 1.0, [torch.ones(2, 3)], "must be a scalar.*float"),
        (lambda m, x: m(x).argmax(), [torch.ones(2, 3)], "must be a scalar.*int64"),
        (lambda m, x: m(x).sum().detach(), [torch.ones(2, 3)], "does not depend on any"),
    ],
)
def test_bad_calls(model, loss, batch, message):
    with pytest.raises(ValueError, match=message):
        per_sample_grad(model, loss)(*batch)


def test_bad_arguments(model):
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        per_sample_grad(output_loss, model)
    with pytest.raises(ValueError, match="chunk_size must be a positive integer"):
        per_sample_grad(model, output_loss, chunk_size=0)
    with pytest.raises(ValueError, match="lazy"):
        per_sample_grad(nn.LazyLinear(2), output_loss)
    with pytest.raises(ValueError, match="nothing to train"):
        per_sample_grad(model.requires_grad_(False), output_loss)
