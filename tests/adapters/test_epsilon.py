"""What batchrules.opacus samples, clips and noises is what its accountant assumes."""

import collections
import contextlib
import copy
import dataclasses
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from private import QUIET, private, total
from tensordict import TensorClass, TensorDict
from torch import nn
from torch.testing import assert_close
from torch.utils import data
from torch.utils.data import DataLoader

from batchrules import clipped_grad
from batchrules.opacus import entropy_generator

pytestmark = [QUIET, pytest.mark.filterwarnings("ignore:.*the loss is the same")]
memory = pytest.importorskip("opacus.utils.batch_memory_manager")


def counter(size=16, **options):
    """On rows of an identity matrix, its gradient counts how often each was added."""
    return nn.Linear(size, 1, bias=False, **options)


@contextlib.contextmanager
def as_rank(rank):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("secure_mode", [False, True])
@pytest.mark.parametrize("poisson_sampling", [False, True])
def test_torchs_seed_tells_neither_batches_nor_noise(secure_mode, poisson_sampling):
    def run():
        torch.manual_seed(0)
        loader = DataLoader(torch.eye(128), 64, shuffle=True)
        options = {"secure_mode": secure_mode, "poisson_sampling": poisson_sampling}
        run = private(counter(128), loader, noise_multiplier=1.0, **options)
        batch = next(iter(run.loader))
        return batch.argmax(1).tolist(), (run.step(batch) - batch.sum(0)), torch.rand(())

    (rows, noise, after), (other_rows, other_noise, other_after) = run(), run()
    assert rows != other_rows and (noise - other_noise).std() > 0.8
    assert after == other_after  # Nor does what is drawn later tell of them.


def test_generators_that_are_given_repeat_a_run():
    def run():
        first, second = (torch.Generator().manual_seed(seed) for seed in (1, 2))
        loader = DataLoader(torch.eye(16), 8, generator=first)
        run = private(counter(), loader, noise_multiplier=1.0, noise_generator=second)
        return [run.step(batch) for batch in run.loader]

    assert_close(run(), run(), rtol=0, atol=0)


@pytest.mark.parametrize("secure_mode", [False, True])
def test_the_noise_is_gaussian_and_follows_the_sensitivity(secure_mode):
    model, x = counter(100_000), torch.zeros(2, 100_000)
    run = private(model, x, noise_multiplier=1.5, max_grad_norm=None, secure_mode=secure_mode)
    noise = run.fresh(x, clipped=clipped_grad(model, total, 4.0)) / 6
    quantiles = torch.special.ndtr(noise.sort().values.double())
    assert (quantiles - torch.linspace(0, 1, len(noise))).abs().max() < 0.012  # Chance: 1e-12.
    assert abs(noise.std() - 1) < 0.02 and abs((noise[1:] * noise[:-1]).mean()) < 0.025


def test_a_bound_that_is_stated_twice_and_differs_is_pointed_out():
    model, x = counter(4096), torch.zeros(2, 4096)
    run = private(model, x, noise_multiplier=1.0)
    with pytest.warns(UserWarning, match="The noise follows their own"):
        assert run.fresh(x, clipped=clipped_grad(model, total, 5.0)).std() > 4.5


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_the_rate_is_the_accounted_one_in_any_default_dtype(generator):
    loader = private(counter(), DataLoader(range(20_000), 10, generator=generator)).loader
    torch.set_default_dtype(torch.bfloat16)
    try:
        sizes = [len(rows) for rows, _ in zip(loader.batch_sampler, range(100))]
    finally:
        torch.set_default_dtype(torch.float32)
    assert 800 < sum(sizes) < 1200


@pytest.mark.parametrize("rows", [49, 93])  # Whose reciprocals do not round back.
def test_an_expected_batch_of_one_row(rows):
    run = private(counter(rows), DataLoader(torch.eye(rows)), loss_reduction="mean")
    batch = next(iter(run.loader))
    assert_close(run.step(batch), batch.sum(0))
    assert len(run.loader) == rows and run.engine.accountant.history == [(0, 1 / rows, 1)]


SAMPLERS = {
    "subset": data.SubsetRandomSampler(torch.arange(10, 20)),
    "list": list(range(10, 20)),
    "range": range(10, 20),
}


@pytest.mark.parametrize("poisson_sampling", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_rows_that_the_sampler_leaves_out_stay_out(name, poisson_sampling):
    loader = DataLoader(range(100), 5, sampler=SAMPLERS[name])
    run = private(counter(), loader, poisson_sampling=poisson_sampling)
    drawn = torch.cat([batch for _ in range(20) for batch in run.loader])
    assert set(drawn.tolist()) == set(range(10, 20)) and run.optimizer.expected_batch_size == 5


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


@pytest.mark.parametrize("poisson_sampling", [False, True])
@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader(range(8), 2, sampler=data.WeightedRandomSampler([1, 9], 8)), "WeightedRandom"),
        (DataLoader(range(8), 2, sampler=[0, 1, 0]), "lists a row twice"),
        (DataLoader(Stream(), 2), "__len__ and __getitem__"),
        (DataLoader([], 2), "no batch"),
    ],
)
def test_loaders_that_cannot_be_accounted(loader, message, poisson_sampling):
    with pytest.raises(ValueError, match=message):
        private(counter(), loader, poisson_sampling=poisson_sampling)


@pytest.mark.parametrize("kind", ["poisson", "in order", "shuffled", "shared out"])
def test_ranks_share_no_row(kind):
    taken = []
    for rank in (0, 1):
        with as_rank(rank):
            sampler = data.DistributedSampler(range(32)) if kind == "shared out" else None
            size = 32 if kind == "poisson" else 2
            loader = DataLoader(range(32), size, kind == "shuffled", sampler)
            run = private(counter(), loader, poisson_sampling=kind == "poisson")
            assert sampler is None or run.loader.sampler is sampler
            assert len(list(run.loader)) == len(loader)
            taken += torch.cat(list(run.loader)).tolist()
    assert sorted(taken) == list(range(32))


@pytest.mark.parametrize("poisson_sampling", [False, True])
@pytest.mark.parametrize("change", [lambda x: x[None], lambda x: x.repeat(2, 1)])
def test_the_clipped_rows_must_be_the_records(change, poisson_sampling):
    run = private(counter(), torch.eye(16), poisson_sampling=poisson_sampling)
    with pytest.raises(ValueError, match="the loader drew 16 records"):
        run.step(change(next(iter(run.loader))))
    assert not run.engine.accountant.history


@pytest.mark.parametrize("ahead", [False, True])
def test_a_batch_that_was_left_half_done_is_dropped(ahead):
    run = private(counter(), torch.eye(16))
    options = {"data_loader": run.loader, "max_batch_size": 4, "optimizer": run.optimizer}
    pieces = memory.wrap_data_loader(**options)
    for piece, _ in zip(list(pieces) if ahead else pieces, range(2)):  # Workers run ahead.
        run.step(piece)
    with pytest.warns(UserWarning, match="That batch is dropped"):
        counts = [run.step(piece) for piece in pieces][-1]
    assert_close(counts, torch.ones(16))
    assert run.engine.accountant.history == [(0, 1, 1)]


def test_a_sum_stays_in_float32_until_the_noise_is_in():
    x = torch.ones(300, 16, dtype=torch.bfloat16) / 8  # bfloat16 would stop counting at 256.
    options = {"noise_multiplier": 1.0, "noise_generator": torch.Generator().manual_seed(0)}
    run = private(model := counter(dtype=torch.bfloat16), x, **options)
    clipped = clipped_grad(model, total, 1.0)
    for piece in memory.wrap_data_loader(
        data_loader=run.loader, max_batch_size=1, optimizer=run.optimizer
    ):
        gradient = run.step(piece, clipped=clipped)
    noise = torch.randn(16, generator=torch.Generator().manual_seed(0))
    assert_close(gradient, (37.5 + noise).bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize("secure_mode", [False, True])
def test_complex_weights_get_the_whole_noise_in_each_part(secure_mode):
    model, x = counter(20_000, dtype=torch.cfloat), torch.zeros(2, 20_000, dtype=torch.cfloat)
    run = private(model, x, noise_multiplier=1.0, secure_mode=secure_mode)
    noise = run.fresh(x, clipped=clipped_grad(model, lambda *args: total(*args).real, 1.0))
    assert_close(torch.view_as_real(noise).std(0), torch.ones(2), rtol=0.04, atol=0)


def test_a_gpus_generator_gets_more_than_its_seed(monkeypatch):
    class Philox:
        def __init__(self, device):
            self.device = torch.device(device)

        def manual_seed(self, seed):
            return self

        def set_offset(self, offset):
            self.offset = offset

    monkeypatch.setattr(torch, "Generator", Philox)
    offsets = {entropy_generator("cuda").offset for _ in range(64)}
    assert len(offsets) == 64 and 2**60 < max(offsets) < 2**62
    assert not any(offset % 4 for offset in offsets)  # PyTorch requires that.


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


class Rows(TensorClass):
    x: torch.Tensor


Pair = collections.namedtuple("Pair", "x other")
CONTAINERS = {
    "dataclass": (Record, lambda batch: batch.x),
    "named tuple": (lambda x: Pair(x, None), lambda batch: batch.x),
    "namespace": (lambda x: SimpleNamespace(x=x, mode="train"), lambda batch: batch.x),
    "user dict": (lambda x: collections.UserDict(x=[(x,)]), lambda batch: batch["x"][0][0]),
    "tensor dict": (lambda x: TensorDict(x=x, batch_size=len(x)), lambda batch: batch["x"]),
    "tensorclass": (lambda x: Rows(x=x, batch_size=[len(x)]), lambda batch: batch.clone().x),
    "sparse": (torch.Tensor.to_sparse, torch.Tensor.to_dense),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_an_empty_batch_keeps_its_container(name):
    pack, unpack = CONTAINERS[name]
    loader = DataLoader(torch.eye(16), collate_fn=lambda rows: pack(torch.stack(rows)))
    run = private(model := counter(), loader, sample_rate=1e-12)
    empty = next(iter(run.loader))
    assert type(empty) is type(pack(torch.eye(16))) and unpack(empty).shape == (0, 16)
    clipped = clipped_grad(model, lambda model, batch: total(model, unpack(batch)), 1.0)
    assert not run.step(empty, clipped=clipped).any() and len(run.engine.accountant) == 1


def test_an_empty_batch_of_packed_sequences():
    model = nn.GRU(2, 2)
    loader = DataLoader(torch.randn(4, 3, 2), collate_fn=nn.utils.rnn.pack_sequence)
    run = private(model, loader, sample_rate=1e-12)
    clipped = clipped_grad(model, lambda model, x: model(x)[1].sum(), 1.0)
    assert not run.step(next(iter(run.loader)), clipped=clipped).any()


def test_an_empty_batch_holds_no_text():
    run = private(counter(), DataLoader([("secret", 1), ("other", 2)]))
    texts, labels = run.loader.collate_fn([])
    assert len(texts) == len(labels) == 0


def quantiser():
    return pytest.importorskip("torch.ao.quantization").FakeQuantize()


def own_statistics():
    layer = nn.Identity()
    layer.momentum, layer.running_var = 0.1, nn.Buffer(torch.ones(2))
    return layer


@pytest.mark.parametrize(
    ("layer", "freeze", "remedy"),
    [
        (lambda: nn.BatchNorm1d(2), nn.Module.eval, "GroupNorm"),
        (lambda: nn.InstanceNorm1d(2, track_running_stats=True), nn.Module.eval, "GroupNorm"),
        (own_statistics, nn.Module.eval, "eval mode"),
        (quantiser, lambda layer: layer.disable_observer(), "public data"),
    ],
)
def test_a_layer_that_learns_from_samples_without_noise_is_refused(layer, freeze, remedy):
    model, x = nn.Sequential(counter(), layer()), torch.randn(4, 2, 16)
    with pytest.raises(ValueError, match=f"make_private: the layer 1, .*{remedy}"):
        private(model, x)
    freeze(model[1])
    assert private(model, x).fresh(x).isfinite().all()


def test_statistics_are_refused_when_training_mode_comes_later():
    model, x = nn.Sequential(nn.BatchNorm1d(2), counter()).eval(), torch.randn(4, 2, 16)
    run = private(model, x)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="also after each"):
        model.train(), run.fresh(x)


def test_an_optimizer_of_the_head_alone():
    model, x = nn.Sequential(nn.Linear(16, 16), counter()), torch.randn(8, 16)
    run = private(model, x, list(model[1].parameters()))
    with pytest.raises(ValueError, match=r"include 0\.weight.*optimizer\.clipped_grad"):
        run.fresh(x)
    found = run.fresh(x, clipped=run.optimizer.clipped_grad(model, total))
    assert_close(found, nn.functional.normalize(model[0](x)).sum(0), rtol=1e-4, atol=1e-4)
    assert model[0].weight.requires_grad and model[0].weight.grad is None


def test_a_layer_that_is_thawed_later():
    model, x = nn.Sequential(nn.Linear(16, 16), counter()), torch.randn(8, 16)
    expected = private(copy.deepcopy(model), x).fresh(x)
    model[0].requires_grad_(False)
    run = private(model, x)
    run.fresh(x, clipped=(clipped := run.optimizer.clipped_grad(model, total)))
    model[0].requires_grad_(True)
    assert_close(run.fresh(x, clipped=clipped), expected)
