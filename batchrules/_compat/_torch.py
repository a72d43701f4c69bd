"""PyTorch's private Python names, and all that differs between its releases."""

import ctypes
import functools
import importlib
import inspect
import operator
import os
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.eager_transforms import (
    enable_inplace_requires_grad as enable_inplace_requires_grad,
)
from torch._functorch.eager_transforms import grad_increment_nesting as grad_increment_nesting
from torch._functorch.predispatch import lazy_load_decompositions
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._functorch.utils import enable_single_level_autograd_function, unwrap_dead_wrappers
from torch._functorch.vmap import vmap_increment_nesting as vmap_increment_nesting
from torch._higher_order_ops.associative_scan import generic_associative_scan
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils import _pytree, checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

pytree = _pytree
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)
# The folders whose frames are not the user's code.
INTERNAL = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


def register_stock_rules() -> None:
    """PyTorch registers a few of its rules only at the first vmap call."""
    lazy_load_decompositions()


def is_fallback_allowed() -> bool:
    return bool(_functorch._is_vmap_fallback_enabled())  # type: ignore[attr-defined]


def allow_fallback(allowed: bool) -> bool:
    """Switches vmap's loop fallback for the whole process, and returns the earlier setting."""
    before = is_fallback_allowed()
    _functorch._set_vmap_fallback_enabled(allowed)  # type: ignore[attr-defined]
    return before


# Transforms, entered by hand.


ENDED = -2  # The level of a wrapper whose transform has ended.


def level_of(tensor: Tensor) -> int:
    """Of its outermost wrapper, or -1 for a plain tensor."""
    return int(_functorch.maybe_get_level(tensor))


def current_level() -> int:
    return _functorch.maybe_current_level() or 0


Transform = _functorch.TransformType
any_transform = torch._C._are_functorch_transforms_active


def transforms() -> list[Any]:
    """The kind of each running transform, from the outermost."""
    return [each.key() for each in _functorch.get_interpreter_stack() or ()]


def only_functionalized() -> bool:
    return all(kind == Transform.Functionalize for kind in transforms())


def inside_a_level() -> bool:
    """Whether a transform is dispatching an operator, as opposed to running the user's code."""
    front = torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(front))


def _layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what lies under each of its wrappers."""
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        yield (tensor := _functorch.get_unwrapped(tensor))


def is_batched(value: Any) -> bool:
    """Whether it is a tensor that any vmap batches."""
    return isinstance(value, Tensor) and any(map(_functorch.is_batchedtensor, _layers(value)))


def unwrapped(tensor: Tensor) -> tuple[Tensor, int | None]:
    """The tensor under its outermost wrapper, and the batch dim if that was vmap's."""
    dim = _functorch.maybe_get_bdim(tensor) if _functorch.is_batchedtensor(tensor) else None
    return _functorch.get_unwrapped(tensor), dim


def batched(tensor: Tensor, level: int) -> Tensor:
    return _functorch._add_batch_dim(tensor, 0, level)


def unbatched(tensor: Tensor, level: int, size: int) -> Tensor:
    """[size, *S], once the gradient transform inside this vmap has ended."""
    return _functorch._remove_batch_dim(_functorch.unwrap_if_dead(tensor), level, size, 0)


def for_each_sample(tensor: Tensor, like: Sequence[Any] | None = None) -> Tensor:
    """Batched by every running vmap, or by those that batch one of `like`. It may be a copy."""

    def vmaps_of(value: Any) -> set[int]:
        layers = _layers(value) if isinstance(value, Tensor) else ()
        return {level_of(layer) for layer in layers if _functorch.is_batchedtensor(layer)}

    wanted = None if like is None else set().union(*map(vmaps_of, like))
    for each in _functorch.get_interpreter_stack() or ():
        level = each.level()
        is_wanted = each.key() == Transform.Vmap and (wanted is None or level in wanted)
        if is_wanted and level not in vmaps_of(tensor):
            size = _functorch.CVmapInterpreterPtr(each).batchSize()
            with without_function_modes(), without_transforms():
                everyone = torch.ones(size, dtype=torch.bool, device=tensor.device)
            tensor = torch.where(batched(everyone, level), tensor, tensor)
    return tensor


def tracked(tensor: Tensor, level: int) -> Tensor:
    """As a tensor of the gradient transform at this level."""
    return _functorch._wrap_for_grad(tensor, level)


untracked = _functorch._unwrap_for_grad
allow_requires_grad = _functorch.set_inplace_requires_grad_allowed
is_requires_grad_allowed = _functorch.get_inplace_requires_grad_allowed


def levels() -> list[Any]:
    """The running transforms, from the outermost."""
    with without_levels() as stack:
        return list(reversed(stack))


@contextmanager
def at_levels(stack: list[Any]) -> Iterator[None]:
    """With those transforms in place of the running ones."""
    with without_levels():
        try:
            for level in stack:
                _functorch.push_dynamic_layer_stack(level)
            yield
        finally:
            for _ in transforms():
                _functorch.pop_dynamic_layer_stack()


def out_dims_by_leaf(out_dims: Any, structure: Any) -> list[int | None]:
    if structure.is_leaf():
        return list(out_dims) if isinstance(out_dims, tuple) else [out_dims]
    return list(_pytree._broadcast_to_and_flatten(out_dims, structure) or ())


without_transforms = torch._C._DisableFuncTorch
any_autocast = torch._C._is_any_autocast_enabled
without_levels = temporarily_clear_interpreter_stack
without_dispatch_modes = _disable_current_modes
without_function_modes = torch._C.DisableTorchFunction


@functools.cache
def _key_set(key: str) -> Any:
    return torch._C.DispatchKeySet(torch._C._dispatch_key_parse(key))


def without_key(key: str) -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_key_set(key))


def with_key(key: str) -> Any:
    return torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse(key))


# Autograd.


def gradients(
    loss: Tensor,
    leaves: tuple[Tensor, ...],
    create_graph: bool,
    seed: Tensor | None = None,
    retain: bool = False,
) -> Sequence[Tensor | None]:
    """As torch.autograd.grad, which would switch off the function modes that a checkpoint needs."""
    seeds = (torch.ones_like(loss) if seed is None else seed,)
    return torch.autograd.Variable._execution_engine.run_backward(
        (loss,), seeds, create_graph or retain, create_graph, leaves, True, False
    )


def accumulate(loss: Tensor, leaves: tuple[Tensor, ...]) -> None:
    """The same for `loss.backward(inputs=leaves)`."""
    torch.autograd.Variable._execution_engine.run_backward(
        (loss,), (torch.ones_like(loss),), False, False, leaves, True, True
    )


def retain_grad(tensor: Tensor) -> None:
    """PyTorch refuses it under a transform, although it works there."""
    with temporarily_clear_interpreter_stack():
        tensor.retain_grad()


def without_own_history(tensor: Tensor) -> Tensor:
    """Detached at its own level alone. `detach()` acts at all of them."""
    if not tensor.requires_grad or not _functorch.is_gradtrackingtensor(tensor):
        return tensor
    return tracked(_functorch.get_unwrapped(tensor), level_of(tensor))


def saved_tensor_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


@contextmanager
def without_checkpoint_hooks() -> Iterator[None]:
    autograd: Any = torch._C._autograd
    taken = []
    try:
        while (top := saved_tensor_hooks()) and inspect.getmodule(top[0]) is checkpoint:
            taken.append(top)
            autograd._pop_saved_tensors_default_hooks()
        yield
    finally:
        for hooks in reversed(taken):
            autograd._push_saved_tensors_default_hooks(*hooks)


@contextmanager
def saved_tensor_hooks_allowed() -> Iterator[None]:
    autograd: Any = torch._C._autograd
    refusal = autograd._saved_tensors_hooks_get_disabled_error_message()
    try:
        autograd._saved_tensors_hooks_enable()
        yield
    finally:
        if refusal is not None:
            autograd._saved_tensors_hooks_disable(refusal, False)


hooks_of = operator.attrgetter("_backward_hooks")


def copy_hooks(parameter: Tensor, leaf: Tensor) -> None:
    if parameter._backward_hooks:
        leaf._backward_hooks = parameter._backward_hooks


def graph_nodes(tensor: Tensor, stop: Container[Any] = ()) -> Iterator[Any]:
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node not in stop:
            seen.add(node)
            yield node
            waiting.extend(child for child, _ in node.next_functions)


def function_of(node: Any) -> Any:
    """The autograd.Function that made this node, if any."""
    return getattr(node, "_forward_cls", None)


def targets_and_weights_of_mean(node: Any) -> tuple[Tensor, Tensor | None] | None:
    """Of a node of `nll_loss` with reduction="mean". A checkpoint would run again to show them."""
    if type(node).__name__ not in ("NllLossBackward0", "NllLoss2DBackward0"):
        return None
    if node._saved_reduction != 1 or node._raw_saved_target.unpack_hook is not None:
        return None
    return node._raw_saved_target.data, node._raw_saved_weight.data


BatchNormNode = torch._C._functions.NativeBatchNormBackward0  # type: ignore[attr-defined]
# A Function that is recorded at the innermost level alone, and the switch that lets it run there.
SingleLevelFunction = torch.autograd.function._SingleLevelFunction
allow_single_level = enable_single_level_autograd_function
BackwardHookFunction = torch.nn.modules._functions.BackwardHookFunction
CheckpointInputs = getattr(checkpoint, "_NoopSaveInputs", None)  # Older releases have it.
without_dead_wrappers = unwrap_dead_wrappers


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def without_forward_mode() -> Any:
    return forward_ad._set_fwd_grad_enabled(False)


def requires_grad_below(tensor: Tensor, level: int) -> bool:
    """Whether a transform outside this level records the tensor, or ordinary autograd does."""
    return any(layer.requires_grad for layer in _layers(tensor) if level_of(layer) != level)


def is_differentiated(tensor: Tensor) -> bool:
    """Whether any level may take a derivative through an operator that is given this tensor."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    return in_forward_mode() or (torch.is_grad_enabled() and requires_grad_below(tensor, 0))


# Tensors.

swap_contents = torch._C._swap_tensor_impl  # type: ignore[attr-defined]
address_of = operator.attrgetter("_cdata")  # Of the C++ object.
version_of = operator.attrgetter("_version")
assign_data = vars(torch._C.TensorBase)["data"].__set__  # As a function mode sees it.
can_assign_data = torch._has_compatible_shallow_copy_type  # Module.to asks before it assigns.


def product_precision(backend: str) -> str:
    """`torch.backends.cuda.matmul.fp32_precision` or that of mkldnn, which are slow to read."""
    return torch._C._get_fp32_precision_getter(backend, "matmul")


def contents_follow_header() -> bool:
    """Whether a tensor's Python object starts with the pointer to the C++ one."""
    with without_function_modes():
        probe = torch.empty(0)
        first = ctypes.c_void_p.from_address(id(probe) + object.__basicsize__)
        return bool(first.value == address_of(probe))


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def innermost(tensor: Tensor) -> Tensor:
    """The tensor under every transform's wrapper."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def storage_id(tensor: Tensor) -> int:
    """The same for tensors that share memory."""
    tensor = innermost(tensor)
    return int(tensor.untyped_storage()._cdata if tensor.layout == torch.strided else tensor._cdata)


def teach_higher_order_operators(key: str) -> None:
    """These dispatch in Python, and raise for a key that they do not know."""
    parsed = torch._C._dispatch_key_parse(key)
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(parsed)
    for each in torch._ops._higher_order_ops.values():
        each.fallthrough(parsed)


def _is_traced() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE))


def has_values(tensor: Tensor) -> bool:
    """Whether Python may read this plain tensor: it has data, and no graph is being traced."""
    return not (_is_traced() or tensor.is_meta or is_fake(tensor))


def untraced() -> Any:
    """A tensor that is made in this block has data, and is a constant to a tracer."""
    return _disable_current_modes() if _is_traced() else nullcontext()


describe = _pytree.treespec_pprint
scan_by_halves = generic_associative_scan
safe_softmax = torch._safe_softmax  # Zeros for a row that is all -inf.


# The compiler. Importing Dynamo takes seconds, and nothing here does.


def is_compiling_here() -> bool:
    """Whether Dynamo or AOTAutograd is at work on this thread."""
    guards = torch._guards
    return bool(guards.CompileContext.try_get() or guards.TracingContext.try_get())


def never_compile(*functions: Callable[..., Any]) -> None:
    """After a graph break, Dynamo would compile each as a frame of its own."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)`, by `module.compile()`, or in its forward method."""
    if "_orig_mod" in own_modules(module) or vars(module).get("_compiled_call_impl"):
        return True
    forward = vars(module).get("forward") or type(module).__dict__.get("forward")
    marks = getattr(forward, "__dict__", {})
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def writes_to_first(operator: Any) -> bool:
    """Whether the operator works in place."""
    arguments = operator._schema.arguments
    return bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)


def as_results_of(operator: Any, results: list[Any]) -> Any:
    """As it returns them: as a tuple, a list or one tensor."""
    kinds = operator._schema.returns
    return (
        tuple(results)
        if len(kinds) > 1
        else results
        if "List" in str(kinds[0].type)
        else results[0]
    )


def graph_break(function: _Function) -> _Function:
    """Compiled code that calls this function runs it, and all that it calls, eagerly."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def graph_breaks(kind: _Class) -> _Class:
    """The same for each public method of a class."""
    for name, method in vars(kind).items():
        if inspect.isfunction(method) and (name == "__getitem__" or not name.startswith("_")):
            graph_break(method)
    return kind


# Modules.

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
SpectralNorm = torch.nn.utils.parametrizations._SpectralNorm
SpectralNormHook = importlib.import_module("torch.nn.utils.spectral_norm").SpectralNorm
own_parameters = operator.attrgetter("_parameters")
own_buffers = operator.attrgetter("_buffers")
own_modules = operator.attrgetter("_modules")
unsaved_buffers = operator.attrgetter("_non_persistent_buffers_set")
pre_hooks = operator.attrgetter("_forward_pre_hooks")


_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{kind}") for kind in _HOOKS]


def count_hooks(module: Any) -> tuple[int, ...]:
    return tuple(len(vars(module).get(kind, ())) for kind in _HOOKS)


def count_global_hooks() -> tuple[int, ...]:
    """Those that every module calls."""
    return tuple(map(len, _GLOBAL_HOOKS))


def cached_parametrizations() -> dict[tuple[int, str], Any]:
    """By the module's id and the tensor's name, inside `parametrize.cached()`."""
    return torch.nn.utils.parametrize._cache


def script_attributes(module: Any) -> dict[str, Any]:
    """A scripted module keeps these in C++: its parameters, its buffers and the rest."""
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return {name: value for name, value in found if not isinstance(value, torch.ScriptObject)}


def set_script_attributes(module: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        module._c.setattr(name, value)


# FSDP2.


class ShardedMember(NamedTuple):
    shard: Any  # The parameter, as a DTensor.
    dtype: torch.dtype  # Of the whole one that the model computes with.
    was_distributed: bool  # Before fully_shard.
    origin: int  # The same for what was one parameter.


class ShardedUnit:
    """The parameters that one call of `fully_shard` gathers together."""

    def __init__(self, module: Any) -> None:
        self.module, self.state = module, module._get_fsdp_state()
        self.policy, self.device = self.state._mp_policy, self.state._device

    def members(self, ready: bool = False) -> list[ShardedMember]:
        """If `ready`, FSDP first settles their dtypes, as it does before its first gathering."""
        groups = getattr(self.state, "_fsdp_param_groups", None)
        found = []
        for group in filter(None, [self.state._fsdp_param_group] if groups is None else groups):
            if ready:
                group.lazy_init()
            for each in group.fsdp_params:
                shard = getattr(each._module_info.module, each._module_info.param_name)
                dtype = getattr(each, "param_dtype", None) or shard.dtype
                origin = getattr(each, "_orig_param_uid", id(each))
                found.append(ShardedMember(shard, dtype, each.is_dtensor, origin))
        return found

    @contextmanager
    def hooks_replaced(self, before: Any, after: Any) -> Iterator[None]:
        """`register_fsdp_forward_method` looks them up on the state."""
        state, places = self.state, []
        for module in state._modules:
            for handle in state._pre_forward_hook_handle, state._post_forward_hook_handle:
                for key in (each.id for each in getattr(handle, "handles", [handle])):
                    places += [(module._forward_pre_hooks, key, before)]
                    places += [(module._forward_hooks, key, after)]
        own = {(id(hooks), key): hooks[key] for hooks, key, _ in places if key in hooks}
        places = [place for place in places if place[1] in place[0]]
        try:
            vars(state).update(_pre_forward=before, _post_forward=after)
            for hooks, key, hook in places:
                hooks[key] = hook
            yield
        finally:
            del state._pre_forward, state._post_forward
            for hooks, key, _ in places:
                hooks[key] = own[id(hooks), key]


local_shard = operator.attrgetter("_local_tensor")


def map_tensors(change: Any, values: Any) -> Any:
    """As FSDP's hooks do, which look into dataclasses too."""
    return importlib.import_module("torch.distributed.utils")._apply_to_tensors(change, values)


def forbid_access(storage: Any, message: str) -> None:
    """For good. A kernel then raises, where it would crash on freed memory."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)
