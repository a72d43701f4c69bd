"""Checks that a sample reaches our rule, and not only PyTorch's."""

import torch

from .. import _library
from ._batch import Batch
from ._case import Case
from ._compare import Mismatch
from ._execute import conditions, loop_or_skip
from ._subject import Subject
from ._transforms import FORWARD, GRAD


def rule_ran(subject: Subject, case: Case) -> None:
    assert subject.rule is not None
    before = _library.calls(subject.rule)
    for transform in (FORWARD, GRAD) if case.wrt else (FORWARD,):
        batch = Batch(subject, case, transform.vectors(subject, case))
        loop_or_skip(batch, transform)
        function = transform.build(subject.pure(in_loop=False), subject, case)
        torch.manual_seed(0)
        with conditions(case):
            batch.vmap(function)(*batch.tensors())
        if _library.calls(subject.rule) > before:
            return
    raise Mismatch(f"the rule for {subject.rule} did not run")
