"""batchrules.opacus gives Opacus's own update, epsilon and checkpoints."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from batchrules import clipped_grad, per_sample_grad

opacus = pytest.importorskip("opacus")
from opacus.utils.batch_memory_manager import wrap_data_loader  # noqa: E402

from batchrules.opacus import PrivacyEngine, entropy_generator  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:Secure RNG",
    "ignore:Full backward hook",
    "ignore:Optimal order",
)
BOUND = 0.7


def loss(model, x, y):
    return F.cross_entropy(model(x), y)


def private(engine, model, data, batch_size=4, method="make_private", **options):
    loader = DataLoader(
        data, batch_size, generator=torch.Generator().manual_seed(options.pop("seed", 1))
    )
    options = {"noise_multiplier": 1.1} | options if method == "make_private" else options
    return getattr(engine, method)(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.3, momentum=0.5),
        data_loader=loader,
        max_grad_norm=BOUND,
        noise_generator=torch.Generator().manual_seed(2),
        **options,
    )


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))


@pytest.fixture
def data():
    return list(zip(torch.randn(16, 10), torch.randint(3, (16,))))


SCRIPTS = {
    "poisson": {},
    "with epsilon": {
        "method": "make_private_with_epsilon",
        "target_epsilon": 3,
        "target_delta": 1e-3,
        "epochs": 1,
    },
    "empty batches": {"batch_size": 1},
    "summed loss": {"loss_reduction": "sum"},
    "accumulation": {"poisson_sampling": False, "every": 2},
    "memory manager": {"batch_size": 8, "physical": 3},
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_update_and_epsilon_are_those_of_opacus(model, data, name, tmp_path):
    options = dict(SCRIPTS[name])
    every, physical, sizes = options.pop("every", 1), options.pop("physical", None), []

    def train(engine):
        wrapped, optimizer, loader = private(engine, copy.deepcopy(model), data, **options)
        if physical:
            loader = wrap_data_loader(
                data_loader=loader, max_batch_size=physical, optimizer=optimizer
            )
        clipped = (
            clipped_grad(wrapped, loss, BOUND, strict=True)
            if isinstance(engine, PrivacyEngine)
            else None
        )
        for step, (x, y) in enumerate(loader, 1):
            sizes.append(len(x))
            if clipped:
                optimizer.accumulate(clipped(x, y))
            else:
                F.cross_entropy(wrapped(x), y, reduction=optimizer.loss_reduction).backward()
            if step % every == 0:
                optimizer.step()
                optimizer.zero_grad()
        return wrapped, optimizer

    ours, theirs = PrivacyEngine(accountant="rdp"), opacus.PrivacyEngine(accountant="rdp")
    (our_model, our_optimizer), (their_model, their_optimizer) = train(ours), train(theirs)
    torch.testing.assert_close(
        our_model.state_dict(), their_model.state_dict(), rtol=1e-4, atol=1e-4
    )
    assert ours.get_epsilon(1e-3) == theirs.get_epsilon(1e-3) > 0
    assert name != "empty batches" or 0 in sizes

    theirs.save_checkpoint(path=tmp_path / "saved", module=their_model, optimizer=their_optimizer)
    resumed = PrivacyEngine(accountant="rdp")
    resumed.load_checkpoint(path=tmp_path / "saved", module=our_model, optimizer=our_optimizer)
    assert resumed.get_epsilon(1e-3) == ours.get_epsilon(1e-3)


def test_dict_batches_of_a_model_that_opacus_refuses():
    model = nn.GRU(2, 3, batch_first=True)
    assert opacus.validators.ModuleValidator.validate(model)
    data = [{"input": torch.randn(4, 2)} for _ in range(8)]
    first_sizes = set()
    for seed in range(10):
        wrapped, optimizer, loader = private(PrivacyEngine(), model, data, 1, seed=seed)
        clipped, batch = (
            clipped_grad(wrapped, lambda m, **b: m(**b)[0].sum(), BOUND),
            next(iter(loader)),
        )
        first_sizes.add(len(batch["input"]))
        before = model.weight_hh_l0.detach().clone()
        optimizer.zero_grad()
        optimizer.accumulate(clipped(**batch))
        optimizer.step()
        assert not torch.equal(model.weight_hh_l0, before)
    assert 0 in first_sizes and len(first_sizes) > 1


def scheduled(optimizer, result):
    first, second = result(), result(max_norm=1.0)
    optimizer.signal_skip_step()
    optimizer.accumulate(first)
    optimizer.step()
    optimizer.zero_grad()
    optimizer.accumulate(second)


def reused(optimizer, result):
    optimizer.accumulate(once := result())
    optimizer.zero_grad()
    optimizer.accumulate(once)


MISTAKES = {
    "only after a whole batch": scheduled,
    "may share a sample": lambda o, result: [o.accumulate(each) for each in (result(), result())],
    "would count twice": reused,
    "call optimizer.zero_grad": lambda o, result: [
        (o.accumulate(result()), o.step()) for _ in range(2)
    ],
    "In place of loss.backward": lambda o, result: o.step(),
    "another model": lambda o, result: o.accumulate(result(nn.Linear(10, 3))),
    "group_by": lambda o, result: o.accumulate(result(user=torch.zeros(2).long())),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_that_would_void_epsilon(model, data, message):
    wrapped, optimizer, loader = private(PrivacyEngine(), model, data[:2], 2)

    def result(model=wrapped, max_norm=BOUND, **ids):
        clipped = clipped_grad(model, loss, max_norm, group_by=next(iter(ids), None))
        return clipped(*next(iter(loader)), **ids)

    with pytest.raises(ValueError, match=message):
        MISTAKES[message](optimizer, result)


@pytest.mark.parametrize(("name", "value"), [("clipping", "layers"), ("rand_on_empty", True)])
def test_other_options_are_refused(model, data, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        private(PrivacyEngine(), model, data, **{name: value})


def test_an_entropy_generator_is_not_known_from_its_seed():
    generator = entropy_generator()
    seeded = torch.Generator().manual_seed(generator.initial_seed())
    noise, guess = (torch.randn(10_000, generator=each) for each in (generator, seeded))
    assert abs(noise.std() - 1) < 0.1 and abs(noise.mean()) < 0.1
    assert (noise != guess).float().mean() > 0.99


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
def test_a_model_with_hooks_is_told_what_to_do(model, data):
    hooked, *_ = private(opacus.PrivacyEngine(), model, data)
    batch = torch.randn(2, 10), torch.tensor([0, 1])
    for either in (hooked, model):
        with pytest.raises(ValueError, match=r"Opacus's hooks.*batchrules\.opacus"):
            clipped_grad(either, loss, BOUND)(*batch)
    with pytest.warns(UserWarning, match="Opacus's hooks"):
        per_sample_grad(hooked, loss)(*batch)
    with pytest.raises(ValueError, match="Opacus's hooks"):
        private(PrivacyEngine(), hooked, data)
    assert clipped_grad(hooked.to_standard_module(), loss, BOUND)(*batch).norms.shape == (2,)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    gc.collect()
    dist.destroy_process_group()


class Mixed(nn.Module):
    """Its parameters differ in layout and dtype."""

    def __init__(self, dtype):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.head = nn.Linear(12, 3, dtype=dtype)

    def forward(self, x):
        return self.head(self.conv(x).flatten(1).to(self.head.weight.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_exchanged_tensor_lives_as_long_as_the_gradients(one_rank, monkeypatch, dtype):
    """Were Gloo's thread its last owner, that thread could abort the process at exit."""
    alone = Mixed(dtype)
    model, batch = copy.deepcopy(alone), (torch.randn(4, 2, 3, 3), torch.tensor([0, 1, 2, 0]))
    sent = []
    for net, wrapped in [(alone, alone), (model, nn.parallel.DistributedDataParallel(model))]:
        _, optimizer, loader = private(PrivacyEngine(), wrapped, list(zip(*batch)))
        monkeypatch.setattr(dist, "all_reduce", lambda flat: sent.append(weakref.ref(flat)))
        optimizer.accumulate(clipped_grad(net, loss, BOUND)(*next(iter(loader))))
        optimizer.step()
    [flat] = sent
    assert flat() is not None
    for ours, expected in zip(model.parameters(), alone.parameters()):
        torch.testing.assert_close(ours.grad, expected.grad, rtol=0, atol=0, check_stride=True)
    optimizer.zero_grad(set_to_none=True)
    assert flat() is None


def test_tensors_on_several_devices_are_exchanged_apart(monkeypatch):
    from batchrules.opacus._ranks import add_up

    monkeypatch.setattr(dist, "all_reduce", lambda flat: flat.mul_(2))
    tensors = [torch.ones(2, 3), torch.ones(4, device="meta"), torch.tensor(5.0)]
    assert [(flat.device.type, len(flat)) for flat in add_up(tensors)] == [("cpu", 7), ("meta", 4)]
    assert tensors[0].tolist() == [[2] * 3] * 2 and tensors[1].shape == (4,) and tensors[2] == 10
