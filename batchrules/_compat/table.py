"""Every patch of PyTorch or another library. `patching.py` installs them, at the import."""

from torch import nn

from batchrules._compat import (
    _torch,
    checkpoints,
    compiled,
    control_flow,
    flex,
    functions,
    hugging_face,
    modules,
    old_vmap,
    vmap,
)
from batchrules._compat.modules import Override, of_type
from batchrules._compat.patching import Patch, install, when
from batchrules._compat.scope import always, enabled, transformed, transformed_or_in_call


def _operator(module: str, name: str, replacement: control_flow.Function) -> Patch:
    """In a call's loop too. Compiling is off there, so PyTorch would lose captured tensors."""
    make = when(transformed_or_in_call, replacement)
    return Patch(f"torch._higher_order_ops.{module}", f"{name}.__call__", make)


_FUNC, _CHECKPOINT = "torch._functorch.eager_transforms", "torch.utils.checkpoint"
_REVERSE = when(enabled, checkpoints.reverse_transform)
_MASKS = when(hugging_face.may_hide_masks, hugging_face.is_tracing)

PATCHES = (
    Patch("torch._functorch.vmap", "_flat_vmap", when(enabled, vmap.run)),
    Patch("torch._dynamo.eval_frame", "DynamoStance.stance", compiled.Stance),
    # is_grads_batched and vectorize.
    Patch("torch._vmap_internals", "_vmap", when(enabled, old_vmap.for_backward)),
    Patch("torch.autograd.functional", "_vmap", when(enabled, old_vmap.for_tangents)),
    Patch(
        "torch.autograd.function",
        "BackwardCFunction.apply",
        when(old_vmap.in_backward, old_vmap.backward_method),
    ),
    # Checkpointing.
    Patch(_CHECKPOINT, "_checkpoint_hook", when(transformed, checkpoints.forward_hooks)),
    Patch(_CHECKPOINT, "_recomputation_hook", when(always, checkpoints.recomputation_hooks)),
    Patch(
        "torch.nn.utils.stateless",
        "_reparametrize_module",
        when(transformed, checkpoints.lend_weights),
    ),
    Patch(_FUNC, "grad_and_value_impl", _REVERSE),
    Patch(_FUNC, "_vjp_with_argnums", _REVERSE),
    Patch(_FUNC, "_jvp_with_argnums", when(enabled, checkpoints.transform)),
    Patch(_FUNC, "_autograd_grad", when(checkpoints.any_ran, checkpoints.last_backward)),
    # autograd.Function.
    Patch("torch.autograd.function", "Function.setup_context", functions.SetupContext),
    Patch("torch.autograd.function", "inspect", functions.Inspect),
    Patch("torch.autograd.function", "custom_function_call", when(transformed, functions.apply)),
    # Operators that take functions.
    _operator("cond", "CondOp", control_flow.cond),
    _operator("switch", "SwitchOp", control_flow.switch),
    _operator("while_loop", "WhileLoopOp", control_flow.while_loop),
    _operator("scan", "ScanOp", control_flow.scan),
    _operator("map", "MapImpl", control_flow.map_rows),
    _operator("associative_scan", "AssociativeScanOp", control_flow.associative_scan),
    _operator("flex_attention", "FlexAttentionHOP", flex.attend),
    # transformers. The first two read a mask only to drop it, or to warn that there is none.
    Patch("transformers.masking_utils", "is_tracing", _MASKS),
    Patch("transformers.modeling_utils", "is_tracing", _MASKS),
    Patch(
        "transformers.integrations.hub_kernels",
        "is_torchdynamo_exporting",
        when(transformed_or_in_call, hugging_face.is_exporting),
    ),
    Patch(
        "transformers.utils.output_capturing",
        "maybe_install_capturing_hooks",
        when(transformed_or_in_call, hugging_face.note_output_hooks),
    ),
)

# Attributes that a model's own modules have for the length of a call.
OVERRIDES = (
    Override(of_type(_torch.BatchNorm), modules.without_running_statistics),
    Override(of_type(nn.RNNBase), modules.suited_to_cudnn),
    Override(
        of_type(nn.parallel.DistributedDataParallel, nn.DataParallel), modules.without_replicas
    ),
    Override(hugging_face.kernel_holders, hugging_face.without_kernel),
)

install(PATCHES)
