"""The operators that the CPU lacks, or for which it has other conventions than a GPU."""

import torch
from torch.utils._pytree import tree_map_only

from batchrules.opinfo.samples import _cuda_cells

LIBRARY = torch.library.Library("aten", "IMPL")


def with_biases(cell):
    def run(from_input, from_state, state, input_bias=None, state_bias=None):
        if input_bias is not None:
            from_input, from_state = from_input + input_bias, from_state + state_bias
        return cell(from_input, from_state, state)

    return run


def in_float32(operator, narrow):
    """A norm's statistics stay wide. The first `narrow` results get the first argument's dtype."""

    def run(first, *others):
        wide = lambda t: t.to("cpu", torch.promote_types(t.dtype, torch.float32), non_blocking=True)
        results = operator(*tree_map_only(torch.Tensor, wide, (first, *others)))
        return tuple(
            t if t is None else t.to(first.device, first.dtype if i < narrow else t.dtype, True)
            for i, t in enumerate(results)
        )

    return run


def register():
    for name, kernel in _cuda_cells.KERNELS.items():
        if "backward" not in name:
            kernel = with_biases(kernel)
            LIBRARY.impl(name, kernel, "AutogradPrivateUse1")
        LIBRARY.impl(name, kernel, "PrivateUse1")
    for name, narrow in ("native_layer_norm", 1), ("native_layer_norm_backward", 3):
        LIBRARY.impl(name, in_float32(getattr(torch.ops.aten, name), narrow), "PrivateUse1")
