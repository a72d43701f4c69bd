"""Checks the parts of private training that differ on a GPU: noise, dropout, NCCL, CUDA graphs."""

import argparse
import copy
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import batchrules
from benchmarks import command

Loss = Callable[[nn.Module, Tensor], Tensor]
_BOUND = 0.25


def _expect(what: str, error: Tensor, allowed: float) -> None:
    if not error <= allowed:
        raise ValueError(f"{what} is off by {float(error):.1e}, where {allowed:.0e} is allowed")


def _expect_near(what: str, found: Tensor, expected: Tensor, share: float) -> None:
    _expect(what, (found.to(expected) - expected).norm() / expected.norm(), share)


def _weights(model: nn.Module) -> Tensor:
    whole = (getattr(each, "full_tensor", each.clone)() for each in model.parameters())
    return parameters_to_vector(whole).detach()


def _clipped_mean(model: nn.Module, loss: Loss, rows: Tensor) -> Tensor:
    """The update of one step without noise, by a loop."""
    parameters = list(model.parameters())
    each = (torch.autograd.grad(loss(model, row), parameters) for row in rows.split(1))
    gradients = torch.stack([parameters_to_vector(gradient) for gradient in each])
    return gradients.renorm(2, 0, _BOUND).mean(0)


def _updates(model: nn.Module, loss: Loss, rows: Tensor, noise: float, **engine: bool) -> Tensor:
    """[2, weights]: what two of the engine's steps subtract. Each draws every row."""
    from batchrules.opacus import PrivacyEngine

    wrapped, optimizer, loader = PrivacyEngine(accountant="rdp", **engine).make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        data_loader=DataLoader(list(rows.cpu()), batch_size=len(rows)),  # type: ignore[arg-type]
        noise_multiplier=noise,
        max_grad_norm=_BOUND,
    )
    clipped, weights = optimizer.clipped_grad(wrapped, loss), [_weights(model)]
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            optimizer.accumulate(clipped(batch.to(rows.device)))
            optimizer.step()
        weights.append(_weights(model))
    return -torch.stack(weights).diff(dim=0)


def _squares(model: nn.Module, x: Tensor) -> Tensor:
    return model(x).square().mean()


def noise(device: str, secure: bool) -> None:
    """Inputs of zero leave the noise alone. Each limit is at least five standard errors."""
    model, rows = nn.Linear(512, 512, False, device), torch.zeros(4, 512, device=device)
    draws = _updates(model, _squares, rows, 2.0, secure_mode=secure) * len(rows) / (2.0 * _BOUND)
    _expect("the noise's mean", draws.mean().abs(), 0.01)
    _expect("the noise's deviation", (draws.std() - 1).abs(), 0.01)
    _expect("the noise's fourth moment", (draws.pow(4).mean() - 3).abs(), 0.1)
    _expect("the correlation of two steps", draws.prod(0).mean().abs(), 0.01)


def dropout(device: str, checkpointed: bool) -> None:
    """A loop draws other masks. So gradients are compared with slopes under the same seed."""
    layer = lambda: nn.TransformerEncoderLayer(64, 2, 64, 0.3, "gelu", batch_first=True)
    model = nn.Sequential(layer(), layer(), nn.Linear(64, 4)).to(device)
    twins = torch.randn(1, 16, 64, device=device).repeat(8, 1, 1)

    def loss(model: nn.Module, x: Tensor) -> Tensor:
        y = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
        return y.square().mean()

    def seeded(function: Callable[[Tensor], Any]) -> Any:
        torch.manual_seed(0)
        return function(twins)

    per_sample = batchrules.per_sample_grad(model, loss, return_losses=True, strict=True)
    by_name, losses = seeded(per_sample)
    gradients = torch.cat([each.flatten(1) for each in by_name.values()], 1)
    if len(losses.unique()) < len(twins):
        raise ValueError("two samples have drawn the same masks")
    norms = seeded(batchrules.clipped_grad(model, loss, _BOUND, strict=True)).norms
    _expect_near("the clipped sum's norms", norms, gradients.norm(dim=1), 1e-2)

    start, step = _weights(model), 0.01 * nn.functional.normalize(gradients.sum(0), dim=0)

    def losses_at(weights: Tensor) -> Tensor:
        nn.utils.vector_to_parameters(weights, model.parameters())
        return seeded(per_sample)[1]

    slopes = (losses_at(start + step) - losses_at(start - step)) / 2
    _expect_near("the gradients' slope", gradients @ step, slopes, 1e-2)


def compiled(device: str) -> None:
    """Steps of training on batches of two sizes. Each result is checked after the last step."""
    layers = [nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4)]
    model, steps = nn.Sequential(*layers).to(device), []
    clipped = batchrules.clipped_grad(model, _squares, _BOUND, strict=True, compile=True)
    for size in (8, 8, 7, 8, 8):  # A CUDA graph is recorded in the second call.
        rows = torch.randn(size, 3, 16, device=device)
        expected = _clipped_mean(model, _squares, rows) * size
        steps.append((clipped(rows).sum, expected))
        for name, parameter in model.named_parameters():
            parameter.data -= steps[-1][0][name] / size
    for found, expected in steps:
        _expect_near("the sum", torch.cat([t.flatten() for t in found.values()]), expected, 1e-3)
    if device == "cuda":
        from torch._inductor.cudagraph_trees import get_manager

        manager = get_manager(torch.cuda.current_device(), create_if_none_exists=False)
        if not (manager and any(manager.roots.values())):
            raise ValueError("no CUDA graph was recorded")


def trainer(device: str, bfloat16: bool) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments

    from batchrules.transformers import PrivateTrainer

    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    config = AutoConfig.for_model("llama", num_hidden_layers=2, num_attention_heads=2, **sizes)
    model = AutoModelForCausalLM.from_config(config).to(device)
    tokens, before = torch.randint(64, (8, 16)), _weights(model)
    expected = _clipped_mean(model, lambda model, x: model(x, labels=x).loss, tokens.to(device))
    settings: dict[str, Any] = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 1}
    settings |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        PrivateTrainer(
            model,
            TrainingArguments(folder, use_cpu=device == "cpu", bf16=bfloat16, **settings),
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens.tolist()],
            max_norm=_BOUND,
            noise_multiplier=0.0,
            delta=1e-5,
        ).train()
    _expect_near("the update", before - _weights(model), expected, 5e-2 if bfloat16 else 1e-3)


@contextmanager
def _one_rank(device: str) -> Iterator[None]:
    backend = "nccl" if device == "cuda" else "gloo"
    os.environ[f"{backend.upper()}_SOCKET_IFNAME"] = "lo"  # The machine may have no network.
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def distributed(device: str, sharded: bool) -> None:
    """One rank makes the same collective calls as many."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
    rows = torch.randn(8, 16, device=device)
    expected = _clipped_mean(copy.deepcopy(layers), _squares, rows)
    with _one_rank(device):
        mesh = init_device_mesh(device, (1,))
        for module in (layers[0], layers[2], layers) if sharded else ():
            fully_shard(module, mesh=mesh)
        model = layers if sharded else nn.parallel.DistributedDataParallel(layers)
        _expect_near("the update", _updates(model, _squares, rows, 0.0)[0], expected, 1e-3)


CHECKS: dict[str, Callable[[str], None]] = {
    "Noise": partial(noise, secure=False),
    "Noise, secure": partial(noise, secure=True),
    "Dropout": partial(dropout, checkpointed=False),
    "Dropout, checkpointed": partial(dropout, checkpointed=True),
    "Compiled step": compiled,
    "PrivateTrainer": partial(trainer, bfloat16=False),
    "PrivateTrainer, bfloat16": partial(trainer, bfloat16=True),
    "One rank, data parallel": partial(distributed, sharded=False),
    "One rank, sharded": partial(distributed, sharded=True),
}


def _outcome(check: Callable[[str], None], device: str) -> str:
    try:
        torch.manual_seed(0)
        check(device)
    except Exception as error:
        missing = error.__cause__ or error  # An adapter's own ImportError names its extra.
        if isinstance(missing, ModuleNotFoundError):
            return f"left out: {missing.name} is not installed"
        return f"FAILED: {command.first_line(error)}"
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.check_training", description=__doc__)
    options, failed = command.parse(parser, CHECKS), False
    print(command.header("Check", "Outcome"))
    for name in options.tasks or CHECKS:
        with redirect_stdout(io.StringIO()):  # The Trainer prints its log.
            outcome = _outcome(CHECKS[name], options.device)
        print(command.row([name, outcome]), flush=True)
        failed |= outcome.startswith("FAILED")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
