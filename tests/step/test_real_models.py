"""per_sample_grad on unmodified models of other libraries, at toy sizes with random weights."""

import pytest
import torch
from language_models import LANGUAGE_MODELS, REAL, language_model, padded_batch
from per_sample import assert_same, check, counted, loop_gradients, output_loss

import batchrules

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def vision(library):
    reason = "torchvision is not installed: it does not import beside the CPU wheel of torch 2.13"
    pytest.importorskip("torchvision", reason=reason)
    return pytest.importorskip(library)


def convnext(models, stochastic_depth=0.0):
    blocks = [models.convnext.CNBlockConfig(4, 8, 2), models.convnext.CNBlockConfig(8, None, 2)]
    return models.ConvNeXt(blocks, stochastic_depth, layer_scale=1.0, num_classes=3)


TORCHVISION = {
    "resnet": lambda m: m.ResNet(m.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3),
    "densenet": lambda m: m.DenseNet(4, (2, 2), 8, num_classes=3, memory_efficient=True),
    "shufflenet": lambda m: m.ShuffleNetV2([1, 1, 1], [4, 8, 8, 16, 16], num_classes=3),
    "convnext": convnext,
    "swin": lambda m: m.SwinTransformer([4, 4], 4, [2], [2], [4, 4], stochastic_depth_prob=0.0),
}


# Only float32 reaches the kernels of convolutions and products.
dtypes = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-3)]
)


@dtypes
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name, training, dtype, tolerance):
    model = TORCHVISION[name](vision("torchvision").models).train(training).to(dtype)
    check(model, output_loss, torch.randn(2, 3, 40, 40).to(dtype), tolerance=tolerance)


def test_stochastic_depth_draws_for_each_sample():
    model = convnext(vision("torchvision").models, stochastic_depth=0.5)
    same = torch.randn(1, 3, 8, 8).expand(32, -1, -1, -1)
    gradients = batchrules.per_sample_grad(model, output_loss, strict=True)(same)
    dropped = gradients["features.3.1.layer_scale"].flatten(1).eq(0).all(1)
    assert 0 < dropped.sum() < 32


@dtypes
@pytest.mark.parametrize(
    ("name", "side", "options"),
    [
        ("test_vit", 48, {"img_size": 48, "depth": 1}),
        # Its last batch norms need 4 x 4 values. Four can be nearly equal, and then rounding the
        # weights once moves even the float64 gradient by 4e-4.
        ("test_efficientnet", 128, {}),
        ("test_nfnet", 48, {}),
    ],
)
def test_timm(name, side, options, dtype, tolerance):
    model = vision("timm").create_model(name, num_classes=3, **options).to(dtype)
    check(model, output_loss, torch.randn(2, 3, side, side).to(dtype), tolerance=tolerance)


def text_loss(model, **batch):
    return model(**batch).loss


def test_a_classifier_that_selects_its_labels():
    model = language_model("DebertaV2ForSequenceClassification").eval()
    check(model, text_loss, **padded_batch() | {"labels": torch.tensor([0, 1, 1])})


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora(checkpointing):
    peft = pytest.importorskip("peft")
    model = language_model("LlamaForCausalLM")
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)).train()
    check(model, text_loss, **padded_batch())


def runs_of_a_later_call(model, loss, batch):
    expected, loss = loop_gradients(model, loss, **batch), counted(loss)
    gradients_of = batchrules.per_sample_grad(model, loss, strict=True)
    assert_same(gradients_of(**batch), expected)
    loss.runs.clear()
    assert_same(gradients_of(**batch), expected)
    return len(loss.runs)


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_padded_batch_runs_once(name):
    assert runs_of_a_later_call(language_model(name).eval(), text_loss, padded_batch()) == 1


def test_a_batch_without_padding_needs_no_mask(monkeypatch):
    masks, attention = [], torch.nn.functional.scaled_dot_product_attention

    def spy(*args, attn_mask, **kwargs):
        masks.append(attn_mask)
        return attention(*args, attn_mask=attn_mask, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    batch = padded_batch() | {"attention_mask": torch.ones_like(REAL)}
    assert runs_of_a_later_call(language_model("LlamaForCausalLM"), text_loss, batch) == 1
    assert masks and all(mask is None for mask in masks)


def test_a_padded_batch_still_splits_at_a_branch_of_its_own():
    """Within each part the masks are alike, as they were not in the whole batch."""

    def loss(model, **batch):
        return text_loss(model, **batch) * (2 if batch["attention_mask"].all() else 1)

    batch = {name: rows[[0, 1, 0, 1]] for name, rows in padded_batch().items()}
    assert runs_of_a_later_call(language_model("LlamaForCausalLM"), loss, batch) == 3


def test_diagnose_finds_no_branch_on_the_mask():
    report = batchrules.diagnose(language_model("BertForMaskedLM"), text_loss, **padded_batch())
    assert report.obstacles == []
    assert report.max_difference < 1e-4 * report.max_gradient
