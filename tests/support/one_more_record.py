"""The promise: one more record moves the sum by at most the bound, and changes no other norm.

A seed chooses the model, the collator, the lengths and the precision. Under torchrun, the ranks
share the records.
"""

import functools
import random
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from private import private
from private_language import tokenizer_of, trainer_of, transformers
from torch.utils.data import DataLoader

from batchrules.opacus import PrivateOptimizer
from batchrules.transformers import PrivateTrainer

BOUND = 0.01
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [4.0, 9.0]}
# The first two give wrong positions under left padding. The next two feel right padding.
MODELS = {
    "GPT2LMHeadModel": dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "BertForMaskedLM": NO_DROPOUT,
    "ConvBertForMaskedLM": {**NO_DROPOUT, "embedding_size": 8},
    "Phi3ForCausalLM": {"original_max_position_embeddings": 16, "rope_parameters": LONG_ROPE},
    "LlamaForCausalLM": {},
}
# The engine hands over the user's own batch, so its model has to mask right padding.
MASKING = "GPT2LMHeadModel", "BertForMaskedLM", "LlamaForCausalLM"


def model_of(name, seed):
    torch.manual_seed(seed)
    kind, tokens = getattr(transformers, name), {"pad_token_id": 0, "bos_token_id": 1}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 64, "initializer_range": 0.3}
    return kind(kind.config_class(**sizes, **tokens, eos_token_id=2, **MODELS[name]))


@contextmanager
def watched():
    """Gives the norms of the results that optimizers take, and the sum of their one step."""
    seen, accumulate = {"norms": []}, PrivateOptimizer.accumulate

    def keep(optimizer):
        size = optimizer.expected_batch_size * optimizer.world_size
        seen["sum"] = torch.cat([each.grad.flatten() for each in optimizer.params]).double() * size

    def noting(optimizer, result):
        seen["norms"] += result.norms.tolist()
        optimizer.attach_step_hook(keep)
        accumulate(optimizer, result)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PrivateOptimizer, "accumulate", noting)
        yield seen
    if dist.is_initialized():
        dist.all_gather_object(ranks := [None] * dist.get_world_size(), seen["norms"])
        seen["norms"] = [norm for norms in ranks for norm in norms]


def expect_the_bound(step, records, more, bound, tolerance=1e-4):
    """`step(records)` takes one step on them all. `more` is one unit, and is put in front."""
    with watched() as before:
        step(records)
    with watched() as after:
        step([*more, *records])
    assert 0.5 * bound < (after["sum"] - before["sum"]).norm() <= bound * (1 + tolerance)
    for norm in before["norms"]:
        nearest = min(after["norms"], key=lambda other: abs(other - norm))
        assert nearest == pytest.approx(norm, rel=tolerance)
        after["norms"].remove(nearest)
    assert len(after["norms"]) == 1


def mixing(pad, records):
    """It cuts the records to the shortest, and gives each the next one's labels."""
    length = min(len(record["labels"]) for record in records)
    batch = pad([{name: row[:length] for name, row in record.items()} for record in records])
    return {**batch, "labels": batch["labels"].roll(1, 0)}


def sorting(pad, records):
    return pad(sorted(records, key=lambda record: len(record["labels"])))


def check(way, seed, folder):
    draw, is_trainer = random.Random(seed), way == "trainer"
    names = list(MODELS if is_trainer else MASKING)
    name, side = names[seed % len(names)], draw.choice(["left", "right"]) if is_trainer else "right"
    half = draw.random() < 0.4
    multiple = draw.choice([None, 4])
    if half and not is_trainer:  # In 16 bits, a row's rounding depends on its padded length.
        multiple = 40
    pad = transformers.DataCollatorForSeq2Seq(tokenizer_of(side), pad_to_multiple_of=multiple)
    if seed % 3 == 2:  # The Trainer bears any collator. The engine's loader refuses one that mixes.
        pad = functools.partial(mixing if is_trainer else sorting, pad)
    lengths = [draw.choice([draw.randint(2, 14), 40]), *(draw.randint(2, 14) for _ in range(7))]
    rows = [[draw.randrange(3, 20) for _ in range(length)] for length in lengths]
    extra, *records = [{"input_ids": row, "labels": row} for row in rows]
    chunk = draw.choice([2, 8])

    def by_trainer(records):
        settings = {"max_steps": 1, "bf16": half, "per_device_train_batch_size": chunk}
        settings |= {"gradient_accumulation_steps": 8 // chunk}
        settings |= {"ddp_backend": "gloo"} if dist.is_initialized() else {}
        options = {"train_dataset": records, "data_collator": pad, "max_norm": BOUND}
        trainer_of(model_of(name, seed), folder, settings, PrivateTrainer, **options).train()

    def by_engine(records):
        model, loader = model_of(name, seed), DataLoader(records, 8, collate_fn=pad)
        run = private(model, loader, max_grad_norm=BOUND, loss_reduction="mean")
        loss = lambda model, **inputs: model(**inputs).loss
        clipped = run.optimizer.clipped_grad(model, loss, chunk_size=chunk)
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            run.step(**next(iter(run.loader)), clipped=clipped)

    expect_the_bound(by_trainer if is_trainer else by_engine, records, [extra], BOUND)
