"""The sample record: the arguments of one call, and what is known about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ._case import Selection, select

Function = Callable[..., Any]


@dataclass(frozen=True, repr=False, eq=False)
class Sample:
    """Every method returns a changed copy, so operators can share samples."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: Function | None = None
    reference: Function | None = None
    kept_outputs: tuple[int, ...] | None = None
    is_rejected: bool = False
    is_differentiable: bool = True
    holds_tensors: bool = False  # the function has others than these arguments
    tolerances: Mapping[Any, float] = field(default_factory=dict)  # by dtype, in place of ours
    kernels: tuple[str, ...] = ()
    invariant: Function | None = None
    selection: Selection = field(default_factory=dict)
    exclusions: tuple[Selection, ...] = ()
    expected_failure: tuple[str, Selection] | None = None

    def __repr__(self) -> str:
        words = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"({', '.join(words)})"

    def via(self, caller: Function) -> "Sample":
        """Runs `caller(op, *args, **kwargs)`, which must reach the operator."""
        return replace(self, caller=caller)

    def against(self, reference: Function) -> "Sample":
        """The loop calls `reference` in place of the operator, which lacks a derivative."""
        return replace(self, reference=reference)

    def outputs(self, *kept: int) -> "Sample":
        """Only these outputs have a specified value."""
        return replace(self, kept_outputs=kept)

    def requested(self) -> "Sample":
        """The last argument is an output mask. Some kernels also return what it leaves out."""
        return self.outputs(*(i for i, wanted in enumerate(self.args[-1]) if wanted))

    def rejected(self) -> "Sample":
        """The loop raises, so vmap must."""
        return replace(self, is_rejected=True)

    def reaches(self, *kernels: str) -> "Sample":
        """In float32, with the first tensor batched, these fused CPU kernels run."""
        return replace(self, kernels=kernels)

    def no_grad(self) -> "Sample":
        """Derivatives mean nothing here, as when saved statistics do not match the input."""
        return replace(self, is_differentiable=False)

    def holds(self, invariant: Function) -> "Sample":
        """For a random operator: `invariant(outputs, *args, **kwargs)` is true of every entry."""
        return replace(self, invariant=invariant)

    def only(self, **axes: object) -> "Sample":
        """Has a meaning only at these values of these axes: one value, or a list, for each."""
        return replace(self, selection={**self.selection, **select(axes)})

    def unless(self, **axes: object) -> "Sample":
        """Leaves out the cases that match all of these axes, because the loop is wrong there."""
        return replace(self, exclusions=(*self.exclusions, select(axes)))

    def xfail(self, reason: str, **axes: object) -> "Sample":
        """Is known to fail, at these values of these axes. It is an error if it passes."""
        return replace(self, expected_failure=(reason, select(axes)))


def S(*args: Any, **kwargs: Any) -> Sample:
    """A sample with these arguments. Tensors may be keywords, or inside lists."""
    return Sample(args, kwargs)
