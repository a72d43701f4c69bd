"""The private fine-tuning of private_language_model.py, through TRL's SFTTrainer.

The unit of privacy is one line of the text file. The number of lines and the training loss that is
printed and logged are not private.
"""

import tempfile

import language_model
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from batchrules.transformers import PrivateTrainer


class PrivateSFTTrainer(PrivateTrainer, SFTTrainer):
    pass


if __name__ == "__main__":
    arguments = language_model.options(__doc__)
    model, tokenizer, records = language_model.load(arguments)
    with tempfile.TemporaryDirectory() as folder:
        settings = language_model.settings(arguments, folder)
        trainer = PrivateSFTTrainer(
            model,
            SFTConfig(**settings, bf16=False, activation_checkpointing=False),
            train_dataset=Dataset.from_list(records),
            processing_class=tokenizer,
            **language_model.guarantee(arguments),
        )
        language_model.fine_tune(trainer, tokenizer, arguments)
