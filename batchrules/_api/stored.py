"""The consumer that stores every sample's gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._compat import _torch
from batchrules._reductions import arithmetic
from batchrules._step.batch import Rows
from batchrules._step.problem import LossError, Part


class Stored:
    """A part with a row for every sample is kept as it is. Others are written into place."""

    def __init__(self, parameters: list[Tensor], size: int) -> None:
        self._parameters, self._size = parameters, size
        self._columns: list[Tensor | None] = []  # The gradients, the losses and the aux.
        self._structure: Any = None

    def add(self, rows: Rows, part: Part) -> None:
        aux, structure = _torch.pytree.tree_flatten(part.aux)
        values = [*part.gradients, part.losses, *aux]
        part.gradients.clear()  # The part shrinks as the result grows.
        first = not self._columns
        if first:
            self._structure = structure
            whole = len(part.losses) == self._size
            self._columns = writable(values) if whole else [None] * len(values)
            if whole:
                return
        if structure != self._structure:
            raise LossError("per_sample_grad: aux must have one structure for all samples")
        places = functools.cache(functools.partial(arithmetic.upload, rows))
        for i, column in enumerate(self._columns):
            value, values[i] = values[i], None
            if column is None and value is not None:
                # Zeros are needed only if earlier samples did not use the parameter.
                make = value.new_empty if first else value.new_zeros
                column = self._columns[i] = make(self._size, *value.shape[1:])
            if column is not None:
                _write(column, rows, places, value)

    def finish(self) -> tuple[list[Tensor], Tensor, Any]:
        count = len(self._parameters)
        columns = self._columns or [*[None] * count, self._parameters[0].real.new_empty(0)]
        gradients = [
            parameter.new_zeros(self._size, *parameter.shape) if column is None else column
            for parameter, column in zip(self._parameters, columns)
        ]
        losses, *aux = columns[count:]
        assert losses is not None
        return gradients, losses, self._structure.unflatten(aux) if aux else None


def writable(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Callers clip in place, so no two elements of the result may share memory."""
    results, seen = [], set()
    for tensor in tensors:
        if tensor is not None:
            if (storage := _torch.storage_id(tensor)) in seen or _is_expanded(tensor):
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            else:
                seen.add(storage)
        results.append(tensor)
    return results


def _write(
    whole: Tensor, rows: Rows, places: Callable[[torch.device], Tensor], values: Tensor | None
) -> None:
    if values is not None and values.shape[1:] != whole.shape[1:]:
        shapes = f"{list(whole.shape[1:])} and {list(values.shape[1:])}"
        raise LossError(f"per_sample_grad: aux must have one shape for all samples, not {shapes}")
    if rows[-1] - rows[0] + 1 == len(rows):  # They rise.
        whole[rows[0] : rows[-1] + 1] = 0 if values is None else values
    elif values is None:
        whole.index_fill_(0, places(whole.device), 0)
    else:
        whole.index_copy_(0, places(whole.device), values.to(whole.dtype))


def _is_expanded(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(s == 0 and n > 1 for s, n in zip(strides, tensor.shape))
