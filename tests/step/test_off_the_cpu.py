"""The runner and the reductions on the stand-in device, and what only such a device shows."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in
import torch
import torch.nn.functional as F
from per_sample import assert_same, loop_gradients, output_loss
from reductions import clipped_sum
from torch import nn

from batchrules import clipped_grad, per_sample_grad

pytestmark = pytest.mark.any_device
on_the_device = pytest.mark.stand_in_only


@pytest.mark.cpu_only
def test_the_suite_on_the_stand_in_device():
    """In a process of its own, since a device cannot be added after a backward pass, or removed."""
    # Collecting the other files would import transformers, timm and Lightning for nothing.
    files = sorted(Path(__file__).parents[1].rglob("test_*.py"))
    marked = [file for file in files if "mark.any_device" in file.read_text()]
    options = "--stand-in", "-m", "any_device", "-q", "--tb=short", "--disable-warnings"
    command = [sys.executable, "-m", "pytest", *options, *marked]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-2000:]


@on_the_device
def test_the_stand_in_behaves_as_a_device():
    x, state, waits = torch.randn(3), torch.get_rng_state(), stand_in.waits()
    assert x.device.type == stand_in.NAME
    with pytest.raises(RuntimeError, match="two devices"):
        x + torch.ones(3, device="cpu")
    torch.rand(3).sum().item()
    assert torch.equal(torch.get_rng_state(), state) and stand_in.waits() == waits + 1


def writing_in_backward(write):
    def loss(model, x):
        y = model(torch.from_numpy(x.numpy()))  # It has to loop.
        y.register_hook(lambda grad: write(model, grad))
        return y.square().sum()

    return loss


@pytest.mark.filterwarnings("ignore:clipped_grad")
def test_a_buffer_that_a_loops_backward_pass_writes_is_each_samples_own():
    def rescale(model, grad):
        scaled = grad / model.largest
        model.largest.copy_(grad.abs().max())
        return scaled

    model, loss, x = nn.Linear(4, 4), writing_in_backward(rescale), torch.randn(6, 4)
    model.register_buffer("largest", torch.ones(()))
    expected = clipped_sum(loop_gradients(model, loss, x), 100.0)
    assert_same(clipped_grad(model, loss, 100.0)(x).sum, expected)
    assert model.largest == 1


def test_a_parameter_that_a_loops_backward_pass_writes_is_refused():
    loss = writing_in_backward(
        lambda model, grad: model.bias.detach().sub_(grad[0]) is None or grad
    )
    model = nn.Linear(4, 4)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="writes to the parameter bias"):
        clipped_grad(model, loss, 1.0)(torch.randn(4, 4))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("targets", [[0.0, 1.0], [0.0, 0.3, 1.0], [0.9999, 0.5]])
def test_the_check_keeps_targets_in_range(targets):
    """On a GPU, a target over 1 ends the process."""
    seen = []

    def loss(model, x, target):
        alone = not torch._C._are_functorch_transforms_active()
        seen.extend(target.flatten().tolist() if alone else [])
        return F.binary_cross_entropy((model(x) * (1 + alone)).sigmoid(), target)

    model, target = nn.Linear(4, 8 * len(targets)).half(), torch.tensor(targets).half()
    with pytest.warns(UserWarning, match="differs from ordinary autograd"):
        per_sample_grad(model, loss)(torch.randn(3, 4).half(), target.repeat(3, 8))
    assert set(map(float, target)) <= set(seen) and target.min() <= min(seen)
    assert max(seen) <= target.max()


@on_the_device
def test_the_check_sees_the_devices_generator_and_leaves_it_alone():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), torch.ones(4, 8)
    gradients_of, results = per_sample_grad(model, output_loss, strict=True), []
    for _ in range(2):  # Only the first has the check.
        torch.manual_seed(3)
        results.append((gradients_of(x), torch.standin.get_rng_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@on_the_device
def test_a_first_call_waits_no_more_for_a_deeper_model():
    def waits(depth):
        model, before = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth))), stand_in.waits()
        clipped_grad(model, output_loss, 1.0)(torch.randn(4, 8))
        return stand_in.waits() - before

    assert waits(6) == waits(2)


@on_the_device
@pytest.mark.parametrize(
    "options",
    [{}, {"chunk_size": 2}, {"max_norm": {"0": 1.0, "1": 1.0, "2": 1.0}}, {"normalize": True}],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_steady_call_waits_once(options, dtype):
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.LayerNorm(32)).to(dtype)
    clipped = clipped_grad(model, output_loss, **{"max_norm": 1.0} | options)
    clipped(torch.randint(50, (6, 3)))
    ids, before = torch.randint(50, (6, 3)), stand_in.waits()
    clipped(ids)
    assert stand_in.waits() == before + 1


@on_the_device
def test_a_sample_in_doubt_that_is_seen_late_changes_nothing_for_the_others():
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(32, 32)), torch.randn(6, 32)
    clipped, results = clipped_grad(model, output_loss, 1.0, chunk_size=2), []
    clipped(x)
    x[3] = torch.nan
    for _ in range(2):  # The first looks at its end and runs again. The second looks at once.
        torch.manual_seed(1)
        results.append(clipped(x).sum)
    assert results[0]["1.weight"].isfinite().all()
    torch.testing.assert_close(*results, rtol=0, atol=0)


@on_the_device
def test_a_parallel_wrapper_still_moves_the_batch_to_its_device():
    model, x = nn.DataParallel(nn.Linear(3, 2), [0]), torch.randn(4, 3)
    expected = {f"module.{k}": g for k, g in loop_gradients(model.module, output_loss, x).items()}
    assert_same(per_sample_grad(model, output_loss, strict=True)(x.cpu()), expected)


@pytest.mark.cpu_only
def test_the_check_makes_nothing_on_the_default_device():
    loss = lambda m, x: m(x).sum() * (1 + torch._C._are_functorch_transforms_active())
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    with torch.device("meta"), pytest.warns(UserWarning, match="differs from ordinary autograd"):
        found = per_sample_grad(model, loss)(x)
    assert_same(found, loop_gradients(model, loss, x))


@on_the_device
@pytest.mark.parametrize("function", [per_sample_grad, lambda *given: clipped_grad(*given, 1.0)])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_tables_kernel_gets_only_indices_of_its_rows(kind, function):
    """CUDA's sizes its buffers by the number of rows, so an index of -1 would write past them."""
    in_range = []

    def kernel(gradient, indices, rows, *options):
        on_cpu = gradient.cpu(), indices.cpu()
        in_range.append(0 <= on_cpu[1].min() <= on_cpu[1].max() < rows)
        return torch.ops.aten.embedding_dense_backward(*on_cpu, rows, *options).to(gradient.device)

    tokens = torch.tensor([[0, 1, 1], [2, 0, 2]])
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("embedding_dense_backward", kernel, "PrivateUse1")
        function(kind(5, 4, padding_idx=0), output_loss)(tokens)
    assert in_range and all(in_range)
