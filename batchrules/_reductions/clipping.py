"""A running sum of gradients, each scaled down to a norm of at most `max_norm`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, linear, norms
from batchrules._reductions.gradient import Gradient, Layout


class ClippedSum:
    def __init__(self, layouts: Sequence[Layout], max_norm: float) -> None:
        self._layouts, self._max_norm = layouts, max_norm
        self._totals: list[Tensor | None] = [None] * len(layouts)

    def add(self, gradients: list[Gradient]) -> Tensor:
        """Returns their norms, [B] in float64. It empties the list, to free each as it goes."""
        found = norms.squares(gradients)
        values, margins = (part.sum(0) for part in found)
        result = values.clamp(min=0).sqrt()
        # The margin errs on the safe side: a norm that came out too small would break the bound.
        scales = (self._max_norm / (values + margins).sqrt()).clamp(max=1)

        negligible = min(self._max_norm, norms.NEGLIGIBLE)
        doubts = norms.in_doubt(values, margins, negligible)
        if not doubts.is_meta and doubts.any():  # The one wait for the device.
            for sample in doubts.nonzero()[:, 0].tolist():
                settled = norms.settle(gradients, found, sample, negligible)
                result[sample] = self._add_settled(*settled)
            # They are taken out, as a weight of zero would leave a NaN a NaN.
            others = (~doubts).nonzero()[:, 0]
            scales = scales[others]
            for i, gradient in enumerate(gradients):
                gradients[i] = gradient.of(others.to(gradient.layout.device))
        self._add_scaled(gradients, scales)
        return result

    def _add_settled(self, gradients: list[Gradient], parts: Tensor) -> Tensor:
        norm = arithmetic.careful_norm(parts)
        if norm.isfinite():
            # In two steps, since the scale of a huge gradient is below the range of float32.
            root = (self._max_norm / norm).clamp(max=1).sqrt()
            for i, gradient in enumerate(gradients):
                if gradient.is_factored or gradient.dense is not None:
                    scaled = linear.weighted_sum(gradient, root[None]).mul_(float(root))
                    total = self._totals[i]
                    self._totals[i] = scaled if total is None else total.add_(scaled)
        return norm

    def _add_scaled(self, gradients: list[Gradient], scales: Tensor) -> None:
        narrow = {wide: scales.to(wide) for wide in {layout.wide for layout in self._layouts}}
        # Those that free the most beyond their own sum go first.
        order = sorted(range(len(gradients)), key=lambda i: _growth(gradients[i]))
        waiting = dict(enumerate(gradients))
        gradients.clear()
        for i in order if len(scales) else ():
            weights = narrow[self._layouts[i].wide]
            self._totals[i] = linear.weighted_sum(waiting.pop(i), weights, self._totals[i])

    def finish(self) -> list[Tensor]:
        return [
            layout.as_parameter(
                layout.zeros(layout.rows, layout.columns) if total is None else total
            )
            for layout, total in zip(self._layouts, self._totals)
        ]


def _growth(gradient: Gradient) -> int:
    return gradient.layout.rows * gradient.layout.columns - sum(
        map(torch.numel, gradient.tensors())
    )
