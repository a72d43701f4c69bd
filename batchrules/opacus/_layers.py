"""Layers that learn from samples by another way than their gradient, which gets no noise."""

from torch import nn

_STATISTICS = (
    "keeps running statistics of the samples. They would never move, and the model would be wrong "
    "in eval mode. Replace it by GroupNorm, as opacus.validators.ModuleValidator.fix(model) does. "
    "Or, if it is pretrained, keep it in eval mode, also after each model.train()."
)
_OBSERVER = (
    "observes the range of the samples, and would never calibrate. Calibrate it on public data, "
    "and then freeze it with model.apply(torch.ao.quantization.disable_observer), or remove it."
)


class StatefulLayers:
    """Their mode can change at any time, so they are found once and checked for each batch."""

    def __init__(self, model: nn.Module) -> None:
        # A quantiser comes before its observer. Those of weights see no sample.
        quantiser = None
        self._layers: dict[str, nn.Module] = {}
        for path, layer in model.named_modules():
            if quantiser is not None and path.startswith(quantiser):
                continue
            if hasattr(layer, "observer_enabled"):
                quantiser = path and f"{path}."
                observer = getattr(layer, "activation_post_process", layer)
                if hasattr(observer, "min_val") and not path.endswith("weight_fake_quant"):
                    self._layers[path] = layer
            elif _has_statistics(layer) or _is_observer(layer):
                self._layers[path] = layer

    def check(self, caller: str) -> None:
        for path, layer in self._layers.items():
            if _has_statistics(layer):
                tracks = getattr(layer, "track_running_stats", True)
                fault = layer.training and tracks and _STATISTICS
            else:
                enabled = getattr(layer, "static_enabled", getattr(layer, "observer_enabled", True))
                fault = bool(enabled) and _OBSERVER
            if fault:
                name = f"the layer {path}" if path else "the model"
                raise ValueError(f"{caller}: {name}, a {type(layer).__name__}, {fault}")


def _has_statistics(layer: nn.Module) -> bool:
    """Those of other libraries too. A frozen copy of a batch norm has no momentum."""
    buffers = (name for name, _ in layer.named_buffers(recurse=False))
    return hasattr(layer, "momentum") and any(name.startswith("running_") for name in buffers)


def _is_observer(layer: nn.Module) -> bool:
    return hasattr(layer, "calculate_qparams") and hasattr(layer, "min_val")
