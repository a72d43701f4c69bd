"""How the gradients of a run reach the code that wants them: in a transaction."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from batchrules._reductions.gradient import Layout
from batchrules._step.batch import Rows


class Outlook(NamedTuple):
    """What is known of a run before its backward pass."""

    narrow: bool = False  # Whether it has met 16-bit numbers.
    # By parameter: the bytes of its gradients that a plain step, by checkpointing, does not hold.
    avoidable: Mapping[int, int] = {}
    looped: bool = False  # Whether ordinary autograd runs it. Then all its gradients are dense.
    outputs: int = 1  # A Jacobian has so many rows for each sample.
    checked: bool = False  # Whether its last sample will be compared with ordinary autograd.


class Transaction(ABC):
    """The gradients of one run. To discard the run, drop this without a `commit`."""

    passes = 1  # The backward passes that it wants.
    passes_done = 0
    uses_parameters = False
    dense_bytes: Mapping[int, int] = {}  # Of each gradient that came without factors.
    factor_bytes = 0  # Of all that came as factors, which a plain step holds too.

    @abstractmethod
    def end_pass(self, dense: list[Tensor | None]) -> None:
        """Takes the gradients that autograd has returned, [B or 1, *shape], out of this list."""

    @abstractmethod
    def gradients_of(self, place: int) -> Iterator[Tensor | None] | None:
        """Those of one sample of the run, if they are still at hand."""

    @abstractmethod
    def commit(self, losses: Tensor, aux: Any) -> None: ...


class Consumer(ABC):
    """It gets each sample in exactly one transaction that commits."""

    takes_factors = True  # Then its transactions are streams.
    keeps_factors = False  # Even where a formed gradient would be smaller.

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters

    @functools.cached_property
    def layouts(self) -> list[Layout]:
        return list(map(Layout.of, self.parameters))

    @functools.cached_property
    def devices(self) -> set[str]:
        return {device.type for device in {layout.device for layout in self.layouts}}

    @abstractmethod
    def begin(self, rows: Rows, outlook: Outlook) -> Transaction: ...


class Part(NamedTuple):
    """The outcome of a run that has finished. Every tensor has one row for each of its samples."""

    transaction: Transaction
    losses: Tensor
    aux: Any = None
