"""Per-sample gradients under torch.compile, make_fx and functionalize."""

import pytest
import torch
from small_models import KINDS, Small, assert_close
from torch.func import functionalize
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(params=KINDS)
def small(request):
    torch.compiler.reset()
    # Dynamo refuses recurrent modules unless asked.
    with torch._dynamo.config.patch(allow_rnn=True):
        yield Small.of(request.param)


def compile_per_sample(small, **options):
    recurrent = [layer for layer in small.module if isinstance(layer, torch.nn.RNNBase)]

    def function(*arguments):
        gradients = small.per_sample(*arguments)
        # These layers keep the weights of their last call, which would be outputs of the graph.
        for layer in recurrent:
            layer._init_flat_weights()
        return gradients

    return torch.compile(function, fullgraph=True, **options)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile(small, backend):
    x, y = small.batch()
    actual = compile_per_sample(small, backend=backend)(small.parameters(), x, y)
    assert_close(actual, small.loop(x, y))


def test_one_dynamic_graph_serves_two_batch_sizes(small):
    compiled = compile_per_sample(small, backend="aot_eager", dynamic=True)
    for size, stance in [(7, "default"), (9, "fail_on_recompile")]:
        x, y = small.batch(size)
        with torch.compiler.set_stance(stance):
            actual = compiled(small.parameters(), x, y)
        assert_close(actual, small.loop(x, y))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx(small, mode):
    trace = make_fx(lambda *a: small.per_sample(*a), tracing_mode=mode, _allow_non_fake_inputs=True)
    graph = trace(small.parameters(), *small.batch(7))
    x, y = small.batch(9 if mode == "symbolic" else 7)
    assert_close(graph(small.parameters(), x, y), small.loop(x, y))


def test_functionalize(small):
    x, y = small.batch()
    assert_close(functionalize(small.per_sample)(small.parameters(), x, y), small.loop(x, y))


def test_a_model_without_transforms_still_compiles(small):
    x, _ = small.batch()
    with torch.no_grad():
        compiled = torch.compile(small.module, backend="aot_eager", fullgraph=True)
        assert_close(compiled(x), small.module(x))
