"""A tiny language model and twelve records, for the Trainer and for the loop that it must match."""

import atexit
import collections
import gc

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

transformers = pytest.importorskip("transformers")
pytest.importorskip("opacus"), pytest.importorskip("accelerate")
from batchrules.transformers import PrivateTrainer  # noqa: E402

gc.freeze()  # Each train() collects garbage. Going through these libraries takes most of a test.
atexit.register(gc.unfreeze)
BOUND, RATE = 1.2, 0.1
# The first token tells which record it is. No record has the last token.
RECORDS = [{"input_ids": [i + 1, *range(13, 14 + i % 4)]} for i in range(12)]


def tiny_model(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=20, num_attention_heads=2, **sizes, **options)
    return transformers.LlamaForCausalLM(config)


def with_lora(model):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, settings)


def tokenizer_of(side="right"):
    """A word is the number of its token."""
    tokenizers = pytest.importorskip("tokenizers")
    names = ["<pad>", *map(str, range(1, 18)), "<end>", "<mask>"]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(names, range(20))), "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, padding_side=side, **special
    )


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
    usual |= {"accountant": "rdp"}  # It is the quicker one.
    usual |= {} if "target_epsilon" in options else {"noise_multiplier": 0.0}
    return kind(model, args, **usual | options)


def record_loss(model, row):
    return model(**padded([RECORDS[row]])).loss


def expected(model, batches, size, users=None, loss_of=record_loss, momentum=0.0):
    """DP-SGD without noise, one record at a time, under the Trainer's linear schedule."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    updates = [torch.zeros_like(each) for each in parameters]
    for step, rows in enumerate(batches):
        updates = [momentum * each for each in updates]
        losses = collections.defaultdict(int)
        for row in rows:
            losses[users[row] if users else row] += loss_of(model, row)
        for gradients in [torch.autograd.grad(loss, parameters) for loss in losses.values()]:
            scale = min(1, BOUND / torch.nn.utils.get_total_norm(gradients))
            updates = [each + scale * own / size for each, own in zip(updates, gradients)]
        for parameter, update in zip(parameters, updates):
            parameter.data -= RATE * (1 - step / len(batches)) * update
    return model.state_dict()
