"""PyTorch's own samples for the layers with fused kernels, as a second opinion on ours."""

from typing import Any

from . import OpDb, Sample, Spec, Table
from .norm import dense_unless_batched


def _filled(sample: Sample) -> bool:
    """Eager kernels skip their checks on empty tensors."""
    return all(0 not in arg.shape for arg in sample.args if isinstance(arg, Spec))


def _values_alone(sample: Sample) -> Sample:
    """Variations of the saved statistics no longer belong to the input."""
    return sample.requested().no_grad()


def _from(name: str, **options: Any) -> list[OpDb]:
    return [OpDb(name, limit=2, where=_filled, **options)]


CONVOLUTIONS = ["nn.functional.conv1d", "nn.functional.conv2d", "nn.functional.conv_transpose2d"]

SAMPLES: Table = {
    "native_layer_norm": _from("nn.functional.layer_norm"),
    "native_layer_norm_backward": _from("nn.functional.layer_norm", then=_values_alone),
    "native_group_norm": _from("nn.functional.group_norm", then=dense_unless_batched),
    "native_group_norm_backward": _from("nn.functional.group_norm", then=_values_alone),
    "native_batch_norm_backward": _from("nn.functional.batch_norm", then=_values_alone),
    "rms_norm": _from("nn.functional.rms_norm"),
    "prelu": _from("nn.functional.prelu"),
    # Under torch.func alone, PyTorch accepts a bias of another dtype that eager linear rejects.
    "linear": _from("nn.functional.linear", then=lambda sample: sample.unless(dtype="mixed")),
    "addmm": _from("addmm"),
    "baddbmm": _from("baddbmm"),
    "convolution": [entry for name in CONVOLUTIONS for entry in _from(name)],
    "convolution_backward": [
        entry for name in CONVOLUTIONS for entry in _from(name, then=Sample.requested)
    ],
}
