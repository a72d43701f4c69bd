"""Samples harvested from PyTorch's `op_db`."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ._sample import Sample
from ._tensors import Like

_MAX_INPUTS = 60  # of one OpInfo
_MAX_ELEMENTS = 1500  # of one sample
_SEEDER = "wrapper_set_seed"


@dataclass(frozen=True)
class OpDb:
    """Stands for up to `limit` samples from the OpInfo `name`, or `name.variant`.

    They are the calls of the operator that the OpInfo's forward and backward make. A composite
    operator never shows as a call, so there the OpInfo's function is the sample. `where` filters
    the samples and `then` changes each, as in `then=lambda s: s.outputs(0)`.
    """

    name: str
    limit: int = 4
    where: Callable[[Sample], bool] = lambda sample: True
    then: Callable[[Sample], Sample] = lambda sample: sample

    def samples(self, operator: str) -> list[Sample]:
        base, dot, overload = operator.partition(".")
        out_of_place = base.removesuffix("_") + dot + overload
        calls = _calls(self.name)
        found = calls.get(operator) or calls.get(out_of_place)
        found = found or _whole(self.name, in_place=operator != out_of_place)
        usable = list({repr(s): s for s in found if self.where(s)}.values())
        if not usable:
            raise LookupError(f"the OpInfo {self.name} gives no sample for {operator}")
        count = min(self.limit, len(usable))  # evenly spaced, from the last: the first is trivial
        return [self.then(usable[-1 - i * len(usable) // count]) for i in range(count)]


def _record(args: Any, kwargs: Any) -> list[Sample]:
    """The call as a sample, if it is small and dense."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    dense = all(t.layout == torch.strided for t in tensors)
    if not dense or not 0 < sum(t.numel() for t in tensors) <= _MAX_ELEMENTS:
        return []
    return [Sample(*tree_map_only(Tensor, Like, (tuple(args), dict(kwargs))))]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, list[Sample]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        samples = _record(args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        self.calls.setdefault(func.name(), []).extend(samples)
        return result


def _op_db() -> list[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    return op_db


@functools.cache
def _info(name: str) -> Any:
    for info in _op_db():
        if info.full_name == name:
            return info
    raise LookupError(f"op_db has no OpInfo named {name}")


def info_for(name: str) -> Any:
    """By its own name, as "nn.functional.celu", or by its operator's, as "aten::celu"."""
    base = name.removeprefix("aten::").removesuffix(".default")
    aliases = (info.full_name for info in _op_db() if info.aten_name == base)
    return _info(base if any(i.full_name == base for i in _op_db()) else next(aliases, base))


def unseeded(function: Any) -> Any:
    """A random operator's OpInfo seeds each call, which would hide that it draws."""
    if not isinstance(function, FunctionType) or _SEEDER not in function.__code__.co_names:
        return function
    names = function.__globals__ | {_SEEDER: lambda op, *args, **kwargs: op(*args, **kwargs)}
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


def inputs(
    info: Any, device: str, requires_grad: bool = False
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    supported = info.supported_dtypes(torch.device(device).type)
    preferred = torch.float64, torch.float32, torch.int64, *sorted(supported, key=str)
    if (dtype := next((d for d in preferred if d in supported), None)) is None:
        raise LookupError(f"the OpInfo {info.full_name} supports no dtype on {device}")
    requires_grad = requires_grad and info.supports_autograd and dtype.is_floating_point
    torch.manual_seed(0)
    drawn = info.sample_inputs(device, dtype, requires_grad=requires_grad)
    for given in itertools.islice(drawn, _MAX_INPUTS):
        yield (given.input, *given.args), given.kwargs


@functools.cache
def _calls(name: str) -> dict[str, list[Sample]]:
    recorder = _Recorder()
    for args, kwargs in inputs(_info(name), "cpu", requires_grad=True):
        # Some inputs have no derivative. The calls made until then are good.
        with recorder, torch.enable_grad(), suppress(RuntimeError):
            results = tree_leaves(_info(name).op(*args, **kwargs))
            outputs = [r for r in results if isinstance(r, Tensor) and r.requires_grad]
            torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
    return recorder.calls


def _whole(name: str, in_place: bool) -> list[Sample]:
    function = _info(name).inplace_variant if in_place else _info(name).op
    return [
        sample.via(lambda _, *args, **kwargs: function(*args, **kwargs))
        for call in inputs(_info(name), "cpu")
        for sample in _record(*call)
    ]
