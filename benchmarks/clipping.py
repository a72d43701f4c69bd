"""The ways to get the sum of clipped per-sample gradients."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

import batchrules

from . import methods
from .methods import Gradients, Method, Step, Suite, for_opacus, peer
from .tasks import Task


def clip_and_sum(gradients: Gradients, max_norm: float | dict[str, float] = 1.0) -> Gradients:
    """A mapping gives a bound to each module's path."""
    sums: Gradients = {}
    for path, bound in max_norm.items() if isinstance(max_norm, dict) else [("", max_norm)]:
        prefix = f"{path}." if path else ""
        group = {
            name: g.float() if g.element_size() < 4 else g
            for name, g in gradients.items()
            if name.startswith(prefix)
        }
        scales = (bound / methods.norms(group.values())).clamp(max=1)
        sums |= {name: torch.tensordot(scales, each, 1) for name, each in group.items()}
    return sums


def loop(task: Task) -> Step:
    """One sample at a time, so that a large model's gradients need not fit together."""
    inputs, labels = task.batch()

    def step() -> Gradients:
        sums: Gradients = {}
        for x, y in zip(inputs.split(1), labels.split(1)):
            own = {name: g[None] for name, g in methods.backward(task, x, y).items()}
            for name, share in clip_and_sum(own, task.max_norm).items():
                sums[name] = sums[name].add_(share) if name in sums else share
        return sums

    return step


def plain(task: Task) -> Step:
    return partial(methods.backward, task, *task.batch())


def clipped_grad(task: Task, compile: bool = False) -> Step:
    clipped = batchrules.clipped_grad(
        task.model, task.loss, task.max_norm, strict=True, compile=compile
    )
    batch = task.batch()
    return lambda: clipped(*batch).sum


def _from_stored(prepare: Callable[[Task], Step], task: Task) -> Step:
    step = prepare(task)
    return lambda: clip_and_sum(step(), task.max_norm)


class _SampleLosses:
    """Opacus switches a criterion's `reduction` off, and expects a loss for each sample."""

    reduction = "sum"

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        each = nn.functional.cross_entropy(
            logits.flatten(0, -2), labels.flatten(), reduction="none"
        )
        return each if labels.dim() == 1 else each.view_as(labels).sum(1)


def _two_passes(task: Task, ghost: bool) -> Step:
    """Opacus finds the norms in one backward pass, and the weighted sum in a second."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping as Wrapper
    from opacus.optimizers import DPOptimizerFastGradientClipping as Optimizer
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping as Criterion

    model, (inputs, labels) = deepcopy(task.model), task.batch()
    wrapped = Wrapper(
        model,
        loss_reduction="sum",
        max_grad_norm=task.max_norm,
        use_ghost_clipping=ghost,
        strict=False,
    )
    optimizer = Optimizer(
        torch.optim.SGD(p for p in model.parameters() if p.requires_grad),
        noise_multiplier=0,
        max_grad_norm=task.max_norm,
        expected_batch_size=task.size,
        loss_reduction="sum",
    )
    criterion = Criterion(wrapped, optimizer, _SampleLosses(), "sum")

    def step() -> Gradients:
        with task.cast():
            loss = criterion(wrapped(inputs), labels)
        loss.backward()
        sums = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        optimizer.zero_grad(set_to_none=True)
        return sums

    return step


CLIPPED = Suite(
    base=peer(plain),
    base_name="Plain step",
    loop=peer(loop),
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
