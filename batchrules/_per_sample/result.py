"""Gathers the gradients of the parts of a batch into one result."""

import torch
from torch import Tensor

from batchrules._per_sample.batch import Rows
from batchrules._per_sample.loop import Part


class Result:
    """A part that is the whole batch is kept as it is. Others are written into place."""

    def __init__(self, parameters: list[Tensor], size: int) -> None:
        self._parameters = parameters
        self._size = size
        self._gradients: list[Tensor] = []
        self._losses: Tensor | None = None
        self.uses_parameters = False

    def add(self, rows: Rows, part: Part) -> None:
        self.uses_parameters |= any(gradient is not None for gradient in part.gradients)
        if len(rows) == self._size:
            self._gradients, self._losses = self._writable(part.gradients), part.losses.contiguous()
            return
        if self._losses is None:
            self._losses = part.losses.new_empty(self._size)
        _write(self._losses, rows, part.losses)
        for i, parameter in enumerate(self._parameters):
            if i == len(self._gradients):
                self._gradients.append(parameter.new_empty(self._size, *parameter.shape))
            _write(self._gradients[i], rows, part.gradients[i])
            part.gradients[i] = None  # The part shrinks as the result grows.

    def finish(self) -> tuple[list[Tensor], Tensor]:
        if self._losses is None:  # An empty batch.
            empty = self._writable([None] * len(self._parameters))
            return empty, self._parameters[0].real.new_empty(0)
        return self._gradients, self._losses

    def _writable(self, gradients: list[Tensor | None]) -> list[Tensor]:
        """Callers clip in place, so no two elements of the result may share memory."""
        results, addresses = [], set()
        for parameter, gradient in zip(self._parameters, gradients):
            if gradient is None:
                gradient = parameter.new_zeros(self._size, *parameter.shape)
            elif gradient.data_ptr() in addresses or _is_expanded(gradient):
                gradient = gradient.clone(memory_format=torch.contiguous_format)
            addresses.add(gradient.data_ptr())
            results.append(gradient)
        return results


def _write(whole: Tensor, rows: Rows, values: Tensor | None) -> None:
    if isinstance(rows, range):
        whole[rows.start : rows.stop] = 0 if values is None else values
    elif values is None:
        whole[rows] = 0
    else:
        whole.index_copy_(0, torch.tensor(rows, device=whole.device), values.to(whole.dtype))


def _is_expanded(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(s == 0 and n > 1 for s, n in zip(strides, tensor.shape))
