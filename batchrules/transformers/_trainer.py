"""The methods of the Trainer that private training changes. The loop stays the Trainer's own."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from batchrules.opacus import PrivacyEngine
from batchrules.transformers import _budget
from batchrules.transformers._refusals import has_sft_loss, refuse_what_voids_epsilon
from batchrules.transformers._steps import Settings, Steps


class PrivateTrainer(Trainer):
    """A `Trainer` whose model is differentially private in each record of `train_dataset`.

    A step takes one Poisson batch. Its expected size is `per_device_train_batch_size`, which is
    what runs at once, times the accumulation steps and the ranks. The logged loss is not private.
    For a subclass of `Trainer`, name this class first: `class Both(PrivateTrainer, SFTTrainer)`.

    Args:
        max_norm: The bound on each record's gradient, as for `clipped_grad`.
        delta: That of the guarantee. Keep it well below one over the number of records.
        target_epsilon: The noise is chosen to spend this much in all. Or give `noise_multiplier`.
        normalize: Automatic clipping, as for `clipped_grad`.
        accountant, secure_mode: As for `batchrules.opacus.PrivacyEngine`.
        generator, noise_generator: Of the batches and the noise, for a repeatable experiment.
            Whoever knows their seeds is not bound by epsilon.
    """

    def __init__(
        self,
        *args: Any,
        max_norm: float | Mapping[str, float],
        delta: float,
        target_epsilon: float | None = None,
        noise_multiplier: float | None = None,
        normalize: bool = False,
        accountant: str = "rdp",
        secure_mode: bool = False,
        generator: torch.Generator | None = None,
        noise_generator: torch.Generator | None = None,
        **kwargs: Any,
    ) -> None:
        if (target_epsilon is None) == (noise_multiplier is None):
            raise ValueError("PrivateTrainer: give either target_epsilon or noise_multiplier")
        if target_epsilon is not None and not 0 < target_epsilon < math.inf:
            raise ValueError("PrivateTrainer: target_epsilon must be positive and finite")
        if not 0 < delta < 1:
            raise ValueError(f"PrivateTrainer: delta must be between 0 and 1, not {delta!r}")
        self.delta, self.target_epsilon = delta, target_epsilon
        self.noise_multiplier = noise_multiplier  # With a target, it is set at the first step.
        self.privacy_engine = PrivacyEngine(accountant=accountant, secure_mode=secure_mode)
        self._settings = Settings(max_norm, normalize, generator, noise_generator)
        self._steps: Steps | None = None
        super().__init__(*args, **kwargs)
        refuse_what_voids_epsilon(self)
        # It scales the samples' losses. The Trainer's optimizer gets gradients without a scale.
        self._scaler: GradScaler | None = self.accelerator.scaler
        if self._scaler is not None:
            self.accelerator.scaler = GradScaler(enabled=False)

    def epsilon(self, delta: float | None = None) -> float:
        """What has been spent so far, the steps before a resumed checkpoint included."""
        return self.privacy_engine.get_epsilon(self.delta if delta is None else delta)

    def sample_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        """The loss of one record, as a batch of one. By default it is `compute_loss`."""
        count = None
        if self.compute_loss_func is not None:
            _, count = self.get_batch_samples(iter([inputs]), 1, self.args.device)
        compute: Any = type(self).compute_loss
        if has_sft_loss(self):  # It also gathers metrics over the ranks, which no sample can.
            compute = Trainer.compute_loss
            if getattr(self, "aux_loss_enabled", False):
                inputs = {**inputs, "output_router_logits": True}
        with self.compute_loss_context_manager():
            return compute(self, model, inputs, num_items_in_batch=count)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        refuse_what_voids_epsilon(self)
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint:
            scaler = _budget.load(Path(checkpoint), self.privacy_engine)
            if self._scaler and scaler:
                self._scaler.load_state_dict(scaler)
        settings = self.args
        before = settings.max_grad_norm, settings.average_tokens_across_devices
        if settings.max_grad_norm not in (0, TrainingArguments.max_grad_norm):
            warnings.warn(
                "PrivateTrainer: args.max_grad_norm has no effect. max_norm clips each record, and "
                "the noisy mean is left as it is.",
                stacklevel=2,
            )
        settings.max_grad_norm, settings.average_tokens_across_devices = 0, False
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            settings.max_grad_norm, settings.average_tokens_across_devices = before
            self._steps, self.is_in_train = None, False

    def get_train_dataloader(self) -> DataLoader:
        """Each Poisson batch comes in as many pieces as there are accumulation steps."""
        if self._steps is not None:
            return self._steps.loader
        steps = Steps(self, super().get_train_dataloader(), self._settings, self._scaler)
        self._steps = steps if self.is_in_train else None
        return steps.loader

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        assert self._steps is not None, "training_step runs inside train()"
        model.train()
        if callable(train := getattr(self.optimizer, "train", None)):  # Schedule-free ones have it.
            train()
        if self.target_epsilon is not None and not self._steps.has_begun:
            left = max(self.state.max_steps - self.state.global_step, 1)
            self.noise_multiplier = _budget.noise_for(
                self.privacy_engine, self.target_epsilon, self.delta, self._steps.rate, left
            )
        inputs, is_last = self._prepare_inputs(inputs), self.accelerator.sync_gradients
        loss = self._steps.add(inputs, is_last, self.noise_multiplier)
        return loss.to(self.args.device)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs["epsilon"] = self.epsilon()
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """The accountant goes first, so that no weights are saved beside an older one."""
        if self.args.should_save:
            folder = Path(output_dir or str(self.args.output_dir))
            scaler = self._scaler.state_dict() if self._scaler else {}
            _budget.save(folder, self.privacy_engine, self.delta, scaler)
        super().save_model(output_dir, *args, **kwargs)
