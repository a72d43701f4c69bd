"""Where the guarantee is written: privacy.json, the model card, and the model's own config.

The config goes wherever the weights go, so a later run finds what they have spent.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from batchrules.opacus import PrivacyEngine

_FILE = "privacy.json"
_VERSION = 2
_KEY = "differential_privacy"
_HEADING = "## Differential privacy"
_SECTION = re.compile(rf"\n*{_HEADING}\n.*?(?=\n+#|\Z)", re.S)
_CARD = {
    "epsilon": "Epsilon, for all private training of these weights",
    "delta": "Delta",
    "unit": "Unit of privacy",
    "adjacency": "Adjacency",
    "sampling": "Sampling",
    "sample_rate": "Sampling rate",
    "steps": "Steps",
    "noise_multiplier": "Noise multiplier",
    "max_norm": "Clipping bound",
    "accountant": "Accountant",
    "randomness": "Randomness",
    "batchrules": "Version of batchrules",
}


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(f"{path.name}.part")).write_text(text, "utf-8")
    draft.replace(path)


def save(folder: Path, report: dict[str, Any], scaler: dict[str, Any]) -> None:
    record = {"version": _VERSION, **report, "scaler": scaler}
    _write(folder / _FILE, json.dumps(record, indent=2))


def read(folder: Path) -> dict[str, Any]:
    """Version 1 has one history, which is that of its run."""
    record = json.loads((folder / _FILE).read_bytes())
    if record["version"] not in (1, _VERSION):
        raise ValueError(f"its version is {record['version']}, not {_VERSION}")
    if record["version"] == 1:
        record |= {"run": {"history": record["history"]}, "unit": "record", "sampling": "poisson"}
    for history in record["history"], record["run"]["history"]:
        PrivacyEngine(secure_mode=True).resume(history)  # It refuses what is no history.
    return record


def of_checkpoint(folder: Path) -> dict[str, Any]:
    try:
        return read(folder)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"PrivateTrainer: cannot resume from {folder} without its accountant, {_FILE}, "
            f"since epsilon would leave out the steps so far ({error}). Resume from a checkpoint "
            "of a PrivateTrainer. If these weights have seen no private data, load them with "
            "from_pretrained() and start a new run."
        ) from error


def carried(model: nn.Module) -> Iterator[dict[str, Any]]:
    """What the model and its parts say that their weights have spent."""
    layers = list(model.modules())
    configs = {id(layer.config): layer.config for layer in layers if _has_config(layer)}.values()
    states = [vars(layer).get(_KEY) for layer in layers]
    states += [getattr(config, _KEY, None) for config in configs]
    yield from filter(None, states)
    for layer in layers:
        adapters = getattr(layer, "peft_config", {}).values()
        yield from filter(None, ((each.auto_mapping or {}).get(_KEY) for each in adapters))
    sources = sorted({getattr(config, "name_or_path", "") for config in configs})
    for source in () if any(states) else sources:  # A config of 0.2 has no history.
        if source and Path(source, _FILE).exists():
            yield of_checkpoint(Path(source))


def attach(model: nn.Module, state: dict[str, Any]) -> None:
    """An adapter is saved without the config. Of its own fields, `auto_mapping` takes any key."""
    if not _has_config(model):
        vars(model)[_KEY] = state
    for part in _saved_parts(model):
        if _has_config(part):
            vars(part.config)[_KEY] = state
        for adapter in getattr(part, "peft_config", {}).values():
            adapter.auto_mapping = {**(adapter.auto_mapping or {}), _KEY: state}


def _has_config(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "config", None), PreTrainedConfig)


def _saved_parts(model: nn.Module) -> Iterator[Any]:
    """The model, and the trained backbones in a model of the user's own, which are saved apart."""
    yield model
    for child in () if hasattr(model, "save_pretrained") else model.children():
        if any(each.requires_grad for each in child.parameters()):
            yield from _saved_parts(child)


def complete(folder: Path, model: nn.Module, state: dict[str, Any]) -> None:
    """PEFT overwrites `auto_mapping` when it saves an adapter that has no task type."""
    for name in getattr(model, "peft_config", {}):
        path = folder / ("" if name == "default" else name) / "adapter_config.json"
        if path.exists():
            config = json.loads(path.read_bytes())
            config["auto_mapping"] = {**(config.get("auto_mapping") or {}), _KEY: state}
            _write(path, json.dumps(config, indent=2, sort_keys=True))


def add_to_card(folder: Path, report: dict[str, Any]) -> None:
    """Replaces the section of an earlier save, if there is a model card."""
    if not (path := folder / "README.md").exists():
        return
    shown = report | {"epsilon": "infinite"} if report["epsilon"] is None else report
    rows = "".join(f"| {title} | {shown[name]} |\n" for name, title in _CARD.items())
    text = _SECTION.sub("", path.read_text("utf-8")).rstrip()
    _write(
        path,
        f"{text}\n\n{_HEADING}\n\nTrained by DP-SGD. The rate, the noise and the bound are those "
        f"of the last step, and `{_FILE}` has the history.\n\n| Term | Value |\n|---|---|\n{rows}",
    )
