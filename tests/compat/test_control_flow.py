"""`cond`, `while_loop`, `scan`, `map` and `associative_scan` under transforms and in a call."""

import pytest
import torch
import torch.nn.functional as F
import transforms
from per_sample import assert_same, counted, loop_gradients
from torch import _higher_order_ops as ops
from torch import nn
from torch.func import grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import batchrules


class Python:
    """The meaning of each construct."""

    def cond(pred, yes, no, operands=()):
        return (yes if pred else no)(*operands)

    def switch(index, branches, operands):
        return branches[int(index)](*operands)

    def while_loop(test, body, state):
        while test(*state):
            state = body(*state)
        return state

    def scan(step, carry, xs):
        outputs = []
        for x in xs:
            carry, output = step(carry, x)
            outputs.append(output)
        return carry, torch.stack(outputs)

    def map(function, xs, *args):
        return torch.stack([function(x, *args) for x in xs])

    def associative_scan(combine, xs, dim, **_):
        rest = Python.scan(lambda a, b: (combine(a, b),) * 2, xs[0], xs[1:])[1]
        return torch.cat([xs[:1], rest])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x * factor

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0], None


def roots(use, w, x):
    """Each branch gives NaN to the samples that do not take it, in the captured weight too."""
    s = x.sum()
    yes = lambda given: {"y": F.linear(given["x"] * s.sqrt(), w).sin() * (w[0].exp() * s).log()}
    no = lambda given: {"y": (w.T * (-s).sqrt()).cos() @ given["x"]}
    return use.cond(s > 0, yes, no, ({"x": x * w[1]},))["y"].sum()


def nested_branches(use, w, x):
    inner = lambda: use.cond(x[1] > 0, lambda: (w * (x[0] * x[1]).log()).sin(), lambda: w * w)
    return use.cond(x[0] > 0, inner, lambda: w.exp() * (-x[0]).sqrt()).sum()


def checkpoint_in_a_branch(use, w, x):
    yes = lambda: checkpoint(lambda: (w * x[0].sqrt()).sin(), use_reentrant=False)
    return use.cond(x[0] > 0, yes, lambda: w.cos()).sum()


def branch_in_a_checkpoint(use, w, x):
    return checkpoint(roots, use, w, x, use_reentrant=False) if use is ops else roots(use, w, x)


def transforms_in_a_branch(use, w, x):
    def yes():
        inner = lambda row: (row @ w * x[0].sqrt()).sin().sum()
        return vmap(grad(inner))(w).sum()

    return use.cond(x[0] > 0, yes, lambda: w.sin().sum() * x[1])


def three_ways(use, w, x):
    branches = [lambda x: (w * (-x[0]).sqrt()).sin(), lambda x: w.exp(), lambda x: w * w * x]
    return use.switch((x[0] > 0) * (1 + (x[1] > 0)), branches, (x,)).sum()


def countdown(use, w, x):
    """From no turn to several. One more turn would take the root of a negative number."""
    body = lambda n, left, h: (n + 1, left - 0.4, (h @ w).tanh() * left.sqrt())
    turns, _, h = use.while_loop(lambda n, left, h: left > 0, body, (0, x[0] + 0.5, x * w[0].sin()))
    return h.sum() * (turns + 1)


def recurrence(use, w, x):
    def step(carry, token):
        h = (carry["h"] @ w + token).tanh()
        return {"h": h}, use.cond(token > 0, lambda: h * token.sqrt(), lambda: -h)

    carry, outputs = use.scan(step, {"h": torch.ones_like(w[0])}, x)
    return (outputs * w).sum() + carry["h"].sum()


def mapped(use, w, x):
    return (use.map(lambda row, x: (row * x @ w).sin(), w, x) * w).sum()


def prefixes(use, w, x):
    combine, xs = lambda a, b: a * b, (w * x).cos().flatten()
    return use.associative_scan(combine, xs, 0, combine_mode="generic").sum()


def keys_in_another_order(use, w, x):
    body = lambda s: ({"h": s["h"] * w[0, 0], "left": s["left"] - 0.6},)
    (s,) = use.while_loop(lambda s: s["left"] > 0, body, ({"left": x[0], "h": w[1] @ x},))
    step = lambda s, token: ({"h": s["h"] * token, "left": s["left"] + 1}, token.clone())
    s = use.scan(step, {"left": s["left"], "h": s["h"]}, x)[0]
    s = use.cond(
        x[1] > 0, lambda: {"a": s["h"] * 2, "b": s["left"]}, lambda: {"b": s["h"], "a": -x[0]}
    )
    return s["a"].sin() + s["b"] * w.sum()


def filling_buffers(use, w, x):
    def put(buffer, place):
        buffer = buffer.clone()
        buffer[place] = (w[place] @ x).sin()
        return buffer

    empty, body = torch.zeros(3, dtype=x.dtype), lambda i, buffer: (i + 1, put(buffer, i))
    first = use.while_loop(lambda i, _: i < (x > 0).sum(), body, (torch.tensor(0), empty))[1]
    second = use.scan(lambda buffer, token: (put(buffer, 1), token * 2), empty, x)[0]
    third = use.cond(x[0] > 0, lambda buffer: put(buffer, 2), torch.cos, (empty,))
    return ((first + second * third) * w).sum()


def checked_values(use, w, x):
    def yes():
        place, root = (x[:1] < 0) * 9, x[0].sqrt()
        entropy = F.binary_cross_entropy((w @ x * root).sigmoid(), x.sigmoid())
        return entropy + w.index_fill(0, place, 2).sum() + torch.linalg.matrix_norm(w * root, 2)

    return use.cond(x[0] > 0, yes, lambda: (x @ w).sum())


PROGRAMS = [roots, nested_branches, checkpoint_in_a_branch, branch_in_a_checkpoint, countdown]
PROGRAMS += [recurrence, mapped, prefixes, transforms_in_a_branch]
PROGRAMS += [keys_in_another_order, filling_buffers, checked_values]
PROGRAMS += [three_ways] * hasattr(ops, "switch")


@pytest.mark.parametrize("name", transforms.ALL)
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_loops_values(program, name):
    transforms.agree(name, lambda *a: program(ops, *a), lambda *a: program(Python, *a))


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_three_functions_run_all_samples_at_once(program):
    model, x = nn.Linear(3, 3, bias=False), torch.randn(8, 3)
    expected = loop_gradients(model, lambda m, x: program(Python, m.weight, x[0]), x)
    loss = counted(lambda m, x: program(ops, m.weight, x[0]))
    gradients_of = batchrules.per_sample_grad(model, loss, strict=True)
    assert_same(gradients_of(x), expected)
    loss.runs.clear()
    gradients_of(x)
    assert len(loss.runs) == 1
    norms = batchrules.clipped_grad(model, loss, 1.0, strict=True)(x).norms
    assert_close(norms, expected["weight"].flatten(1).norm(dim=1))


@pytest.mark.parametrize("program", [countdown, recurrence])
def test_captured_weights_get_their_gradient_in_a_calls_loop_too(program):
    model, x = nn.Linear(3, 3, bias=False), torch.randn(4, 3)
    loss = lambda use: lambda m, x: program(use, m.weight, torch.from_numpy(x.numpy()[0]))
    with pytest.warns(UserWarning, match="loop over samples"):
        found = batchrules.per_sample_grad(model, loss(ops))(x)
    assert_same(found, loop_gradients(model, loss(Python), x))


def test_a_layer_in_a_branch_stays_factored():
    model, x = nn.Linear(64, 64, bias=False), torch.randn(6, 64)
    loss = lambda m, x: torch.cond(x.sum() > 0, lambda: m(x * x.sum().sqrt()), lambda: -x).sum()
    gradients = batchrules.lazy_grad(model, loss, strict=True, keep_factors=True)(x)
    assert "weight" in gradients.covariances()


def test_a_function_in_a_branch():
    def loss(use, w, x):
        return use.cond(x[0] > 0, lambda: Doubled.apply(w, x[0].log()).mul_(3), lambda: w * 1).sum()

    for name in "vmap(grad)", "grad(vmap)":
        transforms.agree(name, lambda *a: loss(ops, *a), lambda *a: loss(Python, *a))


def test_samples_that_do_not_run_the_code_cause_no_error():
    table, places = torch.arange(4.0), torch.tensor([1, 9, 3])
    look_up = lambda i: torch.cond(i < 4, lambda: table[i], lambda: table.sum())
    assert vmap(look_up)(places).tolist() == [1, 6, 3]

    gcd = lambda a, b: torch.while_loop(lambda a, b: b != 0, lambda a, b: (b + 0, a % b), (a, b))[0]
    assert vmap(gcd)(torch.tensor([12, 7, 55]), torch.tensor([18, 0, 34])).tolist() == [6, 7, 1]

    root = lambda a: torch.cond(a.sum() > 0, torch.linalg.cholesky, torch.neg, (a,))
    assert vmap(root)(torch.tensor([4.0, -3]).view(2, 1, 1)).flatten().tolist() == [2, 3]

    double = lambda x: torch.while_loop(lambda x: x < 9, lambda x: (2 * x,), (x,))[0]
    guarded = lambda x: torch.cond(x > 0, double, torch.abs, (x,))  # From -1 it would never end.
    assert vmap(guarded)(torch.tensor([1.0, -1, 5])).tolist() == [16, 1, 10]


def test_a_loop_without_a_turn_keeps_the_structure():
    run = lambda x: torch.while_loop(lambda s: s["x"] > 9, lambda s: ({"x": -s["x"]},), ({"x": x},))
    assert_close(vmap(run)(torch.ones(2)), ({"x": torch.ones(2)},))


def test_a_pointwise_associative_scan_over_a_pytree():
    def combine(a, b):
        return {"gain": a["gain"] * b["gain"], "h": a["h"] * b["gain"] + b["h"]}

    xs = {"gain": torch.rand(2, 5), "h": torch.randn(2, 5, 3)}
    run = lambda mode: vmap(lambda xs: ops.associative_scan(combine, xs, 0, True, mode))(xs)
    expected = run("generic")
    try:
        assert_close(run("pointwise"), expected)
    except ValueError:
        pytest.skip("this release has the pointwise mode on accelerators alone")


def test_what_samples_cannot_share_is_refused():
    x, total = torch.tensor([[1.0], [-1]]), torch.zeros(1)
    with pytest.raises(RuntimeError, match=r"must agree.*\[1\].*\[2\]"):
        vmap(lambda x: torch.cond(x > 0, lambda: x + 1, lambda: x.repeat(2)))(x)
    with pytest.raises(RuntimeError, match="writes in place"):
        vmap(lambda x: torch.cond(x > 0, lambda: total.add_(1) + x, lambda: -x))(x)


def test_a_step_that_has_changed_its_carry_is_not_run_again():
    step = lambda carry, token: ((carry[0].add_(1), carry[1].clone().copy_(token)), token * 2)
    with pytest.raises(RuntimeError, match="new_zeros"):
        vmap(lambda x: ops.scan(step, (torch.zeros(()), torch.zeros(1)), x))(torch.ones(2, 3))


def test_a_graph_that_dynamo_has_captured_can_be_transformed_and_traced():
    def loss(w, x):
        step = lambda h, token: ((h @ w + token).tanh(), h * 2)
        h = ops.scan(step, torch.ones_like(x), x)[1]
        return torch.cond(x[0] > 0, lambda: h * x[0].sqrt() * w, lambda: h - w).sum()

    w, x, captured = torch.randn(3, 3), torch.randn(6, 3), []
    backend = lambda graph, inputs: captured.append((graph, inputs)) or graph
    torch.compile(loss, backend=backend, fullgraph=True)(w, x[0])
    graph, inputs = captured[0]
    replay = lambda w, x: graph(*(w if each.dim() == 2 else x for each in inputs))[0]
    traced = make_fx(lambda *a: vmap(grad(replay), (None, 0))(*a), tracing_mode="fake")(w, x)
    assert_close(traced(w, -x), vmap(grad(loss), (None, 0))(w, -x))
