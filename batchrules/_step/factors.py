"""Takes the factors that runner/factors.cpp hands over during a backward pass, as terms.

Each tensor arrives with the samples first, or with a first dimension of 1 if they share it.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._compat import _torch
from batchrules._loader import library
from batchrules._reductions.experts import Experts
from batchrules._reductions.gradient import Layout, is_shared
from batchrules._reductions.head import Head
from batchrules._reductions.terms import LEFT, RIGHT, Convolution, Lookup, Outer, Term
from batchrules._step.consumer import Outlook

_MEAN, _MAX = 1, 2  # The modes of a bag.
_local = threading.local()


def divert(
    loss: Tensor, parameters: Sequence[Tensor], frozen: Collection[Tensor], size: int, narrow: bool
) -> tuple[Outlook, bool]:
    """Before the last backward pass alone, so that one inside the loss gets whole gradients.

    Also tells whether some parameter has other uses beside one that gives factors.
    """
    with _torch.without_function_modes():
        mixed, tokens = torch.ops.batchrules._factor.default(loss, parameters)
        weights = [*parameters, *frozen] if any(tokens) else []
        layouts = list(map(Layout.of, weights))
    # An adapter of low rank is a small part of its layer, and never worth a second pass.
    width = max((min(each.rows, each.columns) for each in layouts), default=0)
    avoidable = {}
    for i, (count, layout) in enumerate(zip(tokens, layouts)):
        rows, columns = layout.rows, layout.columns
        if count and not (frozen and 2 * min(rows, columns) <= width):
            held = size * min(count * (rows + columns), rows * columns)
            avoidable[i] = held * (2 if narrow else layout.wide.itemsize)
    return Outlook(narrow, avoidable), mixed


class Receiver(Protocol):
    """A `Stream`, or what stands before one."""

    def add(self, number: int, make: Callable[..., list[Term]], values: Sequence[Any]) -> None: ...

    def finish(self, number: int, dense: Tensor | None) -> None: ...


class Overwritten(RuntimeError):
    """The backward pass has written to a factor after handing it over."""


@contextmanager
def sent_to(stream: Receiver, copied: bool, size: int = 0, tile: int = 0) -> Iterator[None]:
    """For this thread's backward pass. Factors are `copied` if that overwrites them later.

    A stream of `size` samples that takes bundles gives the `tile` of its device. The outbox then
    holds back tensors that are much smaller than that.
    """
    before, handle = getattr(_local, "run", None), library.load()
    handle.batchrules_outbox_begin(size, 0 if copied else tile // 8, 2 * tile)
    try:
        _local.run = stream, copied
        yield
        with _torch.without_function_modes():
            torch.ops.batchrules._flush_outbox.default()
    finally:
        _local.run, overwritten = before, handle.batchrules_outbox_end()
    if overwritten and not copied:
        raise Overwritten("the backward pass overwrites a layer's input or gradient")


def _finished(parameter: int, dense: Tensor | None) -> None:
    with _torch.without_function_modes():
        _local.run[0].finish(parameter, dense)


def _pack(parameters: list[int], rows: Tensor) -> None:
    with _torch.without_function_modes():
        _local.run[0].finish_pack(parameters, rows)


# A tracer is to see what these do, and so they are defined for the key "Python" too.
library.define("_finished(int parameter, Tensor? dense) -> ()", _finished, "Python")
library.define("_pack(int[] parameters, Tensor rows) -> ()", _pack, "Python")


def _receives(arguments: str) -> Callable[[Callable[..., list[Term]]], None]:
    def register(make: Callable[..., list[Term]]) -> None:
        def receive(parameters: list[int], is_only_use: bool, *values: Any) -> None:
            stream, copied = _local.run
            with _torch.without_function_modes():
                if is_only_use:
                    return stream.finish_stack(parameters, make(*values))
                if copied:
                    values = tuple(v.clone() if isinstance(v, Tensor) else v for v in values)
                stream.add(parameters[0], make, values)

        lead = "int[] parameters, bool is_only_use, int first"
        library.define(f"{make.__name__}({lead}, {arguments}) -> ()", receive, "Python")

    return register


def _tokens(tensor: Tensor) -> Tensor:
    """[B, *, D] -> [B, T, D]"""
    return tensor.flatten(1, -2) if tensor.dim() > 2 else tensor[:, None]


@_receives("Tensor left, Tensor right, bool grad_is_left")
def _outer(first: int, left: Tensor, right: Tensor, grad_is_left: bool) -> list[Term]:
    return [Outer(first, _tokens(left), _tokens(right), LEFT if grad_is_left else RIGHT)]


@_receives(
    "Tensor grad, Tensor images, int[] filters, int[] stride, int[] padding, int[] dilation, "
    "int[] output_padding, bool transposed, int groups, bool is_backward"
)
def _convolution(
    first: int, grad: Tensor, images: Tensor, filters: list[int], *rest: Any
) -> list[Term]:
    *sizes, transposed, groups, is_backward = rest
    *window, extra = (
        tuple(each * (len(filters) - 2) if len(each) == 1 else each) for each in sizes
    )
    options = tuple(filters), tuple(window), transposed, extra, groups, is_backward
    return [Convolution(first, grad, images, *options)]


@_receives("Tensor left, Tensor right, Tensor places")
def _placed_outer(first: int, left: Tensor, right: Tensor, places: Tensor) -> list[Term]:
    """Row i of the parameter is row `places[i]` of the layer's weight, if it has such a row."""
    left, places = _tokens(left), places[:, None]
    inside = places.clamp(0, left.shape[2] - 1)
    left = left.gather(2, inside.expand(-1, left.shape[1], -1)).masked_fill_(inside != places, 0)
    return [Outer(first, left, _tokens(right))]


@_receives("Tensor left, Tensor right, Tensor? ends, Tensor? numbers, int count, int height")
def _experts(first: int, left: Tensor, right: Tensor, *rest: Any) -> list[Term]:
    """[B, G, T, *] for a stack of G. Or [B, T, *], with the ends [B, G] of each one's tokens."""
    ends, numbers, count, height = rest
    places = torch.arange(left.shape[1], device=left.device).expand(len(left), -1)
    if ends is None:
        places = places.repeat_interleave(left.shape[2], 1)
    else:
        places = torch.searchsorted(ends.long().contiguous(), places.contiguous(), right=True)
    if numbers is not None:
        numbers = F.pad(numbers.to(places.device).long() % count, (0, 1), value=count)
        places = numbers.gather(1, places)
    return [Experts(first, (_tokens(left), _tokens(right), places), count, height)]


@_receives(
    "Tensor x, Tensor seeds, Tensor targets, Tensor totals, Tensor misses, Tensor weight, "
    "Tensor? bias, bool transposed"
)
def _head(first: int, *values: Any) -> list[Term]:
    *tokens, weight, bias, transposed = values
    shared = bias is None or len(bias) == 1 or is_shared(bias)
    head = Head(first, tuple(tokens), weight[0], bias[:1] if shared and bias is not None else bias)
    if shared and not transposed and head.pays:
        return [head]
    left, right = head.left(slice(0, len(head.weight))), head.right
    return [Outer(first, right, left) if transposed else Outer(first, left, right)]


@_receives("Tensor grad, Tensor indices, Tensor? places, int padding, bool by_frequency")
def _lookup(first: int, grad: Tensor, indices: Tensor, *rest: Any) -> list[Term]:
    places, padding, by_frequency = rest
    indices, rows = indices.reshape(len(indices), -1).long(), _tokens(grad)
    if by_frequency:
        rows = rows / _frequencies(indices)[:, :, None]
    if places is not None:  # As in `_placed_outer`.
        hits = (indices[:, :, None] == places[:, None]) & (indices != padding)[:, :, None]
        return [Outer(first, hits.to(rows.dtype), rows)]
    if first or padding >= 0:
        indices = (indices + first).masked_fill_(indices == padding, -1)
    return [Lookup(indices, rows)]


@_receives(
    "Tensor grad, Tensor indices, Tensor offsets, Tensor? scales, Tensor bags, Tensor sizes, "
    "Tensor maxima, int mode, int padding, bool by_frequency"
)
def _bags(first: int, grad: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> list[Term]:
    """[B, bags, D] and [B, n]: each index gets its share of its bag's gradient."""
    scales, bags, sizes, maxima, mode, padding, by_frequency = rest
    indices, count = indices.long(), grad.shape[1]
    if indices.shape[1] == 0:
        return []
    if bags.shape != indices.shape:  # The forward kernel has left them out.
        places = torch.arange(indices.shape[1], device=indices.device).repeat(len(indices), 1)
        bags = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
    ignored, bags = (indices == padding) | (bags >= count), bags.long().clamp(0, count - 1)
    own = bags[:, :, None].expand(-1, -1, grad.shape[2])
    rows = grad.gather(1, own)
    if mode == _MAX:  # An index may be in its bag more than once.
        repeats = _frequencies(indices * count + bags)[:, :, None]
        rows = rows.where(maxima.gather(1, own) == indices[:, :, None], 0) / repeats
    if mode == _MEAN:
        rows = rows / sizes.gather(1, bags).clamp(min=1)[:, :, None]
    if scales is not None:
        rows = rows * scales[:, :, None]
    if by_frequency:
        rows = rows / _frequencies(indices)[:, :, None]
    return [Lookup((indices + first).masked_fill_(ignored, -1), rows)]


def _frequencies(indices: Tensor) -> Tensor:
    """[B, n] -> [B, n]: how often each occurs in its sample."""
    indices = indices.contiguous()
    ordered = indices.sort(1).values
    return torch.searchsorted(ordered, indices, right=True) - torch.searchsorted(ordered, indices)
