"""The factored forms of a contribution to B gradients of one parameter."""

import functools
import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._compat import _torch
from batchrules._reductions import arithmetic, precision
from batchrules._reductions.deferred import Deferred

LEFT, RIGHT = 1, 2


@dataclass(frozen=True)
class Patches:
    """What a filter sees at each place of images [B, N, C, *S]. They are cut out on demand."""

    images: Tensor
    places: tuple[int, ...]  # The sizes of the convolution's output.
    filter: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int, int]:
        size, count, channels = self.images.shape[:3]
        return size, count * math.prod(self.places), channels * math.prod(self.filter)

    def __getitem__(self, samples: Tensor | slice) -> "Patches":
        return replace(self, images=self.images[samples])

    def to(self, dtype: torch.dtype) -> Tensor:
        """[B, N * places, C * filter]"""
        images = self.images.to(dtype)
        # PyTorch copies slowly where lines are short.
        short = max(self.places[-1], self.filter[-1]) < 16 and math.prod(self.filter) > 1
        if short and arithmetic.has_kernels(images):
            window = self.places, self.filter, self.stride, self.padding, self.dilation
            sources, planes = _sources(images.shape[3:], *window), images.flatten(3).flatten(0, 1)
            return torch.ops.batchrules._cut_patches.default(planes, sources).view(self.shape)
        return self._copied(images)

    def _copied(self, images: Tensor) -> Tensor:
        pads = [side for each in reversed(self.padding) for side in (each, each)]
        images = F.pad(images, pads) if any(pads) else images
        steps = images.stride()[3:]
        windows = images.as_strided(
            (*images.shape[:2], *self.places, images.shape[2], *self.filter),
            (
                *images.stride()[:2],
                *(step * each for step, each in zip(steps, self.stride)),
                images.stride(2),
                *(step * each for step, each in zip(steps, self.dilation)),
            ),
        )
        # A copy is quick along its last dimension, so the longer of the two candidates goes there.
        dims = len(self.places)
        if self.places[-1] <= self.filter[-1]:
            return windows.reshape(self.shape)
        turned = windows.movedim(tuple(range(1, dims + 2)), tuple(range(-dims - 1, 0)))
        return turned.reshape(len(images), self.shape[2], self.shape[1]).mT


@functools.lru_cache(maxsize=256)
def _sources(plane: torch.Size, *window: tuple[int, ...]) -> Tensor:
    """[places, filter]: where each tap reads in a plane, or -1 in the padding."""
    with _torch.untraced():
        numbers = torch.arange(1, plane.numel() + 1, device="cpu").view(1, 1, 1, *plane)
        return Patches(numbers, *window).to(torch.int64)[0].contiguous() - 1


@dataclass(frozen=True)
class Outer:
    """left^T right, in the P rows of the parameter from `first` on."""

    first: int
    left: Tensor  # [B, T, P]
    right: Tensor | Patches  # [B, T, C]
    sides: int = LEFT | RIGHT  # Those that may be the gradient of a layer's output.
    # Where several uses are joined along T: the tokens of each, or 0 if they differ in that.
    length: int | None = None

    @property
    def end(self) -> int:
        return self.first + self.left.shape[2]

    @property
    def tokens(self) -> int:
        return self.left.shape[1]

    @property
    def positions(self) -> int:
        """Token t belongs to position t modulo this. It is 0 if there are no such positions."""
        return self.tokens if self.length is None else self.length

    @property
    def held(self) -> int:
        """The numbers that it has for each sample."""
        return self.tokens * (self.left.shape[2] + self.right.shape[2])

    def operand_dtype(self, wide: torch.dtype) -> torch.dtype:
        right = self.right.images if isinstance(self.right, Patches) else self.right
        given = self.left.dtype if self.left.dtype == right.dtype else wide
        return precision.operand_dtype(given, wide, right.device)

    def operands(self, wide: torch.dtype) -> tuple[Tensor, Tensor]:
        """Its factors, for products whose results have that dtype."""
        return self.factors(self.operand_dtype(wide))

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        right = self.right.to(dtype) if isinstance(self.right, Patches) else self.right
        return arithmetic.cast(self.left, dtype), arithmetic.cast(right, dtype)

    def of(self, samples: Tensor | slice) -> "Outer":
        return Outer(self.first, self.left[samples], self.right[samples], self.sides, self.length)

    def between(self, first: int, end: int) -> "Outer":
        """Some of its rows."""
        left = self.left[:, :, first - self.first : end - self.first]
        return Outer(first, left, self.right, self.sides, self.length)


@dataclass(frozen=True)
class Lookup:
    """Each row is added to the parameter's row of its index. That of index -1 is ignored."""

    indices: Tensor  # [B, T]
    rows: Tensor  # [B, T, C]
    positions: int = 0  # As an `Outer` has them, if its rows are kept in the order of the tokens.

    @property
    def held(self) -> int:
        return self.rows.shape[1] * self.rows.shape[2]

    def of(self, samples: Tensor | slice) -> "Lookup":
        return Lookup(self.indices[samples], self.rows[samples], self.positions)

    def coalesced(self, dtype: torch.dtype) -> "Lookup":
        """With no index twice in a sample, and zeros in the rows that are left over.

        Rows that cancel do so here, once, so that the norm and the sum see the same numbers.
        """
        rows = arithmetic.cast(self.rows, dtype)
        if arithmetic.has_kernels(rows):
            return Lookup(*torch.ops.batchrules._coalesce.default(self.indices, rows))
        indices, order = self.indices.sort(1)
        slots = (indices != indices.roll(1, 1)).cumsum(1).clamp_(min=1).sub_(1)
        places = torch.empty_like(slots).scatter_(1, order, slots.where(indices >= 0, -1))
        rows = table_sums(rows, places, None, slots.shape[1])
        return Lookup(torch.full_like(slots, -1).scatter_(1, slots, indices), rows)


@dataclass(frozen=True)
class Convolution:
    """Its filters' gradients, in the rows from `first` on. Each group is a block of filters."""

    first: int
    grad: Tensor  # [B, N, O, *places]
    images: Tensor  # [B, N, C, *S]
    filters: tuple[int, ...]  # The weight's shape.
    window: tuple[tuple[int, ...], ...]  # The stride, the padding and the dilation.
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int
    is_backward: bool = False  # Then `images` is the gradient, and `grad` is what a node has saved.

    @property
    def _sides(self) -> tuple[Tensor, Tensor]:
        """The filters of a transposed convolution get the gradient of the one that undoes it."""
        return (self.images, self.grad) if self.transposed else (self.grad, self.images)

    @property
    def held(self) -> int:
        tokens = math.prod(self._sides[0].shape[1:]) // self.filters[0]
        return tokens * (self.filters[0] + self.groups * math.prod(self.filters[1:]))

    def of(self, samples: Tensor | slice) -> "Convolution":
        return replace(self, grad=self.grad[samples], images=self.images[samples])

    def blocks(self) -> list[Outer]:
        grad, images = self._sides
        window = tuple(grad.shape[3:]), self.filters[2:], *self.window
        lefts = grad.movedim(2, -1).flatten(1, -2).chunk(self.groups, 2)
        sides = RIGHT if self.transposed != self.is_backward else LEFT
        return [
            Outer(self.first + i * left.shape[2], left, Patches(channels, *window), sides)
            for i, (left, channels) in enumerate(zip(lefts, images.chunk(self.groups, 2)))
        ]

    def formed(self) -> Tensor:
        """[B, P, C], by the layer's own kernel, which needs no patches."""
        shape_only = self.images.new_empty(()).expand(1, *self.filters)
        options = *self.window, self.transposed, self.output_padding, self.groups
        weight_alone = 2
        return torch.ops.batchrules.convolution_backward.default(
            self.grad, self.images, shape_only, *options, weight_alone, True
        )[1].flatten(2)


@dataclass(frozen=True)
class Formed:
    """Terms that were too many to hold."""

    matrices: Tensor  # [B, R, C]
    is_own: bool = False  # Whether further terms may be added to it in place.
    held = 0

    def of(self, samples: Tensor | slice) -> "Formed":
        return Formed(self.matrices[samples])


def table_sums(rows: Tensor, indices: Tensor, scales: Tensor | None, count: int) -> Tensor:
    """Rows [L, T, C], times scales [L, T], summed by indices [L, T] -> [L, count, C]."""
    return torch.ops.batchrules.table_gradient.default(rows, indices, None, scales, count, -1, True)


Term = Outer | Lookup | Convolution | Deferred | Formed
