"""Settings of a Trainer that private training cannot honour, each with its remedy."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from batchrules.transformers import _trl


def refuse_what_cannot_be_honoured(trainer: Any, is_seeded: bool) -> None:
    reasons = [*_of_batches(trainer, is_seeded), *_of_steps(trainer), *_of_trl(trainer)]
    if reasons:
        raise ValueError(f"PrivateTrainer: {' '.join(reasons)}")


def _of_batches(trainer: Any, is_seeded: bool) -> Iterator[str]:
    args, data = trainer.args, trainer.train_dataset
    if data is not None and (isinstance(data, IterableDataset) or not hasattr(data, "__len__")):
        yield (
            "train_dataset has no length or no index, so it cannot be sampled at a known rate. "
            "Use a data set with __len__ and __getitem__, and no streaming."
        )
    if args.train_sampling_strategy != "random":
        yield (
            f"train_sampling_strategy={args.train_sampling_strategy!r} does not sample as the "
            "accountant assumes. Leave it at 'random': records of one length run together anyway."
        )
    if args.auto_find_batch_size:
        yield (
            "auto_find_batch_size starts over when a batch is too large, which depends on the "
            "data. Lower per_device_train_batch_size, and raise gradient_accumulation_steps."
        )
    if not args.dataloader_in_order:
        yield "dataloader_in_order=False would mix the pieces of two batches. Leave it at True."
    for name in "split_batches", "dispatch_batches":
        if getattr(args.accelerator_config, name):
            yield f"Each rank draws its share of a batch. Take {name} out of accelerator_config."
    repeat = "For a repeatable experiment, pass generator and noise_generator"
    if args.data_seed is not None:
        yield f"data_seed is saved with the model, and batches must be secret. {repeat} instead."
    if args.full_determinism and not is_seeded:
        yield f"full_determinism cannot hold while batches and noise are secret. {repeat} too."


def _of_steps(trainer: Any) -> Iterator[str]:
    args = trainer.args
    if args.n_gpu > 1:
        yield (
            "This process sees several GPUs. Start one for each with torchrun, or choose one with "
            "CUDA_VISIBLE_DEVICES."
        )
    split = max(trainer.get_tp_size(), trainer.get_cp_size(), trainer.get_sp_size()) > 1
    if split or trainer.is_deepspeed_enabled or args.deepspeed:
        yield (
            "deepspeed and a parallelism_config with tensor, context or sequence parallelism are "
            "not supported. Use torchrun, with a whole model on each rank or with fsdp."
        )
    if trainer.is_fsdp_enabled or args.fsdp:
        plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
        offloads = type(getattr(plugin, "cpu_offload", None)).__name__ == "CPUOffloadPolicy"
        if plugin is None or plugin.fsdp_version != 2 or offloads:
            yield "Of fsdp, only version 2 is supported, without cpu_offload or xla in fsdp_config."
    if trainer.optimizer is None and any(word in args.optim for word in ("lomo", "layerwise")):
        yield "This optimizer steps inside a backward pass, before any noise. Choose another optim."
    if args.torch_compile_backend not in (None, "inductor") or args.torch_compile_mode not in (
        None,
        "default",
    ):
        yield (
            "The private step is compiled by Inductor in its default mode. Leave out "
            "torch_compile_backend and torch_compile_mode."
        )
    if "underflow_overflow" in args.debug:
        yield "debug='underflow_overflow' keeps values from one record to the next. Leave it out."


def _of_trl(trainer: Any) -> Iterator[str]:
    args, name = trainer.args, _trl.name_of(trainer)
    if name and not _trl.is_known(name):
        yield f"TRL's {name} is not supported. SFTTrainer, DPOTrainer and RewardTrainer are."
    if getattr(args, "packing", False) or getattr(args, "padding_free", False):
        yield (
            "Records that are packed into one row cannot be clipped one by one. Set packing=False "
            "and padding_free=False."
        )
    if getattr(args, "activation_offloading", False):
        yield "activation_offloading cannot follow vmap's tensors. Use activation checkpointing."
    replaces_loss = trainer.compute_loss_func is not None or args.label_smoothing_factor
    if name == "SFTTrainer" and args.router_aux_loss_coef and replaces_loss:
        yield (
            "TRL leaves router_aux_loss_coef out of compute_loss_func and of a loss with "
            "label_smoothing_factor. Give only one of them."
        )
    if name != "DPOTrainer":
        return
    if any(each.startswith("aot") for each in args.loss_type):
        yield "The aot losses rank a batch's pairs against each other. Choose another loss_type."
    if args.precompute_ref_log_probs and args.precompute_ref_batch_size != 1:
        yield "A precompute_ref_batch_size above 1 prepares pairs together. Leave it out."
    if args.fsdp and not args.precompute_ref_log_probs:
        yield "Under fsdp the ranks cannot run the reference apart. Set precompute_ref_log_probs."
