"""The battery, for any function of tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ._held import holds_tensors
from ._plan import Depth
from ._run import Report, Scope, quietly, run
from ._sample import Sample
from ._subject import Subject
from ._tensors import Like, Spec


def check(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Checks that `fn` gives under vmap what it gives in a loop, and so do its derivatives.

    `args` and `kwargs` are the arguments of one call, without a batch dim. Batches are made of
    variations of their tensors, which are left unchanged. PyTorch's loop fallback is off. If `fn`
    holds tensors, as a closure or a module does, the arguments keep their dtypes and their device.

    Raises `AssertionError`, naming the failing case, if vmap and the loop disagree. Raises
    `ValueError` if there is no tensor argument, or if `fn` rejects the arguments without vmap.
    """
    name = getattr(fn, "__name__", None) or getattr(fn, "_qualname", type(fn).__name__)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if not tensors:
        raise ValueError(f"check needs a tensor among the arguments of {name}")
    if any(tensor.is_meta or tensor.layout != torch.strided for tensor in tensors):
        raise ValueError(f"check needs dense tensors that hold data as the arguments of {name}")
    device = str(tensors[0].device)
    floats = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}

    coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)

    def describe(tensor: Tensor) -> Spec:
        if holds and tensor.dtype != coarsest:
            return Like(tensor).to(tensor.dtype)
        mixed = len(floats) > 1 and tensor.dtype == torch.float32
        return Like(tensor).param() if mixed else Like(tensor)

    with quietly():
        holds = holds_tensors(fn, args, kwargs)
        specs = tree_map_only(Tensor, describe, (args, kwargs))
        sample = Sample(specs[0], specs[1], holds_tensors=holds)
        if holds:
            sample = sample.unless(check=["meta", "meta(grad)", "fake cuda"])
        if holds and coarsest:
            sample = sample.only(dtype=str(coarsest).removeprefix("torch."))
        subject = Subject(fn, sample, device=device)
        if subject.error is not None:
            raise ValueError(f"{name} raises without vmap: {subject.error}") from subject.error
        report = run(Report(name), [subject], Depth.EXHAUSTIVE, 0, Scope(device))
    if report.failures:
        raise AssertionError(report.summary())
