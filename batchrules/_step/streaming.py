"""The transaction of a consumer that takes factors, which come one parameter at a time."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from batchrules._compat import _torch
from batchrules._reductions import arithmetic, assembly
from batchrules._reductions.gradient import Gradient, as_shared, is_shared
from batchrules._reductions.terms import Formed, Term
from batchrules._step.batch import Rows
from batchrules._step.consumer import Consumer, Outlook, Transaction


class Stream(Transaction):
    """It joins the uses of each parameter. A subclass says what becomes of the gradients."""

    def __init__(self, consumer: Consumer, rows: Rows, outlook: Outlook) -> None:
        self._consumer, self._layouts = consumer, consumer.layouts
        self.rows, self.outlook, self.size = rows, outlook, len(rows) * outlook.outputs
        self._terms: defaultdict[int, assembly.Uses] = defaultdict(assembly.Uses)
        self._finished: set[int] = set()
        self._versions: list[tuple[Tensor, int]] = []
        self.dense_bytes: dict[int, int] = {}
        self._last: dict[int, Gradient] = {}  # The last sample's gradients, in a checked run.

    @abstractmethod
    def take(self, number: int, gradient: Gradient) -> None:
        """Once for each parameter in each pass, as soon as its last use has run."""

    @abstractmethod
    def conclude(self, losses: Tensor, aux: Any) -> None:
        """The work of `commit`."""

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
        if dense is not None and len(dense) > 1 and not (is_shared(dense) or self.outlook.looped):
            self.dense_bytes[number] = dense.nbytes
        dense = None if dense is None else self._spread(layout.as_matrices(dense))
        if self._consumer.keeps_factors and terms and dense is not None and self.size == 1:
            dense = as_shared(dense, 1)  # Or a penalty would cost a lone sample its factors.
        gradient = assembly.assemble(layout, self.size, dense, terms, self._consumer.keeps_factors)
        del dense, terms
        if self.outlook.checked and number not in self._last:
            last = range(self.size - self.outlook.outputs, self.size)
            self._last[number] = gradient.of(arithmetic.upload(last, layout.device))
        self.take(number, gradient)

    def end_pass(self, dense: list[Tensor | None]) -> None:
        """Finishes the other parameters. It empties the list, so that each is freed in turn."""
        with arithmetic.plain(*self._consumer.devices):
            for number in range(len(dense)):
                if number not in self._finished:
                    self.finish(number, dense[number])
                dense[number] = None
        self._finished.clear()
        self.passes_done += 1

    def gradients_of(self, place: int) -> Iterator[Tensor | None] | None:
        if not self.outlook.checked or place != len(self.rows) - 1:
            return None
        return (self._last[i].of_one_sample() for i in range(len(self._last)))

    def was_overwritten(self) -> bool:
        """Whether the backward pass has written to a factor after handing it over."""
        return any(_torch.version_of(witness) != version for witness, version in self._versions)

    def commit(self, losses: Tensor, aux: Any) -> None:
        self._last = {}
        with arithmetic.plain(*self._consumer.devices):
            self.conclude(losses, aux)
