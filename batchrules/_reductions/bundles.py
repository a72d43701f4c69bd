"""Small parameters that are measured and summed as one, since each operator costs the host time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules._reductions import arithmetic
from batchrules._reductions.gradient import Gradient, Layout, is_shared


class Bundle(NamedTuple):
    """The key of a gradient that stands for several parameters, and of its sum.

    In a *stack*, the parameters are alike and factored. Its gradient has `depth` times the samples:
    all those of the first parameter, then all those of the second. In a *pack*, the depth is 1, and
    the dense gradients lie side by side in one row for each sample.
    """

    numbers: tuple[int, ...]
    depth: int = 1

    def members(
        self, total: Tensor, layouts: Sequence[Layout] | Mapping[int, Layout]
    ) -> dict[int, Tensor]:
        """Views of its sum in the parameters' shapes."""
        if self.depth > 1:
            shape = layouts[self.numbers[0]].shape
            return dict(zip(self.numbers, total.view(self.depth, *shape).unbind()))
        shapes = [layouts[number].shape for number in self.numbers]
        parts = total.view(-1).split_with_sizes([shape.numel() for shape in shapes])
        views = [
            part if len(shape) == 1 else part.view(shape) for part, shape in zip(parts, shapes)
        ]
        return dict(zip(self.numbers, views))


Key = int | Bundle  # A parameter's number, or a bundle.


def depth_of(key: Key) -> int:
    return key.depth if isinstance(key, Bundle) else 1


def packed(rows: Tensor, wide: torch.dtype) -> Gradient:
    """The gradient of a pack, from [B, N]."""
    return Gradient(Layout(rows.shape[1:], wide, rows.device), rows.shape[0], rows.unsqueeze(1))


def side_by_side(gradients: Sequence[Tensor]) -> Tensor:
    """Each [B, *] -> [B, N]"""
    rows = [each if each.dim() == 2 else each.reshape(each.shape[0], -1) for each in gradients]
    return torch.cat(rows, 1) if len(rows) > 1 else rows[0]


def pack_small(group: dict[Key, Gradient]) -> None:
    """Replaces the group's small dense gradients, such as those of biases, by packs."""
    small: dict[tuple[torch.dtype, torch.dtype, torch.device], dict[int, Tensor]] = {}
    for number, gradient in group.items():
        layout, dense = gradient.layout, gradient.dense
        if dense is None or isinstance(number, Bundle) or layout.dtype.is_complex:
            continue
        # A copy must cost less than the calls that it saves.
        cheap = dense.numel() <= (2**17 if dense.is_cpu else 2**21)
        if cheap and not gradient.is_factored and not is_shared(dense):
            small.setdefault((dense.dtype, layout.wide, layout.device), {})[number] = dense
    for (_, wide, _), members in small.items():
        if len(members) > 3:
            for number in members:
                del group[number]
            group[Bundle(tuple(members))] = packed(side_by_side(list(members.values())), wide)


def samples_of(key: Key, gradient: Gradient, samples: int | Tensor) -> Gradient:
    """One sample or several, of each parameter that the key stands for."""
    size = gradient.size // depth_of(key)
    if isinstance(samples, int):
        return gradient.of(slice(samples, None, size))
    if size == gradient.size:
        return gradient.of(samples)
    starts = torch.arange(0, gradient.size, size, device=samples.device)
    return gradient.of((starts[:, None] + samples).flatten())


def unbundled(one: Mapping[Key, Gradient], layouts: Sequence[Layout]) -> dict[int, Gradient]:
    """One sample's gradients, by the parameter."""
    found = {}
    for key, gradient in one.items():
        if not isinstance(key, Bundle):
            found[key] = gradient
        elif key.depth > 1:
            found |= {n: gradient.of(slice(i, i + 1)) for i, n in enumerate(key.numbers)}
        else:
            for n, part in key.members(gradient.formed(), layouts).items():
                found[n] = Gradient(layouts[n], 1, layouts[n].as_matrices(part[None]))
    return found


def stack_sum(stack: Gradient, depth: int, weights: Tensor | None, total: Tensor | None) -> Tensor:
    """[depth * R, C], for weights [B] or ones. It is added to `total` in place, if given."""
    layout, pieces = stack.layout, []
    for block in stack.blocks:  # Several are the groups of a convolution, in the order of the rows.
        left, right = block.operands(layout.wide)
        rows, columns = left.shape[2], right.shape[2]
        if weights is not None:
            left, right = (each.unflatten(0, (depth, -1)) for each in (left, right))
            left, right = arithmetic.scaled_factors(left, right, weights.view(-1, 1, 1))
        left, right = left.reshape(depth, -1, rows), right.reshape(depth, -1, columns)
        if total is not None and len(stack.blocks) == 1 and left.dtype == total.dtype:
            total.view(depth, rows, columns).baddbmm_(left.mT, right)
            return total
        pieces.append(arithmetic.product(left.mT, right))
    result = (torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]).view(-1, layout.columns)
    return result if total is None else total.add_(result)
