"""What PrivateTrainer says that a run and the weights have spent, in files and in logs."""

import json

import pytest
import torch
from private import QUIET
from private_language import RECORDS, padded, tiny_model, trainer_of, transformers, with_lora

from batchrules.opacus import PrivacyEngine
from batchrules.transformers import PrivateTrainer, _budget

pytestmark = QUIET
ONE_STEP, SAVING = {"max_steps": 1}, {"save_strategy": "steps", "save_steps": 1}


@pytest.fixture(autouse=True)
def few_orders(monkeypatch):
    """The others are slow at so high a rate of sampling."""
    monkeypatch.setattr("opacus.accountants.RDPAccountant.DEFAULT_ALPHAS", [3, 6, 9, 12])


def trained(model, folder, settings=ONE_STEP, **options):
    trainer = trainer_of(model, folder, settings, **options or {"noise_multiplier": 1.0})
    trainer.train()
    return trainer


def record_in(folder):
    return json.loads((folder / "privacy.json").read_text())


def as_of_0_2_0(folder):
    old = {name: record_in(folder)[name] for name in ("epsilon", "delta", "history", "scaler")}
    (folder / "privacy.json").write_text(json.dumps({"version": 1, **old}), "utf-8-sig")
    config = json.loads((folder / "config.json").read_text())
    del config["differential_privacy"]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "way", ["in memory", "save_model", "save_pretrained", "0.2.0", "adapter", "merged adapter"]
)
def test_weights_that_are_trained_further_keep_their_epsilon(way, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    load, folder = transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "first"
    model = with_lora(load(tmp_path / "base")) if "adapter" in way else tiny_model()
    first = trained(model, folder)
    model.save_pretrained(folder) if way == "save_pretrained" else first.save_model()
    if way == "0.2.0":
        as_of_0_2_0(folder)
    if way == "merged adapter":
        model = model.merge_and_unload().requires_grad_()
    elif way == "adapter":
        peft = pytest.importorskip("peft")
        model = peft.PeftModel.from_pretrained(load(tmp_path / "base"), folder, is_trainable=True)
    elif way != "in memory":
        model = load(folder)
    trained(model, tmp_path / "second", target_epsilon=2.0).save_model()
    record = record_in(tmp_path / "second")
    assert record["history"] == [[1, 1 / 3, 1], *record["run"]["history"]]
    assert 1.98 < record["run"]["epsilon"] <= 2 and record["epsilon"] > first.epsilon()


class Around(torch.nn.Sequential):
    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self[0](input_ids, attention_mask, labels=labels).loss}


def test_a_backbone_keeps_its_epsilon_inside_a_model_of_ones_own(tmp_path):
    trained(backbone := tiny_model(), tmp_path)
    assert trained(Around(backbone), tmp_path).report()["steps"] == 2
    backbone.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert trained(loaded, tmp_path).report()["steps"] == 3


@pytest.mark.parametrize("is_old", [False, True])
def test_a_checkpoint_adds_its_steps_to_those_of_a_longer_run(is_old, tmp_path):
    trained(tiny_model(), tmp_path / "first", ONE_STEP | SAVING)
    if is_old:
        as_of_0_2_0(tmp_path / "first" / "checkpoint-1")
    second = trained(tiny_model(), tmp_path / "second", {"max_steps": 2}, noise_multiplier=3.0)
    second.train(str(tmp_path / "first" / "checkpoint-1"))
    assert second.report()["history"] == [(3, 1 / 3, 2), (1, 1 / 3, 1), (3, 1 / 3, 1)]


def test_the_report_and_the_model_card(tmp_path):
    settings = {"logging_steps": 1, "eval_strategy": "steps", "max_steps": 2}
    trainer = trained(tiny_model(), tmp_path, settings, noise_multiplier=1.5, generator=None)
    trainer.create_model_card()
    trainer.save_model()
    record, card = record_in(tmp_path), (tmp_path / "README.md").read_text()
    terms = {"unit": "record", "sampling": "poisson", "randomness": "system", "steps": 2}
    terms |= {"noise_multiplier": 1.5, "max_norm": 1.2, "epsilon": trainer.epsilon()}
    assert record.items() >= terms.items()
    assert record.keys() == PrivacyEngine().report(1e-5).keys() | {"version", "run", "scaler"}
    assert card.count("## Differential privacy") == 1 and f"| {trainer.epsilon()} |" in card
    assert "loss" not in card.lower() and len(trainer.state.log_history) > 2


def test_prv_is_the_default_and_logs_do_not_wait_for_it(tmp_path, monkeypatch):
    prv, calls = pytest.importorskip("opacus.accountants").PRVAccountant, []
    exact = prv.get_epsilon
    monkeypatch.setattr(prv, "get_epsilon", lambda *args: calls.append(1) or exact(*args))
    settings = {"max_steps": 4, "logging_steps": 1, "per_device_train_batch_size": 1}
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **settings)
    privacy = {"max_norm": 1.0, "delta": 1e-4, "noise_multiplier": 1.25}
    trainer = PrivateTrainer(tiny_model(), args, padded, RECORDS, **privacy)
    trainer.train()
    logged = torch.tensor([entry["epsilon"] for entry in trainer.state.log_history])
    assert trainer.report()["accountant"] == "prv" and len(calls) == 1
    assert (logged[:4].diff() > 0).all() and logged[-1] == trainer.epsilon()


@pytest.mark.parametrize("history", [[(1.0, 0.01, 300)], [(2.0, 0.3, 5), (0.9, 0.05, 20)]])
def test_a_logged_epsilon_is_close_to_the_accountants(history):
    (engine := PrivacyEngine()).resume(history)
    found = _budget.estimate(history, 1e-5, engine)
    assert found == pytest.approx(engine.get_epsilon(1e-5), rel=0.01)
