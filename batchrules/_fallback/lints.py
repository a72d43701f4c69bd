"""What one sample's autograd graph shows of a loss that was written for a whole batch."""

from typing import Any

from batchrules._compat import _torch


def loses_class_weights(node: Any) -> bool:
    """A weighted mean over one target divides by the very weight that it has multiplied by."""
    saved = _torch.targets_and_weights_of_mean(node)
    return saved is not None and saved[0].numel() == 1 and saved[1] is not None
