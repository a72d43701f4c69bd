"""The operators whose rule has no path of its own. Any other needs a sample that takes it."""

# The rule checks the arguments, and then calls PyTorch's.
_CHECKED = """
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward
    adaptive_max_pool3d_backward avg_pool2d_backward avg_pool3d_backward
    max_pool3d_with_indices_backward reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward
    replication_pad3d_backward _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa_backward
    upsample_bicubic2d_backward upsample_bilinear2d_backward upsample_linear1d_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    upsample_trilinear3d_backward as_strided bernoulli_.Tensor constant_pad_nd searchsorted.Tensor
    tril triu
"""
# It mends the arguments or the results of PyTorch's.
_MENDED = """
    _to_copy aminmax argmax argmin binary_cross_entropy_with_logits clone diagonal_backward
    empty_like full_like linalg_lstsq linalg_pinv.atol_rtol_tensor max median min nanmedian
    ones_like select_backward zeros_like
"""
# It acts only on an empty batch, which the other checks have.
_EMPTY = "expand expand_copy multinomial normal.Tensor_Tensor randperm randperm.generator"
# It acts only where a batch may be split by value, which has tests of its own.
_SPLIT = "_local_scalar_dense allclose equal is_nonzero item"

GUARDS = frozenset(f"{_CHECKED} {_MENDED} {_EMPTY} {_SPLIT}".split())
