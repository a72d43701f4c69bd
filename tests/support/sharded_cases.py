"""What each rank runs for test_sharded.py. Every case is checked on all ranks, against a loop."""

import copy
import ctypes
import gc
import json
import os
import re
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Every rank needs it, so it is imported before they fork.
import torch.distributed as dist
import torch.nn.functional as F
from opacus.utils.batch_memory_manager import wrap_data_loader
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import batchrules
from batchrules._reductions import clipped_sum
from batchrules.opacus import PrivacyEngine

CASES = {2: [], 3: [], 4: []}
BOUND = 0.3
POOL = ThreadPoolExecutor(1)


def on(*sizes):
    def register(case):
        for size in sizes:
            CASES[size].append(case)
        return case

    return register


class Net(nn.Module):
    """Its head is tied. No size is a multiple of two or three, and a bias has one element."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 7), nn.Linear(7, 11, bias=False)
        self.head.weight = self.table.weight
        block = lambda: nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 7))
        self.blocks, self.gate = nn.ModuleList(block() for _ in range(3)), nn.Linear(7, 1)
        self.run = lambda block, x: block(x)

    def forward(self, tokens, skip=False):
        x = self.table(tokens)
        for block in self.blocks[::2] if skip else self.blocks:
            x = x + self.run(block, x)
        return self.head(x * self.gate(x).sigmoid())


def plain(model, tokens, **options):
    return F.cross_entropy(model(tokens, **options)[0].float(), tokens[0].flip(0))


def branching(model, tokens):
    return plain(model, tokens, skip=bool(tokens[0, 0] % 2))


class Opaque(torch.autograd.Function):
    """It needs the loop, and its backward pass destroys what it has saved."""

    @staticmethod
    def forward(ctx, x):
        ctx.values = x.detach().numpy().copy()
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        ctx.values *= 2
        return grad * torch.from_numpy(ctx.values)


def looping(model, tokens):
    """Only where the first token is odd."""
    loss = plain(model, tokens)
    return Opaque.apply(loss[None])[0] if tokens[0, 0] % 2 else loss


def penalised(model, tokens):
    product = model.blocks[0][1].weight @ model.blocks[2][3].weight
    return (
        plain(model, tokens) + product.sin().sum() + sum(p.pow(2).sum() for p in model.parameters())
    )


def mesh_of(*shape):
    names = ("copies", "shards")[-len(shape) :] if shape else None
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def models(parts=lambda net: [*net.blocks, net], make=Net, mesh=None, **options):
    """A whole model, and a sharded copy."""
    torch.manual_seed(0)
    whole = make()
    model, mesh = copy.deepcopy(whole), mesh or mesh_of()
    for part in parts(model):
        fully_shard(part, mesh=mesh, **options)
    return whole, model


def batches(*sizes, seed=0):
    """One for each rank. Only rank 0 has odd first tokens."""
    generator = torch.Generator().manual_seed(seed)
    found = [torch.randint(11, (n, 4), generator=generator) for n in sizes[: dist.get_world_size()]]
    for rank, tokens in enumerate(found):
        tokens[:, 0] = torch.arange(len(tokens)) * (2 if rank else 1) % 10
    return found


def by_loop(model, loss, groups, bounds=BOUND):
    """The clipped sum of groups of rows, and their norms."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    bounds = bounds if isinstance(bounds, dict) else {"": bounds}
    sums, norms = {name: torch.zeros_like(p).float() for name, p in named.items()}, []
    for rows in groups:
        model.zero_grad()
        for row in rows:
            loss(model, row[None]).backward()
        found = {name: p.grad.float() for name, p in named.items() if p.grad is not None}
        norms.append(nn.utils.get_total_norm(found.values()))
        for key, bound in bounds.items():
            some = {name: each for name, each in found.items() if name.startswith(key)}
            for name, each in some.items():
                sums[name] += each * (bound / nn.utils.get_total_norm(some.values())).clamp(max=1)
    return sums, torch.tensor(norms)


def entire(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def agree(pair, loss, sizes, bounds=BOUND, tolerance=1e-4, **options):
    whole, model = pair
    clipped, before = (
        batchrules.clipped_grad(model, loss, bounds, **options),
        list(model.parameters()),
    )
    for seed in range(2):
        all_ranks = batches(*sizes, seed=seed)
        own = all_ranks[dist.get_rank()]
        result = clipped(own)
        total, _ = by_loop(whole, loss, torch.cat(all_ranks)[:, None], bounds)
        local, norms = by_loop(whole, loss, own[:, None], bounds)
        found = {name: entire(each) for name, each in result.sum.items()}
        assert_close(result.norms, norms, atol=tolerance, rtol=tolerance)
        assert found.keys() == total.keys()
        for name, each in result.sum.items():
            parameter = model.get_parameter(name)
            assert result.parameters[name] is parameter
            assert getattr(each, "placements", None) == getattr(parameter, "placements", None)
            expected = total if isinstance(each, DTensor) else local
            assert_close(found[name], expected[name], atol=tolerance, rtol=tolerance)
    assert all(a is b and a.grad is None for a, b in zip(before, model.parameters()))
    return clipped


@on(2, 3)
def unequal_and_empty_batches(_):
    agree(models(), plain, (5, 2, 3), strict=True)
    agree(models(), plain, (0, 5, 1), strict=True, chunk_size=2)
    agree(models(), plain, (0, 0, 0))


@on(2, 3)
def one_rank_splits_its_batch(_):
    agree(models(), branching, (5, 3, 0), strict=True)


@on(2, 3)
def one_rank_needs_the_loop(_):
    clipped = agree(models(), looping, (4, 3, 0))
    assert bool(clipped._runner.scheduler.loops) == (dist.get_rank() == 0)


@on(2)
def weights_are_used_outside_their_layers(_):
    agree(models(), penalised, (3, 2), strict=True)


@on(2)
def runs_clip_before_they_commit(_):
    """Such a run may then be discarded, on one rank."""

    def fails_late(model, tokens):
        with model.table.register_forward_hook(lambda _, args, x: Late.apply(x)):
            return plain(model, tokens)

    class Late(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g if dist.get_rank() else torch.tensor(g.numpy()))

    bounds = {"table": 0.1, "gate": 0.05, **{f"blocks.{i}": 0.1 * (i + 1) for i in range(3)}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clipped_sum, "_is_enough", lambda *_: True)
        agree(models(), branching, (5, 2, 0), bounds, strict=True)
        agree(models(), fails_late, (3, 3, 1), bounds, chunk_size=1)
        agree(models(), looping, (3, 1, 0))


@on(2)
def checkpoints(_):
    for reentrant in (False, True):
        pair = models()
        for each in pair:
            each.run = lambda block, x, r=reentrant: checkpoint(block, x, use_reentrant=r)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(clipped_sum, "_is_enough", lambda *_: True)
            agree(pair, plain, (6, 1), strict=True)


@on(2)
def ways_to_shard(_):
    agree(models(lambda net: net.blocks[:2]), plain, (3, 0), strict=True)
    grouped = lambda net: [[net.table, net.head], list(net.blocks), net]
    agree(models(grouped, reshard_after_forward=False), branching, (3, 2), strict=True)
    by_columns = lambda p: Shard(p.dim() - 1)
    small = lambda: nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 6))
    pair = models(list, small, shard_placement_fn=by_columns)
    agree(pair, lambda model, tokens: model(tokens).sin().sum(), (2, 3), strict=True)


@on(2, 3)
def only_frozen_layers_are_sharded(_):
    def make():
        net = Net()
        net.blocks.requires_grad_(False)
        return net

    agree(models(lambda net: net.blocks, make), branching, (4, 0, 1), strict=True)


@on(2)
def mixed_precision(_):
    whole, model = models(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16))
    seen = set()
    model.gate.register_forward_hook(lambda layer, _, x: seen.update([x.dtype, layer.weight.dtype]))
    agree((whole.bfloat16(), model), plain, (4, 1), tolerance=0.02, strict=True)
    assert seen == {torch.bfloat16}


@on(2)
def groups_and_aux(_):
    whole, model = models()
    tokens, ids = batches(6, 0)[0], torch.tensor([4, 1, 4, 4, 2, 1])
    expected, _ = by_loop(whole, branching, [tokens[ids == i] for i in (1, 2, 4)])
    own = slice(0 if dist.get_rank() else None)
    loss = lambda model, tokens: (branching(model, tokens), model(tokens))
    for size in (None, 2):
        options = {"group_by": "user", "chunk_size": size, "has_aux": True}
        result = batchrules.clipped_grad(model, loss, BOUND, **options)(tokens[own], user=ids[own])
        found = {name: entire(each) for name, each in result.sum.items()}
        assert_close(found, expected, atol=1e-4, rtol=1e-4)
        assert_close(result.aux, whole(tokens[own])[:, None])


@on(2)
def the_model_runs_as_before(_):
    whole, model = pair = models()
    tokens = batches(2, 2)[0]
    for _ in range(2):
        with torch.no_grad():
            assert_close(model(tokens), whole(tokens))
        agree(pair, plain, (2, 1))
    for each in pair:
        each.zero_grad()
        plain(each, tokens).backward()
    assert_close([entire(p.grad) for p in model.parameters()], [p.grad for p in whole.parameters()])


@on(2)
def per_sample_gradients_are_each_ranks_own(_):
    whole, model = models()
    own = batches(3, 0)[dist.get_rank()]
    expected = batchrules.per_sample_grad(whole, penalised)(own)
    assert_close(batchrules.per_sample_grad(model, penalised)(own), expected)
    assert_close(batchrules.lazy_grad(model, penalised)(own).dense(), expected)


@on(2, 3)
def an_error_ends_the_call_on_all_ranks(_):
    pair, is_last = models(), dist.get_rank() == dist.get_world_size() - 1
    captured = pair[1].gate.weight

    def halfway(*_):
        raise KeyError("halfway")

    def in_backward(model, tokens):
        with model.blocks[1].register_forward_hook(lambda _, a, x: x.register_hook(halfway) and x):
            return plain(model, tokens)

    def in_forward(model, tokens):
        with model.blocks[1].register_forward_hook(halfway):
            return plain(model, tokens)

    own = batches(3, 0, 2)[dist.get_rank()]
    for loss, batch, kind, text in [
        (in_forward, batches(2)[0], KeyError, "halfway"),
        (in_backward, batches(2)[0], KeyError, "halfway"),
        (lambda m, x: POOL.submit(plain, m, x).result(), batches(2)[0], RuntimeError, "thread"),
        (plain, "no tensor", ValueError, "tensor"),
        (lambda m, x: plain(m, x) + captured.sum(), batches(2)[0], ValueError, "captured"),
        (lambda m, x: dist.all_reduce(torch.ones(1)), batches(2)[0], RuntimeError, "wait in vain"),
    ]:
        if not is_last:
            loss, batch, kind, text = plain, own, RuntimeError, f"rank {dist.get_world_size() - 1}"
        with pytest.raises(kind, match=text):
            batchrules.clipped_grad(pair[1], loss, BOUND)(batch)
    with pytest.raises(ValueError, match="same max_norm"):
        batchrules.clipped_grad(pair[1], plain, 1 + is_last)(own)
    agree(pair, plain, (1, 2, 0))


@on(2)
def refusals_need_no_other_rank(_):
    mesh = mesh_of(2, 1)
    split = [parallelize_module(nn.Linear(4, 4), mesh["copies"], ColwiseParallel()) for _ in "ab"]
    fully_shard(split[1], mesh=mesh["shards"])
    mixed = nn.Sequential(*(fully_shard(nn.Linear(2, 2), mesh=each) for each in (mesh, mesh_of())))
    part = fully_shard(nn.Linear(2, 2), mesh=mesh["shards"])
    with torch.device("meta"):
        empty = nn.Linear(2, 2)
    model, tokens = models()[1], batches(2)[0]
    refused = [
        *((each, "Tensor parallelism") for each in split),
        (model.gate, "whole must be passed"),
        (mixed, "another device mesh"),
        (fully_shard(empty, mesh=mesh_of()), "meta device"),
    ]
    for each, text in refused if dist.get_rank() else ():
        with pytest.raises(ValueError, match=text):
            batchrules.clipped_grad(each, plain, BOUND)
    if dist.get_rank():
        with pytest.raises(ValueError, match="before fully_shard"):
            batchrules.diagnose(model, plain, tokens)
        with pytest.raises(ValueError, match="create_graph"):
            batchrules.per_sample_grad(model, plain, create_graph=True)
        with pytest.raises(ValueError, match="mesh of all ranks"):
            private(part, tokens)


def private(model, data, size=4, lr=0.5, momentum=0.9, secure_mode=False, **options):
    engine = PrivacyEngine(accountant="rdp", secure_mode=secure_mode)
    trained = [each for each in model.parameters() if each.requires_grad]
    _, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(trained, lr=lr, momentum=momentum),
        data_loader=DataLoader(TensorDataset(data), size, generator=seeded(1)),
        **{"noise_multiplier": 1.0, "max_grad_norm": BOUND, **options},
    )
    return engine, optimizer, loader


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def train(model, loss, most=None, **options):
    data = batches(12)[0]
    _, optimizer, loader = private(model, data, noise_generator=seeded(2), **options)
    if most:
        loader = wrap_data_loader(data_loader=loader, max_batch_size=most, optimizer=optimizer)
    clipped = optimizer.clipped_grad(model, loss)
    for (tokens,) in loader:
        optimizer.zero_grad()
        optimizer.accumulate(clipped(tokens))
        optimizer.step()
    return {name: entire(each) for name, each in model.state_dict().items()}


def trains_as_one_process(pair, loss, most=None, **options):
    start = copy.deepcopy(pair[0].state_dict())
    found = train(pair[1], loss, most, **options)
    expected = train(pair[0], loss, distributed=False, **options)
    assert not torch.equal(start["gate.weight"], expected["gate.weight"])
    assert_close(found, expected, atol=1e-5, rtol=1e-4)


@on(2, 3)
def the_engine_gives_the_weights_of_one_process(_):
    trains_as_one_process(models(), looping)
    trains_as_one_process(models(lambda net: net.blocks[:2]), branching, most=1)


@on(2)
def the_engine_clips_by_layer_and_adaptively(_):
    bounds = [0.1] * len(list(Net().parameters()))
    trains_as_one_process(models(), plain, clipping="per_layer", max_grad_norm=bounds)
    settings = {"target_unclipped_quantile": 0.5, "clipbound_learning_rate": 0.2}
    settings |= {"max_clipbound": 9.0, "min_clipbound": 0.01, "unclipped_num_std": 1.0}
    trains_as_one_process(models(), plain, clipping="adaptive", **settings)


def noise_of_one_step(mesh, **options):
    make = lambda: nn.Sequential(nn.Linear(100, 120, bias=False), nn.Linear(120, 100, bias=False))
    _, model = models(lambda net: net[:1], make, mesh)
    options |= {"loss_reduction": "sum", "noise_multiplier": 1 / BOUND}
    _, optimizer, loader = private(model, torch.zeros(8, 100), **options)
    optimizer.accumulate(
        optimizer.clipped_grad(model, lambda m, x: m(x).sum())(*next(iter(loader)))
    )
    optimizer.step()
    noise = torch.cat([entire(each.grad).flatten() for each in model.parameters()])
    copies = [torch.empty_like(noise) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, noise)
    assert all(torch.equal(noise, each) for each in copies)
    assert all(abs(part.std() - 1) < 0.08 for part in noise.chunk(8))
    assert len(noise.unique()) > 0.99 * len(noise)  # No shard repeats another's.


@on(2)
def each_element_gets_its_noise_once(_):
    for options in ({}, {"secure_mode": True}, {"noise_generator": seeded(0)}):
        noise_of_one_step(mesh_of(), **options)


@on(2)
def each_rank_loads_its_own_checkpoint(folder):
    runs = [(model, *private(model, batches(12)[0])) for model in (models()[1], models()[1])]
    (model, engine, optimizer, loader), (fresh, other, its_optimizer, _) = runs
    optimizer.accumulate(optimizer.clipped_grad(model, plain)(*next(iter(loader))))
    optimizer.step()
    engine.save_checkpoint(path=folder / f"{dist.get_rank()}.pt", module=model, optimizer=optimizer)
    dist.barrier()
    with pytest.raises(ValueError, match="file of its own"):
        other.load_checkpoint(path=folder / f"{1 - dist.get_rank()}.pt", module=fresh)
    path = folder / f"{dist.get_rank()}.pt"
    other.load_checkpoint(path=path, module=fresh, optimizer=its_optimizer)
    assert other.get_epsilon(1e-5) == engine.get_epsilon(1e-5) > 0
    for each, stepper in (model, optimizer), (fresh, its_optimizer):
        stepper.noise_multiplier = 0.0
        stepper.zero_grad()
        stepper.accumulate(stepper.clipped_grad(each, plain)(batches(0, 0)[0]))
        stepper.original_optimizer.zero_grad(set_to_none=False)
        for parameter in each.parameters():
            parameter.grad = torch.ones_like(parameter)
        stepper.original_optimizer.step()
    assert_close(*([entire(p) for p in each.parameters()] for each in (model, fresh)))


@on(4)
def replicas_of_shards(_):
    mesh = mesh_of(2, 2)
    agree(models(mesh=mesh), branching, (3, 0, 1, 2), strict=True)
    noise_of_one_step(mesh)


def train_wide_layers(width, shard):
    """Two steps with momentum. Returns the process's peak so far, less what it held before."""
    before, mesh = int(Path("/proc/self/statm").read_text().split()[1]), mesh_of()
    wrap = lambda layer: fully_shard(layer, mesh=mesh) if shard else layer
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(wrap(nn.Linear(width, width)) for _ in range(16))))
    model = model if shard else nn.parallel.DistributedDataParallel(model)
    _, optimizer, loader = private(model, torch.randn(32, width), 16)
    clipped = optimizer.clipped_grad(model, lambda model, x: model(x).square().sum(), strict=True)
    for (x,) in loader:
        optimizer.zero_grad()
        optimizer.accumulate(clipped(x))
        optimizer.step()
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak[1]) * 1024 - before * os.sysconf("SC_PAGE_SIZE")


@on(4)
def a_rank_needs_under_half_the_memory_of_ddp(_):
    """From before the model is made. A peak cannot be reset, so the smaller comes first."""
    ctypes.CDLL(None).mallopt(-3, 2**18)  # M_MMAP_THRESHOLD: freed tensors are unmapped.
    for shard in (True, False):
        train_wide_layers(8, shard)
    sharded, whole = (train_wide_layers(1024, shard) / 2**20 for shard in (True, False))
    print(
        f"rank {dist.get_rank()}: {sharded:.0f} MiB sharded, {whole:.0f} MiB with DDP", flush=True
    )
    assert sharded < whole / 2


def main(rank, size, folder, cases):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), size)
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    outcomes = {}
    for case in cases:
        try:
            case(folder)
        except BaseException:
            outcomes[case.__name__] = traceback.format_exc()
            break  # The ranks may be out of step.
        else:
            outcomes[case.__name__] = None
        finally:
            (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":  # A folder for the outcomes, and the names of cases if not all.
    folder, chosen = Path(sys.argv[1]), sys.argv[2:]
    for size, cases in CASES.items():
        if cases := [each for each in cases if not chosen or each.__name__ in chosen]:
            (folder / str(size)).mkdir()
            options = {"nprocs": size, "start_method": "fork"}  # So torch is imported once.
            torch.multiprocessing.start_processes(
                main, (size, folder / str(size), cases), **options
            )
