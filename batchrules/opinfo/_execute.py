"""Runs the vmap side of a case, and judges its errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

import batchrules

from ._batch import Batch
from ._case import Case
from ._compare import Mismatch
from ._loop import LoopRaised, loop
from ._subject import Results, first_line
from ._transforms import Transform


class Skip(Exception):
    """The loop gives nothing to compare with."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)


def loop_raises(error: BaseException | None) -> Skip:
    return Skip(f"the loop raises: {first_line(error)}")


class Deferred(Skip):
    """Our rule handed the call to PyTorch's, so the sample says nothing of its own path."""


class SetAside(Skip):
    """vmap must raise, and that may be a device-side assertion."""


def synchronise() -> None:
    """Raises what the kernels launched so far have to report."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def reseed(seed: int = 0) -> None:
    """`torch.manual_seed` takes milliseconds, to record a traceback for each unused device."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def loop_or_skip(batch: Batch, transform: Transform) -> Results:
    try:
        return loop(batch, transform)
    except LoopRaised as raised:
        raise loop_raises(raised.__cause__) from raised


@contextmanager
def conditions(case: Case) -> Iterator[None]:
    path = batchrules.portable() if case.path == "portable" else nullcontext()
    with batchrules.strict(), path, torch.set_grad_enabled(case.grad_mode):
        yield


def is_rejection(error: Exception) -> bool:
    """A missing rule or a broken assertion must not pass for a rejection."""
    return not any(words in str(error) for words in ("fallback", "INTERNAL ASSERT"))


def must_raise(run: Callable[[], object], why: str) -> None:
    try:
        run()
        synchronise()
    except Exception as error:
        if is_rejection(error) or "INTERNAL ASSERT" in why:
            return
        raise
    raise Mismatch(f"vmap succeeds, but {why}")
