"""Takes gradients to another device, in no more memory than they had."""

from dataclasses import replace

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._reductions.gradient import Gradient


class Mover:
    """An input that several layers share moves once, and what is expanded stays so.

    Without a device, it copies each part of a larger tensor, of which a file would hold the whole.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._moved: dict[object, Tensor] = {}  # The originals outlive this.

    def tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device == self._device or tensor.layout != torch.strided or not tensor.numel():
            return tensor.to(self._device)
        shape, steps = tensor.shape, tensor.stride()
        key = _torch.storage_id(tensor), tensor.storage_offset(), shape, steps, tensor.dtype
        if key not in self._moved:
            distinct = tensor[tuple(slice(None if step else 1) for step in steps)]
            is_part = not self._device and distinct.nbytes < tensor.untyped_storage().nbytes()
            moved = distinct.to(self._device, copy=is_part)
            strides = [new if old else 0 for old, new in zip(steps, moved.stride())]
            self._moved[key] = moved.as_strided(shape, strides)
        return self._moved[key]

    def gradient(self, gradient: Gradient) -> Gradient:
        lookup = gradient.lookup
        return replace(
            gradient.map(self.tensor),
            layout=replace(gradient.layout, device=self._device or gradient.layout.device),
            lookup=lookup
            and replace(lookup, indices=self.tensor(lookup.indices), rows=self.tensor(lookup.rows)),
        )
