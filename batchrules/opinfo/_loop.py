"""The oracle: a Python loop over the entries, with the rules switched off."""

from contextlib import nullcontext

import torch
from torch import Tensor

import batchrules

from ._batch import Batch, Point
from ._held import InFloat64
from ._subject import Results, Subject
from ._transforms import Transform


class LoopRaised(Exception):
    """The loop rejects the case. `__cause__` says why."""

    @property
    def unimplemented(self) -> bool:
        """PyTorch lacks a kernel for a dtype or a device. The arguments may well be right."""
        return _lacks_kernel(self.__cause__)


class BadValues(LoopRaised):
    """The CPU rejects the values. A GPU may assert instead, which ends its use by the process."""


def _lacks_kernel(error: BaseException | None) -> bool:
    return any(words in str(error) for words in ("not implemented for", "Could not run"))


def loop(batch: Batch, transform: Transform, precise: int | None = None) -> Results:
    """The results with their batch dims first.

    With `precise` they are computed in float64. If it is not 0, it seeds a change of each input by
    about one of its own roundings.
    """
    # cuDNN's recurrent layers run under no transform, and have no backward pass in eval mode.
    native = nullcontext() if batch.case.device == "cpu" else torch.backends.cudnn.flags(False)
    with batchrules.disabled(), torch.set_grad_enabled(batch.case.grad_mode), native:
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


def _cpu_error(subject: Subject, tensors: list[Tensor]) -> Exception | None:
    try:
        subject.pure(in_loop=True)(*tensors)
    except Exception as error:
        return None if _lacks_kernel(error) else error
    return None


def _rehearse(subject: Subject, tensors: list[Tensor]) -> None:
    """Raises `BadValues` if the CPU rejects these tensors, but not harmless ones like them."""
    given = [tensor.cpu() for tensor in tensors[: len(subject.specs)]]
    if error := _cpu_error(subject, given):
        harmless = [torch.full_like(t, 0.5 if t.is_floating_point() else 0) for t in given]
        if str(_cpu_error(subject, harmless)) != str(error):
            raise BadValues from error


def _widened(tensors: list[Tensor], seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)

    def widen(tensor: Tensor) -> Tensor:
        steps = torch.randn(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
        factors = 1 + bool(seed) * torch.finfo(tensor.dtype).eps * steps
        return tensor.double() * factors.to(tensor.device)

    return [widen(tensor) if tensor.is_floating_point() else tensor for tensor in tensors]


def _one(batch: Batch, transform: Transform, point: Point, precise: int | None) -> Results:
    """Layouts, batch dims and batch sizes share their entries, so each is computed once."""
    subject, case = batch.subject, batch.case
    setting = (case.wrt, case.dtype, case.grad_mode, case.device)
    key = (transform, setting, precise, batch.entries(point))
    if key not in subject.loop_results:
        tensors = batch.sample(point)
        if subject.guarded:
            _rehearse(subject, tensors)
        if precise is not None:
            tensors = _widened(tensors, precise)
        widens = precise is not None and subject.sample.holds_tensors
        try:
            with InFloat64() if widens else nullcontext():
                results = transform.of_one(subject, case, tensors)
            subject.loop_results[key] = {name: each.detach() for name, each in results.items()}
        except Exception as error:
            subject.loop_results[key] = error.with_traceback(None)
    result = subject.loop_results[key]
    if isinstance(result, Exception):
        raise LoopRaised from result
    return result
