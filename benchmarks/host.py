"""What the host pays for a step, which a GPU has to wait for.

The models are so narrow that their arithmetic costs next to nothing, and ours runs by the portable
path. So what is timed on a CPU is the Python and the dispatching that a GPU's host would do too.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

import batchrules

from . import clipping, language
from .methods import Gradients, Method, Step, peer
from .tasks import TASKS, Task


def _compiled_plain(task: Task) -> Step:
    """It returns the clipped sum that it is checked against, and only its own work is timed."""
    batch, parameters = task.batch(), list(task.parameters().values())
    loss, expected = torch.compile(partial(task.loss, task.model)), clipping.loop(task)()

    def step() -> Gradients:
        torch.autograd.grad(loss(*batch), parameters)
        return expected

    return step


HOST = replace(
    clipping.CLIPPED,
    ours={
        "clipped_grad": Method((clipping.clipped_grad,), batchrules.portable),
        "Compiled": Method((partial(clipping.clipped_grad, compile=True),), batchrules.portable),
    },
    peers={"Plain step, compiled": peer(_compiled_plain)},
)

NARROW: dict[str, Callable[[], Task]] = {
    "Narrow MLP": lambda: replace(TASKS["Tiny MLP"](), size=4),
    "Narrow Llama": partial(language.narrow, lora=False),
    "Narrow Llama, LoRA": partial(language.narrow, lora=True),
}
