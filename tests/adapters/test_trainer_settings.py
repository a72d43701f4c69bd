"""Each setting of the Trainer and of TRL is honoured or refused. A new one must be classified."""

import dataclasses

import pytest
import torch
from private import QUIET
from private_language import tiny_model, trainer_of, transformers

from batchrules.transformers import PrivateTrainer

trl = pytest.importorskip("trl")
pytestmark = QUIET

# The Trainer's own code reads these, outside the private step: the optimizer and its schedule,
# the set-up of the model and the ranks, evaluation, logs, files and the Hub.
AS_IN_THE_TRAINER = """
    output_dir num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs
    warmup_steps optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules
    bf16_full_eval fp16_full_eval tf32 activation_checkpointing activation_checkpointing_kwargs
    gradient_checkpointing gradient_checkpointing_kwargs use_liger_kernel liger_kernel_config
    use_cache neftune_noise_alpha logging_strategy logging_steps logging_first_step
    log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level
    log_level_replica disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id
    trackio_static_space_id eval_strategy eval_steps eval_delay per_device_eval_batch_size
    prediction_loss_only eval_on_start eval_do_concat_batches eval_use_gather_object
    eval_accumulation_steps include_for_metrics batch_eval_metrics save_only_model save_strategy
    save_steps save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub hub_token
    hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision load_best_model_at_end
    metric_for_best_model greater_is_better ignore_data_skip seed use_cpu label_names
    restore_callback_states_from_checkpoint remove_unused_columns ddp_backend ddp_timeout
    skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint local_rank
"""
# TRL's own code reads these: to prepare the model and the data, or in the loss that we call.
AS_IN_TRL = """
    model_init_kwargs trust_remote_code chat_template_path dataset_text_field dataset_kwargs
    dataset_num_proc eos_token pad_token max_length truncation_mode shuffle_dataset eval_packing
    pad_to_multiple_of completion_only_loss assistant_only_loss router_aux_loss_coef
    disable_dropout precompute_ref_log_probs loss_weights ld_alpha f_divergence_type beta
    f_alpha_divergence_coef label_smoothing use_weighting discopop_tau sync_ref_model
    ref_model_mixup_alpha ref_model_sync_steps center_rewards_coefficient
"""
BY_THE_PRIVATE_STEP = """
    per_device_train_batch_size gradient_accumulation_steps max_grad_norm label_smoothing_factor
    bf16 fp16 torch_compile torch_empty_cache_steps dataloader_drop_last dataloader_num_workers
    dataloader_persistent_workers dataloader_prefetch_factor
    dataloader_multiprocessing_context fsdp fsdp_config
"""
# These tune what a private step does not have, so every value gives the same, right, result: a
# count of tokens over a batch, DistributedDataParallel's backward pass, a batch that goes to the
# device as the loader made it, or a refused setting.
WITHOUT_AN_OBJECT = """
    average_tokens_across_devices ddp_find_unused_parameters ddp_bucket_cap_mb ddp_static_graph
    ddp_broadcast_buffers length_column_name packing_strategy dataloader_pin_memory
"""
# With a value that is refused. Their other values are honoured.
REFUSED = {
    "accelerator_config": transformers.trainer_pt_utils.AcceleratorConfig(split_batches=True),
    "activation_offloading": True,
    "auto_find_batch_size": True,
    "data_seed": 0,
    "dataloader_in_order": False,
    "debug": ["underflow_overflow"],
    "deepspeed": "settings.json",
    "full_determinism": True,
    "optim": "galore_adamw_layerwise",
    "packing": True,
    "padding_free": True,
    "torch_compile_backend": "eager",
    "torch_compile_mode": "max-autotune",
    "train_sampling_strategy": "group_by_length",
}
REFUSED_FOR_DPO = {"loss_type": ["aot"], "precompute_ref_batch_size": 2}  # See test_trl.py.


def test_each_setting_is_classified():
    configs = transformers.TrainingArguments, trl.SFTConfig, trl.DPOConfig, trl.RewardConfig
    fields = {each.name for config in configs for each in dataclasses.fields(config) if each.init}
    known = f"{AS_IN_THE_TRAINER} {AS_IN_TRL} {BY_THE_PRIVATE_STEP} {WITHOUT_AN_OBJECT}".split()
    assert sorted(fields) == sorted([*known, *REFUSED, *REFUSED_FOR_DPO, "parallelism_config"])


@pytest.mark.parametrize("name", [*REFUSED, "parallelism_config"])
def test_a_refusal_names_the_setting(name, tmp_path):
    trainer = trainer_of(tiny_model(), tmp_path)
    if name == "parallelism_config":
        trainer.get_tp_size = lambda: 2
    else:
        setattr(trainer.args, name, REFUSED[name])
    with pytest.raises(ValueError, match=name):
        trainer.train()


def update_with(settings, folder):
    model, flat = tiny_model(), torch.nn.utils.parameters_to_vector
    trainer_of(model, folder, {"max_steps": 1, **settings}, PrivateTrainer).train()
    return flat(model.parameters()) - flat(tiny_model().parameters())


def test_max_grad_norm_clips_the_noisy_gradient(tmp_path):
    update = update_with({"max_grad_norm": 0.01, "learning_rate": 1.0}, tmp_path)
    assert update.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_label_smoothing_reaches_the_loss(tmp_path):
    smooth, plain = (update_with({"label_smoothing_factor": x}, tmp_path) for x in (0.5, 0.0))
    assert (smooth - plain).norm() > 0.01 * plain.norm()
