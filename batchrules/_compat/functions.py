"""Runs an autograd.Function that torch.func refuses: one whose forward takes `ctx`, or that has no
vmap rule. That covers full backward hooks, and what `custom_op` makes of `register_autograd`.

Its methods are nearly always made of operators, so they are batched like any other code. What is
left to do is to record its backward method at each level that differentiates.

`apply` is often bound long before, and is C++ in some releases, so it cannot be replaced. It first
reads `setup_context`, though, which an old-style Function inherits. Under a transform that reads as
defined, and the call goes on to a dispatcher that can be replaced.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.utils.checkpoint import CheckpointFunction

from batchrules._compat import _torch, branch, checkpoints, scope
from batchrules._compat._torch import Transform, pytree

_SETTINGS = "clear_saved_tensors_on_access", "boxed_grads_call"
_ONCE = once_differentiable(print).__code__  # That of the wrapper, which all its uses share.
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)
_old_forwards: WeakSet[Any] = WeakSet()


class SetupContext:
    """Stands for the inherited `setup_context`."""

    def __init__(self, undefined: Any) -> None:
        self._undefined = undefined

    def __get__(self, _: object, function: Any) -> Any:
        if not (_torch.any_transform() and scope.transformed()):
            return self._undefined
        _old_forwards.add(getattr(function.forward, "__func__", function.forward))
        return self


class Inspect(ModuleType):
    """`apply` binds its arguments to forward's signature, where `ctx` is one too many."""

    def __init__(self, stock: ModuleType) -> None:
        vars(self).update(vars(stock), signature=self._signature)

    @staticmethod
    def _signature(function: Any, **options: Any) -> inspect.Signature:
        if getattr(function, "__func__", function) in _old_forwards:
            return _ANY_ARGUMENTS
        return inspect.signature(function, **options)


_torch.never_compile(SetupContext.__get__, Inspect._signature)


def apply(stock: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    old_style, kinds = isinstance(function.setup_context, SetupContext), _torch.transforms()
    has_rule = function.generate_vmap_rule or function.vmap is not Function.vmap
    if function is CheckpointFunction:
        return checkpoints.reentrant(*args)
    if function is _torch.CheckpointInputs:  # It only holds tensors, and has no derivative.
        with _torch.allow_single_level(), _torch.without_forward_mode():
            return _twin(function, old_style, _forward).apply(*args)
    if function is _torch.BackwardHookFunction and kinds[-1] == Transform.Grad:
        with _torch.allow_single_level():
            return _twin(function, old_style, _forward_as_views).apply(*args)
    if not old_style and (has_rule or Transform.Vmap not in kinds):
        return branch.as_one_operator(partial(stock, function), args, kwargs)
    if old_style and kwargs:
        bound = inspect.signature(function.forward).bind(None, *args, **kwargs)
        args, kwargs = bound.args[1:], bound.kwargs
    if _torch.inside_a_level():
        return _inside_a_level(function, old_style, *args, **kwargs)
    return branch.as_one_operator(partial(_at_any_level, function, old_style), args, kwargs)


def _at_any_level(function: Any, old_style: bool, /, *args: Any, **kwargs: Any) -> Any:
    args, level = _torch.without_dead_wrappers(args), _torch.current_level()
    below = any(_torch.requires_grad_below(arg, level) for arg in args if isinstance(arg, Tensor))
    if kwargs or below or _torch.in_forward_mode() or _torch.transforms()[-1] != Transform.Grad:
        forward = partial(_forward, function, old_style, **kwargs)
        return _record(_Methods(forward, partial(_backward, function), function.jvp), args)
    with _torch.allow_single_level():
        return _twin(function, old_style, _forward).apply(*args)


def _inside_a_level(function: Any, old_style: bool, /, *args: Any) -> Any:
    """As an operator's autograd kernel calls it. The dispatcher visits each level in turn."""
    if _torch.in_forward_mode():
        raise NotImplementedError(
            f"{function.__name__} has no forward-mode derivative. Use reverse mode, as in "
            "jacrev(jacrev(f)) for a Hessian."
        )
    if _torch.transforms()[-1] != Transform.Grad:
        raise RuntimeError(
            f"a vmap rule cannot call the autograd.Function {function.__name__}, which needs "
            "setup_context and a vmap rule of its own for that. Call an operator."
        )
    with _torch.allow_single_level():
        return _twin(function, old_style, _forward_for_lower_levels).apply(*args)


def _forward(function: Any, old_style: bool, ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
    if old_style:
        return function.forward(ctx, *args, **kwargs)
    output = function.forward(*args, **kwargs)
    function.setup_context(ctx, args, output)
    return output


def _forward_for_lower_levels(*args: Any) -> Any:
    with torch.enable_grad():
        return _forward(*args)


def _forward_as_views(_: Any, __: bool, ctx: Any, /, *tensors: Tensor) -> tuple[Tensor, ...]:
    """For the identity on whose node a module's hooks hang. Outer levels record plain views."""
    with torch.enable_grad():
        views = tuple(tensor.view_as(tensor) for tensor in tensors)
    ctx.mark_non_differentiable(*(view for view in views if not view.requires_grad))
    return views


def _backward(function: Any, ctx: Any, *gradients: Any) -> Any:
    method = function.backward if function.vjp is Function.vjp else function.vjp
    with _torch.enable_inplace_requires_grad(True):  # It may take a gradient of its own.
        is_once = lambda each: getattr(each, "__code__", None) is _ONCE
        if not is_once(inspect.unwrap(method, stop=is_once)):
            return _with_own_gradients(method, ctx, *gradients)
        # Its own way to refuse a second derivative works at one level, and not on batched tensors.
        once = _Methods(
            lambda _, *each: _with_own_gradients(method, ctx, *each), _refuse_twice, _refuse_twice
        )
        return _record(once, gradients)


def _with_own_gradients(method: Callable[..., Any], /, *args: Any) -> Any:
    """A method that calls `autograd.grad` needs a level that records, and vmap's does not."""
    try:
        return method(*args)
    except RuntimeError as error:
        if "not require grad" not in str(error):
            raise
    with _torch.grad_increment_nesting() as level:
        return pytree.tree_map_only(Tensor, lambda t: _torch.untracked(t, level), method(*args))


def _refuse_twice(*_: Any) -> None:
    raise RuntimeError("a backward method marked with @once_differentiable has no derivative")


@functools.lru_cache(maxsize=256)
def _twin(function: Any, old_style: bool, forward: Callable[..., Any]) -> Any:
    """The same Function, recorded at the innermost level alone. Hooks find its node by name."""
    members = {name: getattr(function, name) for name in _SETTINGS if hasattr(function, name)}
    members["forward"] = staticmethod(lambda *args: forward(function, old_style, *args))
    members["backward"] = staticmethod(partial(_backward, function))
    return type(function.__name__, (_torch.SingleLevelFunction,), members)


# Several levels. The forward method runs once, unrecorded. A Function that torch.func accepts then
# takes its inputs, its outputs and all that it has saved, and calls its derivatives.


class _Methods(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    jvp: Callable[..., Any]


class _Context(FunctionCtx):
    """It only notes what it is told."""

    to_save = saved_for_forward = dirty_tensors = non_differentiable = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...]


class _Call:
    """All that is known of one forward pass, without its tensors."""

    def __init__(self, methods: _Methods, ctx: _Context, args: Any, outputs: Any) -> None:
        self.methods, self.count, self.materializes = methods, len(args), ctx.materialize_grads
        fixed = set(map(id, ctx.non_differentiable))
        self.places = [i for i, t in enumerate(outputs) if _is_real(t) and id(t) not in fixed]
        self.zeros = [_zeros_like(output) for output in outputs]
        is_size = lambda value: isinstance(value, torch.Size)  # It would come back as a tuple.
        leaves, self.structure = pytree.tree_flatten(vars(ctx), is_size)
        self.leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.sources: list[int] = []  # Of each saved tensor, its place among the operands.

    def context(self, node: Any) -> _Context:
        saved, ctx = iter(node.saved_tensors), _Context()
        leaves = [next(saved) if leaf is Tensor else leaf for leaf in self.leaves]
        vars(ctx).update(self.structure.unflatten(leaves))
        return ctx


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _zeros_like(value: Any) -> Callable[[], Tensor | None]:
    if not isinstance(value, Tensor):
        return lambda: None
    return partial(torch.zeros, value.shape, dtype=value.dtype, device=value.device)


class _Recorded(Function):
    """Its operands are the arguments, the differentiable outputs, and what else was saved."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *operands: Any) -> tuple[Tensor, ...]:
        return tuple(t.detach() for t in operands[call.count : call.count + len(call.places)])

    @staticmethod
    def setup_context(node: Any, inputs: Any, output: Any) -> None:
        call, *operands = inputs
        operands[call.count : call.count + len(output)] = output
        node.call, node.extra = call, len(operands) - call.count
        node.set_materialize_grads(call.materializes)
        saved = [operands[place] for place in call.sources]
        node.save_for_backward(*saved)
        node.save_for_forward(*saved)

    @staticmethod
    def backward(node: Any, *gradients: Any) -> Any:
        call, ctx = node.call, node.call.context(node)
        ctx.saved_tensors = ctx.to_save
        ctx.needs_input_grad = node.needs_input_grad[1 : 1 + call.count]
        given = dict(zip(call.places, gradients))
        missing = lambda i: call.zeros[i]() if call.materializes else None
        every = [given[i] if i in given else missing(i) for i in range(len(call.zeros))]
        found = _as_tuple(call.methods.backward(ctx, *every))
        return None, *found[: call.count], *[None] * node.extra

    @staticmethod
    def jvp(node: Any, _: None, *tangents: Any) -> Any:
        call, ctx = node.call, node.call.context(node)
        ctx.saved_tensors = ctx.saved_for_forward
        found = _as_tuple(call.methods.jvp(ctx, *tangents[: call.count]))
        return tuple(found[place] for place in call.places)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _record(methods: _Methods, args: Sequence[Any]) -> Any:
    ctx = _Context()
    ctx.needs_input_grad = tuple(
        isinstance(arg, Tensor) and _torch.is_differentiated(arg) for arg in args
    )
    with torch.no_grad(), _torch.without_forward_mode():
        result = methods.forward(ctx, *args)
    outputs = list(_as_tuple(result))
    call = _Call(methods, ctx, args, outputs)
    if not (any(ctx.needs_input_grad) and call.places):
        return result

    # An argument that was written in place gets the history of its output by a copy, below.
    dirty = set(map(id, ctx.dirty_tensors))
    given = [outputs[place] for place in call.places]
    operands = [*args, *given]
    places = {id(each): i for i, each in reversed(list(enumerate(operands)))}
    places |= {id(t): i for i, t in enumerate(given, len(args)) if id(t) in dirty}
    for tensor in (leaf for leaf in pytree.tree_leaves(vars(ctx)) if isinstance(leaf, Tensor)):
        call.sources.append(places.setdefault(id(tensor), len(operands)))
        operands += [tensor] * (call.sources[-1] == len(operands))
    with torch.no_grad(), _torch.without_forward_mode():
        for i, output in enumerate(given, len(args)):
            operands[i] = output.clone() if id(output) in dirty else output.detach()
            # The backward method must get each sample's gradient of a shared output, and no sum.
            if id(output) not in dirty:
                operands[i] = _torch.for_each_sample(operands[i], args)

    # As in autograd, a tensor that is returned twice counts as the last of those outputs.
    recorded = dict(zip(map(id, given), _Recorded.apply(call, *operands)))
    for place, old in zip(call.places, given):
        new = recorded[id(old)]
        outputs[place] = old.copy_(new) if id(old) in dirty else new
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]
