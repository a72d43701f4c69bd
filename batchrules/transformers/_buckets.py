"""Records of one shape run together. Text is padded to a length that its own length decides."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from batchrules.transformers._records import Record, largest, placed

# What pads the fields that have an entry for each token. Those of the ids come from the model.
_TOKENS = {
    "attention_mask": 0,
    "completion_mask": 0,
    "labels": -100,
    "shift_labels": -100,
    "position_ids": 0,
    "token_type_ids": 0,
}
_DECODED = {"labels": -100, "decoder_attention_mask": 0}
_LIMITS = "max_position_embeddings", "max_target_positions", "max_seq_len"
# Each length of a compiled run is a graph. Longer records keep the device busy without compiling.
COMPILED_LENGTHS = 32, 64, 128, 256, 512


def padded_length(length: int, is_coarse: bool) -> int:
    """Multiples of 8 up to 64, and then four lengths to each doubling. Coarse ones double."""
    if is_coarse and length <= COMPILED_LENGTHS[-1]:
        return next(each for each in COMPILED_LENGTHS if each >= length)
    step = max(8, 1 << max((length - 1).bit_length() - 3, 0))
    return -(-length // step) * step


class Padding:
    """Pads only where the model is known to mask that. Nothing here depends on any record."""

    def __init__(self, trainer: Any, model: Any, has_own_loss: bool, is_coarse: bool) -> None:
        config, collator = getattr(model, "config", None), trainer.data_collator
        self._is_coarse = is_coarse
        self._pad: int | None = None
        if not isinstance(config, PreTrainedConfig):
            return
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        has_own_loss |= not type(base).forward.__module__.startswith("transformers.")
        self._has_own_loss = has_own_loss
        owner = getattr(collator, "tokenizer", collator)
        pad = getattr(owner, "pad_token_id", None)
        varies = getattr(collator, "padding", True) in (True, "longest")
        # The user's own loss or model is known to bear only the padding that their collator makes.
        is_usual = pad is not None and varies and getattr(owner, "padding_side", "right") == "right"
        if has_own_loss and not is_usual:
            return
        text = config.get_text_config()
        known = getattr(text, "pad_token_id", None)
        self._finds_pad = known is not None and known >= 0  # As a decoder that classifies must.
        self._finds_pad &= getattr(config, "summary_type", None) not in ("last", "mean")
        choices = (pad, known) if has_own_loss else (known, pad)
        self._pad = next((each for each in choices if each is not None and each >= 0), 0)
        self._has_decoder = config.is_encoder_decoder
        causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        self._is_causal = any(each.__name__ == causal for each in type(base).__mro__)
        self._is_causal &= getattr(config, "is_decoder", True) and not has_own_loss
        self._is_causal &= not getattr(
            text, "output_router_logits", False
        )  # Its loss needs a mask.
        limits = [getattr(text, name, None) or -1 for name in _LIMITS]
        prompt = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)
        self._limit = min([each for each in limits if each > 0], default=2**62) - (prompt or 0)

    def families(self, inputs: Mapping[str, Any]) -> list[dict[str, int]]:
        """The fields that are padded to one length, each with what pads it."""
        if self._pad is None or "start_positions" in inputs:  # That softmax is over all positions.
            return []
        tensors = {k: v for k, v in inputs.items() if isinstance(v, Tensor) and v.ndim > 1}
        wanted = {"input_ids": {"input_ids": self._pad, **_TOKENS}}
        if self._has_decoder:
            del wanted["input_ids"]["labels"]
            wanted["labels"] = {"decoder_input_ids": self._pad, **_DECODED}
        found = {}
        for first in wanted.keys() & tensors.keys():
            alike = lambda each: each.shape == tensors[first].shape and not each.is_floating_point()  # noqa: B023
            found[first] = {
                k: v for k, v in wanted[first].items() if k in tensors and alike(tensors[k])
            }
        others = [tensors[name] for name in tensors.keys() - set().union(*found.values())]
        if not self._masks(found.get("input_ids", {})):
            found.pop("input_ids", None)
        # An unknown field may have an entry for each token too.
        return [
            family
            for first, family in sorted(found.items())
            if first in family
            and not any(
                self._has_own_loss or tensors[first].shape[-1] in t.shape[1:] for t in others
            )
        ]

    def _masks(self, family: Mapping[str, int]) -> bool:
        by_token = "labels" in family or "completion_mask" in family
        if "attention_mask" in family:
            return by_token or self._finds_pad or self._has_decoder
        return self._is_causal and by_token and "position_ids" not in family

    def length(self, own: int) -> int:
        length = padded_length(own, self._is_coarse)
        return min(length, self._limit) if own <= self._limit else length


@dataclass
class Bucket:
    """Each tensor of `inputs` has one more dimension in front, for the records."""

    inputs: dict[str, Any]
    users: Tensor | None
    # [records, dimensions] for each field whose records were filled with zeros to be stacked.
    shapes: dict[str, Tensor]
    kind: Hashable = (
        None  # What its records have in common, if a compiled graph may be made for it.
    )


def mapped(function: Any, *values: Any) -> Any:
    """Over the tensors of inputs that are alike."""
    first = values[0]
    if isinstance(first, Tensor):
        return function(*values)
    if isinstance(first, Mapping):
        return {name: mapped(function, *(each[name] for each in values)) for name in first}
    if type(first) in (list, tuple):
        return type(first)(mapped(function, *items) for items in zip(*values))
    return first


def _kind(value: Any) -> Hashable:
    """Equal for what can be stacked. Anything but a tensor is shared, so it must be equal."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, Mapping):
        return tuple(sorted((name, _kind(each)) for name, each in value.items()))
    if type(value) in (list, tuple):
        return tuple(map(_kind, value))
    return (type(value), value) if isinstance(value, Hashable) else id(value)


def _padded(rows: list[Record], padding: Padding) -> list[dict[str, Any]]:
    """A user's rows take the length of that user's longest."""
    families, longest = [padding.families(row.inputs) for row in rows], defaultdict[str, int](int)
    for row, own in zip(rows, families):
        for name in (name for family in own for name in family):
            longest[name] = max(longest[name], row.inputs[name].shape[-1])
    results = [dict(row.inputs) for row in rows]
    for inputs, own in zip(results, families):
        for family in own:
            length = padding.length(max(longest[name] for name in family))
            for name, fill in family.items():
                value, more = inputs[name], length - inputs[name].shape[-1]
                inputs[name] = torch.nn.functional.pad(value, (0, more), value=fill)
                if name == "position_ids":  # Positions that start again would mean packed records.
                    inputs[name][..., length - more :] = value[..., -1:] + torch.arange(1, more + 1)
    return results


def buckets(records: list[Record], padding: Padding) -> Iterator[Bucket]:
    """All rows of a user are in one bucket, since they are clipped as one."""
    units: dict[int, list[Record]] = defaultdict(list)
    for number, record in enumerate(records):
        units[number if record.user is None else record.user].append(record)
    groups: dict[Hashable, list[tuple[dict[str, Any], int | None]]] = defaultdict(list)
    for number, rows in units.items():
        padded = _padded(rows, padding)
        kinds = set(map(_kind, padded))
        groups[kinds.pop() if len(kinds) == 1 else number] += [(p, rows[0].user) for p in padded]
    for key, group in groups.items():
        inputs, users = map(list, zip(*group))
        shapes = _evened(inputs) if isinstance(key, int) else {}
        stacked = mapped(lambda *parts: torch.stack(parts), *inputs)
        is_long = any(
            inputs[0][name].shape[-1] > COMPILED_LENGTHS[-1]
            for family in padding.families(inputs[0])
            for name in family
        )
        ids = None if users[0] is None else torch.tensor(users)
        yield Bucket(stacked, ids, shapes, None if is_long or isinstance(key, int) else key)


def _evened(rows: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Fills up a user's rows where no known padding makes them alike. The loss cuts them back."""
    shapes = {}
    for name in rows[0]:
        parts: list[Any] = [row.get(name) for row in rows]
        if len({getattr(each, "ndim", 0) for each in parts}) > 1 or not isinstance(
            parts[0], Tensor
        ):
            continue
        if len({each.shape for each in parts}) > 1:
            shapes[name] = torch.tensor([each.shape for each in parts])
            for row, part in zip(rows, parts):
                row[name] = part.new_zeros(largest(parts))
                placed(row[name], part)
    if len(set(map(_kind, rows))) > 1:
        raise ValueError(
            "PrivateTrainer: the records of one user differ in more than their tensors' sizes, so "
            "they cannot be clipped as one. Let the collator return the same tensors for each."
        )
    return shapes
