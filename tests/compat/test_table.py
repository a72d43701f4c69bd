"""Where the patches act, and where they stay out of the way."""

import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import MethodType

import pytest
import torch
from per_sample import assert_same, loop_gradients, output_loss
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import batchrules
from batchrules._compat import patching, table


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 1)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


@pytest.mark.parametrize("patch", table.PATCHES, ids=lambda patch: patch.path)
def test_this_release_has_what_is_patched(patch):
    if patch.module.startswith("transformers") or patch.path == "SwitchOp.__call__":
        pytest.importorskip(patch.module)
    assert patch.place_in(importlib.import_module(patch.module))


def test_a_module_is_patched_whether_it_is_imported_before_or_after(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    names = "patched_early", "patched_late"
    for name in names:
        (tmp_path / f"{name}.py").write_text("number = 1")
    importlib.import_module(names[0])
    patching.install(patching.Patch(name, "number", lambda stock: stock + 1) for name in names)
    assert names[1] not in sys.modules
    assert [importlib.import_module(name).number for name in names] == [2, 2]


def test_the_import_loads_neither_dynamo_nor_transformers():
    code = "import sys, batchrules; assert not {'torch._dynamo', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Halved.apply, "setup_context"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=True), "setup_context"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False), "hooks|vmap support"),
        (lambda x: x.detach().requires_grad_() * x, "requires_grad_"),
        (lambda x: x if x > 0 else -x, r"(?s)^(?!.*batchrules)"),
    ],
)
def test_disabled_gives_pytorchs_own_errors(step, message):
    with batchrules.disabled(), pytest.raises(RuntimeError, match=message):
        vmap(grad(step))(torch.ones(2))


def counting_compiler(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph


def test_dynamo_traces_through_the_patches_without_a_break():
    layer, graphs = nn.Linear(3, 3), []

    def step(weights, x):
        h = checkpoint(Halved.apply, functional_call(layer, weights, x), use_reentrant=False)
        h = torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,))
        return h + vmap(grad(lambda row: row.sin().sum()))(x)

    arguments = dict(layer.named_parameters()), torch.randn(2, 3)
    compiled = torch.compile(step, backend=counting_compiler(graphs), fullgraph=True)
    for _ in range(2):
        assert_close(compiled(*arguments), step(*arguments))
    assert len(graphs) == 1


def test_compiled_code_runs_eagerly_on_the_calling_thread_alone():
    graphs = []
    here, there = (
        torch.compile(each, backend=counting_compiler(graphs), fullgraph=True)
        for each in (lambda x: x.sin(), lambda x: x.cos())
    )

    def loss(model, x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: there(torch.ones(2))).result()
        return here(model(x)).sum()

    batchrules.per_sample_grad(nn.Linear(2, 2), loss, strict=True)(torch.ones(3, 2))
    assert_close(vmap(grad(here))(torch.zeros(2)), torch.ones(2))
    assert len(graphs) == 1 and "cos" in graphs[0].code


def test_a_scalar_index_inside_grad_names_its_remedy():
    x, labels = torch.randn(2, 2), torch.tensor([0, 1])
    with pytest.raises(RuntimeError, match=r"x\[i\[None\]\]\[0\]"):
        vmap(grad(lambda x, i: x[i]))(x, labels)
    assert_close(vmap(grad(lambda x, i: x[i[None]][0]))(x, labels), torch.eye(2))


def test_a_kernel_gives_way_to_its_plain_twin_during_a_call():
    class Layer(nn.Linear):
        kernel_layer_name = "Linear"

    model, x = Layer(3, 2), torch.randn(4, 3)
    expected = loop_gradients(model, output_loss, x)
    gradients_of = batchrules.per_sample_grad(model, output_loss, strict=True)
    gradients_of(x)
    kernel = MethodType(lambda layer, x: x.data_ptr(), model)
    vars(model).update(forward=kernel, _kernel_repo="hub")  # As `kernels.kernelize` leaves it.
    assert_same(gradients_of(x), expected)
    assert model.forward is kernel


def test_a_packages_kernel_gives_way_unless_sequences_are_packed(monkeypatch):
    hub = pytest.importorskip("transformers.integrations.hub_kernels")
    monkeypatch.setattr(torch, "fast", lambda x, seq_idx=None: 2 * x, raising=False)

    @hub.use_kernel_func_from_hub_with_fallback("fast", "torch")
    def fast(x, seq_idx=None):
        return 3 * x

    x = torch.ones(1)
    assert [fast(x), vmap(fast)(x), vmap(fast)(x, seq_idx=x)] == [2, 3, 2]


SHARED = torch.zeros(3)


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda x: x if x.sum() > 0 else -x, "split_by_value"),
        (lambda x: x * x[0].item(), "split_by_value"),
        (lambda x: x * torch.equal(x, SHARED), "split_by_value"),
        (lambda x: x * torch.allclose(x, SHARED), "split_by_value"),
        (lambda x: x * x.tolist()[0], "split_by_value"),
        (lambda x: x * x.detach().numpy()[0], "per_sample_grad"),
        (lambda x: x[x > 0], "per_sample_grad"),
        (lambda x: x.masked_select(x > 0), "per_sample_grad"),
        (lambda x: x.untyped_storage(), "per_sample_grad"),
        (lambda x: x.sum().backward(), "per_sample_grad"),
        (lambda x: x.nonzero(), "per_sample_grad"),
        (lambda x: x.unique(), "per_sample_grad"),
        (lambda x: torch.zeros(3).add_(x), "new_zeros"),
        (lambda x: torch.zeros(3).copy_(x), "new_zeros"),
        (lambda x: torch.zeros(3).__setitem__(x.argmax()[None], x[0]), "new_zeros"),
        (lambda x: torch.zeros(3).scatter_(0, x.argsort(), x), "new_zeros"),
        (lambda x: SHARED.add_(x), "new_zeros"),
        (lambda x: torch.add(x.detach(), 1, out=torch.zeros(3)), "new_zeros"),
        (lambda x: x * torch.empty(3).normal_(), "new_zeros"),
        (
            lambda x: nn.functional.batch_norm(x[:, None], SHARED[:1], SHARED[1:2], training=True),
            "eval",
        ),
    ],
)
@pytest.mark.parametrize("inner", [lambda f: f, lambda f: grad(lambda x: f(x).sum())])
def test_an_error_names_the_remedy_once(function, remedy, inner):
    noise = {"randomness": "different"}
    with pytest.raises(RuntimeError, match=remedy) as caught:
        vmap(vmap(inner(function), **noise), **noise)(torch.randn(2, 4, 3))
    lines = str(caught.value).splitlines()
    assert len(set(lines)) == len(lines)
