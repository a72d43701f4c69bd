"""A tiny language model and twelve records, for the Trainer and for the loop that it must match."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

transformers = pytest.importorskip("transformers")
pytest.importorskip("opacus"), pytest.importorskip("accelerate")
from batchrules.transformers import PrivateTrainer  # noqa: E402

BOUND, RATE = 1.2, 0.1
# The first token tells which record it is. No record has the last token.
RECORDS = [{"input_ids": [i + 1, *range(13, 14 + i % 4)]} for i in range(12)]


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=20, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def padded(records):
    labels = pad_sequence([torch.tensor(each["input_ids"]) for each in records], True, -100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": labels.gt(0).long(),
        "labels": labels,
    }


class Drawn:
    """Notes the records of each step, and the model's mode."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.drawn, self.modes, self._rows = [], set(), []

    def training_step(self, model, inputs, *args):
        self._rows += (inputs["input_ids"][:, 0] - 1).tolist()
        if self.accelerator.sync_gradients:
            self.drawn, self._rows = [*self.drawn, self._rows], []
        return super().training_step(model, inputs, *args)

    def sample_loss(self, model, inputs):
        self.modes.add(model.training)
        return super().sample_loss(model, inputs)


class Noting(Drawn, PrivateTrainer):
    pass


def trainer_of(model, folder, settings=None, kind=Noting, config=None, **options):
    plain = {"optim": "sgd", "learning_rate": RATE, "max_steps": 4, "save_strategy": "no"}
    plain |= {"per_device_train_batch_size": 4, "use_cpu": True, "disable_tqdm": True}
    args = (config or transformers.TrainingArguments)(str(folder), **plain | (settings or {}))
    usual = {"train_dataset": RECORDS, "eval_dataset": RECORDS[:2], "data_collator": padded}
    usual |= {"max_norm": BOUND, "delta": 1e-5, "generator": torch.Generator().manual_seed(1)}
    usual |= {} if "target_epsilon" in options else {"noise_multiplier": 0.0}
    return kind(model, args, **usual | options)


def expected(model, batches, size):
    """DP-SGD without noise, one record at a time, under the Trainer's linear schedule."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    for step, rows in enumerate(batches):
        losses = [model(**padded([RECORDS[row]])).loss for row in rows]
        for gradients in [torch.autograd.grad(loss, parameters) for loss in losses]:
            scale = min(1, BOUND / torch.nn.utils.get_total_norm(gradients))
            for parameter, gradient in zip(parameters, gradients):
                parameter.data -= RATE * (1 - step / len(batches)) * scale * gradient / size
    return model.state_dict()
