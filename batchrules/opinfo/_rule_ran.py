"""Checks that a sample reaches our rule, and the fused kernels that it names."""

import torch

from .._loader import library
from ._batch import Batch
from ._case import Case
from ._compare import Mismatch
from ._execute import Deferred, conditions, loop_or_skip, reseed
from ._subject import Subject
from ._transforms import FORWARD, GRAD, Transform


def _run(subject: Subject, case: Case, transform: Transform) -> None:
    batch = Batch(subject, case, transform.vectors(subject, case))
    loop_or_skip(batch, transform)
    function = transform.build(subject.pure(in_loop=False), subject, case)
    reseed()
    with conditions(case):
        batch.vmap(function)(*batch.tensors())


def rule_ran(subject: Subject, case: Case) -> None:
    rule = subject.rule
    assert rule is not None
    calls, deferrals = library.calls(rule), library.deferrals(rule)
    for transform in (FORWARD, GRAD) if case.wrt else (FORWARD,):
        _run(subject, case, transform)
        if library.calls(rule) - calls > library.deferrals(rule) - deferrals:
            return
    if library.calls(rule) == calls:
        raise Mismatch(f"the rule for {rule} did not run")
    raise Deferred("our rule handed the call to PyTorch's")


def kernels_ran(subject: Subject, case: Case) -> None:
    before, threads = library.kernel_calls(), torch.get_num_threads()
    torch.set_num_threads(1)  # Some kernels decline a batch with fewer samples than threads.
    try:
        _run(subject, case, GRAD if case.wrt else FORWARD)
    finally:
        torch.set_num_threads(threads)
    after = library.kernel_calls()
    if idle := [name for name in subject.sample.kernels if after[name] == before[name]]:
        raise Mismatch(f"the kernel {idle[0]} did not run")
