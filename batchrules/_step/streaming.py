"""The transaction of a consumer that takes factors, which come one parameter at a time."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from batchrules._reductions import arithmetic, assembly, bundles
from batchrules._reductions.bundles import Bundle, Key
from batchrules._reductions.gradient import Gradient, as_shared, is_shared
from batchrules._reductions.terms import Formed, Term
from batchrules._step.batch import Rows
from batchrules._step.consumer import Consumer, Outlook, Transaction


class Stream(Transaction):
    """It joins the uses of each parameter. A subclass says what becomes of the gradients."""

    takes_bundles = False

    def __init__(self, consumer: Consumer, rows: Rows, outlook: Outlook) -> None:
        self._consumer, self._layouts = consumer, consumer.layouts
        self.rows, self.outlook, self.size = rows, outlook, len(rows) * outlook.outputs
        self._terms: defaultdict[int, assembly.Uses] = defaultdict(assembly.Uses)
        self._finished: set[int] = set()
        self.dense_bytes: dict[int, int] = {}
        self._last: dict[Key, Gradient] = {}  # The last sample's gradients, in a checked run.

    @abstractmethod
    def take(self, key: Any, gradient: Gradient) -> None:
        """Once for each parameter in each pass, after its last use.

        The key is the parameter's number, or a `Bundle` if the stream takes those.
        """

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
        self._terms[number].add(layout, size, new, keep)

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
        self._hand_over(number, gradient)

    def finish_stack(self, numbers: list[int], terms: list[Term]) -> None:
        """The only uses of parameters that are alike. Each tensor has their samples in turn."""
        layout, depth = self._layouts[numbers[0]], len(numbers)
        self._finished.update(numbers)
        self.uses_parameters = True
        stack = assembly.assemble(layout, depth * self.size, None, terms)
        self.factor_bytes += stack.nbytes
        if depth == 1:
            self._hand_over(numbers[0], stack)
        elif stack.dense is None:
            self._hand_over(Bundle(tuple(numbers), depth), stack)
        else:
            rows = stack.dense.reshape(depth, self.size, -1).transpose(0, 1).flatten(1)
            self._hand_over(Bundle(tuple(numbers)), bundles.packed(rows, layout.wide))

    def finish_pack(self, numbers: list[int], rows: Tensor) -> None:
        """The dense gradients of parameters that gave no factors, side by side: [B, N]."""
        self._finished.update(numbers)
        self.uses_parameters = True
        if self.size > 1:
            self.dense_bytes |= dict.fromkeys(numbers, rows.nbytes // len(numbers))
        pack = bundles.packed(rows, self._layouts[numbers[0]].wide)
        self._hand_over(Bundle(tuple(numbers)), pack)

    def _hand_over(self, key: Key, gradient: Gradient) -> None:
        if self.outlook.checked and not self.passes_done:
            last = range(self.size - self.outlook.outputs, self.size)
            samples = arithmetic.upload(last, gradient.layout.device)
            self._last[key] = bundles.samples_of(key, gradient, samples)
        self.take(key, gradient)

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
        last = bundles.unbundled(self._last, self._layouts)
        return (last[i].of_one_sample() for i in range(len(last)))

    def commit(self, losses: Tensor, aux: Any) -> None:
        self._last = {}
        with arithmetic.plain(*self._consumer.devices):
            self.conclude(losses, aux)
