"""The oracle: a Python loop over the entries, with the rules switched off."""

import torch

import batchrules

from ._batch import Batch, Point
from ._subject import Results
from ._transforms import Transform


class LoopRaised(Exception):
    """The loop rejects the case. `__cause__` says why."""

    @property
    def unimplemented(self) -> bool:
        """PyTorch lacks a kernel for a dtype, which does not make the arguments wrong."""
        return "not implemented for" in str(self.__cause__)


def loop(batch: Batch, transform: Transform, precise: bool = False) -> Results:
    """The results with their batch dims first. `precise` computes them in float64."""
    with batchrules.disabled(), torch.set_grad_enabled(batch.case.grad_mode):
        rows = [_one(batch, transform, point, precise) for point in batch.points()]
    sizes = batch.case.sizes
    results = {}
    for name, first in rows[0].items():
        if any(row[name].shape != first.shape for row in rows):
            raise LoopRaised from RuntimeError(f"the shape of {name} depends on the entry")
        if 0 in sizes:
            results[name] = first.new_empty((*sizes, *first.shape))
        else:
            results[name] = torch.stack([row[name] for row in rows]).unflatten(0, sizes)
    return results


def _one(batch: Batch, transform: Transform, point: Point, precise: bool) -> Results:
    """Layouts, batch dims and batch sizes share their entries, so each is computed once."""
    subject, case = batch.subject, batch.case
    setting = (case.wrt, case.dtype, case.grad_mode, case.device)
    key = (transform, setting, precise, batch.entries(point))
    if key not in subject.loop_results:
        tensors = batch.sample(point)
        if precise:
            tensors = [t.double() if t.is_floating_point() else t for t in tensors]
        function = transform.build(subject.pure(in_loop=True), subject, case)
        try:
            subject.loop_results[key] = function(*tensors)
        except Exception as error:
            subject.loop_results[key] = error.with_traceback(None)
    result = subject.loop_results[key]
    if isinstance(result, Exception):
        raise LoopRaised from result
    return result
