"""The ways to get the sum of clipped per-sample gradients."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from torch import nn

import batchrules

from . import methods
from .methods import Gradients, Method, Step, Suite, for_opacus, peer
from .tasks import Task

MAX_NORM = 1.0


def clip_and_sum(gradients: Gradients) -> Gradients:
    scales = (MAX_NORM / methods.norms(gradients.values())).clamp(max=1)
    return {name: torch.tensordot(scales, each, 1) for name, each in gradients.items()}


def plain(task: Task) -> Step:
    return partial(methods.backward, task, *task.batch())


def clipped_grad(task: Task) -> Step:
    clipped = batchrules.clipped_grad(task.model, task.loss, MAX_NORM, strict=True)
    batch = task.batch()
    return lambda: clipped(*batch).sum


def _from_stored(prepare: Callable[[Task], Step], task: Task) -> Step:
    step = prepare(task)
    return lambda: clip_and_sum(step())


def _two_passes(task: Task, ghost: bool) -> Step:
    """Opacus finds the norms in one backward pass, and the weighted sum in a second."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping as Wrapper
    from opacus.optimizers import DPOptimizerFastGradientClipping as Optimizer
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping as Criterion

    model, (inputs, labels) = deepcopy(task.model), task.batch()
    wrapped = Wrapper(
        model, loss_reduction="sum", max_grad_norm=MAX_NORM, use_ghost_clipping=ghost, strict=False
    )
    optimizer = Optimizer(
        torch.optim.SGD(model.parameters()),
        noise_multiplier=0,
        max_grad_norm=MAX_NORM,
        expected_batch_size=task.size,
        loss_reduction="sum",
    )
    criterion = Criterion(wrapped, optimizer, nn.CrossEntropyLoss(reduction="sum"), "sum")

    def step() -> Gradients:
        with task.cast():
            loss = criterion(wrapped(inputs), labels)
        loss.backward()
        sums = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        optimizer.zero_grad(set_to_none=True)
        return sums

    return step


CLIPPED = Suite(
    title="Clipped sum",
    base=peer(plain),
    base_name="plain step",
    loop=peer(partial(_from_stored, methods.loop)),
    ours={
        "clipped_grad": Method((clipped_grad,)),
        "Portable": Method((clipped_grad,), batchrules.portable),
    },
    peers={
        "Opacus, ghost": peer(
            *(partial(_two_passes, ghost=ghost) for ghost in (True, False)), adapt=for_opacus
        ),
        "Opacus, stored": peer(
            *(partial(_from_stored, setup) for setup in methods.OPACUS), adapt=for_opacus
        ),
    },
    by_sample=False,
)
