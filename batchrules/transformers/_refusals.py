"""Settings of a Trainer under which epsilon would be untrue, each with its remedy."""

import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset


def has_sft_loss(trainer: object) -> bool:
    """Whether `compute_loss` is that of TRL's SFTTrainer."""
    sft = sys.modules.get("trl.trainer.sft_trainer")
    return sft is not None and type(trainer).compute_loss is sft.SFTTrainer.compute_loss  # type: ignore[attr-defined]


def refuse_what_voids_epsilon(trainer: Any) -> None:
    if reasons := list(_reasons(trainer)):
        raise ValueError(f"PrivateTrainer: {' '.join(reasons)}")


def _reasons(trainer: Any) -> Iterator[str]:
    args, data = trainer.args, trainer.train_dataset
    if data is not None and (isinstance(data, IterableDataset) or not hasattr(data, "__len__")):
        yield (
            "train_dataset has no length or no index, so it cannot be sampled at a known rate. "
            "Use a data set with __len__ and __getitem__, and no streaming."
        )
    if args.train_sampling_strategy != "random":
        yield (
            f"train_sampling_strategy={args.train_sampling_strategy!r} does not sample as the "
            "accountant assumes. Leave it at 'random'."
        )
    if getattr(args, "packing", False) or getattr(args, "padding_free", False):
        yield (
            "Records that are packed into one row cannot be clipped one by one. Set packing=False "
            "and padding_free=False."
        )
    if args.auto_find_batch_size:
        yield (
            "auto_find_batch_size starts over when a batch is too large, which depends on the "
            "data. Lower per_device_train_batch_size, and raise gradient_accumulation_steps."
        )
    if args.n_gpu > 1:
        yield (
            "This process sees several GPUs. Start one for each with torchrun, or choose one with "
            "CUDA_VISIBLE_DEVICES."
        )
    split = max(trainer.get_tp_size(), trainer.get_cp_size(), trainer.get_sp_size()) > 1
    if split or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        yield (
            "DeepSpeed, FSDP and tensor, context or sequence parallelism are not supported. Use "
            "torchrun, with a whole model on each rank."
        )
    if trainer.optimizer is None and any(word in args.optim for word in ("lomo", "layerwise")):
        yield "This optimizer steps inside a backward pass, before any noise. Choose another optim."
    if has_sft_loss(trainer) and args.loss_type != "nll":
        yield "Only loss_type='nll' is built in. For another loss, override compute_loss."
