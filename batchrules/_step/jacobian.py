"""The backward pass of a function that gives K numbers for each sample. Each number is a row."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._isolation.watch import unwatched
from batchrules._reductions.terms import Term
from batchrules._step import factors
from batchrules._step.streaming import Stream

Gradients = Sequence[Tensor | None]


def streamed(
    outputs: Tensor, parameters: Sequence[Tensor], stream: Stream, copied: bool, level: int
) -> list[Tensor | None]:
    """One pass under a vmap over the outputs [K], inside the samples' vmap of this `level`.

    The stream has B * K rows. The gradients that did not go to it come back, [B * K, *shape].
    """
    count, rows = len(outputs), _Rows(stream, len(outputs))
    if not outputs.requires_grad:
        return [None] * len(parameters)
    seeds = torch.ones_like(outputs).diag_embed()
    with (
        factors.sent_to(rows, copied),
        # A checkpoint has to draw again what the one forward pass drew for all outputs.
        _torch.vmap_increment_nesting(count, "same") as own,
    ):
        rest = _torch.gradients(outputs, tuple(parameters), False, _torch.batched(seeds, own))
        rest = [each if each is None else _torch.unbatched(each, own, count) for each in rest]
    with unwatched():
        return [each if each is None else rows.unwrapped(each, level) for each in rest]


class _Rows:
    """Stands before a stream, and folds each tensor [B or 1, K or 1, ...] into its B * K rows."""

    def __init__(self, stream: Stream, count: int) -> None:
        self._stream, self._sizes = stream, (stream.size // count, count)

    def add(self, number: int, make: Callable[..., list[Term]], values: Sequence[Any]) -> None:
        folded = [self._folded(each) if isinstance(each, Tensor) else each for each in values]
        self._stream.add(number, make, folded)

    def finish(self, number: int, dense: Tensor | None) -> None:
        self._stream.finish(number, dense if dense is None else self._folded(dense))

    def unwrapped(self, gradient: Tensor, level: int) -> Tensor:
        """The same for one sample's [K, ...], which is still inside the transforms."""
        while _torch.level_of(gradient) > level:
            gradient = _torch.unwrapped(gradient)[0]
        return self._folded(_torch.unbatched(gradient, level, self._sizes[0]).detach())

    def _folded(self, tensor: Tensor) -> Tensor:
        if tensor.shape[:2] != (1, 1):
            tensor = tensor.expand(*self._sizes, *tensor.shape[2:])
        return tensor.flatten(0, 1)


def by_loop(
    outputs: Tensor, parameters: Sequence[Tensor], gradients_of: Callable[[Tensor], Gradients]
) -> Gradients:
    """[K, *shape] each, by a pass of ordinary autograd for each output. It must keep the graph."""
    wholes: list[Tensor | None] = [None] * len(parameters)
    for row, output in enumerate(outputs.unbind()):
        for number, gradient in enumerate(gradients_of(output)):
            if gradient is not None:
                if (whole := wholes[number]) is None:
                    whole = parameters[number].new_zeros(len(outputs), *gradient.shape)
                whole[row], wholes[number] = gradient.to_dense(), whole
    return wholes
