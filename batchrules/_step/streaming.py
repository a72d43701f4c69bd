"""How a consumer of factored gradients gets them: one parameter at a time, in a transaction."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from batchrules._compat import _torch
from batchrules._reductions import arithmetic, assembly
from batchrules._reductions.gradient import Gradient, Layout, as_shared, is_shared
from batchrules._reductions.terms import Formed, Term
from batchrules._step.batch import Rows


class Plan(NamedTuple):
    """What is known of a run before its backward pass."""

    narrow: bool  # Whether it has met 16-bit numbers.
    # By parameter: the bytes of its gradients that a plain step, by checkpointing, does not hold.
    avoidable: Mapping[int, int]
    looped: bool = False  # Then its gradients come densely.
    outputs: int = 1  # A Jacobian has so many rows for each sample.


class Transaction(Protocol):
    """One that is dropped before `commit` leaves no trace in its consumer."""

    passes: int  # How often it wants every parameter.

    def take(self, number: int, gradient: Gradient) -> None:
        """Once for each parameter in each pass, as soon as its last use has run."""

    def commit(self, losses: Tensor, aux: Any) -> None: ...


class Streaming(ABC):
    """It gets each sample in exactly one transaction that commits."""

    keeps_factors = False  # Even where a formed gradient would be smaller.

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.layouts = list(map(Layout.of, parameters))
        self.devices = {layout.device.type for layout in self.layouts}

    @abstractmethod
    def begin(self, rows: Rows, plan: Plan) -> Transaction: ...


class Stream:
    """One run's gradients, on their way into a transaction. To abort that, drop this."""

    def __init__(self, consumer: Streaming, rows: Rows, plan: Plan, checked: bool = False) -> None:
        self._consumer, self._layouts, self.size = (
            consumer,
            consumer.layouts,
            len(rows) * plan.outputs,
        )
        self._outputs = plan.outputs
        self._transaction = consumer.begin(rows, plan)
        self.passes = self.passes_left = self._transaction.passes
        self._terms: defaultdict[int, assembly.Uses] = defaultdict(assembly.Uses)
        self._finished: set[int] = set()
        self._versions: list[tuple[Tensor, int]] = []
        self.uses_parameters = False
        self.dense_bytes: dict[int, int] = {}  # Of each gradient that came for every sample.
        self.factor_bytes = 0  # Of all that came as factors, which a plain step has too.
        # The last sample's gradients, if the run is to be checked against ordinary autograd.
        self.last: dict[int, Gradient] | None = {} if checked else None

    def add(self, number: int, make: Callable[..., list[Term]], values: Sequence[Any]) -> None:
        """One use of a parameter. Tensors have a row for each sample, or one that they share."""
        layout, size, keep = self._layouts[number], self.size, self._consumer.keeps_factors
        tensors = [value for value in values if isinstance(value, Tensor)]
        self.factor_bytes += sum(tensor.nbytes for tensor in tensors) // self.passes
        if size > 1 and not keep and all(tensor.shape[0] == 1 for tensor in tensors):
            new: list[Term] = [Formed(self._spread(assembly.formed(layout, 1, make(*values))))]
        else:
            new = make(*(self._spread(v) if isinstance(v, Tensor) else v for v in values))
        terms = self._terms[number]
        terms.add(layout, size, new, keep)
        if terms and not isinstance(terms[-1], Formed):
            self._versions += [(_torch.version_witness(t), _torch.version_of(t)) for t in tensors]

    def _spread(self, tensor: Tensor) -> Tensor:
        return (
            tensor if tensor.shape[0] == self.size else tensor.expand(self.size, *tensor.shape[1:])
        )

    def finish(self, number: int, dense: Tensor | None) -> None:
        """After a parameter's last use, with all that did not come as terms: [B or 1, *shape]."""
        layout, terms = self._layouts[number], self._terms.pop(number, ())
        self._finished.add(number)
        self.uses_parameters |= bool(terms) or dense is not None
        if dense is not None and len(dense) > 1 and not is_shared(dense):
            self.dense_bytes[number] = dense.nbytes
        dense = None if dense is None else self._spread(layout.as_matrices(dense))
        if self._consumer.keeps_factors and terms and dense is not None and self.size == 1:
            dense = as_shared(dense, 1)  # Or a penalty would cost a lone sample its factors.
        gradient = assembly.assemble(layout, self.size, dense, terms, self._consumer.keeps_factors)
        del dense, terms
        if self.last is not None and number not in self.last:
            last = range(self.size - self._outputs, self.size)
            self.last[number] = gradient.of(arithmetic.upload(last, layout.device))
        self._transaction.take(number, gradient)

    def end_pass(self, dense: list[Tensor | None]) -> None:
        """Finishes the other parameters. It empties the list, so that each is freed in turn."""
        with arithmetic.plain(*self._consumer.devices):
            for number in range(len(dense)):
                if number not in self._finished:
                    self.finish(number, dense[number])
                dense[number] = None
        self._finished.clear()
        self.passes_left -= 1

    def was_overwritten(self) -> bool:
        """Whether the backward pass has written to a factor after handing it over."""
        return any(_torch.version_of(witness) != version for witness, version in self._versions)

    def commit(self, losses: Tensor, aux: Any) -> None:
        self.last = None
        with arithmetic.plain(*self._consumer.devices):
            self._transaction.commit(losses, aux)
