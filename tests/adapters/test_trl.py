"""With TRL's trainers, a step is a loop over records that takes TRL's own loss of each."""

import copy

import pytest
import torch
from compiling import graphs  # noqa: F401
from one_more_record import expect_the_bound
from private import QUIET
from private_language import (
    RECORDS,
    Drawn,
    expected,
    tiny_model,
    tokenizer_of,
    trainer_of,
    transformers,
    with_lora,
)
from torch.testing import assert_close

from batchrules.transformers import PrivateTrainer

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = [QUIET, pytest.mark.filterwarnings("error:clipped_grad")]
PAIRS = [
    {"prompt": f"{i + 1} ", "chosen": "13 14 " * (1 + i % 5), "rejected": "15 " * (1 + i % 3)}
    for i in range(12)
]


def model_for(name, variant):
    options = {"pad_token_id": 0, "initializer_range": 0.3}
    config = tiny_model(**options).config
    if name == "Reward":
        config.num_labels = 1
        return transformers.LlamaForSequenceClassification(config)
    if variant == "experts":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 20}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **options))
    return with_lora(tiny_model(**options)) if variant == "lora" else tiny_model(**options)


def trainer_for(name, folder, settings=None, variant=None, records=None, **options):
    records = records or (RECORDS if name == "SFT" else PAIRS)
    data = datasets.Dataset.from_list(records)
    options |= {"train_dataset": data, "eval_dataset": data, "data_collator": None}
    options |= {"processing_class": tokenizer_of("left"), "config": getattr(trl, f"{name}Config")}
    if name == "DPO" and variant != "lora":
        options.setdefault("ref_model", tiny_model())
    bases = Drawn, PrivateTrainer, getattr(trl, f"{name}Trainer")
    kind = type("Both", bases, {"sample_loss": PrivateTrainer.sample_loss})
    model, settings = model_for(name, variant), {"bf16": False, "max_steps": 2} | (settings or {})
    if name == "DPO":  # Its second argument is the reference.
        return trainer_of(
            model, folder, settings, lambda m, a, **k: kind(m, args=a, **k), **options
        )
    return trainer_of(model, folder, settings, kind, **options)


CASES = [
    ("SFT", {}, None),
    ("SFT", {"loss_type": "dft"}, None),
    ("SFT", {"router_aux_loss_coef": 0.5}, "experts"),
    ("DPO", {}, None),
    ("DPO", {"loss_type": ["ipo", "hinge"], "use_weighting": True, "ld_alpha": 0.5}, "lora"),
    ("DPO", {"precompute_ref_log_probs": True}, None),
    ("Reward", {"center_rewards_coefficient": 0.1}, None),
]


@pytest.mark.parametrize(("name", "settings", "variant"), CASES)
def test_the_weights_are_those_of_a_loop(name, settings, variant, tmp_path):
    trainer = trainer_for(name, tmp_path, settings, variant)
    start = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    found = copy.deepcopy(trainer.model.state_dict())
    trainer.model.load_state_dict(start)

    def loss_of(model, row):
        return trainer.compute_loss(model, trainer.data_collator([trainer.train_dataset[row]]))

    drawn = [list(dict.fromkeys(rows)) for rows in trainer.drawn]  # A pair has two rows.
    assert_close(found, expected(trainer.model, drawn, 4, loss_of=loss_of))
    assert any(not torch.equal(found[key], start[key]) for key in start)
    assert len(trainer.evaluate()) > 6  # TRL's metrics are back.


def test_pairs_are_compiled_with_adapters_and_checkpointing(graphs, tmp_path):  # noqa: F811
    def trained(**settings):
        trainer = trainer_for("DPO", tmp_path, settings, "lora")
        trainer.train()
        return trainer.model.state_dict()

    assert_close(trained(torch_compile=True, eval_strategy="steps", eval_steps=1), trained())
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["DPO", "Reward"])
def test_one_more_pair_keeps_the_bound(name, tmp_path):
    def step(records):
        settings = {"per_device_train_batch_size": 8, "max_steps": 1}
        trainer_for(name, tmp_path, settings, records=records, max_norm=1e-3).train()

    more = {"prompt": "3 " * 20, "chosen": "4 5 " * 9, "rejected": "6"}
    expect_the_bound(step, PAIRS[:6], [more], 1e-3)


def test_what_the_reference_has_spent_counts(tmp_path):
    trainer_of(reference := tiny_model(), tmp_path, {"max_steps": 1}, noise_multiplier=2.0).train()
    trainer = trainer_for("DPO", tmp_path, ref_model=reference)
    assert trainer.privacy_engine.accountant.history == [(2, 1 / 3, 1)]


def test_users_with_several_pairs(tmp_path):
    def step(records):
        settings = {"per_device_train_batch_size": 8, "max_steps": 1}
        options = {"records": records, "max_norm": 1e-3, "user_column": "author"}
        trainer_for("DPO", tmp_path, settings, **options).train()

    records = [{**pair, "author": i // 3} for i, pair in enumerate(PAIRS)]
    expect_the_bound(step, records[3:], records[:3], 1e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DPO", {"loss_type": ["aot"]}),
        ("DPO", {"precompute_ref_batch_size": 2, "precompute_ref_log_probs": True}),
        ("SFT", {"packing": True, "max_length": 8}),
    ],
)
def test_settings_that_join_records_are_refused(name, settings, tmp_path):
    with pytest.raises(ValueError, match=next(iter(settings))):
        trainer_for(name, tmp_path, settings)
