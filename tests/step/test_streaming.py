"""Bounds by layer, automatic clipping, and checkpointing that keeps its saving."""

import contextlib
import copy
import functools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from per_sample import assert_same, counted, loop_gradients, output_loss, weighted_sum
from reductions import (
    assert_bounded,
    assert_near,
    clipped_sum,
    flat,
    given_gradient,
    length,
    weighted,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import batchrules
from batchrules import clipped_grad, lazy_grad
from batchrules._reductions import arithmetic, clipping, sketch
from batchrules._reductions import clipped_sum as running_sum
from benchmarks.measure import peak_bytes

pytestmark = pytest.mark.any_device

paths = pytest.mark.parametrize(
    "path",
    [
        pytest.param(contextlib.nullcontext, id="fused", marks=pytest.mark.cpu_only),
        pytest.param(batchrules.portable, id="portable"),
    ],
)


@pytest.fixture
def eager(monkeypatch):
    """Each group is clipped by itself, as in a large model."""
    monkeypatch.setattr(running_sum, "_is_enough", lambda size, device: True)


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.up, self.drop = (
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.Dropout(dropout),
        )
        self.down = nn.Parameter(torch.randn(2 * width, width) / width)

    def forward(self, x):
        return x + self.drop(self.up(self.norm(x)).tanh()) @ self.down


class Deep(nn.Module):
    def __init__(self, width=24, depth=3, checkpointed=False, dropout=0.0):
        super().__init__()
        self.table, self.head = nn.Embedding(40, width), nn.Linear(width, 40, bias=False)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.head.weight, self.checkpointed = self.table.weight, checkpointed

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.head(x).float()


BOUNDS = {
    "head": 0.5,
    "blocks.0": 3.0,
    "blocks.1": 1e4,
    "blocks.2.down": 0.1,
    "blocks.2.up": 0.2,
    "blocks.2.norm": 0.3,
}


def expected_sum(gradients, max_norm, normalize):
    sums = {}
    for key, bound in max_norm.items() if isinstance(max_norm, dict) else [("", max_norm)]:
        part = {k: g for k, g in gradients.items() if k.startswith(key.replace("head", "table"))}
        automatic = weighted(part, bound / (flat(part).norm(dim=1) + 0.01))
        sums |= automatic if normalize else clipped_sum(part, bound)
    return {name: sums[name] for name in gradients}


def backward_passes(model, clipped, *batch):
    """In a later call."""
    clipped(*batch)
    passes = []
    hook = lambda module, inputs, output: output.register_hook(passes.append) and None
    with model.head.register_forward_hook(hook):
        clipped(*batch)
    return len(passes)


ways = pytest.mark.parametrize(
    ("max_norm", "normalize", "checkpointed"),
    [
        (BOUNDS, False, False),
        (BOUNDS, True, False),
        (2.0, True, False),
        (2.0, False, True),
        (1e3, True, True),
        ({"head": 1.0, "blocks": 2.0}, False, True),
    ],
)


@ways
@pytest.mark.parametrize("chunk_size", [None, 7])
@pytest.mark.parametrize("at_once", [False, True])
def test_every_way_gives_the_loops_sum(
    max_norm, normalize, checkpointed, chunk_size, at_once, request
):
    if at_once:
        request.getfixturevalue("eager")
    model, ids = Deep(checkpointed=checkpointed), torch.randint(40, (9, 6))
    gradients = loop_gradients(model, output_loss, ids)
    clipped = clipped_grad(
        model, output_loss, max_norm, normalize=normalize, chunk_size=chunk_size, strict=True
    )
    for _ in range(2):
        result = clipped(ids)
        assert_same(result.sum, expected_sum(gradients, max_norm, normalize))
        assert_near(result.norms, flat(gradients).norm(dim=1))
    bounds = max_norm.values() if isinstance(max_norm, dict) else [max_norm]
    assert result.sensitivity == math.hypot(*bounds)


@ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_way_keeps_the_bound(max_norm, normalize, checkpointed, dtype, eager):
    model, ids = Deep(checkpointed=checkpointed).to(dtype), torch.randint(40, (6, 12))
    scales = torch.tensor([1, 0, 1e-30, 1e25, torch.nan, 1e3])
    loss = lambda m, ids, scale: output_loss(m, ids) * scale
    with batchrules.portable():
        result = assert_bounded(model, loss, (ids, scales), max_norm, normalize=normalize)
    assert result.norms.isfinite().tolist() == scales.isfinite().tolist()
    assert_near(
        result.norms[3] / 1e25, flat(loop_gradients(model, output_loss, ids[3:4])).norm(), 0.03
    )


@paths
def test_tokens_that_cancel_in_a_checkpoint(path, eager):
    x = 100 * (torch.randn(40, 1, 20) + 1e-4 * torch.randn(40, 2, 20))
    grad = torch.randn(40, 1, 16) * torch.tensor([[1.0], [-1]])
    loss = lambda m, x, grad: given_gradient(
        lambda x: checkpoint(m, x, use_reentrant=False), x, grad
    )
    exact = {"weight": grad.double().mT @ x.double()}
    with path():
        result = clipped_grad(nn.Linear(20, 16, bias=False), loss, 0.01)(x, grad)
    assert_near(result.sum["weight"], clipped_sum(exact, 0.01)["weight"])


def test_the_bound_holds_if_the_second_pass_differs(eager):
    model, ids, runs = Deep(checkpointed=True), torch.randint(40, (1, 99)), []

    def loss(model, ids):
        output, seen = model(ids), []
        output.register_hook(
            lambda grad: seen.append(runs.append(len(seen))) or grad * 10 ** len(seen)
        )
        return weighted_sum(output)

    model.blocks.extend(copy.deepcopy(model.blocks[0]) for _ in range(2))
    alone = torch.cat([ids, ids]), torch.tensor([1.0, 0])
    result = clipped_grad(model, lambda m, ids, weight: loss(m, ids) * weight, 0.1)(*alone)
    assert 1 in runs and length(result.sum) == pytest.approx(0.1, 1e-5)


def test_both_passes_see_one_dropout_mask(eager):
    model, ids = Deep(checkpointed=True, dropout=0.5), torch.randint(40, (12, 8))
    plain = copy.deepcopy(model)
    plain.checkpointed = False
    results = []
    for each in (model, plain):
        torch.manual_seed(1)
        results.append(clipped_grad(each, output_loss, 1.0)(ids).sum)
    assert_same(*results)


class UsesUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope.mul_(grad)


@pytest.mark.parametrize("cause", ["selective", "function"])
def test_a_graph_that_cannot_be_used_twice(cause, eager):
    model, ids = Deep(dropout=0.5), torch.randint(40, (12, 8))
    saves = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.tanh.default])
    options = {"context_fn": saves} if cause == "selective" else {}

    def loss(model, ids, checkpointed=True):
        output = (
            checkpoint(model, ids, use_reentrant=False, **options) if checkpointed else model(ids)
        )
        return weighted_sum(UsesUp.apply(output) if cause == "function" else output)

    results = []
    for each in (counted(loss), counted(functools.partial(loss, checkpointed=False))):
        clipped = clipped_grad(model, each, 1.0, strict=True)
        clipped(ids), each.runs.clear(), torch.manual_seed(1)
        results.append((clipped(ids).sum, len(each.runs)))
    assert_same(results[0][0], results[1][0])
    assert [runs for _, runs in results] == [2, 1]


def test_a_second_pass_is_taken_only_where_it_saves_much():
    model, ids = Deep(checkpointed=True), torch.randint(40, (16, 12))
    count = lambda max_norm, ids: backward_passes(
        model, clipped_grad(model, output_loss, max_norm), ids
    )
    by_weight = {name: 1.0 for name, _ in model.named_parameters()}
    assert [count(1.0, ids), count(1.0, ids[:1, :2]), count(by_weight, ids[:4])] == [2, 1, 1]
    model.checkpointed = False
    assert count(1.0, ids) == 1


def test_adapters_never_take_a_second_pass():
    model = Deep(checkpointed=True).requires_grad_(False)
    for block in model.blocks:
        block.adapter = nn.Sequential(nn.Linear(24, 4), nn.Linear(4, 48))
        block.up.register_forward_hook(lambda _, x, y, block=block: y + block.adapter(*x))
    assert (
        backward_passes(model, clipped_grad(model, output_loss, 1.0), torch.randint(40, (200, 12)))
        == 1
    )


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.cpu_only
def test_checkpointing_keeps_its_saving(by_layer, grouped, monkeypatch):
    monkeypatch.setattr(arithmetic, "_CPU_TILE", 2**12)
    model, ids = Deep(64, 16, checkpointed=True), torch.randint(40, (8, 32))
    bounds = {name: 1.0 for name, _ in model.named_parameters()} if by_layer else 1.0
    users = {"user": torch.arange(8) // 2} if grouped else {}
    clipped = clipped_grad(model, output_loss, bounds, group_by="user" if grouped else None)
    clipped(ids, **users)
    plain = peak_bytes(
        lambda: torch.autograd.grad(output_loss(model, ids), model.parameters()), "cpu"
    )
    assert peak_bytes(lambda: clipped(ids, **users), "cpu") < 1.3 * plain


def test_a_discarded_attempt_adds_nothing(eager):
    """Its samples part ways in the backward pass, when later layers have been clipped."""
    model, ids = Deep(), torch.randint(40, (8, 6))
    branch = lambda grad: grad * 2 if grad.sum() > 0 else grad
    model.blocks[0].register_forward_hook(lambda _, x, y: y.register_hook(branch) and None)
    expected = expected_sum(loop_gradients(model, output_loss, ids), BOUNDS, False)
    assert_same(clipped_grad(model, output_loss, BOUNDS, strict=True)(ids).sum, expected)


def test_a_parameter_is_handed_over_after_its_last_use(eager, monkeypatch):
    model, events, add_clipped = Deep(), [], clipping.add_clipped
    clipped = clipped_grad(
        model, output_loss, {"table": 1.0} | {f"blocks.{i}": 1.0 for i in range(3)}
    )
    clipped(ids := torch.randint(40, (4, 6)))
    monkeypatch.setattr(
        clipping, "add_clipped", lambda *args: events.append("clip") or add_clipped(*args)
    )
    for block in model.blocks:
        block.register_forward_hook(
            lambda _, x, y: y.register_hook(lambda grad: events.append("block")) and None
        )
    clipped(ids)
    assert events == ["block", "clip"] * 3 + ["clip"]


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_groups_with_a_bound_for_each_layer(chunk_size, eager):
    model, ids, users = Deep(), torch.randint(40, (7, 4)), torch.tensor([5, 1, 5, 5, 2, 1, 9])
    members = (users == users.unique()[:, None]).float()
    merged = {
        k: torch.tensordot(members, g, 1)
        for k, g in loop_gradients(model, output_loss, ids).items()
    }
    result = clipped_grad(model, output_loss, BOUNDS, group_by="user", chunk_size=chunk_size)(
        ids, user=users
    )
    assert_same(result.sum, expected_sum(merged, BOUNDS, False))
    assert result.groups == [1, 2, 5, 9]


@pytest.mark.parametrize(
    ("max_norm", "message"),
    [
        ({"blocks": 1.0}, "no key covers table.weight"),
        ({"": 1.0, "blocks.1.up": 1.0}, "'' and 'blocks.1.up' cover blocks.1.up.weight"),
        ({"blocks": 1.0, "table": 1.0, "head.weight": 1.0}, "cover table.weight"),
        ({"": 1.0, "block": 1.0}, "the key 'block'"),
        ({"": 0}, r"max_norm\[''\] must be a positive"),
        ({}, "no key covers"),
    ],
)
def test_a_bad_mapping(max_norm, message):
    with pytest.raises(ValueError, match=message):
        clipped_grad(Deep(), output_loss, max_norm)


def test_a_new_bound_keeps_what_was_learnt():
    model, ids, loss = Deep(), torch.randint(40, (1, 4)), counted(output_loss)
    clipped = clipped_grad(model, loss, 1.0)
    clipped(ids)
    loss.runs.clear()
    clipped.max_norm = 0.25
    assert length(clipped(ids).sum) == pytest.approx(0.25, 1e-4) and len(loss.runs) == 1
    with pytest.raises(ValueError, match="positive"):
        clipped.max_norm = -1
    model.blocks[1].requires_grad_(False)
    clipped.max_norm = {"table": 3.0, "blocks.0": 4.0, "blocks.1": 9.0, "blocks.2": 12.0}
    assert clipped(ids).sensitivity == 13


@pytest.mark.parametrize("size", [0, 7])
@pytest.mark.parametrize("entry", ["lazy", "clipped", "grouped"])
def test_aux_comes_in_the_order_of_the_batch(entry, size):
    model, x = nn.Linear(3, 2), torch.randn(size, 3)
    loss = lambda m, x: (m(x if x.sum() > 0 else -x).sum(), {"x": x[0], "none": None})
    if entry == "lazy":
        result = lazy_grad(model, loss, has_aux=True)(x)
    else:
        users = {"user": torch.arange(size) % 3} if entry == "grouped" else {}
        result = clipped_grad(
            model, loss, 1.0, has_aux=True, chunk_size=4, group_by=next(iter(users), None)
        )(x, **users)
    assert torch.equal(result.aux["x"], x) and result.aux["none"] is None


class PassesOn(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class ClampsInPlace(torch.autograd.Function):
    """A straight-through estimator."""

    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp_(-0.1, 0.1)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, PassesOn])
def test_a_factor_that_is_overwritten_later(mode):
    """The sum gives both branches one gradient, which the layer hands over before the clamp."""
    model, x = nn.ModuleList([nn.Linear(20, 20), nn.Linear(20, 20)]), torch.randn(5, 20)
    loss = lambda m, x: (ClampsInPlace.apply(m[0](x)) + m[1](x)).square().sum()
    gradients_of = lazy_grad(model, loss, strict=True)
    for _ in range(2):
        with mode():
            found = gradients_of(x)
        assert_same(found.dense(), loop_gradients(model, loss, x))


@paths
def test_inner_products_where_tokens_cancel(path):
    x = torch.randn(64) + 0.1 * torch.randn(5, 1, 64) + 1e-3 * torch.randn(5, 2, 64)
    grad = (torch.randn(64) * torch.tensor([[1.0], [-1]])).repeat(5, 1, 1)
    exact = F.normalize(rows := (grad.double().mT @ x.double()).flatten(1))
    gradients_of = lazy_grad(nn.Linear(64, 64, bias=False), given_gradient)
    with path():
        g = gradients_of(x, grad)
        for found in (g.gram(), g.gram(gradients_of(x, grad))):
            cosines = found / rows.norm(dim=1).outer(rows.norm(dim=1))
            assert (cosines - exact @ exact.T).abs().max() < 1e-3


@pytest.mark.cpu_only
def test_inner_products_are_made_tile_by_tile(monkeypatch):
    monkeypatch.setattr(arithmetic, "_CPU_TILE", 2**8)
    x, grad = torch.randn(2, 70, 3, 64)
    g, rows = (
        lazy_grad(nn.Linear(64, 64, bias=False), given_gradient)(x, grad),
        (grad.mT @ x).flatten(1),
    )
    assert_near(g.gram(), rows @ rows.T)
    assert peak_bytes(g.gram, "cpu") < 4 * 210**2


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))])
def test_a_lazy_result_can_be_copied(twin):
    g = lazy_grad(Deep(), output_loss)(torch.randint(40, (3, 4)))
    torch.testing.assert_close(twin(g).dense(), g.dense())


def test_the_cache_of_projections_is_bounded(monkeypatch):
    monkeypatch.setattr(sketch, "_CACHE_BYTES", 50_000)
    g = lazy_grad(nn.Linear(1000, 1), output_loss)(torch.ones(1, 1000))
    for seed in range(20):
        g.project(8, seed)
    assert 0 < sum(t.nbytes for hashes in sketch._cache.values() for t in hashes) <= 50_000
