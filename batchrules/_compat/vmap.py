"""What every vmap passes through: `split_by_value`, and the remedies in PyTorch's errors."""

from collections.abc import Callable
from typing import Any

from batchrules._compat import scope

_BRANCH = (
    "Compute with torch.where or torch.cond, or start this vmap inside "
    "`with batchrules.split_by_value():`, which runs samples that differ apart."
)
_WRITE = (
    "All samples share that tensor. Compute out of place, or make it from a sample's tensor, as "
    "x.new_zeros(shape) does. batchrules.per_sample_grad gives each sample a copy by itself."
)
_SHAPE = (
    "All samples must give one shape. Use torch.where or a mask, or a fixed size as in "
    "nonzero_static. batchrules.per_sample_grad runs such code as it is."
)
_DATA = (
    "One sample has no memory of its own. tolist() works inside `with batchrules.split_by_value():`"
    ", and batchrules.per_sample_grad runs code that needs NumPy or a data pointer as a loop."
)
# By a phrase of the error. Only the wording rests on it.
_REMEDIES = {
    ".item() on a Tensor": _BRANCH,
    "data-dependent control flow": _BRANCH,
    "aten::equal": _BRANCH,
    "aten::allclose": _BRANCH,
    "aten::is_nonzero": _BRANCH,
    "inplace arithmetic": _WRITE,
    "inplace randomness": _WRITE,
    "mutate a captured Tensor": _WRITE,
    "running_mean or running_var": _WRITE,
    "not possible because there exists a Tensor": _WRITE,
    "dynamic shape": _SHAPE,
    "depends on the values": _SHAPE,
    "data pointer": _DATA,
    "out=": _WRITE,
}


def run(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    instead = scope.thread.run_vmap
    try:
        return instead(stock, *args, **kwargs) if instead else stock(*args, **kwargs)
    except RuntimeError as error:
        text = str(error)
        remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in text), None)
        if remedy and error.args == (text,) and "batchrules." not in text and scope.enabled():
            error.args = (f"{text}\n{remedy}",)
        raise
