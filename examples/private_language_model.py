"""Private fine-tuning (DP-SGD) of a whole language model, tied head included, or of LoRA adapters.

The unit of privacy is one line of the text file: epsilon bounds what the saved model tells of any
one line. A person who wrote several lines, or a secret that stands in several, is protected less.
The number of lines and the printed training loss are not private.
"""

import tempfile

import language_model
import torch
from torch import Tensor
from transformers import TrainingArguments

from batchrules.transformers import PrivateTrainer


def padded(records: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    """No mask is needed, since a token sees only those before it."""
    rows = [torch.tensor(record["input_ids"]) for record in records]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


if __name__ == "__main__":
    arguments = language_model.options(__doc__)
    model, tokenizer, records = language_model.load(arguments)
    with tempfile.TemporaryDirectory() as folder:
        trainer = PrivateTrainer(
            model,
            TrainingArguments(**language_model.settings(arguments, folder)),
            train_dataset=records,
            data_collator=padded,
            processing_class=tokenizer,
            **language_model.guarantee(arguments),
        )
        language_model.fine_tune(trainer, tokenizer, arguments)
