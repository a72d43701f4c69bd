"""The methods of the Trainer that private training changes. The loop stays the Trainer's own."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from batchrules.opacus import PrivacyEngine
from batchrules.transformers import _budget, _report, _trl
from batchrules.transformers._feeding import Feeding
from batchrules.transformers._records import users_of
from batchrules.transformers._refusals import refuse_what_cannot_be_honoured
from batchrules.transformers._steps import Settings, Steps


class PrivateTrainer(Trainer):
    """A `Trainer` whose model is differentially private in each record of `train_dataset`.

    The collator gets one record at a time, and records of one length then run together.
    A step takes one Poisson batch. Its expected size is `per_device_train_batch_size`, which is
    what runs at once, times the accumulation steps and the ranks. The logged loss is not private.
    For a subclass of `Trainer`, name this class first: `class Both(PrivateTrainer, SFTTrainer)`.

    Args:
        max_norm: The bound on each record's gradient, as for `clipped_grad`.
        delta: That of the guarantee. Keep it well below one over the number of records.
        target_epsilon: The noise is chosen to spend this much in this run. Or give
            `noise_multiplier`.
        user_column: A column of integers or strings. Its users are then sampled, clipped and
            accounted, each with all their records, and the batch size counts users.
        normalize: Automatic clipping, as for `clipped_grad`.
        accountant, secure_mode: As for `batchrules.opacus.PrivacyEngine`.
        generator, noise_generator: Of the batches and the noise, for a repeatable experiment.
            Whoever knows their seeds is not bound by epsilon.
    """

    model: Any

    def __init__(
        self,
        *args: Any,
        max_norm: float | Mapping[str, float],
        delta: float,
        target_epsilon: float | None = None,
        noise_multiplier: float | None = None,
        user_column: str | None = None,
        normalize: bool = False,
        accountant: str = "prv",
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
        # That engine has all that the weights have spent, and this one the steps of this run.
        self._run = _budget.engine_of([], self.privacy_engine)
        self._settings = Settings(max_norm, normalize, user_column, generator, noise_generator)
        self._steps: Steps | None = None
        self._feeding: Feeding | None = None
        self._has_noise = False  # Whether this call of train() has chosen it.
        for each in *args, kwargs.get("args"):  # DPO then runs its reference on one pair at a time.
            if each is not None and getattr(each, "precompute_ref_log_probs", False):
                each.precompute_ref_batch_size = each.precompute_ref_batch_size or 1
        super().__init__(*args, **kwargs)
        self._check_settings()
        self._take_over_history()
        # It scales the samples' losses. The Trainer's optimizer gets gradients without a scale.
        self._scaler: GradScaler | None = self.accelerator.scaler
        if self._scaler is not None:
            self.accelerator.scaler = GradScaler(enabled=False)

    def epsilon(self, delta: float | None = None) -> float:
        """What the weights have spent in all, in this run and in those before it."""
        return self.privacy_engine.get_epsilon(self.delta if delta is None else delta)

    def report(self) -> dict[str, Any]:
        """What privacy.json holds: the engine's report, and under "run" this run's part of it."""
        own = self._run.report(self.delta)
        run = {name: own[name] for name in ("epsilon", "steps", "history")}
        return {**self.privacy_engine.report(self.delta), "run": run}

    def sample_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        """The loss of one record, as a batch of its own. By default it is `compute_loss`."""
        count = None
        if self.compute_loss_func is not None:
            _, count = self.get_batch_samples(iter([inputs]), 1, self.args.device)
        if self._has_fused_head:
            model = _trl.PlainHead(model, getattr(self, "use_weighting", False))  # type: ignore[assignment]
        return self.compute_loss(model, inputs, num_items_in_batch=count)  # type: ignore[return-value]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._check_settings()
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint:
            record = _report.of_checkpoint(Path(checkpoint))
            self.privacy_engine.load_state_dict(record)
            self._run.resume(record["run"]["history"])
            if self._scaler and record.get("scaler"):
                self._scaler.load_state_dict(record["scaler"])
        settings = self.args
        before = settings.max_grad_norm, settings.average_tokens_across_devices
        if settings.max_grad_norm == TrainingArguments.max_grad_norm:
            settings.max_grad_norm = 0  # The norm of the noise alone is usually far above it.
        settings.average_tokens_across_devices = False
        self._feeding, self._has_noise = Feeding(self), self.target_epsilon is None
        try:
            with self._feeding.installed():
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            settings.max_grad_norm, settings.average_tokens_across_devices = before
            self._steps, self._feeding, self.is_in_train = None, None, False

    def get_train_dataloader(self) -> DataLoader:
        """Each Poisson batch comes in as many pieces as there are accumulation steps."""
        if self._steps is not None:
            return self._steps.loader
        self._take_over_history()
        steps = Steps(self, super().get_train_dataloader(), self._settings, self._scaler)
        self._steps = steps if self.is_in_train else None
        return steps.loader

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """The last piece of a batch runs all of it. The Trainer adds up what the pieces return."""
        steps, feeding, args = self._steps, self._feeding, self.args
        if steps is None or feeding is None:
            raise ValueError("PrivateTrainer: training_step runs only inside train()")
        records = feeding.collect(inputs, self.accelerator.sync_gradients)
        if records is None:
            return torch.zeros((), device=args.device)
        steps.train_mode()
        if callable(train := getattr(self.optimizer, "train", None)):  # Schedule-free ones have it.
            train()
        if self.target_epsilon is not None and not self._has_noise:
            left = max(self.state.max_steps - self.state.global_step, 1)
            target = self.target_epsilon, self.delta
            self.noise_multiplier = _budget.noise_for(self._run, *target, steps.rate, left)
            self._has_noise = True
        noise: Any = self.noise_multiplier
        loss = steps.take(records, noise, self._loss, self._has_own_loss())
        self._run.accountant.step(noise_multiplier=float(noise), sample_rate=steps.rate)
        self._attach_history()
        feeding.hold(self.model)
        if (
            args.torch_empty_cache_steps
            and not self.state.global_step % args.torch_empty_cache_steps
        ):
            clear_device_cache()
        return loss.to(args.device)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        engine = self.privacy_engine
        if "train_loss" in logs or (
            "loss" in logs and self.state.global_step >= self.state.max_steps
        ):
            logs["epsilon"] = self.epsilon()
        elif "loss" in logs:
            logs["epsilon"] = _budget.estimate(engine.accountant.history, self.delta, engine)
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """The accountant goes first, so that no weights are saved beside an older one."""
        self._take_over_history()
        folder = Path(output_dir or str(self.args.output_dir))
        if self.args.should_save:
            scaler = self._scaler.state_dict() if self._scaler else {}
            # The Trainer pushes a checkpoint's weights from the output folder.
            for each in {folder, *[Path(str(self.args.output_dir))] * self.args.push_to_hub}:
                _report.save(each, self.report(), scaler)
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            _report.complete(folder, self.model, self.privacy_engine.state_dict())
            _report.add_to_card(folder, self.report())

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """It has a section on the guarantee, and none of the logged losses or metrics."""
        logged, self.state.log_history = self.state.log_history, []
        try:
            super().create_model_card(*args, **kwargs)
        finally:
            self.state.log_history = logged
        if self.is_world_process_zero():
            _report.add_to_card(Path(str(self.args.output_dir)), self.report())

    def create_accelerator_and_postprocess(self) -> None:
        """On the CPU, Accelerate passes over `fsdp` and keeps a whole model on each rank."""
        super().create_accelerator_and_postprocess()
        state, options = self.accelerator.state, self.args.fsdp_plugin_args
        if options and state.distributed_type == DistributedType.MULTI_CPU:
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**options)
            if state.mixed_precision != "no":
                state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.is_fsdp_enabled = True

    def _loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        if type(self)._prepare_inputs is not Trainer._prepare_inputs:
            inputs = self._prepare_inputs(inputs)
        return self.sample_loss(model, inputs)

    def _has_own_loss(self) -> bool:
        stock = [PrivateTrainer.sample_loss, Trainer.compute_loss, *_trl.stock_losses()]
        methods = [
            getattr(each, "__func__", each) for each in (self.sample_loss, self.compute_loss)
        ]
        return self.compute_loss_func is not None or any(each not in stock for each in methods)

    def _check_settings(self) -> None:
        settings, data = self._settings, self.train_dataset
        refuse_what_cannot_be_honoured(self, bool(settings.generator and settings.noise_generator))
        self._has_fused_head = _trl.name_of(self) in ("SFTTrainer", "DPOTrainer")
        if data is None:
            return
        column = settings.user_column
        units = len(data) if column is None else len(set(users_of(data, column)))  # type: ignore[arg-type]
        if self.delta * units >= 1:
            warnings.warn(
                f"PrivateTrainer: a delta of {self.delta} would allow publishing one of the "
                f"{units} {'records' if column is None else 'users'} outright. Choose one well "
                f"below 1 / {units}.",
                stacklevel=3,
            )

    def _take_over_history(self) -> None:
        reference = getattr(self, "ref_model", None)  # The gradients depend on its weights too.
        for model in [self.model] if reference is None else [self.model, reference]:
            for state in _report.carried(model):
                self.privacy_engine.load_state_dict(state)
        self._attach_history()

    def _attach_history(self) -> None:
        if self.privacy_engine.accountant.history:
            _report.attach(self.model, self.privacy_engine.state_dict())
