"""The net for state in Python, wherever it is kept: one sample, run before the others and after.

If the two runs differ, something was carried from run to run, and no bound holds.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchrules._compat import _torch
from batchrules._isolation import captured
from batchrules._isolation.model import Model, is_small
from batchrules._isolation.snapshot import Snapshot
from batchrules._plan import trials
from batchrules._step.batch import Batch
from batchrules._step.problem import Problem

CARRIES = (
    "two runs of one sample differ, so the model or the loss carries something from one sample to "
    "the next, and no bound would hold. Look for a global, a closure, an array or an object that "
    "it changes and reads again, and update that between calls. Draw any noise with PyTorch."
)
_TRIES = 4
_ELEMENTS = 256  # Of each gradient. To keep the whole would double the memory of a clipped sum.


class _Lending(TorchFunctionMode):
    """Parameters and large buffers are too many to copy, except those that NumPy is given."""

    def __init__(self, model: Model, copies: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self._model, self._copies = model, copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__):
            model, memory = self._model, _torch.storage_id(args[0])
            for tensor in (*model.parameters, *model.frozen.values(), *model.state.values()):
                is_new = _is_plain(tensor) and tensor not in self._copies
                if is_new and _torch.storage_id(tensor) == memory:
                    self._copies[tensor] = tensor.detach().clone()
        return func(*args, **(kwargs or {}))


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and not tensor.is_quantized
    )


class Probe:
    def __init__(
        self, problem: Problem, snapshot: Snapshot, written: frozenset[str], is_first: bool
    ) -> None:
        self._trials = trials.Trials(problem, snapshot, written)
        self._python, self._named = self._trials.python.save(), dict[torch.Generator, Tensor]()
        self._repeats_exactly = all(p.is_cpu for p in problem.model.parameters)
        # NumPy can write to these without any operator.
        state = (t for name, t in problem.model.state.items() if not name.endswith(".grad"))
        self._state = {t: t.detach().clone() for t in state if _is_plain(t) and is_small(t)}
        self._lending = _Lending(problem.model, self._state) if is_first else nullcontext()
        rows = _by_ordinariness(problem.batch)
        # What is set once, from the first sample that it sees, must not be set from this one.
        forget = captured.restorer(problem.loss, problem.model) if is_first else lambda: False
        for self._row in rows[:_TRIES]:
            self._sizes, self._elements = self._run()
            if trials.tells_something(self._sizes):
                break
        if len(rows) > 1 and forget():
            with self._trials.forked():
                self._trials.loop.sample(0 if self._row else 1)

    def differs(self) -> bool:
        sizes, elements = self._run()
        finite = self._sizes.isfinite()
        if not torch.equal(sizes.isfinite(), finite):
            return True
        # A GPU adds in any order.
        share = max(2.0**-16, 0 if self._repeats_exactly else 8 * self._trials.precision())
        gaps = sizes - self._sizes, trials.distances(elements, self._elements)
        for gap, size in zip(gaps, (self._sizes, trials.distances(self._elements))):
            gap, size = gap.where(finite, 0), size.where(finite, 0)
            # A loss may be a small difference of large terms, and then its gradient is the scale.
            if gap[0].abs() > share * size.max() or gap[1:].abs().max() > share * size[1:].max():
                return True
        return False

    def undo_silent_writes(self) -> bool:
        """Tells whether the model's state has changed since the probe began."""
        same = lambda a, b: a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True)
        changed = [pair for pair in self._state.items() if not (torch.equal(*pair) or same(*pair))]
        for tensor, before in changed:
            tensor.data.copy_(before)
        return bool(changed)

    def _run(self) -> tuple[Tensor, trials.Values]:
        with self._trials.forked():
            self._trials.python.load(self._python)
            for generator, state in self._named.items():
                generator.set_state(state)
            with self._lending:
                values = trials.values(self._trials.loop.sample(self._row))
        self._named = self._named or {each: each.get_state() for each in self._trials.named}
        some = lambda tensor: tensor.flatten()[:: tensor.numel() // _ELEMENTS | 1].clone()
        return trials.distances(values), [None if t is None else some(t) for t in values]


def _by_ordinariness(batch: Batch) -> list[int]:
    """The rows, those of median size first. An outlier would itself set a running maximum."""
    sizes = torch.zeros(batch.size, device="cpu")
    for tensor in batch.tensors:
        if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel():
            sizes += tensor.detach().reshape(batch.size, -1).norm(dim=1).cpu()
    rows, middle = sizes.argsort().tolist(), int(sizes.isfinite().sum() - 1) // 2
    return [rows[i] for i in sorted(range(batch.size), key=lambda i: abs(i - middle))]
