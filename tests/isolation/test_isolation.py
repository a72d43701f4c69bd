"""Under a bound, no sample reaches another: by state, by an argument, or by the way it is run."""

import collections
import copy
import dataclasses
import enum
import functools
import logging
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from per_sample import assert_same, counted, in_place_loop, loop_gradients, output_loss
from reductions import clipped_sum
from torch import nn

from batchrules import clipped_grad, per_sample_grad

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore:clipped_grad")]
CARRIES = "carries something from one sample to the next"


def looping(x):
    return torch.from_numpy(x.numpy())


routes = pytest.mark.parametrize("route", [torch.clone, looping], ids=["vectorised", "loop"])


def with_outlier(row=0):
    x = torch.randn(6, 4)
    x[row] = 1e3
    return x


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


# State in the model, and writes in place to any tensor: each sample finds them as they were.


def rebound(holder, x):
    holder.mean = 0.9 * holder.mean + 0.1 * x
    return holder.mean


def appended(bank, x):
    bank.append(x)
    return sum(bank)


def replaced(bank, x):
    bank[0] = bank[0] + x
    return bank[0]


def first_seen(holder, x):
    holder.mean = x if holder.mean is None else holder.mean
    return holder.mean / 2


def statistics(holder, x):
    torch.batch_norm_update_stats(x.expand(2, 4), holder.mean, holder.variance, 0.1)
    return holder.mean.clone()


def many_buffers():
    module = nn.Module()
    for name in ["mean", *map("b{}".format, range(300))]:
        module.register_buffer(name, torch.zeros(4))
    return module


zeros = lambda: torch.zeros(4)
# name -> (what the model holds, its update)
IN_THE_MODEL = {
    "namespace": (lambda: types.SimpleNamespace(mean=zeros()), rebound),
    "object in an object": (
        lambda: Plain(a=[Plain(mean=zeros())]),
        lambda s, x: rebound(s.a[0], x),
    ),
    "list in a dict": (lambda: {"a": [zeros()]}, lambda s, x: appended(s["a"], x)),
    "full deque": (lambda: collections.deque([zeros()] * 300, 300), appended),
    "long list": (lambda: [zeros()] * 300, replaced),
    "many buffers": (many_buffers, rebound),
    "many buffers, in place": (many_buffers, lambda s, x: s.mean.lerp_(x, 0.1).clone()),
    "first sample": (lambda: Plain(mean=None), first_seen),
    "undeclared write": (lambda: Plain(mean=zeros(), variance=zeros()), statistics),
}


@routes
@pytest.mark.parametrize("name", IN_THE_MODEL)
def test_state_anywhere_in_the_model_is_put_back(name, route):
    make, update = IN_THE_MODEL[name]
    model, x = nn.Linear(4, 3), with_outlier()
    model.held = make()
    loss = lambda m, x: output_loss(m, route(x) - update(m.held, x[0]))
    expected = clipped_sum(loop_gradients(model, loss, x), 1.0)
    clipped = clipped_grad(model, loss, 1.0, chunk_size=4)
    for _ in range(2):
        assert_same(clipped(x).sum, expected)
    assert torch.equal(update(model.held, x[1]), update(make(), x[1]))


WRITES = {
    "in place": lambda t, y: t.lerp_(y.detach(), 0.1),
    "with a graph": lambda t, y: t.add_(y / 2),
    "to a view": lambda t, y: t[1:].add_(y.detach()[1:]),
    "out": lambda t, y: torch.add(t, 1, out=t),
    "foreach": lambda t, y: torch._foreach_add_([t], 1),
    "data": lambda t, y: setattr(t, "data", t + y.detach() / 2),
    "shape": lambda t, y: t.unsqueeze_(0).add_(1),
}


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_captured_tensor_is_undone(name, later):
    def loss(model, x, centre):
        y = model(x)
        if writes:
            WRITES[name](centre, y[0])
        return (y - centre).square().sum()

    model, x, centre, writes = nn.Linear(4, 4), with_outlier(), zeros(), not later
    clipped = clipped_grad(model, lambda m, x: loss(m, x, centre), 1.0, chunk_size=4)
    clipped(x)
    writes = True
    expected = clipped_sum(loop_gradients(model, lambda m, x: loss(m, x, zeros()), x), 1.0)
    assert_same(clipped(x).sum, expected)
    assert centre.tolist() == [0] * 4 and not centre.requires_grad


def test_a_result_that_lies_in_captured_memory_survives_the_undoing():
    total, model, x = torch.zeros(()), nn.Linear(4, 3), torch.randn(5, 4)
    found = clipped_grad(model, lambda m, x: total.add_(output_loss(m, x)), 1.0)(x)
    torch.testing.assert_close(found.losses, torch.stack([output_loss(model, r[None]) for r in x]))
    assert total == 0


def test_writes_to_new_tensors_stay_vectorised():
    def loss(model, x):
        total, scale = torch.tensor(0.0), torch.tensor([1.0, 2, 3]).mul_(2)
        total += output_loss(model, F.relu(x * 2, inplace=True)) * scale.contiguous().add_(1).sum()
        return total

    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    expected = clipped_sum(loop_gradients(model, loss, x), 1.0)
    assert_same(clipped_grad(model, loss, 1.0, strict=True)(x).sum, expected)


# State in Python, outside the model: the call is refused.


def running_maximum(state, x):
    state.mean = torch.maximum(state.mean, x.abs())
    return state.mean


def previous(state, x):
    before, state.mean = state.mean, x
    return before


def in_numpy(state, x):
    state.array += x.numpy()
    return float(state.array.sum())


def a_float(state, x):
    state.number = 0.9 * state.number + x.sum().item()
    return state.number


def counter(state, x):
    state.number += 1
    return state.number


def outside():
    return Plain(mean=zeros(), array=np.zeros(4), number=0)


@routes
@pytest.mark.parametrize("row", [0, -1])
@pytest.mark.parametrize(
    "update",
    [rebound, running_maximum, previous, in_numpy, a_float, counter, lambda *a: counter(*a) % 2],
)
def test_state_outside_the_model_is_refused(update, row, route):
    state, x = outside(), with_outlier(row)
    loss = lambda m, x: output_loss(m, route(x) - update(state, x[0]))
    clipped = clipped_grad(nn.Sequential(nn.Linear(4, 8), nn.Dropout()), loss, 1.0)
    for _ in range(2):  # A maximum has settled by the second.
        with pytest.raises(RuntimeError, match=CARRIES):
            clipped(x)


@routes
@pytest.mark.parametrize("options", [{"chunk_size": 2}, {"chunk_size": 3, "group_by": "user"}])
@pytest.mark.parametrize("update", [rebound, previous, in_numpy, a_float])
def test_state_that_starts_in_a_later_call_is_refused(update, options, route):
    state, x, awake = outside(), with_outlier(), False
    loss = lambda m, x, **_: output_loss(m, route(x) - (update(state, x[0]) if awake else 0))
    clipped, user = clipped_grad(nn.Linear(4, 3), loss, 1.0, **options), torch.arange(6) // 2
    clipped(x, user=user)
    awake = True
    with pytest.raises(RuntimeError, match=CARRIES):
        clipped(x, user=user)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_state_is_found_in_16_bits_beside_samples_of_nan(dtype):
    state, x = outside(), torch.randn(6, 4).to(dtype)
    x[2:] = torch.nan
    loss = lambda m, x: output_loss(m, x - rebound(state, x[0].nan_to_num(5)).to(dtype))
    with pytest.raises(RuntimeError, match=CARRIES):
        clipped_grad(nn.Linear(4, 3).to(dtype), loss, 1.0)(x)


class Criterion(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = None

    def forward(self, model, x):
        return output_loss(model, x - first_seen(self, x[0]))


def in_a_closure():
    scale = None

    def loss(model, x):
        nonlocal scale
        scale = scale or x.abs().max().item()
        return output_loss(model, x / scale)

    return loss


@pytest.mark.parametrize("size", [2, 6])
@pytest.mark.parametrize("make", [Criterion, in_a_closure, lambda: functools.partial(Criterion())])
def test_a_loss_that_sets_itself_up_from_a_sample_is_refused(make, size):
    with pytest.raises(RuntimeError, match=CARRIES):
        clipped_grad(nn.Linear(4, 3), make(), 1.0)(torch.randn(size, 4))


@pytest.mark.cpu_only
@routes
def test_generators_that_move_on_are_no_state(route):
    ours, numpys = torch.Generator(), np.random.default_rng(0)
    loss = lambda m, x: output_loss(m, route(x) * torch.rand(4, generator=ours) * numpys.random())
    clipped, x = clipped_grad(nn.Linear(4, 3), loss, 1.0), torch.ones(4, 4)
    assert len(torch.cat([clipped(x).norms for _ in range(2)]).unique()) == 8


def test_logs_and_caches_are_neither_refused_nor_probed_again():
    log, cache = [], {}

    @counted
    def loss(model, x):
        scale = cache.setdefault("scale", torch.arange(4.0))
        model.logger.debug("a run")
        log.append(value := output_loss(model, F.dropout(x) * scale))
        return value

    model = nn.Linear(4, 3)
    model.logger, model.words = logging.getLogger(__name__), dict.fromkeys(range(1000), "word")
    clipped = clipped_grad(model, loss, 1.0, strict=True, chunk_size=3)
    clipped(torch.randn(6, 4))
    loss.runs.clear()
    last = clipped(torch.randn(6, 4)).losses[-1]
    assert len(loss.runs) == 2 and log[-1] == last


def test_a_running_total_for_a_log_is_not_refused():
    state = Plain(total=0)

    def loss(model, x):
        value = output_loss(model, x)
        state.total = state.total + value.detach()
        return value

    model, x = nn.Linear(4, 3), torch.randn(6, 4)
    clipped = clipped_grad(model, loss, 1.0, strict=True, chunk_size=3)
    for _ in range(2):
        assert_same(clipped(x).sum, clipped_sum(loop_gradients(model, output_loss, x), 1.0))


# Arguments.


@dataclasses.dataclass
class Record:
    name: str = "a"


def with_attribute(values):
    record = Record()
    record.values = values
    return record


UNSPLIT = {
    "object": lambda y: Plain(values=y),
    "object in a dict": lambda y: {"graphs": Plain(values=y)},
    "closure": lambda y: lambda: y,
    "method": lambda y: y.clone,
    "array of another length": lambda y: np.zeros(7),
    "ragged list": lambda y: [[1, 2, 3], [4, 5, 6, 7]],
    "set": lambda y: {1, 2},
    "dict by index": lambda y: dict(enumerate(y.tolist())),
    "attribute that is no field": with_attribute,
}


@pytest.mark.parametrize("name", UNSPLIT)
def test_an_argument_that_may_hold_the_batch_is_refused(name):
    clipped, x = (
        clipped_grad(nn.Linear(4, 3), lambda m, x, _: output_loss(m, x), 1.0),
        with_outlier(),
    )
    with pytest.raises(ValueError, match=r"args\[1\].*let the loss capture it"):
        clipped(x, UNSPLIT[name](x[:, 0]))


def test_options_are_accepted():
    options = [None, 2, 0.5, np.float32(2), "mean", torch.half, torch.device("cpu"), (2, 3), [1]]
    options += [F.relu, torch.tanh, nn.Linear, enum.Enum("Mode", "ON").ON, Record(), {"a": 1}]
    model, x = nn.Linear(4, 3), torch.randn(6, 4)
    clipped = clipped_grad(model, lambda m, batch, *_: output_loss(m, batch["x"]), 1.0)
    found = clipped(collections.UserDict(x=x), *options)
    assert_same(found.sum, clipped_sum(loop_gradients(model, output_loss, x), 1.0))


# The way that a sample is run.


def test_a_sample_that_vmap_cannot_run_sends_no_other_to_the_loop():
    """In a loop, these weight gradients overflow float16. As factors they do not."""

    def loss(model, x, keep):
        y = F.linear(x.half(), model.weight.half())[keep].float()
        return (y * looping(y.detach()) if x[0, 0, 0] > 99 else y.square()).sum() * 256

    model, x, keep = nn.Linear(32, 32, False), torch.randn(6, 4, 32) + 8, torch.ones(6, 4).bool()
    clipped = clipped_grad(model, loss, 1.0)
    usual = clipped(x, keep).norms
    assert usual.isfinite().all()
    assert not loop_gradients(model, loss, x, keep)["weight"].isfinite().all()
    odd_x, odd_keep = x.clone(), keep.clone()
    odd_x[0, 0, 0], odd_keep[0, 0] = 100, False
    for batch in (odd_x, keep), (x, odd_keep), (x, odd_keep), (x, keep):
        torch.testing.assert_close(clipped(*batch).norms[1:], usual[1:], rtol=1e-2, atol=0)


def test_a_model_that_always_loops_is_not_tried_for_each_sample():
    loss = counted(lambda m, x: output_loss(m, looping(x)))
    clipped, x = clipped_grad(nn.Linear(4, 3), loss, 1.0), torch.randn(20, 4)
    clipped(x)
    loss.runs.clear()
    clipped(x)
    assert len(loss.runs) == 20 + 2  # With the probe.


def test_a_loop_behind_a_branch_costs_two_attempts_a_call():
    loss = counted(lambda m, x: output_loss(m, looping(x) if x.isfinite().all() else x))
    clipped, x = clipped_grad(nn.Linear(4, 3), loss, 1.0), torch.randn(20, 4)
    clipped(x)
    loss.runs.clear()
    clipped(x)
    assert len(loss.runs) == 20 + 2 + 2


def on_a_thread(model, x):
    with ThreadPoolExecutor(1) as pool:
        return (x @ pool.submit(lambda: model.weight * 2).result() + model.bias).square().sum()


@pytest.mark.parametrize("blind", [torch.nan, 0])
@pytest.mark.parametrize("count", [1, 5])
def test_samples_without_a_gradient_do_not_pass_the_check(blind, count):
    model, x, scales = nn.Linear(4, 4), torch.randn(6, 4), torch.ones(6)
    loss = lambda m, x, scale: on_a_thread(m, x) * scale
    scales[-count:] = blind
    expected = clipped_sum(loop_gradients(model, on_a_thread, x[:-count]), 1.0)
    clipped = clipped_grad(model, loss, 1.0)
    clipped(x[-1:], scales[-1:])
    assert_same(clipped(x, scales).sum, expected)


@pytest.mark.parametrize("odd", [2, 4])
def test_each_branch_is_checked(odd):
    loss = lambda m, x, flag: on_a_thread(m, x) if flag else output_loss(m, x)
    model, batch = nn.Linear(4, 4), (torch.randn(6, 4), torch.arange(6) < odd)
    expected = clipped_sum(loop_gradients(model, loss, *batch), 1.0)
    assert_same(clipped_grad(model, loss, 1.0)(*batch).sum, expected)


NOISE = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "channels": lambda x: F.dropout1d(x, 0.5),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "rrelu": lambda x: F.rrelu(x, training=True),
    "stochastic depth": lambda x: x + x * x.new_empty(1, 1, 1).bernoulli_(0.5),
    "transposed": lambda x: x * torch.randn_like(x.mT).mT,
    "with parameters": lambda x: x * torch.normal(x.detach(), 1.0),
    "numpy": lambda x: x * np.random.rand(),
}


@pytest.mark.parametrize("name", NOISE)
def test_a_model_that_draws_noise_is_checked(name):
    def complaints(loss):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            clipped_grad(model, lambda m, x: loss(m[1], NOISE[name](m[0](x))), 1.0)(x)
        return [each for each in caught if "differs from ordinary autograd" in str(each.message)]

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4, 5, 4)
    assert complaints(on_a_thread) and not complaints(output_loss)


# Assignments to .data.


def cast_bias(model, x):
    model[1].bias.data = model[1].bias.data.to(x.dtype)


ASSIGNMENTS = {
    "cast of a frozen bias": cast_bias,
    "cast of the model": lambda model, x: model.to(x.dtype),
    "own codes": lambda model, x: setattr(model[1].weight, "data", model.state.codes),
}


@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_an_assignment_that_changes_nothing_is_no_write(name):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3).requires_grad_(False)), with_outlier()
    model.state = Plain(codes=model[1].weight.data)
    model[0].weight.grad = torch.ones(4, 4)
    loss = lambda m, x: (ASSIGNMENTS[name](m, x), output_loss(m, x))[1]
    expected = loop_gradients(model, output_loss, x)
    assert_same(per_sample_grad(model, loss, strict=True)(x), expected)
    assert_same(clipped_grad(model, loss, 1.0, strict=True)(x).sum, clipped_sum(expected, 1.0))


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
def test_a_frozen_parameter_that_is_assigned_a_new_value_later():
    def loss(model, x):
        if assigns:
            model.bias.data = model.bias.data.clamp(-0.1, 0.1)
        return model(x).square().sum()

    model, x, assigns = nn.Linear(4, 3), torch.randn(6, 4), False
    model.bias.requires_grad_(False)
    twin, gradients_of = copy.deepcopy(model), per_sample_grad(model, loss)
    gradients_of(x)
    assigns = True
    assert_same(gradients_of(x), in_place_loop(twin, loss, x))
    assert torch.equal(model.bias, twin.bias)


# Threads.


@pytest.mark.parametrize("shared", ["module", "parameter", "nothing"])
def test_threads_take_turns_if_their_models_share_anything(shared):
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(3, 4)
    second = nn.Sequential(first, second) if shared == "module" else second
    if shared == "parameter":
        second.weight = first.weight
    inside, other_done, overlaps = threading.Event(), threading.Event(), []

    def waiting_loss(model, x):
        if not inside.is_set():
            inside.set()
            overlaps.append(other_done.wait(60 if shared == "nothing" else 0.3))
        return output_loss(model, x)

    expected = [loop_gradients(model, output_loss, x) for model in (first, second)]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(per_sample_grad(first, waiting_loss), x)
        inside.wait()
        assert_same(per_sample_grad(second, output_loss)(x), expected[1])
        other_done.set()
        assert_same(running.result(), expected[0])
    assert overlaps == [shared == "nothing"]
