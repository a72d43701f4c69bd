import copy
import linecache
import random

import pytest
import torch
from per_sample import NumpyDouble, output_loss
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from batchrules import diagnose


@torch.library.custom_op("batchrules_tests::lacks_rule", mutates_args=())
def lacks_rule(x: torch.Tensor) -> torch.Tensor:
    return x + 1


class Branch(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Select(nn.Module):
    def forward(self, x):
        return x + x[x > 0].sum()


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return x + torch.from_numpy(x.detach().numpy() * 2)


class Custom(nn.Module):
    def forward(self, x):
        return NumpyDouble.apply(x)


class NoRule(nn.Module):
    def forward(self, x):
        return x + lacks_rule(x.detach())


class Reentrant(nn.Module):
    def forward(self, x):
        return checkpoint(torch.sin, x, use_reentrant=True)


class Noise(nn.Module):
    def forward(self, x):
        return x * torch.empty(3).bernoulli_(0.9) if self.training else x


def test_reports_every_obstacle_with_its_place():
    layers = [Custom(), ThroughNumpy(), Select(), Branch(), NoRule(), Reentrant(), Noise()]
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(*layers))
    report = diagnose(model, output_loss, torch.randn(6, 3))
    expected = {
        "1.0": ("loop", "NumpyDouble", "from_numpy"),
        "1.1": ("loop", "numpy", "from_numpy"),
        "1.2": ("loop", "dynamic shape", "x[x > 0]"),
        "1.3": ("split", "branch on values", "if x.sum() > 0"),
        "1.4": ("loop", "lacks_rule has no batching rule", "lacks_rule("),
        "1.6": ("none", "bernoulli_", "torch.empty"),
    }
    assert sorted(obstacle.module for obstacle in report.obstacles) == list(expected)
    for obstacle in report.obstacles:
        cost, what, source = expected[obstacle.module]
        assert obstacle.cost == cost and what in obstacle.what
        assert source in linecache.getline(obstacle.file, obstacle.line)
        assert f"module {obstacle.module} at {obstacle.file}:{obstacle.line}" in str(report)
        assert obstacle.remedy in str(report)
    assert report.max_difference < 1e-5


def test_a_clean_model():
    model = nn.Sequential(nn.Linear(3, 100), nn.LayerNorm(100), nn.ReLU(inplace=True))
    report = diagnose(model, lambda model, *, x: output_loss(model, x), x=torch.randn(10, 3))
    assert report.obstacles == []
    assert report.result_bytes == 10 * 600 * 4
    assert report.max_difference < 1e-4 * report.max_gradient
    assert "No obstacles" in str(report) and "24.0 kB" in str(report)


def test_a_branch_on_shared_values_is_no_obstacle():
    loss = lambda model, x: output_loss(model, x) * (2 if model.weight.sum() > 0 else 3)
    assert diagnose(nn.Linear(3, 2), loss, torch.randn(4, 3)).obstacles == []


def test_selections_of_one_size_and_writes_to_a_penalty_cost_nothing():
    def loss(model, x):
        total = model.weight.square().sum()
        total += model(x)[x == x.max()].sum()
        return total

    report = diagnose(nn.Linear(3, 3), loss, torch.randn(4, 3))
    assert [obstacle.cost for obstacle in report.obstacles] == ["none", "none"]
    assert "sizes agree so far" in str(report) and report.max_difference < 1e-5


def test_a_draw_from_python_is_reported_and_undone():
    before = random.getstate()
    loss = lambda model, x: output_loss(model, x) * random.random()
    report = diagnose(nn.Linear(3, 2), loss, torch.randn(4, 3))
    assert [obstacle.cost for obstacle in report.obstacles] == ["loop"]
    assert report.max_difference is None and random.getstate() == before


def test_changes_neither_the_model_nor_the_random_state():
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(4, 2, 5)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = diagnose(model, output_loss, x)
    assert [(o.module, o.cost) for o in report.obstacles] == [("1", "none")]
    assert report.max_difference < 1e-4 and "eval mode" in str(report)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in model.modules())


def test_reports_an_error_and_what_came_before_it():
    model = nn.Sequential(nn.Linear(3, 3), Branch(), nn.BatchNorm1d(3))
    report = diagnose(model, output_loss, torch.randn(4, 3))
    assert [(o.module, o.cost) for o in report.obstacles[:2]] == [("2", "error"), ("1", "split")]
    assert "more than 1 value per channel" in report.obstacles[0].what
    assert report.max_difference is None and "Not compared" in str(report)


def test_reports_a_wrong_rule():
    class Swapped(torch.autograd.Function):
        forward = staticmethod(lambda x: x * 1)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: grad)
        vmap = staticmethod(lambda info, in_dims, x: (x.flip(in_dims[0]), in_dims[0]))

    loss = lambda model, x: output_loss(model, Swapped.apply(x))
    report = diagnose(nn.Linear(3, 2), loss, torch.randn(4, 3))
    (obstacle,) = report.obstacles
    assert obstacle.cost == "loop" and "differs from ordinary autograd's" in obstacle.what
    assert report.max_difference == 0  # The loop has taken over.


def test_reports_what_only_the_whole_run_shows():
    model = nn.Linear(3, 2)
    turned = model.weight.T
    report = diagnose(model, lambda m, x: (x @ turned + m.bias).sum(), torch.randn(4, 3))
    assert [o.cost for o in report.obstacles] == ["loop"]
    assert "computed from it before the call" in str(report)


def test_a_contrastive_loss_is_reported():
    def loss(model, a, b):
        return torch.nn.functional.cross_entropy(model(a) @ model(b).T, torch.arange(len(a)))

    (obstacle,) = diagnose(nn.Linear(3, 2), loss, *torch.randn(2, 4, 3)).obstacles
    assert obstacle.cost == "coupled" and "constant" in obstacle.what and obstacle.file == __file__


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0) / 2


def test_a_layer_that_mixes_samples_is_reported():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), Centred(), nn.Linear(3, 2))
    (obstacle,) = diagnose(model, output_loss, torch.randn(4, 3)).obstacles
    assert (obstacle.cost, obstacle.module) == (
        "coupled",
        "2",
    ) and "rest of the batch" in obstacle.what


def test_a_write_to_a_parameter_is_undone():
    model = nn.Embedding(5, 3, max_norm=0.1)
    before = model.weight.detach().clone()
    assert diagnose(model, output_loss, torch.arange(4)[:, None]).max_difference < 1e-5
    assert torch.equal(model.weight, before)


def test_an_empty_batch_is_refused():
    with pytest.raises(ValueError, match="at least one sample"):
        diagnose(nn.Linear(3, 2), output_loss, torch.randn(0, 3))


def test_a_function_that_leaves_pytorch_is_named():
    class External(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: torch.from_numpy(x.detach().numpy() * 2))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    loss = lambda model, x: External.apply(model(x)).sum()
    (obstacle,) = diagnose(nn.Linear(3, 2), loss, torch.randn(4, 3)).obstacles
    assert obstacle.cost == "loop" and "External" in obstacle.what


def test_a_compiled_model():
    model = torch.compile(nn.Sequential(nn.Linear(3, 3), Branch()), backend="aot_eager")
    report = diagnose(model, output_loss, torch.randn(4, 3))
    assert [(o.module, o.cost) for o in report.obstacles] == [("_orig_mod.1", "split")]


@pytest.mark.parametrize("selective", [False, True])
def test_a_checkpoint_is_no_obstacle(selective):
    contexts = lambda: create_selective_checkpoint_contexts([torch.ops.aten.tanh.default])
    options = {"context_fn": contexts} if selective else {}
    loss = lambda model, x: checkpoint(model, x, use_reentrant=False, **options).sum()
    report = diagnose(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), loss, torch.randn(4, 3))
    assert report.obstacles == [] and report.max_difference < 1e-5
