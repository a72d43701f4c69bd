"""The consumer that stores every sample's gradient."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._api.outputs import Columns, Outputs
from batchrules._compat import _torch
from batchrules._step.batch import Rows
from batchrules._step.consumer import Consumer, Outlook, Transaction


class Stored(Consumer):
    takes_factors = False

    def __init__(self, parameters: Sequence[Tensor], size: int) -> None:
        super().__init__(parameters)
        self._size = size
        self.gradients, self.outputs = Columns(size), Outputs(size)

    def begin(self, rows: Rows, outlook: Outlook) -> Transaction:
        return _Storing(self, rows)

    def finish(self) -> list[Tensor]:
        """The gradients. Callers clip in place, so no two elements of the result share memory."""
        seen: set[int] = set()
        columns = self.gradients.tensors or [None] * len(self.parameters)
        _separate(columns, seen)
        _separate(self.outputs.tensors, seen)
        return [
            parameter.new_zeros(self._size, *parameter.shape) if column is None else column
            for parameter, column in zip(self.parameters, columns)
        ]


class _Storing(Transaction):
    def __init__(self, stored: Stored, rows: Rows) -> None:
        self._stored, self._rows = stored, rows

    def end_pass(self, dense: list[Tensor | None]) -> None:
        self._gradients, self.passes_done = dense.copy(), 1
        self.uses_parameters = any(each is not None for each in dense)
        dense.clear()

    def gradients_of(self, place: int) -> Iterator[Tensor | None]:
        return (None if each is None else each[place] for each in self._gradients)

    def commit(self, losses: Tensor, aux: Any) -> None:
        self._stored.outputs.note(self._rows, losses, aux)
        self._stored.gradients.add(self._rows, self._gradients)


def _separate(tensors: list[Tensor | None], seen: set[int]) -> None:
    for i, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if (storage := _torch.storage_id(tensor)) in seen or _is_expanded(tensor):
            tensors[i] = tensor.clone(memory_format=torch.contiguous_format)
        else:
            seen.add(storage)


def _is_expanded(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(s == 0 and n > 1 for s, n in zip(strides, tensor.shape))
