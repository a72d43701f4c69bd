"""How a consumer of factored gradients gets them: one parameter at a time, in a transaction."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from batchrules._reductions import arithmetic, assembly
from batchrules._reductions.gradient import Gradient, Layout
from batchrules._runner.batch import Rows
from batchrules._runner.problem import Part


class Plan(NamedTuple):
    """What is known of a run before its backward pass."""

    narrow: bool  # Whether it has met 16-bit numbers.
    # By parameter: the bytes of its gradients that a plain step, by checkpointing, does not hold.
    avoidable: Mapping[int, int]


class Transaction(Protocol):
    """One that is dropped before `commit` leaves no trace in its consumer."""

    passes: int  # How often it wants every parameter.

    def take(self, number: int, gradient: Gradient) -> None: ...

    def commit(self, losses: Tensor, aux: Any) -> None: ...


class Streaming(ABC):
    """It gets each sample in exactly one transaction that commits."""

    factored = True

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.layouts = list(map(Layout.of, parameters))
        self.devices = {layout.device.type for layout in self.layouts}

    @abstractmethod
    def begin(self, rows: Rows, plan: Plan) -> Transaction: ...

    def add(self, rows: Rows, part: Part) -> None:
        terms = dict(part.terms)
        if isinstance(part.terms, dict):
            part.terms.clear()
        with arithmetic.plain(*self.devices):
            gradients = []
            for i, layout in enumerate(self.layouts):
                dense, part.gradients[i] = part.gradients[i], None
                matrices = None if dense is None else layout.as_matrices(dense)
                gradients.append(assembly.assemble(layout, len(rows), matrices, terms.pop(i, ())))
            del dense, matrices
            narrow = any(t.itemsize == 2 for each in gradients for t in each.tensors())
            transaction = self.begin(rows, Plan(narrow, {}))
            for i in range(len(gradients)):
                transaction.take(i, gradients.pop(0))
            transaction.commit(part.losses, part.aux)
