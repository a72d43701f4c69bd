"""Checks shapes, dtypes and what CUDA kernels demand, on meta and on fake CUDA tensors."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import batchrules

from .._compat._torch import FakeTensorMode
from ._batch import Batch
from ._case import Case
from ._compare import same_metadata
from ._cuda_demands import CudaDemands
from ._execute import Skip, conditions, loop_or_skip, loop_raises
from ._subject import Subject
from ._transforms import Transform


class _WithoutAutograd(TorchFunctionMode):
    """Skips a function that takes gradients itself. On fake CUDA that can abort the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves((args, kwargs))):
            raise Skip("it takes gradients itself, which fake CUDA tensors cannot")
        return func(*args, **(kwargs or {}))


def shapes_agree(device: str, transform: Transform, subject: Subject, case: Case) -> None:
    """The loop runs on the same device, because kernels differ in the shapes of what they save."""
    batch = Batch(subject, case, transform.vectors(subject, case))
    one, many = batch.sample(batch.points()[0]), batch.tensors()
    loop_or_skip(batch, transform)  # these devices check less than a real one

    def moved(tensors: list[Tensor]) -> list[Tensor]:
        return [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device) for t in tensors
        ]

    fake = device != "meta"
    with (
        FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext(),
        _WithoutAutograd() if fake else nullcontext(),
    ):
        try:
            with batchrules.disabled(), CudaDemands():
                single = transform.of_one(subject, case, moved(one))
        except Exception as error:  # it reads values, or CUDA has no kernel for it
            raise loop_raises(error) from error
        function = transform.build(subject.pure(in_loop=False), subject, case)
        try:
            with conditions(case), CudaDemands():
                got = batch.vmap(function)(*moved(many))
        except RuntimeError as error:
            # On the CPU wheel, copies and indexing ask for a CUDA device guard that is not there.
            if "not linked with support for cuda" in str(error):
                raise Skip("this build of torch cannot copy fake CUDA tensors") from error
            raise
        same_metadata(got, {k: r.new_empty((*case.sizes, *r.shape)) for k, r in single.items()})
