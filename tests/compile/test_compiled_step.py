"""The traced step gives what the eager call gives. test_inductor.py has the compiler itself."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_as_eager, compiled, graphs  # noqa: F401
from language_models import language_model, padded_batch
from per_sample import assert_same, output_loss
from reductions import length
from small_models import Small
from torch import nn
from torch.utils.checkpoint import checkpoint

import batchrules
from batchrules import clipped_grad, lazy_grad, per_sample_grad
from batchrules._compat import _compiler

pytestmark = [
    pytest.mark.usefixtures("graphs"),
    pytest.mark.filterwarnings("error:.*cannot be compiled"),
]
paths = pytest.mark.parametrize("path", [contextlib.nullcontext, batchrules.portable])


def mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def batch(size=6):
    return torch.randn(size, 5), torch.randint(3, (size,))


def own_loss(model, **batch):
    return model(**batch).loss


@paths
@pytest.mark.parametrize("kind", ["mlp", "cnn", "transformer", "lstm"])
def test_a_small_model_on_new_data_and_new_weights(kind, path):
    small = Small.of(kind)
    with path():
        clipped = compiled(small.module, classify)
        for _ in range(2):
            data = small.batch()
            assert_as_eager(clipped(*data), small.module, classify, *data)
            weights = {name: p + 0.1 for name, p in small.module.state_dict().items()}
            small.module.load_state_dict(weights, assign=True)


@pytest.mark.parametrize("form", ["tied", "checkpointed", "checkpointed lora"])
def test_a_padded_language_model(form):
    model = language_model("LlamaForCausalLM", tie_word_embeddings=True)
    if form == "checkpointed lora" and torch.__version__ < "2.16":
        form = "lora"  # Dynamo may refuse `requires_grad_()`.
    if "checkpointed" in form:  # It then logs that it uses no cache.
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    if "lora" in form:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    data = padded_batch()
    assert_as_eager(compiled(model, own_loss)(**data), model, own_loss, **data)


@pytest.mark.parametrize(
    "options", [{"normalize": True}, {"chunk_size": 4}, {"max_norm": {"0": 0.1, "2": 0.3}}]
)
def test_options(options):
    model, data, max_norm = mlp(), batch(), dict(options).pop("max_norm", 0.5)
    options = {key: value for key, value in options.items() if key != "max_norm"}
    found = compiled(model, classify, max_norm, **options)(*data)
    assert_as_eager(found, model, classify, *data, max_norm=max_norm, options=options)


def test_aux_may_hold_an_argument_and_nothing():
    loss = lambda m, x, y: (classify(m, x, y), {"y": y, "logits": m(x), "none": None})
    model, clipped = (model := mlp()), compiled(model, loss, has_aux=True)
    for data in batch(6), batch(5), batch(0):
        found = clipped(*data)
        assert found.aux["logits"].shape == (len(data[0]), 1, 3) and found.aux["none"] is None
        assert torch.equal(found.aux["y"][:, 0], data[1])


def test_any_size_and_any_bound_need_four_graphs_at_most(graphs):  # noqa: F811
    model = nn.Linear(5, 3)
    clipped = compiled(model, classify)
    for step, size in enumerate([7, 9, 1, 40, 3, 200, 6, 1000, 2, 31, *range(8, 20)]):
        data, clipped.max_norm = batch(size), 0.1 + step
        assert_as_eager(clipped(*data), model, classify, *data, max_norm=0.1 + step)
    assert 1 < len(graphs) <= 4


def test_a_wrapped_recurrent_layer_needs_one_graph(graphs):  # noqa: F811
    clipped = compiled(nn.DataParallel(nn.GRU(5, 3)), lambda model, x: model(x)[0].sum())
    assert torch.equal(clipped(x := torch.randn(4, 5)).norms, clipped(x).norms)
    assert len(graphs) == 1


def test_the_strides_of_a_batch_of_one_need_no_graphs(graphs):  # noqa: F811
    model = nn.Linear(5, 3)
    clipped = compiled(model, output_loss)
    for x in (torch.randn(1, width)[:, -5:] for width in (6, 7)):
        assert_as_eager(clipped(x), model, output_loss, x)
    assert len(graphs) == 1


def test_a_tensor_that_the_loss_makes_may_be_written_to():
    def scores(model, x):
        total = torch.zeros(1, 4)
        total[:, 1:] = model(x)
        return total.tanh()

    def loss(model, x):
        total = model[0].bias.square().sum()
        total += checkpoint(scores, model, x, use_reentrant=False).sum()
        return total

    model, x = mlp().append(nn.LayerNorm(3)), torch.randn(4, 5)
    assert_as_eager(compiled(model, loss)(x), model, loss, x)
    with batchrules.portable(), torch.autocast("cpu"):  # The norm's rule passes `out=`.
        assert_as_eager(compiled(model, loss)(x), model, loss, x, tolerance=0.02)


def test_experts_and_the_loss_of_their_router(graphs):  # noqa: F811
    model, data = language_model("MixtralForCausalLM", output_router_logits=True), padded_batch()
    del model.model.layers[1]
    assert_as_eager(compiled(model, own_loss)(**data), model, own_loss, **data)
    assert list(map(_compiler.may_wait, graphs)) == [True]  # So it gets no CUDA graph.


def test_a_plain_model_may_have_a_cuda_graph(graphs):  # noqa: F811
    compiled(mlp(), output_loss)(torch.randn(4, 5))
    assert list(map(_compiler.may_wait, graphs)) == [False]


def test_a_loss_that_warns_is_compiled():
    def loss(model, x):
        warnings.warn("an old option", FutureWarning, stacklevel=1)
        return output_loss(model, x)

    model, x = mlp(), torch.randn(4, 5)
    with pytest.warns(FutureWarning):
        assert_as_eager(compiled(model, loss)(x), model, loss, x)


def test_a_change_in_python_is_seen():
    model, data, settings = mlp(), batch(), {"scale": 1.0}
    loss = lambda m, x, y: classify(m, x, y) * settings["scale"]
    clipped = compiled(model, loss)
    changes = [
        lambda: None,
        lambda: settings.update(scale=0.1),
        lambda: model.__setitem__(1, nn.Sigmoid()),
        lambda: model[0].weight.requires_grad_(False),
        lambda: model[1].register_forward_hook(lambda _, x, y: 2 * y),
        lambda: setattr(model[1], "unused", nn.Parameter(torch.ones(2))),
        lambda: setattr(model[1], "unused", nn.Parameter(torch.ones(3))),
    ]
    for change in changes:
        change()
        assert_as_eager(clipped(*data), model, loss, *data)
    with nn.modules.module.register_module_forward_hook(lambda _, x, y: y + 1):
        assert_as_eager(clipped(*data), model, loss, *data)


def test_the_same_graph_may_read_another_layer():
    model, x = nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3)]), torch.randn(4, 5)
    chosen = {}
    loss = lambda _, x: output_loss(chosen["layer"], x)
    clipped = compiled(model, loss)
    for chosen["layer"] in model:
        assert_as_eager(clipped(x), model, loss, x)


@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("bad", [[0], [3, 5], list(range(6))])
def test_a_sample_that_is_not_finite_adds_nothing(bad, chunk_size):
    model, (x, y) = mlp(), batch()
    clipped = compiled(model, classify, chunk_size=chunk_size)
    clipped(*batch(7))
    x[bad] = torch.nan
    found = clipped(x, y)
    if len(bad) < len(x):
        assert_as_eager(found, model, classify, x, y)
    else:
        assert length(found.sum) == 0 and found.norms.isnan().all()


def test_a_sample_whose_tokens_cancel_is_settled():
    model, x, grad = nn.Linear(40, 30, bias=False), torch.randn(3, 2, 40), torch.randn(3, 2, 30)
    x[1, 1], grad[1, 1] = x[1, 0], -grad[1, 0] * (1 + 1e-4)
    x[1] *= 1e4
    loss = lambda m, x, grad: (m(x) * grad).sum()
    assert_as_eager(compiled(model, loss)(x, grad), model, loss, x, grad)


def test_dropout_differs_by_sample_and_by_call_and_follows_the_seed():
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(64, 1, bias=False)), torch.ones(8, 64)
    clipped, found = compiled(model, lambda m, x: m(x).sum(), 1e3), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        found.append(clipped(x))
    assert torch.equal(found[0].losses, found[1].losses)
    assert len({*found[1].losses.tolist(), *found[2].losses.tolist()}) == 16
    torch.testing.assert_close(
        found[0].sum["1.weight"] @ model[1].weight[0], found[0].losses.sum()[None]
    )


def test_a_checkpoint_repeats_its_dropout():
    model = nn.Sequential(nn.Dropout(), nn.Linear(64, 1, bias=False))
    found = compiled(model, lambda m, x: checkpoint(m, x, use_reentrant=False).sum(), 1e3)(
        torch.ones(8, 64)
    )
    torch.testing.assert_close(found.sum["1.weight"] @ model[1].weight[0], found.losses.sum()[None])


@pytest.mark.filterwarnings("ignore:clipped_grad")
def test_the_model_and_the_batch_stay_as_they_were():
    def loss(model, x):
        model.count += 1
        model.last = x.mul_(2)
        return output_loss(model, x) * model.count

    model, x = mlp(), torch.randn(4, 5)
    model.register_buffer("count", torch.ones(()))
    before, clipped = (copy.deepcopy(model.state_dict()), x.clone()), compiled(model, loss)
    for _ in range(2):
        assert_as_eager(clipped(x), model, loss, x)
    torch.testing.assert_close((model.state_dict(), x), before, rtol=0, atol=0)
    assert not hasattr(model, "last")


def test_a_cache_that_the_loss_fills_gets_true_values():
    cache = {}

    def loss(model, x):
        if x.shape[1] not in cache:
            cache[x.shape[1]] = torch.arange(x.shape[1])[:, None] + 1.0
        return output_loss(model, x * cache[x.shape[1]])

    model = mlp()
    clipped = compiled(model, loss)
    for x in torch.randn(4, 2, 5), torch.randn(4, 3, 5):
        assert_as_eager(clipped(x), model, loss, x)
    assert cache[3].tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("how", ["wrapped", "in place", "a layer"])
def test_a_compiled_model_switches_it_on(how, graphs):  # noqa: F811
    model, data = mlp(), batch()
    expected = clipped_grad(model, classify, 0.5)(*data).sum
    if how == "wrapped":
        model = torch.compile(model)
    else:
        (model if how == "in place" else model[0]).compile()
    assert clipped_grad(model, classify, 0.5, compile=False)(*data).sum and not graphs
    found = clipped_grad(model, classify, 0.5)(*data).sum
    assert_same(dict(zip(expected, found.values())), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("options", [{}, {"compile": True}])
def test_the_three_functions_are_graph_breaks(options):
    model, data = mlp(), batch()
    clipped = clipped_grad(model, classify, 0.5, **options)
    stored, lazy = per_sample_grad(model, classify), lazy_grad(model, classify)

    def step(x, y):
        norms = lazy(x, y)[:].project(4).sum(1) + clipped(x + 0, y).norms
        return 2 * norms, stored(x, y)["0.bias"].sin()

    torch.testing.assert_close(torch.compile(step, backend="aot_eager")(*data), step(*data))
