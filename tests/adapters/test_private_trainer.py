"""PrivateTrainer takes the steps of a plain loop over its batches, and accounts for them."""

import copy
import json
import math

import pytest
import torch
from private import QUIET
from private_language import RECORDS, Drawn, expected, tiny_model, trainer_of
from torch.testing import assert_close

transformers = pytest.importorskip("transformers")
from opacus.accountants import RDPAccountant  # noqa: E402

from batchrules.transformers import PrivateTrainer  # noqa: E402

pytestmark = [QUIET, pytest.mark.filterwarnings("ignore:.*pin_memory")]


@pytest.fixture(autouse=True)
def few_orders(monkeypatch):
    """The others are slow at so high a rate of sampling."""
    monkeypatch.setattr(RDPAccountant, "DEFAULT_ALPHAS", [3, 6, 9, 12])


def spent(*history):
    accountant = RDPAccountant()
    accountant.history = list(history)
    return accountant.get_epsilon(1e-5)


def with_lora(model):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, settings)


CASES = {
    "plain": {},
    "accumulation": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
    "empty batches": {"per_device_train_batch_size": 1, "max_steps": 14},
    "evaluation": {"eval_strategy": "steps", "eval_steps": 1},
    "checkpointing": {"activation_checkpointing": True},
    "lora": {"activation_checkpointing": True},
    "workers": {"dataloader_num_workers": 1, "gradient_accumulation_steps": 2},
}


@pytest.mark.parametrize("name", CASES)
def test_the_weights_are_those_of_a_loop(name, tmp_path):
    model = with_lora(tiny_model()) if name == "lora" else tiny_model()
    twin, trainer = copy.deepcopy(model), trainer_of(model, tmp_path, CASES[name])
    trainer.train()
    args = trainer.args
    size = args.per_device_train_batch_size * args.gradient_accumulation_steps
    assert_close(model.state_dict(), expected(twin, trainer.drawn, size))
    assert trainer.privacy_engine.accountant.history == [(0, size / 12, args.max_steps)]
    assert len(trainer.drawn) == args.max_steps and len(set(map(len, trainer.drawn))) > 1
    assert name != "empty batches" or [] in trainer.drawn
    assert all(getattr(each, "summed_grad", None) is None for each in model.parameters())
    assert trainer.modes == {True} and args.max_grad_norm == 1
    assert all(math.isfinite(entry.get("loss", 0)) for entry in trainer.state.log_history)


class InHalf(Drawn, PrivateTrainer):
    """Accelerate has no float16 on a CPU, so this gives it what it has on a GPU."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        self.accelerator.native_amp = True
        self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision, tmp_path):
    model, settings = tiny_model(), {precision: True, "gradient_accumulation_steps": 2}
    twin, dtypes = copy.deepcopy(model), set()
    model.lm_head.register_forward_hook(lambda *call: dtypes.add(call[-1].dtype))
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    trainer = trainer_of(
        model, tmp_path, settings, **{"kind": InHalf} if precision[0] == "f" else {}
    )
    trainer.train()
    expected(twin, trainer.drawn, 8)
    ours, theirs = (
        torch.nn.utils.parameters_to_vector(each.parameters()) for each in (model, twin)
    )
    assert (ours - theirs).norm() < 0.03 * (theirs - before).norm()
    assert dtypes == {torch.bfloat16 if precision == "bf16" else torch.float16}


class Interrupt(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


@pytest.mark.parametrize("noise", [{"noise_multiplier": 0.0}, {"target_epsilon": 3.0}])
def test_a_resumed_run(noise, tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 4, "max_steps": 7, "logging_steps": 1}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    first = trainer_of(tiny_model(), tmp_path, settings, callbacks=[Interrupt()], **noise)
    first.train()
    second = trainer_of(tiny_model(), tmp_path, settings, **noise)
    metrics = second.train(resume_from_checkpoint=True).metrics
    sigma = first.noise_multiplier
    assert second.privacy_engine.accountant.history == [(sigma, 1 / 3, 7)]
    if not sigma:
        drawn = first.drawn + second.drawn
        assert_close(second.model.state_dict(), expected(tiny_model(), drawn, 4))
        assert second.epsilon() == math.inf
        return
    logged = [entry["epsilon"] for entry in second.state.log_history if "loss" in entry]
    assert logged == [spent((sigma, 1 / 3, steps)) for steps in range(1, 8)]
    assert 2.98 < second.epsilon() == metrics["epsilon"] <= 3
    record = json.loads((tmp_path / "checkpoint-7" / "privacy.json").read_text())
    assert record["epsilon"] == second.epsilon()
    with pytest.raises(ValueError, match="leaves no room"):
        second.train()

    longer = trainer_of(tiny_model(), tmp_path, settings | {"max_steps": 9}, **noise)
    longer.train(str(tmp_path / "checkpoint-4"))
    assert 2.98 < longer.epsilon() <= 3 and longer.noise_multiplier > sigma


@pytest.mark.parametrize("content", [None, "", '{"version": 2, "history": []}'])
def test_a_checkpoint_without_its_accountant(content, tmp_path):
    trainer_of(tiny_model(), tmp_path, {"save_strategy": "steps", "max_steps": 1}).train()
    record = tmp_path / "checkpoint-1" / "privacy.json"
    record.unlink() if content is None else record.write_text(content)
    with pytest.raises(ValueError, match="without its accountant"):
        trainer_of(tiny_model(), tmp_path).train(True)


def test_the_trainers_seed_tells_neither_batches_nor_noise(tmp_path):
    settings = {"max_steps": 8, "per_device_train_batch_size": 6}
    options = {"noise_multiplier": 1.0, "generator": None}
    first, second = (trainer_of(tiny_model(), tmp_path, settings, **options) for _ in range(2))
    first.train(), second.train()
    assert first.drawn != second.drawn
    unused = [each.model.model.embed_tokens.weight[-1] for each in (first, second)]
    assert (unused[0] != unused[1]).all()


def test_a_loss_function_counts_one_records_tokens(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        logits = outputs.logits[0, :-1]
        total = torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum")
        return total / num_items_in_batch

    trainer = trainer_of(tiny_model(), tmp_path, compute_loss_func=loss)
    trainer.train()
    assert_close(trainer.model.state_dict(), expected(tiny_model(), trainer.drawn, 4))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(RECORDS)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"train_dataset": Stream()}, "no length"),
        ({}, {"data_collator": transformers.DataCollatorWithFlattening()}, "pads each record"),
        ({"train_sampling_strategy": "group_by_length"}, {}, "Leave it at 'random'"),
        ({"auto_find_batch_size": True}, {}, "gradient_accumulation_steps"),
        ({"optim": "galore_adamw_layerwise"}, {}, "before any noise"),
        ({}, {"noise_multiplier": 1.0, "target_epsilon": 1.0}, "either"),
        ({}, {"delta": 0}, "delta must be"),
        ({}, {"max_norm": -1}, "positive"),
    ],
)
def test_what_would_void_epsilon_is_refused(settings, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer_of(tiny_model(), tmp_path, settings, **options).train()


def test_the_sft_trainer(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")

    class PrivateSFTTrainer(Drawn, PrivateTrainer, trl.SFTTrainer):
        pass

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(20)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
    data = datasets.Dataset.from_list(RECORDS)
    options = {"kind": PrivateSFTTrainer, "config": trl.SFTConfig, "processing_class": tokenizer}
    options |= {"train_dataset": data, "eval_dataset": data, "data_collator": None}

    trainer = trainer_of(tiny_model(), tmp_path, {"bf16": False, "eval_on_start": True}, **options)
    trainer.train()
    assert_close(trainer.model.state_dict(), expected(tiny_model(), trainer.drawn, 4))
    assert "eval_mean_token_accuracy" in trainer.state.log_history[0]
    with pytest.raises(ValueError, match="packing=False"):
        trainer_of(tiny_model(), tmp_path, {"packing": True, "max_length": 8}, **options)
