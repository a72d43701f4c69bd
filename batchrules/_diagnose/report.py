"""What `diagnose` returns."""

import linecache
from dataclasses import dataclass, field
from typing import Literal

from batchrules._plan.causes import Place

COSTS = ("error", "coupled", "loop", "split", "none")


@dataclass(frozen=True)
class Obstacle:
    """Something in a model or a loss that slows its per-sample gradients, or voids them."""

    what: str  # The operator or construct.
    module: str | None  # The path in the model, "" for the model itself, None outside it.
    file: str
    line: int
    cost: Literal["error", "coupled", "loop", "split", "none"]
    remedy: str

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        lines = [f"[{self.cost}] {self.what}", f"  {Place(self.module, self.file, self.line)}"]
        lines += [f"    {source}"] if source else []
        return "\n".join([*lines, f"  Remedy: {self.remedy}"])


@dataclass(frozen=True, repr=False)
class Report:
    """What `diagnose` has found. Print it, or read its fields."""

    obstacles: list[Obstacle]  # The costliest first.
    batch_size: int
    result_bytes: int
    samples_compared: int
    max_difference: float | None  # From a loop, over all elements. None if not compared.
    max_gradient: float | None  # The largest element of the loop's result, for scale.
    note: str = ""
    # The parameters whose gradients lazy_grad and clipped_grad store, and their bytes.
    dense: dict[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        count = len(self.obstacles)
        title = f"{count} obstacle{'s' * (count > 1)}:" if count else "No obstacles found."
        if self.max_difference is None:
            comparison = "Not compared with a loop"
        else:
            comparison = (
                f"Largest difference from a loop on {self.samples_compared} samples: "
                f"{self.max_difference:.1e}, where the largest element is {self.max_gradient:.1e}"
            )
        comparison += f" ({self.note})." if self.note else "."
        size = f"Size of the result in memory: {_size(self.result_bytes)}"
        summary = f"{comparison}\n{size} for {self.batch_size} samples."
        if self.dense:
            largest = sorted(self.dense.items(), key=lambda item: -item[1])
            listed = ", ".join(f"{name} ({_size(count)})" for name, count in largest[:5])
            summary += (
                f"\nlazy_grad and clipped_grad hold {_size(sum(self.dense.values()))} of it "
                "densely: "
                f"{listed}{f' and {len(largest) - 5} more' * (len(largest) > 5)}."
            )
        return "\n\n".join([title, *map(str, self.obstacles), summary])


def _size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"
