"""The consumer that keeps factored gradients, for `lazy_grad` and for clipping by groups."""

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, gradient
from batchrules._reductions.gradient import Gradient, Layout
from batchrules._runner.batch import Rows
from batchrules._runner.problem import Part


def gradients_in(part: Part, layouts: list[Layout]) -> list[Gradient]:
    """It empties the part, so that whoever frees a gradient frees its memory."""
    size, terms = len(part.losses), dict(part.terms)
    if isinstance(part.terms, dict):
        part.terms.clear()
    results = []
    for i, layout in enumerate(layouts):
        dense, part.gradients[i] = part.gradients[i], None
        matrices = None if dense is None else layout.as_matrices(dense)
        results.append(gradient.assemble(layout, size, matrices, terms.pop(i, ())))
    return results


class Gathered:
    factored = True

    def __init__(self, layouts: list[Layout]) -> None:
        self._layouts = layouts
        self._parts: list[list[Gradient]] = [[] for _ in layouts]  # By parameter.
        self._losses: list[Tensor] = []
        self.rows: list[int] = []  # In the order of the result.

    def add(self, rows: Rows, part: Part) -> None:
        self.rows += rows
        self._losses.append(part.losses)
        with arithmetic.plain(part.losses.device.type):
            for parts, each in zip(self._parts, gradients_in(part, self._layouts)):
                parts.append(each)

    def finish(self) -> tuple[list[Gradient], Tensor]:
        if not self.rows:
            return [Gradient(layout, 0) for layout in self._layouts], self._layouts[0].zeros(0)
        with arithmetic.plain(self._layouts[0].device.type):
            gradients = [gradient.concatenate(self._parts.pop(0)) for _ in self._layouts]
        return gradients, torch.cat(self._losses)
