"""The clipped sums that await one noisy step."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from batchrules import ClippedGradients
from batchrules.opacus._draws import Draws

_SPENT: "weakref.WeakSet[ClippedGradients]" = weakref.WeakSet()


class OpenBatch:
    """It is changed in place, since proxies such as Lightning's cannot set an optimizer's fields.

    The sums have no noise, so they are kept here alone, until the step. They are at least float32.
    """

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a file gets none of the sums."""
        return OpenBatch, (self._draws,)

    def clear(self) -> None:
        self._sums: dict[Tensor, Tensor] = {}
        self.results = 0  # Since zero_grad().
        self.stepped = False
        self.in_pieces = False  # BatchMemoryManager has announced more of it.
        self.bound = 0.0
        self.sent: list[Tensor] = []
        self._pass = self._draws.passes
        self._groups: set[int] = set()
        self._norms: list[Tensor] = []
        self._overflowed: list[Tensor] = []

    @property
    def is_begun(self) -> bool:
        return bool(self._norms) and self._pass == self._draws.passes

    def add(self, result: ClippedGradients, parameters: list[Tensor]) -> None:
        self._check(result, parameters)
        if not self.is_begun:
            if self._norms:
                warnings.warn(
                    "accumulate: the loader has started again before the last batch got its step. "
                    "That batch is dropped, since the next may hold the same records.",
                    stacklevel=4,
                )
            self.clear()
        elif result.sensitivity != self.bound:
            raise ValueError(
                f"accumulate: this part of the batch was clipped to {result.sensitivity}, and an "
                f"earlier one to {self.bound}. Change the bound only after a whole batch."
            )
        elif self._groups.intersection(result.groups or ()):
            raise ValueError(
                "accumulate: one user's rows are in two parts of the batch, and so are clipped "
                "twice. In place of BatchMemoryManager, give clipped_grad a chunk_size."
            )
        self.add_sums(result)
        self.results += 1
        self.bound = result.sensitivity
        self._groups.update(result.groups or ())
        self._norms.append(result.norms)
        overflowed = ~result.norms.isfinite()
        if result.groups is None:  # No scale mends a loss that is not finite.
            overflowed &= result.losses.isfinite().to(overflowed.device)
        self._overflowed.append(overflowed)
        _SPENT.add(result)

    def add_sums(self, result: ClippedGradients) -> None:
        for parameter, total in zip(result.parameters.values(), result.sum.values()):
            total = total.to(torch.promote_types(total.dtype, torch.float32))
            before = self._sums.get(parameter)
            self._sums[parameter] = total if before is None else before + total

    def take(self, parameter: Tensor) -> Tensor:
        if parameter in self._sums:
            return self._sums.pop(parameter)
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        return torch.zeros_like(parameter, dtype=dtype)  # It was frozen until now.

    def close(self) -> tuple[Tensor, Tensor]:
        """Spends its draws. Returns the norms, and which overflowed."""
        sizes = list(map(len, self._norms))
        in_pieces, self.in_pieces = self.in_pieces, False
        for size in [sum(sizes)] if in_pieces else sizes:
            self._draws.spend(size)
        norms = torch.cat(self._norms)
        if len(norms) and not norms.isfinite().any():
            warnings.warn(
                "step: no gradient of this batch is finite, so the step is noise alone. It counts "
                "towards epsilon all the same. With float16, lower the loss scale.",
                stacklevel=5,
            )
        return norms, torch.cat(self._overflowed)

    def _check(self, result: ClippedGradients, parameters: list[Tensor]) -> None:
        if not isinstance(result, ClippedGradients):
            raise TypeError(
                f"accumulate: expected a result of clipped_grad, not {type(result).__name__}"
            )
        if result.groups is not None and not self._draws.by_user:
            raise ValueError(
                "accumulate: the loader samples rows, which group_by does not clip. To sample and "
                "account by user, give make_private user_ids."
            )
        if result.groups is None and self._draws.by_user:
            raise ValueError(
                "accumulate: the loader samples users, but each row was clipped by itself. Give "
                "clipped_grad group_by, and each batch its rows' user ids."
            )
        if self.stepped:
            raise ValueError("accumulate: call optimizer.zero_grad() after each optimizer.step()")
        if self.results and self._draws.poisson:
            raise ValueError(
                "accumulate: two Poisson batches may share a sample, so each needs its own step. "
                "To save memory, give clipped_grad a chunk_size, or use BatchMemoryManager."
            )
        if result in _SPENT:
            raise ValueError("accumulate: this result has been added before, and would count twice")
        held, clipped = set(parameters), set(result.parameters.values())
        if not clipped >= held:
            raise ValueError("accumulate: the result is of another model than the optimizer's")
        for name, parameter in result.parameters.items():
            if parameter not in held:
                raise ValueError(
                    f"accumulate: the norms include {name}, which the optimizer does not train. "
                    "Use optimizer.clipped_grad(model, loss), which leaves it out, or freeze it "
                    "with requires_grad_(False)."
                )
