"""PrivateTrainer takes the steps of a plain loop over its batches, and accounts for them."""

import copy
import json
import math

import pytest
import torch
from one_more_record import expect_the_bound, watched
from private import QUIET
from private_language import (
    BOUND,
    RECORDS,
    Drawn,
    expected,
    tiny_model,
    tokenizer_of,
    trainer_of,
    with_lora,
)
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


@pytest.mark.parametrize("content", [None, "", '{"version": 3, "history": []}'])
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
        ({}, {"user_column": "author"}, "not every record"),
        ({}, {"user_column": "input_ids"}, "integers or strings"),
        ({}, {"noise_multiplier": 1.0, "target_epsilon": 1.0}, "either"),
        ({}, {"delta": 0}, "delta must be"),
        ({}, {"max_norm": -1}, "positive"),
    ],
)
def test_what_would_void_epsilon_is_refused(settings, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer_of(tiny_model(), tmp_path, settings, **options).train()


def with_labels(records):
    return [{**record, "labels": record["input_ids"]} for record in records]


class Unchanged(Drawn, PrivateTrainer):
    """With the stock loss, so its records are padded to their buckets."""

    sample_loss = PrivateTrainer.sample_loss


@pytest.mark.parametrize("side", ["left", "right", "flattened"])
def test_padding_leaves_each_loss_as_it_is_alone(side, tmp_path):
    pad = transformers.DataCollatorWithFlattening()
    if side != "flattened":
        pad = transformers.DataCollatorForSeq2Seq(tokenizer_of(side))
    model, lengths = tiny_model(), set()
    model.lm_head.register_forward_hook(lambda *call: lengths.add(call[-1].shape[1]))
    options = {"data_collator": pad, "train_dataset": with_labels(RECORDS)}
    trainer = trainer_of(model, tmp_path, None, Unchanged, **options)
    trainer.train()
    assert_close(model.state_dict(), expected(tiny_model(), trainer.drawn, 4))
    assert side == "flattened" or lengths == {8}


class FlatHead(transformers.BertModel):
    """It takes five tokens, and no more."""

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": super().forward(input_ids, attention_mask)[0].view(40)[labels].sum()}


ANSWER = {"start_positions": 0, "end_positions": 1}
BERT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
XLNET = {"d_head": 4, "d_inner": 8, "dropout": 0.0, "summary_last_dropout": 0.0}
EXPERTS = {"num_key_value_heads": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0}


@pytest.mark.parametrize(
    ("kind", "options", "fields", "padding"),
    [
        (FlatHead, BERT, {"labels": 1}, {"padding": "max_length", "max_length": 5}),
        (transformers.BertForQuestionAnswering, BERT, ANSWER, {}),
        (transformers.XLNetForSequenceClassification, XLNET, {"labels": 1}, {}),
        (transformers.MixtralForCausalLM, EXPERTS, {}, None),
    ],
)
def test_a_loss_that_would_feel_padding_gets_none(kind, options, fields, padding, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    model = kind(kind.config_class(**sizes, **options, num_hidden_layers=1, pad_token_id=0))
    records, pad = with_labels(RECORDS[:4]), transformers.default_data_collator
    if padding is not None:
        records = [record | fields for record in RECORDS[:4]]
        pad = transformers.DataCollatorWithPadding(tokenizer_of(), **padding)
    alone = sum(model(**pad([record]))["loss"].item() for record in records) / 4
    options = {"train_dataset": records, "data_collator": pad}
    trainer = trainer_of(model, tmp_path, {"max_steps": 1}, PrivateTrainer, **options)
    assert trainer.train().training_loss == pytest.approx(alone, rel=1e-5)


def test_neftune_follows_a_records_own_length(tmp_path):
    """Its noise is divided by the root of the padded length."""
    model, lengths = tiny_model(), []
    model.model.embed_tokens.register_forward_hook(lambda *call: lengths.append(call[-1].shape[1]))
    settings = {"neftune_noise_alpha": 5, "per_device_train_batch_size": 16, "max_steps": 1}
    records = [*RECORDS, {"input_ids": [5] * 40}]
    trainer_of(model, tmp_path, settings, PrivateTrainer, train_dataset=records).train()
    assert set(lengths) == {8, 40}


@pytest.mark.parametrize("source", ["dropout", "masks"])
def test_the_trainers_seed_tells_neither_dropout_nor_masks(source, tmp_path):
    def gradient(**options):
        model = tiny_model(attention_dropout=0.5 * (source == "dropout"))
        if source == "masks":
            options["data_collator"] = transformers.DataCollatorForLanguageModeling(
                tokenizer_of(), mlm_probability=0.5
            )
        settings = {"per_device_train_batch_size": 12, "max_steps": 1}
        with watched() as seen:
            trainer_of(model, tmp_path, settings, PrivateTrainer, **options).train()
        return seen["sum"]

    assert not torch.equal(gradient(generator=None), gradient(generator=None))
    assert torch.equal(gradient(), gradient())  # These are given a generator.


def own_backward(self, model, inputs, *args):
    self.accelerator.backward(loss := self.compute_loss(model, inputs))
    return loss.detach()


def backward_as_well(self, model, inputs, *args):
    PrivateTrainer.training_step(self, model, inputs, *args)
    return own_backward(self, model, inputs)


def mixed_inputs(self, model, inputs, *args):
    return PrivateTrainer.training_step(self, model, {k: v.flip(0) for k, v in inputs.items()})


def mixed_in_place(self, model, inputs, *args):
    inputs["input_ids"].copy_(inputs["input_ids"].roll(1, 0))
    return PrivateTrainer.training_step(self, model, inputs, *args)


def mixed_beforehand(self, *args):
    pieces, count = PrivateTrainer.get_batch_samples(self, *args)
    pieces[0]["input_ids"] = pieces[0]["input_ids"].roll(1, 0)
    return pieces, count


def twice(self, model, inputs, *args):
    return sum(PrivateTrainer.training_step(self, model, inputs, *args) for _ in range(2))


def own_step(self, model, inputs, *args):
    own_backward(self, model, inputs)
    self.optimizer.step()


@pytest.mark.parametrize(
    "methods",
    [
        *({"training_step": each} for each in (own_backward, backward_as_well, mixed_inputs)),
        *({"training_step": each} for each in (twice, own_step, mixed_in_place)),
        {"get_batch_samples": mixed_beforehand},
        {"get_train_dataloader": transformers.Trainer.get_train_dataloader},
    ],
)
def test_a_subclass_cannot_step_without_the_private_gradient(methods, tmp_path):
    trainer = trainer_of(tiny_model(), tmp_path, None, type("Own", (PrivateTrainer,), methods))
    with pytest.raises(ValueError, match="PrivateTrainer"):
        trainer.train()
    assert_close(trainer.model.state_dict(), tiny_model().state_dict(), rtol=0, atol=0)


def test_a_run_that_stops_within_a_batch_leaves_nothing_on_the_weights(tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = True

    settings = {"gradient_accumulation_steps": 2}
    trainer_of(model := tiny_model(), tmp_path, settings, callbacks=[Stop()]).train()
    for parameter in model.parameters():
        assert parameter.grad is None and not any(map(torch.is_tensor, vars(parameter).values()))


AUTHORS = [{**record, "author": "abacabdeefff"[i]} for i, record in enumerate(RECORDS)]


@pytest.mark.parametrize("kind", [Unchanged, None])  # The second has a loss of its own.
def test_users_give_the_weights_of_a_loop(kind, tmp_path):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options = {"train_dataset": AUTHORS, "user_column": "author"} | ({"kind": kind} if kind else {})
    trainer = trainer_of(tiny_model(), tmp_path, settings, **options)
    trainer.train()
    users = [record["author"] for record in AUTHORS]
    for rows in trainer.drawn:  # A user comes with all their records.
        assert len(rows) == sum(user in {users[row] for row in rows} for user in users)
    assert_close(trainer.model.state_dict(), expected(tiny_model(), trainer.drawn, 4, users))
    report = trainer.report()
    assert (report["unit"], report["history"]) == ("user", [(0, 4 / 6, 4)])


def test_one_more_user_keeps_the_bound(tmp_path):
    def step(records):
        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        options = {"train_dataset": records, "user_column": "author"}
        trainer_of(tiny_model(), tmp_path, settings | {"max_steps": 1}, **options).train()

    more = [{"input_ids": [7] * length, "author": 5} for length in (2, 30, 3, 3, 9)]
    expect_the_bound(step, AUTHORS, more, BOUND)


def test_a_frozen_batch_norm_stays_frozen(tmp_path):
    class Net(torch.nn.Sequential):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    model = Net(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.1))
    records = [{"x": torch.randn(3), "labels": torch.randn(2)} for _ in range(8)]
    options = {"train_dataset": records, "eval_dataset": records, "data_collator": None}
    settings = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "max_steps": 3}
    with pytest.raises(ValueError, match="keep it in eval mode"):
        trainer_of(model, tmp_path, settings, PrivateTrainer, **options).train()
    model[1].eval()
    modes = set()
    note = lambda *_: modes.add(tuple(layer.training for layer in model))
    model.register_forward_hook(lambda *_: note() if torch.is_grad_enabled() else None)
    trainer_of(model, tmp_path, settings, PrivateTrainer, **options).train()
    assert modes == {(True, False, True)}
    assert not model[1].running_mean.any() and (model[1].weight != 1).all()


@pytest.mark.parametrize(("options", "units"), [({}, 12), ({"user_column": "author"}, 6)])
def test_a_delta_that_allows_publishing_a_record_is_pointed_out(options, units, tmp_path):
    with pytest.warns(UserWarning, match=f"well below 1 / {units}"):
        trainer_of(tiny_model(), tmp_path, train_dataset=AUTHORS, delta=1 / units, **options)
