"""The ways to get per-sample gradients. Each prepares a task and returns one step of it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

import batchrules

from .tasks import Task

Gradients = dict[str, Tensor]
Step = Callable[[], Gradients]


def norms(gradients: Iterable[Tensor]) -> Tensor:
    """Each sample's norm over all its gradients."""
    return torch.stack([each.flatten(1).norm(dim=1) for each in gradients]).norm(dim=0)


def backward(task: Task, inputs: Tensor, labels: Tensor) -> Gradients:
    parameters = task.parameters()
    found = torch.autograd.grad(task.loss(task.model, inputs, labels), list(parameters.values()))
    return dict(zip(parameters, found, strict=True))


def floor(task: Task) -> Step:
    """One ordinary backward pass, and one write of a result of the right size."""
    batch = task.batch()
    return lambda: {
        name: grad.new_ones(task.size, *grad.shape) for name, grad in backward(task, *batch).items()
    }


def loop(task: Task) -> Step:
    inputs, labels = task.batch()

    def step() -> Gradients:
        result = {name: p.new_empty(task.size, *p.shape) for name, p in task.parameters().items()}
        for i in range(task.size):
            for name, grad in backward(task, inputs[i : i + 1], labels[i : i + 1]).items():
                result[name][i] = grad
        return result

    return step


def vmap_grad(task: Task) -> Step:
    def sample_loss(parameters: Gradients, x: Tensor, y: Tensor) -> Tensor:
        model = partial(torch.func.functional_call, task.model, parameters)
        return task.loss(model, x.unsqueeze(0), y.unsqueeze(0))

    parameters = {name: p.detach() for name, p in task.parameters().items()}
    mapped = torch.func.vmap(torch.func.grad(sample_loss), in_dims=(None, 0, 0))
    step = partial(mapped, parameters, *task.batch())
    if not any(isinstance(module, nn.RNNBase) for module in task.model.modules()):
        return step

    def without_cudnn() -> Gradients:
        # With it, a recurrent layer asks new weights for data pointers, which grad's have none of.
        with torch.backends.cudnn.flags(enabled=False):
            return step()

    return without_cudnn


def one_call(task: Task) -> Step:
    return partial(batchrules.per_sample_grad(task.model, task.loss, strict=True), *task.batch())


def _from_grad_sample(task: Task, model: nn.Module, call: Callable[[Tensor], Tensor]) -> Step:
    """For the libraries that leave their result on each parameter."""
    batch = task.batch()

    def step() -> Gradients:
        torch.autograd.backward(task.loss(call, *batch))
        result = {}
        for name in task.parameters():
            parameter = model.get_parameter(name)
            result[name] = vars(parameter)["grad_sample"]
            vars(parameter)["grad_sample"] = parameter.grad = None
        return result

    return step


def for_opacus(task: Task) -> Task:
    """With Opacus's own recurrent and attention layers, and group norm in place of batch norm."""
    from opacus.validators import ModuleValidator

    model = ModuleValidator.fix(task.model).to(task.device).train()
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False  # Its hooks need each layer's output left as it was.
    return replace(task, model=model)


def opacus(task: Task, functorch: bool) -> Step:
    from opacus import GradSampleModule

    model = deepcopy(task.model)
    wrapped = GradSampleModule(model, loss_reduction="sum", strict=False, force_functorch=functorch)
    return _from_grad_sample(task, model, wrapped)


def expanded_weights(task: Task) -> Step:
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    model = deepcopy(task.model)
    return _from_grad_sample(task, model, lambda x: call_for_per_sample_grads(model)(x))


@dataclass(frozen=True)
class Method:
    """The fastest of its set-ups that agrees with the loop is timed, inside `setting`."""

    setups: tuple[Callable[[Task], Step], ...]
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    adapt: Callable[[Task], Task] | None = None  # The loop then runs the adapted model too.

    def prepare(self, task: Task, setup: int = 0) -> Step:
        step = self.setups[setup](task)
        products = task.products if task.tf32 else nullcontext

        def run() -> Gradients:
            with self.setting(), products():
                return step()

        return run


def peer(*setups: Callable[[Task], Step], adapt: Callable[[Task], Task] | None = None) -> Method:
    return Method(setups, batchrules.disabled, adapt)


@dataclass(frozen=True)
class Suite:
    """The methods of one job, and what they are measured against."""

    base: Method
    base_name: str
    loop: Method
    ours: dict[str, Method]
    peers: dict[str, Method]
    by_sample: bool  # Whether the result has a row for each sample.

    @property
    def methods(self) -> dict[str, Method]:
        return self.ours | self.peers


OPACUS = (partial(opacus, functorch=False), partial(opacus, functorch=True), expanded_weights)
STORED = Suite(
    base=peer(floor),
    base_name="Floor",
    loop=peer(loop),
    ours={
        "batchrules": Method((vmap_grad,)),
        "per_sample_grad": Method((one_call,)),
        "Portable": Method((vmap_grad,), batchrules.portable),
    },
    peers={
        "Loop": peer(loop),
        "PyTorch": peer(vmap_grad),
        "Opacus": peer(*OPACUS, adapt=for_opacus),
        "ExpandedWeights": peer(expanded_weights),
    },
    by_sample=True,
)
# For models that PyTorch's own vmap(grad) refuses.
BARE = replace(
    STORED,
    base=Method((one_call,)),
    base_name="per_sample_grad",
    ours={"vmap(grad)": Method((vmap_grad,))},
    peers={},
)
