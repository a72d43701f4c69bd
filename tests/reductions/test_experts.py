"""Stacked experts, a chunked head and trainable tokens: every reduction, from factors alone."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from language_models import language_model, padded_batch
from per_sample import assert_same, loop_gradients, weighted_sum
from reductions import (
    assert_bounded,
    assert_near,
    check_reductions,
    clipped_sum,
    factored_names,
    flat,
    length,
)
from test_precision import WAYS
from torch import nn
from torch.utils.checkpoint import checkpoint

import batchrules
from batchrules import clipped_grad, lazy_grad
from batchrules._reductions import arithmetic, clipping, doubts, experts

SIZE = 4
paths = pytest.mark.parametrize(
    "path", [contextlib.nullcontext, batchrules.portable], ids=["fused", "portable"]
)
needs_chunks = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="torch lacks it")


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(arithmetic, "_CPU_TILE", 2000)
    monkeypatch.setattr(experts, "_LEAST_STRIP", 5)


def one_weight(*shape):
    return nn.ParameterDict({"w": torch.randn(shape) / 4})


def routed(tokens, count=4, unused=0):
    """Tokens [B, T, 16], and the ends of the experts' runs. The last expert may get none."""
    ends = torch.randint(tokens - unused + 1, (SIZE, count)).sort().values.int()
    ends[:, -1] = ends[0, -2] = tokens - unused
    return torch.randn(SIZE, tokens, 16), ends


def grouped(w, x, ends):
    return torch._grouped_mm(x[0], w, ends[0]).sin()


def chosen(ends, count):
    return (torch.arange(count)[:, None] >= ends[0]).sum(1)


def by_branch(w, x, ends):
    return grouped(w, x, ends) if x.sum() > 0 else grouped(w, x[:, :4], ends.clamp(max=4))


# name -> (the weight's shape, its use, the batch)
STACKS = {
    "grouped": ((4, 16, 32), grouped, routed),
    "transposed": ((4, 32, 16), lambda w, *rest: grouped(w.mT, *rest), routed),
    "from the left": (
        (4, 32, 16),
        lambda w, x, ends: torch._grouped_mm(w, x[0].T, ends[0]).sin(),
        routed,
    ),
    "a view of a matrix": (
        (80, 32),
        lambda w, *rest: grouped(w[16:].view(4, 16, 32), *rest),
        routed,
    ),
    "many tokens": ((16, 16, 32), grouped, lambda _: routed(80, 16)),
    "rows past the end": (
        (4, 16, 32),
        lambda w, x, ends: grouped(w, x.where(torch.arange(8)[:, None] < 6, torch.nan), ends)[:6],
        lambda tokens: routed(tokens, unused=2),
    ),
    "twice": ((4, 16, 16), lambda w, x, ends: grouped(w, grouped(w, x, ends)[None], ends), routed),
    "with a penalty": ((4, 16, 32), lambda w, *rest: grouped(w, *rest) + w.square().sum(), routed),
    "in a checkpoint": (
        (4, 16, 32),
        lambda *args: checkpoint(grouped, *args, use_reentrant=False),
        routed,
    ),
    "in parts": ((4, 16, 32), by_branch, routed),
    "bmm": ((4, 16, 32), lambda w, x, _: x.view(4, 2, 16).bmm(w).sin(), routed),
    "einsum": ((4, 32, 16), lambda w, x, _: torch.einsum("eoi,ti->eto", w, x[0]).sin(), routed),
    "gathered": (
        (4, 32, 16),
        lambda w, x, ends: w[chosen(ends, 8) - 4].bmm(x[0, :, :, None]).sin(),
        routed,
    ),
}


@paths
@pytest.mark.parametrize("name", STACKS)
def test_a_stack_of_experts(name, path):
    shape, use, batch = STACKS[name]
    loss = lambda model, *sample: weighted_sum(use(model.w, *sample))
    with path():
        assert factored_names(check_reductions(one_weight(*shape), loss, *batch(8))) == {"w"}


def chunked(x, head, targets, **options):
    chunks = nn.LinearCrossEntropyOptions(batch_chunk_size=7)
    return F.linear_cross_entropy(x, head, targets[0], options=chunks, **options)


def tokens(count=16):
    targets = torch.randint(100, (SIZE, count))
    return torch.randn(SIZE, count, 8), targets.masked_fill(torch.rand(SIZE, count) < 0.2, -100)


def tied(w, x, y):
    return chunked(F.embedding(y[0].roll(1).abs(), w).sin() + x[0], w, y)


# name -> (the weight's shape, the loss, the tokens of a sample)
HEADS = {
    "plain": ((120, 8), lambda w, x, y: chunked(x[0], w, y), 16),
    "few tokens": ((120, 8), lambda w, x, y: chunked(x[0], w, y), 3),
    "options": (
        (120, 8),
        lambda w, x, y: chunked(
            x[0],
            w[10:],
            y,
            linear_bias=torch.linspace(-1, 1, 110),
            weight=torch.linspace(1, 2, 110),
            reduction="none",
        ),
        16,
    ),
    "a bias of each sample's": (
        (400, 100),
        lambda w, x, y: chunked(x[0].repeat(1, 13)[:, :100], w[:128], y, linear_bias=x.flatten()),
        16,
    ),
    "transposed": ((8, 120), lambda w, x, y: chunked(x[0], w.T, y), 3),
    "tied": ((120, 8), tied, 16),
    "in a checkpoint": ((120, 8), lambda *args: checkpoint(tied, *args, use_reentrant=False), 16),
    "in parts": ((120, 8), lambda w, x, y: tied(w, x if x.sum() > 0 else -x, y), 16),
    "with a penalty": ((120, 8), lambda w, x, y: tied(w, x, y) + w.square().mean(), 16),
}


@needs_chunks
@paths
@pytest.mark.parametrize("name", HEADS)
def test_a_chunked_head(name, path):
    shape, use, count = HEADS[name]
    loss = lambda model, *sample: weighted_sum(use(model.w, *sample))
    with path():
        assert factored_names(check_reductions(one_weight(*shape), loss, *tokens(count))) == {"w"}


@needs_chunks
def test_a_chunked_head_holds_no_logits_and_outlasts_a_step():
    model, batch = one_weight(1000, 8), tokens(32)
    loss = lambda model, x, y: chunked(x[0], model.w, y)
    expected, g = loop_gradients(model, loss, *batch), lazy_grad(model, loss)(*batch)
    assert g._gradients["w"].nbytes < 2 * batch[0].nbytes
    model.w.detach().zero_()
    assert_same(g.dense(), expected)


@pytest.mark.parametrize(
    ("shape", "use", "make"),
    [
        pytest.param((4, 16, 32), grouped, lambda: routed(8), id="experts"),
        pytest.param((120, 8), tied, tokens, id="head", marks=needs_chunks),
    ],
)
def test_groups_and_a_sample_that_is_not_finite(shape, use, make):
    model, (x, more) = one_weight(*shape), make()
    loss = lambda model, *sample: weighted_sum(use(model.w, *sample))
    rows = loop_gradients(model, loss, x, more)["w"]
    found = clipped_grad(model, loss, 0.01, group_by="ids")(x, more, ids=torch.tensor([5, 2, 5, 7]))
    groups = torch.stack([rows[1], rows[0] + rows[2], rows[3]])
    assert_same(found.sum, clipped_sum({"w": groups}, 0.01))
    x[1, 0] = torch.inf
    found = clipped_grad(model, loss, 0.01)(x, more)
    assert_same(found.sum, clipped_sum({"w": rows[[0, 2, 3]]}, 0.01))


@pytest.mark.parametrize("way", WAYS)
def test_the_bound_where_an_experts_tokens_cancel(way):
    """From a sample whose tokens are unrelated to one of which a thousandth is left."""
    dtype, setting, loss_of_length = WAYS[way]
    x, grad = torch.randn(SIZE, 4, 1, 16), torch.randn(SIZE, 4, 1, 32)
    left = torch.tensor([3, 0.3, 0.1, 0.003]).view(SIZE, 1, 1, 1)
    x = torch.cat([x, 3 * x + left * torch.randn_like(x)], 2).flatten(1, 2).to(dtype)
    grad = torch.cat([3 * grad, -grad], 2).flatten(1, 2).to(dtype)
    ends = torch.tensor([2, 2, 6, 8], dtype=torch.int32)
    loss = lambda model, x, grad: (torch._grouped_mm(x[0], model.w, ends) * grad[0]).float().sum()
    model, bound = one_weight(4, 16, 32).to(dtype), 0.0137
    with setting():
        whole = assert_bounded(model, loss, (x, grad), bound)
        ordinary = clipped_grad(model, loss, bound)(x[:1], grad[:1])
    assert length(ordinary.sum) > (1 - loss_of_length) * bound
    pairs = (x.double()[..., None] * grad.double()[:, :, None]).split([2, 4, 2], 1)
    assert_near(whole.norms, flat({i: p.sum(1) for i, p in enumerate(pairs)}).norm(dim=1), 1e-2)


@needs_chunks
@paths
def test_the_bound_on_a_chunked_head_in_bfloat16(path):
    model, (x, y) = one_weight(120, 8).bfloat16(), tokens()
    loss = lambda model, x, y: tied(model.w, x, y)
    with path():
        whole = assert_bounded(model, loss, (x.bfloat16(), y), 0.0137)
    exact = loop_gradients(model.float(), loss, x.bfloat16().float(), y)
    assert_same(whole.sum, clipped_sum(exact, 0.0137), 3e-2)


def text_loss(model, ids, mask):
    return model(ids, mask, labels=ids.where(mask > 0, -100)).loss


def text():
    batch = padded_batch()
    return batch["input_ids"], batch["attention_mask"]


@pytest.mark.parametrize(
    ("name", "how"),
    [("Mixtral", "grouped_mm"), ("Mixtral", "batched_mm"), ("GptOss", "auto"), ("Olmoe", "auto")],
)
def test_the_experts_of_transformers(name, how):
    experts = {"num_experts" if name == "Olmoe" else "num_local_experts": 8}
    sizes = {"intermediate_size": 16, "num_key_value_heads": 1, "num_experts_per_tok": 2}
    model = language_model(f"{name}ForCausalLM", **experts, **sizes, experts_implementation=how)
    g = lazy_grad(model, text_loss, strict=True)(*(batch := text()))
    assert factored_names(g) >= {k for k, p in model.named_parameters() if p.dim() == 3} != set()
    expected = loop_gradients(model, text_loss, *batch)
    assert_same(clipped_grad(model, text_loss, 0.01)(*batch).sum, clipped_sum(expected, 0.01))


@pytest.mark.parametrize("autocast", [False, True])
def test_trainable_tokens_never_give_the_whole_table_a_gradient(autocast):
    peft = pytest.importorskip("peft")
    model = language_model("LlamaForCausalLM", tie_word_embeddings=True)
    config = peft.LoraConfig(r=2, init_lora_weights=False, trainable_token_indices=[7, 0, 3, 12])
    model, (ids, mask) = peft.get_peft_model(model, config), text()
    ids[:, :3] = torch.tensor([3, 0, 3])  # The padding token's row has no gradient as an input.
    loss = torch.autocast("cpu", torch.bfloat16, enabled=autocast)(text_loss)
    expected, gradients_of = loop_gradients(model, loss, ids, mask), lazy_grad(model, loss)
    gradients_of(ids, mask)
    with torch.profiler.profile() as profile:
        g = gradients_of(ids, mask)
    assert_same(g.dense(), expected, 5e-2 if autocast else 1e-4)
    assert not [event.name for event in profile.events() if "IndexCopyBackward" in event.name]


@pytest.mark.parametrize("reduce", [lazy_grad, lambda *args: clipped_grad(*args, 1.0)])
def test_one_warning_names_a_large_parameter_that_is_held_densely(reduce):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 2)), torch.randn(80, 256)
    masked = reduce(model, lambda m, x: m[1](F.linear(x, m[0].weight.tril())).sum())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        reduce(model, lambda m, x: m(x).sum())(x)
        masked(x[:8])
        with pytest.warns(UserWarning, match=r"0\.weight is held densely.*chunk_size"):
            masked(x)
        masked(x[1:])


def test_a_clipped_sum_of_experts_reads_nothing_back():
    """A meta tensor has no values to wait for."""
    model = nn.ParameterDict({"w": torch.empty(4, 64, 128, device="meta", dtype=torch.bfloat16)})
    batch = torch.empty(SIZE, 8, 64).to(model.w), routed(8)[1].to("meta")
    gradient = lazy_grad(model, lambda m, *sample: grouped(m.w, *sample).sum())(*batch)._gradients[
        "w"
    ]
    sums, bound = {}, clipping.Bound.of_limits((1.0,), 0, model.w.device, torch.float32)
    clipping.add_clipped(sums, [{0: gradient}], bound._replace(rounds=True), doubts.AtOnce())
    assert gradient.experts and sums[0].dtype == torch.float32


@pytest.mark.parametrize("width", [16, 512])  # The tokens are sorted by expert, or they are not.
def test_a_crowded_expert_never_holds_all_pairs_of_its_tokens(width):
    tokens, count = 240, 2048 // width
    model, x = one_weight(count, width, width), torch.randn(2, tokens, width)
    ends = torch.linspace(0.9 * tokens, tokens, count).int()
    loss = lambda model, x: torch._grouped_mm(x[0], model["w"], ends).square().mean()
    with batchrules.portable(), torch.profiler.profile(record_shapes=True) as profile:
        found = clipped_grad(model, loss, 1.0)(x)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert not [shape for shape in shapes if shape[-2:] in ([216, 216], [240, 240])]
    expected = flat(loop_gradients(model, loss, x)).norm(dim=1)
    torch.testing.assert_close(found.norms, expected.float(), rtol=1e-3, atol=0)


def test_a_negative_number_names_an_expert_from_the_end():
    model, x = one_weight(6, 16, 16), torch.randn(SIZE, 3, 16)
    ids = torch.tensor([[-1, 5, 0], [-6, 0, 2], [1, -1, -1], [3, -3, 4]])
    loss = lambda model, x, ids: torch.bmm(x[0, :, None], model["w"][ids[0]]).sin().sum()
    expected = clipped_sum(loop_gradients(model, loss, x, ids), 1.0)
    assert_same(clipped_grad(model, loss, 1.0, strict=True)(x, ids).sum, expected)
