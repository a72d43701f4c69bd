"""TRL's trainers compute their own losses here, one record at a time.

Those losses also gather metrics over the ranks, which no single record can, and call a fused head
that vmap cannot follow. So for a step they get stand-ins for both.
"""

import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MODULES = {"SFTTrainer": "sft", "DPOTrainer": "dpo", "RewardTrainer": "reward"}
_MODES = "training", "gradient_checkpointing"  # The reference runs without these.


def name_of(trainer: object) -> str | None:
    """The class of TRL's that it derives from."""
    names = [kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]
    return names[0] if names else None


def is_known(name: str) -> bool:
    return name in _MODULES


def stock_losses() -> list[Any]:
    modules = {name: sys.modules.get(f"trl.trainer.{m}_trainer") for name, m in _MODULES.items()}
    return [getattr(module, name).compute_loss for name, module in modules.items() if module]


class _Nothing:
    """A metric that is not taken. Whatever is done with it gives itself, or zero as a number."""

    def _itself(self, *args: Any, **kwargs: Any) -> "_Nothing":
        return self

    __getitem__ = __truediv__ = _itself
    append = detach = sum = mean = min = max = _itself

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __gt__(self, other: Any) -> bool:
        return False

    def chunk(self, count: int, dim: int = 0) -> tuple["_Nothing", ...]:
        return (self,) * count

    def item(self) -> int:
        return 0


_NOTHING = _Nothing()


class _Alone:
    """An accelerator that gathers nothing."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def gather(self, *args: Any, **kwargs: Any) -> _Nothing:
        return _NOTHING

    gather_for_metrics = gather

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


class _HeadOutputs(NamedTuple):
    """The first four make the loss. The others are for metrics, which are not taken."""

    log_probs: Tensor
    label_mask: Tensor
    log_sum_sq_probs: Any
    aux_loss: Tensor | float
    entropy: Tensor
    mean_logits: _Nothing
    is_top1: Tensor


class PlainHead:
    """The model, with the results of TRL's fused head computed from its logits."""

    def __init__(self, model: nn.Module, weighs: bool) -> None:
        self._model, self._weighs = model, weighs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return self._model(*args, **inputs)
        labels, targets = inputs.pop("labels"), inputs.pop("shift_labels", None)
        outputs = self._model(*args, **inputs)
        shifted = F.pad(labels[:, 1:], (0, 1), value=-100) if targets is None else targets
        logits = outputs.logits.float()
        if logits.shape[1] != shifted.shape[1]:  # A learnt prompt comes first.
            logits = logits[:, -shifted.shape[1] :]
        losses = F.cross_entropy(logits.flatten(0, 1), shifted.flatten(), reduction="none")
        kept = slice(-1 if targets is None else None)
        squares = (2 * logits.detach().log_softmax(-1)).logsumexp(-1) if self._weighs else _NOTHING
        aux_loss = getattr(outputs, "aux_loss", None)
        zeros = torch.zeros_like(shifted[:, kept])
        return _HeadOutputs(
            log_probs=-losses.view(shifted.shape)[:, kept],
            label_mask=shifted[:, kept] != -100,
            log_sum_sq_probs=squares[:, kept],
            aux_loss=0.0 if aux_loss is None else aux_loss,
            entropy=zeros,
            mean_logits=_NOTHING,
            is_top1=zeros.bool(),
        )


@contextmanager
def without_metrics(trainer: Any) -> Iterator[None]:
    """DPO's loss then takes the reference's probabilities from the record."""
    stand_ins = {"accelerator": _Alone(trainer.accelerator), "_metrics": _NOTHING}
    if name_of(trainer) == "DPOTrainer":
        stand_ins["precompute_ref_logps"] = True
    with ExitStack() as undo:
        for name, value in stand_ins.items() if name_of(trainer) else ():
            undo.callback(setattr, trainer, name, getattr(trainer, name))
            setattr(trainer, name, value)
        yield


def with_reference(trainer: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Adds the reference model's log probabilities to a bucket of pairs, [pairs, 2, tokens].

    They are computed beforehand, since PEFT switches its adapters by changing `requires_grad`.
    """
    if name_of(trainer) != "DPOTrainer" or trainer.precompute_ref_logps:
        return inputs
    model = trainer.model if trainer.ref_model is None else trainer.ref_model
    # Only text is known to keep its pairs apart when they are joined into one batch.
    is_text = all(
        getattr(each, "shape", None) == inputs["input_ids"].shape for each in inputs.values()
    )
    size, parts = trainer.args.per_device_train_batch_size if is_text else 1, []
    with ExitStack() as undo:
        # TRL would switch checkpointing off and on again, which adds a hook to the model each time.
        for layer, name in itertools.product({*model.modules(), *trainer.model.modules()}, _MODES):
            if vars(layer).get(name) is True:
                undo.callback(setattr, layer, name, True)
                setattr(layer, name, False)
        for start in range(0, len(inputs["input_ids"]), size):
            # TRL expects all chosen rows before all rejected ones.
            rows = {
                k: v[start : start + size].transpose(0, 1).flatten(0, 1) for k, v in inputs.items()
            }
            parts.append(torch.stack(trainer.compute_ref_log_probs(model, rows)))
    chosen, rejected = torch.cat(parts, 1)[..., None]
    return {**inputs, "ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
