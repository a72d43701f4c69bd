"""What every vmap passes through: `split_by_value`, and the remedies in PyTorch's errors."""

from collections.abc import Callable
from functools import partial
from typing import Any

from batchrules._compat import checkpoints, scope

_BRANCH = (
    "Compute with torch.where or torch.cond, or start this vmap inside "
    "`with batchrules.split_by_value():`, which runs samples that differ apart."
)
_ITEM = f"{_BRANCH} Inside grad, x[i] reads a scalar i in this way too. Write x[i[None]][0]."
_WRITE = (
    "All samples share that tensor. Compute out of place, make it from a sample's tensor as "
    "x.new_zeros(shape) does, or use eval mode for running statistics. batchrules.per_sample_grad "
    "gives each sample a copy by itself."
)
_SHAPE = (
    "All samples must give one shape. Use torch.where or a mask, or a fixed size as in "
    "nonzero_static. batchrules.per_sample_grad runs such code as it is."
)
_DATA = (
    "One sample has no memory of its own. Use PyTorch's operators, and detach() for .data. "
    "tolist() works inside `with batchrules.split_by_value():`, and batchrules.per_sample_grad "
    "runs code that needs NumPy or a data pointer as a loop."
)
_REFUSED = "batchrules.per_sample_grad runs such code as it is."
# By a phrase of the error. No value rests on it.
_REMEDIES = {
    ".item() on a Tensor": _ITEM,
    "data-dependent control flow": _BRANCH,
    "not implemented for aten::equal": _BRANCH,
    "vmap over torch.allclose": _BRANCH,
    "vmap: inplace arithmetic": _WRITE,
    "not possible because there exists a Tensor": _WRITE,
    "inplace randomness": _WRITE,
    "mutate a captured Tensor": _WRITE,
    "doesn't work on out=": _WRITE,
    "batching operators that can": _SHAPE,
    "size depends on the values": _SHAPE,
    "a differently shaped Tensor": _SHAPE,
    "Cannot access data pointer": _DATA,
    "Cannot access storage": _DATA,
    "mutating directly with `.data`": _DATA,
    "accessing `data` under vmap": _DATA,
    "retain_grad() inside of a function": _REFUSED,
    "backward() called inside": _REFUSED,
    "support saved tensor hooks": _REFUSED,
}


def _remedy_for(text: str) -> str | None:
    return next((remedy for sign, remedy in _REMEDIES.items() if sign in text), None)


def is_shared_write(error: RuntimeError) -> bool:
    return _remedy_for(str(error)) is _WRITE


def run(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    instead = scope.thread.run_vmap
    try:
        return checkpoints.transform(partial(instead, stock) if instead else stock, *args, **kwargs)
    except RuntimeError as error:
        text = str(error)
        remedy = _remedy_for(text)
        if remedy and error.args == (text,) and "batchrules." not in text:
            error.args = (f"{text}\n{remedy}",)
        raise
