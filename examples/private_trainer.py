"""The private fine-tuning of private_language_model.py, through the Hugging Face Trainer.

The unit of privacy is one line of the text file. The number of lines and the training loss that is
printed and logged are not private.
"""

import tempfile
from typing import Any

from language_model import FineTuning, options
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments


class PrivateTrainer(Trainer):
    def __init__(self, run: FineTuning, folder: str) -> None:
        settings = TrainingArguments(
            folder,
            max_steps=run.steps,
            gradient_accumulation_steps=1,  # Each Poisson batch is a step. --chunk saves memory.
            max_grad_norm=0,  # The samples are clipped, and their sum must not be.
            save_strategy="no",  # The Trainer's checkpoints lack the accountant.
            lr_scheduler_type="constant",
            logging_steps=10,
            report_to="none",
        )
        if settings.world_size > 1:
            raise SystemExit("This runs in one process. For several, see private_distributed.py.")
        super().__init__(run.model, settings, optimizers=(run.optimizer, None))
        self.run = run

    def get_train_dataloader(self) -> DataLoader:
        """The Trainer's own would shuffle into batches of one size, for which epsilon is untrue."""
        return self.run.loader

    def training_step(self, model: nn.Module, inputs: Any, *_: Any, **__: Any) -> Tensor:
        """An empty batch takes its noisy step too. The Trainer leaves its NaN out of the log."""
        return self.run.add(**self._prepare_inputs(inputs)).mean()


if __name__ == "__main__":
    run = FineTuning(options(__doc__))
    if run.steps:  # The Trainer needs at least one.
        with tempfile.TemporaryDirectory() as folder:
            PrivateTrainer(run, folder).train()
    run.finish()
