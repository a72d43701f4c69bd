"""The check of a first call, noise, what is remembered, and that each sample is handed on once."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from per_sample import assert_same, check, counted, in_place_loop, loop_gradients, output_loss
from torch import nn

from batchrules import per_sample_grad
from batchrules._api.gathered import Gathered
from batchrules._api.outputs import Outputs
from batchrules._api.runner import Runner
from batchrules._api.stored import Stored

pytestmark = pytest.mark.any_device


def on_a_thread(model, x):
    with ThreadPoolExecutor(1) as pool:
        return output_loss(model, x) + pool.submit(model[0].weight.sin).result().sum()


def swallows_a_refusal(model, x):
    try:
        scale = x.numpy().max().item()
    except RuntimeError:
        scale = 7.0
    return output_loss(model, x) * scale


def seeds_its_generator(model, x):
    return output_loss(model, x + torch.rand(3, generator=torch.Generator().manual_seed(1)))


def seeds_the_default(model, x):
    torch.manual_seed(0)
    return output_loss(model, F.dropout(x))


def seeds_in_a_fork(model, x):
    with torch.random.fork_rng([]):
        return seeds_the_default(model, x + 1)


def hooks_a_node(model, x):
    output = model(x)
    output.grad_fn.register_hook(lambda grads, _: (grads[0] * 3, *grads[1:]))
    return output.sin().sum()


UNLISTED = [
    on_a_thread,
    swallows_a_refusal,
    seeds_its_generator,
    seeds_the_default,
    seeds_in_a_fork,
    hooks_a_node,
]


@pytest.mark.parametrize("loss", UNLISTED)
def test_the_first_call_finds_what_vmap_gets_wrong(loss):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4)), torch.randn(6, 3)
    expected, gradients_of = in_place_loop(model, loss, x), per_sample_grad(model, loss)
    with pytest.warns(UserWarning, match="differs from ordinary autograd|seeds a generator"):
        assert_same(gradients_of(x), expected)
    assert_same(gradients_of(x), expected)
    with pytest.raises(RuntimeError, match="is strict"):
        per_sample_grad(model, loss, strict=True)(x)


def test_the_check_leaves_the_random_state_alone():
    own = torch.Generator()
    loss = lambda m, x: output_loss(m, F.dropout(x) * torch.rand(8, generator=own))
    gradients_of, results = per_sample_grad(nn.Linear(8, 2), loss, strict=True), []
    for _ in range(2):  # Only the first has the check.
        torch.manual_seed(3), own.manual_seed(4)
        results.append((gradients_of(torch.ones(4, 8)), torch.get_rng_state(), own.get_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
def test_the_check_leaves_numpys_global_generator_alone():
    loss = lambda m, x: m(x).sum() * np.random.rand()
    np.random.seed(0)
    found = per_sample_grad(nn.Linear(1, 1), loss)(torch.ones(3, 1))["bias"][:, 0]
    assert found.tolist() == pytest.approx(np.random.RandomState(0).rand(3))


def test_rounding_is_no_fault():
    """The two rows cancel, so the gradient is rounding alone, and differs with the order."""
    x = torch.randn(4, 1, 32).repeat(1, 64, 1) * 1e3
    signs = torch.randn(64, 1) + 0.0
    signs -= signs.mean()
    loss = lambda m, x: (m(x) * signs).sum()
    assert per_sample_grad(nn.Linear(32, 32), loss, strict=True)(x)["weight"].abs().max() < 1


def test_rounding_that_has_built_up_before_a_kink_is_no_fault():
    def loss(model, x):
        drift = 1 + 2e-6 * torch._C._are_functorch_transforms_active()
        return F.relu(model[0] * x * drift - (1 + 1e-6))

    model = nn.ParameterList([torch.ones(())])
    found = per_sample_grad(model, loss, strict=True)(torch.ones(4))["0"]
    torch.testing.assert_close(found, torch.ones(4))


@pytest.mark.parametrize("rare", [False, True])
@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_each_sample_draws_from_a_generator_of_its_own(kind, rare):
    generator, twin = kind(0), kind(0)
    value = (lambda draw: float(draw < 0.1)) if rare else float
    loss = lambda m, x: m(x).sum() * value(generator.random())
    with pytest.warns(UserWarning, match="numpy.random"):
        found = per_sample_grad(nn.Linear(1, 1), loss)(torch.ones(20, 1))["bias"]
    torch.testing.assert_close(found[:, 0], torch.tensor([value(twin.random()) for _ in range(20)]))


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
def test_a_random_branch_keeps_its_odds_in_a_first_call():
    """Drawing anew where the two disagree would give 0.09."""
    loss = lambda p, x: p[0] * x * (1 if torch.rand(()) < 0.2 else 0)
    model = nn.ParameterList([torch.ones(())])
    taken = torch.cat([per_sample_grad(model, loss)(torch.ones(2))["0"] for _ in range(200)])
    assert 0.15 < taken.mean() < 0.26


class Ledger(Outputs):
    rows = ()

    def note(self, rows, losses, aux):
        self.rows = [*self.rows, *rows]


FACTORS = {
    "split": lambda x: 1 + bool(x[0, 0] > 1),
    "random branch": lambda x: 1 + bool(torch.rand(()) < 0.5) + bool(torch.rand(()) < 0.5),
    "item": lambda x: x.sum().item(),
    "loop on one branch": lambda x: len(x.unique()) if x[0, 0] > 0 else 1,
    "python noise on one branch": lambda x: random.random() if x[0, 0] < 0 else 1,
}


@pytest.mark.filterwarnings("ignore:test runs a loop")
@pytest.mark.parametrize("factored", [False, True])
@pytest.mark.parametrize("name", FACTORS)
def test_the_consumer_gets_each_sample_once(name, factored):
    runner = Runner(
        "test", nn.Linear(3, 2), lambda m, x: output_loss(m, x) * FACTORS[name](x), False
    )
    for _ in range(3):
        with runner.call((torch.randn(12, 3),), {}) as job:
            parameters = job.problem.model.parameters
            consumer = Gathered(parameters, Outputs(12)) if factored else Stored(parameters, 12)
            consumer.outputs = ledger = Ledger(12)
            job.run(range(12), consumer)
        assert sorted(ledger.rows) == list(range(12))


@pytest.mark.parametrize("odd", [[0], [9], [2, 5]])
def test_a_few_odd_samples_are_written_into_the_result_of_the_rest(odd):
    """As the longest row of a padded batch is. Only they may use one of the parameters."""
    model = nn.ModuleList([nn.Linear(3, 2) for _ in range(3)])
    loss = lambda m, x, flag: output_loss(m[0], x) + output_loss(m[1 if flag else 2], x)
    check(model, loss, torch.randn(10, 3), torch.zeros(10).index_fill(0, torch.tensor(odd), 1))


@pytest.mark.filterwarnings("ignore:per_sample_grad runs a loop")
@pytest.mark.parametrize("factor", [lambda x: len(x.unique()), lambda x: x.sum().item()])
def test_attempts_that_fail_are_not_repeated(factor):
    loss = counted(lambda m, x: output_loss(m, x) * factor(x))
    model, x = nn.Linear(3, 2), torch.randn(6, 3)
    gradients_of = per_sample_grad(model, loss)
    gradients_of(x)
    loss.runs.clear()
    actual = gradients_of(x)
    assert len(loss.runs) == 6
    assert_same(actual, loop_gradients(model, loss, x))


def test_what_is_remembered_is_for_one_mode():
    loss = counted(lambda m, x: output_loss(m, x) * (len(x.unique()) if m.training else 1))
    model, x = nn.Linear(3, 2), torch.randn(6, 3)
    gradients_of = per_sample_grad(model, loss)
    with pytest.warns(UserWarning, match="runs a loop"):
        gradients_of(x)
    model.eval()
    loss.runs.clear()
    gradients_of(x)
    assert len(loss.runs) == 2  # The check, and the batch.


@pytest.mark.parametrize(
    "extra", [np.arange(4), [0, 1, 2, 3], tuple("abcd"), {"y": np.ones((4, 2))}]
)
def test_an_argument_with_an_entry_a_sample_warns_once(extra):
    gradients_of = per_sample_grad(nn.Linear(3, 2), lambda m, x, extra: output_loss(m, x))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (4, 4, 5):
            gradients_of(torch.randn(size, 3), extra=extra)
    assert ["extra" in str(w.message) and "as a tensor" in str(w.message) for w in caught] == [True]
    assert caught[0].filename == __file__
