"""The ways to get per-sample gradients. Each prepares a task and returns one step of it."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

import batchrules

from .tasks import Task

Gradients = dict[str, Tensor]
Step = Callable[[], Gradients]


def _backward(task: Task, inputs: Tensor, labels: Tensor) -> Gradients:
    parameters = dict(task.model.named_parameters())
    found = torch.autograd.grad(task.loss(task.model, inputs, labels), list(parameters.values()))
    return dict(zip(parameters, found, strict=True))


def floor(task: Task) -> Step:
    """One ordinary backward pass, and one write of a result of the right size."""
    batch = task.batch()
    return lambda: {
        name: grad.new_ones(task.size, *grad.shape)
        for name, grad in _backward(task, *batch).items()
    }


def loop(task: Task) -> Step:
    inputs, labels = task.batch()

    def step() -> Gradients:
        result = {
            name: p.new_empty(task.size, *p.shape) for name, p in task.model.named_parameters()
        }
        for i in range(task.size):
            for name, grad in _backward(task, inputs[i : i + 1], labels[i : i + 1]).items():
                result[name][i] = grad
        return result

    return step


def vmap_grad(task: Task) -> Step:
    def sample_loss(parameters: Gradients, x: Tensor, y: Tensor) -> Tensor:
        model = partial(torch.func.functional_call, task.model, parameters)
        return task.loss(model, x.unsqueeze(0), y.unsqueeze(0))

    parameters = {name: p.detach() for name, p in task.model.named_parameters()}
    mapped = torch.func.vmap(torch.func.grad(sample_loss), in_dims=(None, 0, 0))
    return partial(mapped, parameters, *task.batch())


def one_call(task: Task) -> Step:
    return partial(batchrules.per_sample_grad(task.model, task.loss, strict=True), *task.batch())


def _from_grad_sample(task: Task, model: nn.Module, call: Callable[[Tensor], Tensor]) -> Step:
    """For the libraries that leave their result on each parameter."""
    batch = task.batch()

    def step() -> Gradients:
        torch.autograd.backward(task.loss(call, *batch))
        result = {}
        for name, parameter in model.named_parameters():
            result[name] = vars(parameter)["grad_sample"]
            vars(parameter)["grad_sample"] = parameter.grad = None
        return result

    return step


def opacus(task: Task) -> Step:
    from opacus import GradSampleModule
    from opacus.validators import ModuleValidator

    # It needs its own recurrent layers, and batches any other unknown layer with torch.func.
    recurrent = any(isinstance(module, nn.RNNBase) for module in task.model.modules())
    model = ModuleValidator.fix(task.model) if recurrent else deepcopy(task.model)
    for module in model.modules():  # Its hooks run only in train mode.
        module.training = not isinstance(module, nn.BatchNorm2d)
    wrapped = GradSampleModule(model, loss_reduction="sum", strict=False)
    return _from_grad_sample(task, model, wrapped)


def expanded_weights(task: Task) -> Step:
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    model = deepcopy(task.model)
    return _from_grad_sample(task, model, lambda x: call_for_per_sample_grads(model)(x))


OURS = {"batchrules": vmap_grad, "per_sample_grad": one_call}
PEERS = {"Loop": loop, "PyTorch": vmap_grad, "Opacus": opacus, "ExpandedWeights": expanded_weights}
METHODS: dict[str, Callable[[Task], Step]] = {"Floor": floor, **OURS, **PEERS}


def prepare(name: str, task: Task) -> Step:
    """The method's step, which runs on PyTorch's own rules unless the method is ours."""
    step = METHODS[name](task)

    def without_rules() -> Gradients:
        with batchrules.disabled():
            return step()

    return step if name in OURS else without_rules
