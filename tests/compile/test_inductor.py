"""The step as Inductor runs it. Where there is a GPU, these run on it too, with CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_as_eager, compiled
from reductions import assert_bounded, given_gradient
from torch import nn

import batchrules

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
pytestmark = pytest.mark.parametrize("device", DEVICES)


def test_training(device, set_threads):
    """With an index out of range in between, which must not end the process."""
    set_threads(2)
    layers = [nn.Embedding(30, 16), nn.LayerNorm(16), nn.Linear(16, 24), nn.GELU()]
    model = nn.Sequential(*layers, nn.Linear(24, 30)).to(device)
    loss = lambda model, ids: F.cross_entropy(model(ids)[0, :-1], ids[0, 1:])
    clipped, earlier = compiled(model, loss), []
    for size in 6, 6, 5, 6:
        ids = torch.randint(30, (size, 5), device=device)
        found = clipped(ids)
        assert_as_eager(found, model, loss, ids)
        earlier.append((found.sum, {name: total.clone() for name, total in found.sum.items()}))
        for name, parameter in model.named_parameters():
            parameter.data -= 0.1 * found.sum[name]
    for kept, copied in earlier:  # A result outlives the next call.
        torch.testing.assert_close(kept, copied, rtol=0, atol=0)
    if device == "cpu":
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            clipped(torch.full((6, 5), 30))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_bound_holds_in_16_bits(device, dtype):
    """Half of the samples have tokens that nearly cancel."""
    x, grad = torch.randn(6, 2, 24), torch.randn(6, 2, 16)
    x[:3, 1], grad[:3, 1] = x[:3, 0], -grad[:3, 0] * torch.tensor([[0.9], [0.99], [0.5]])
    batch = x.to(device, dtype), grad.to(device, dtype)
    with batchrules.portable():
        model = nn.Linear(24, 16).to(device, dtype)
        assert_bounded(model, given_gradient, batch, 0.37, compile=True)


def test_dropout_under_autocast(device):
    model = nn.Sequential(nn.Dropout(), nn.Linear(64, 1, bias=False)).to(device)
    clipped = compiled(model, lambda model, x: model(x).float().sum(), 1e3)
    with torch.autocast(device, torch.bfloat16):
        first, second = (clipped(torch.ones(8, 64, device=device)) for _ in range(2))
    assert len({*first.losses.tolist(), *second.losses.tolist()}) > 12
    total = first.sum["1.weight"][0] @ model[1].weight[0]
    torch.testing.assert_close(total, first.losses.sum(), rtol=0.03, atol=0.03)
