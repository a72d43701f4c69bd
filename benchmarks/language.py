"""Language models: pretrained ones on English text, and Llamas that need no download."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

from .tasks import CLASSES, Task, Unavailable

_PADDING = -100  # Among the inputs too. It is the label that the loss ignores.


class _Padded(nn.Module):
    """Takes tokens that end in padding, and gives logits in float32."""

    def __init__(self, model: nn.Module, **options: object) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, tokens: Tensor) -> Tensor:
        # Opacus needs each embedding's input to have the batch dimension.
        positions = torch.arange(tokens.size(1), device=tokens.device).expand(tokens.shape)
        inputs = {"attention_mask": (tokens != _PADDING).long(), "position_ids": positions}
        logits: Tensor = self.model(tokens.clamp(min=0), **inputs, **self.options).logits
        return logits if torch.is_autocast_enabled(tokens.device.type) else logits.float()


def _passages(stream: Tensor, length: int, count: int) -> Tensor:
    """Consecutive pieces, of which the first is full and the others up to a quarter shorter."""
    tokens = stream[: count * length].view(count, length).clone()
    for i in range(count):
        tokens[i, length - i * length // (4 * count) :] = _PADDING
    return tokens


def _next_tokens(tokens: Tensor) -> Tensor:
    return nn.functional.pad(tokens[:, 1:], (0, 1), value=_PADDING)


def _causal(model: nn.Module, stream: Tensor, size: int, length: int) -> Task:
    draw = partial(_passages, stream, length)
    return Task(_Padded(model, use_cache=False).train(), draw, size, _next_tokens)


def _with_lora(model: Any) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:  # As after some training. At zero, lora_A would have no gradient.
            nn.init.normal_(parameter, std=0.01)
    return adapted


def _pretrained(kind: str, name: str, **options: object) -> tuple[nn.Module, Tensor]:
    """A model without dropout, which could not be checked, and a text in its tokens."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = getattr(transformers, kind).from_pretrained(name, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        raise Unavailable(f"a download of {name}") from error
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    prose = " ".join(f"{topics['execmodel']} {topics['objects']}".split())  # Python's reference.
    return model, torch.tensor(tokenizer(prose)["input_ids"])


def _distilbert() -> Task:
    name = "distilbert/distilbert-base-uncased"
    model, text = _pretrained("AutoModelForSequenceClassification", name, num_labels=CLASSES)
    return Task(_Padded(model).train(), partial(_passages, text, 96), 4)


def _distilgpt2(length: int) -> Task:
    return _causal(*_pretrained("AutoModelForCausalLM", "distilbert/distilgpt2"), 4, length)


def _smollm(dtype: torch.dtype) -> Task:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, text = _pretrained("AutoModelForCausalLM", name, dtype=dtype)
    return _causal(_with_lora(model), text, 4, 64)


PRETRAINED: dict[str, Callable[[], Task]] = {
    "DistilBERT, pretrained": _distilbert,
    "DistilGPT2": partial(_distilgpt2, 128),
    "DistilGPT2, bfloat16": lambda: replace(_distilgpt2(64), autocast=torch.bfloat16),
    "SmolLM2, LoRA": partial(_smollm, torch.float32),
    "SmolLM2, LoRA, bfloat16": partial(_smollm, torch.bfloat16),
}


def _llama(layers: int, width: int, vocabulary: int) -> tuple[Any, Tensor]:
    """With random weights, and random tokens."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": vocabulary}
    config = AutoConfig.for_model(
        "llama", num_hidden_layers=layers, num_attention_heads=max(width // 64, 2), **sizes
    )
    return AutoModelForCausalLM.from_config(config), torch.randint(vocabulary, (2**14,))


def narrow(lora: bool, layers: int = 8) -> Task:
    model, stream = _llama(layers, 32, 32)
    return _causal(_with_lora(model) if lora else model, stream, 4, 6)


def _checkpointed_llama(layers: int) -> tuple[Any, Tensor]:
    model, stream = _llama(layers, 256, 1000)
    model.gradient_checkpointing_enable({"use_reentrant": False})  # Older releases lack its alias.
    return model, stream


def checkpointed_lora(layers: int = 12, size: int = 8) -> Task:
    model, stream = _checkpointed_llama(layers)
    return _causal(_with_lora(model), stream, size, 192)


def checkpointed(by_layer: bool, layers: int = 12, size: int = 12) -> Task:
    model, stream = _checkpointed_llama(layers)
    task = _causal(model, stream, size, 96)
    inner = ["embed_tokens", *(f"layers.{i}" for i in range(layers)), "norm"]
    paths = [*(f"model.model.{path}" for path in inner), "model.lm_head"]
    return replace(task, max_norm=dict.fromkeys(paths, len(paths) ** -0.5)) if by_layer else task


def llamas(layers: int, width: int, vocabulary: int, length: int) -> dict[str, Callable[[], Task]]:
    """One model in each precision in which a GPU trains."""

    def whole() -> Task:
        return _causal(*_llama(layers, width, vocabulary), 8, length)

    def lora() -> Task:
        model, stream = _llama(layers, width, vocabulary)
        return _causal(_with_lora(model.bfloat16()), stream, 8, length)

    return {
        "Llama": whole,
        "Llama, TF32": lambda: replace(whole(), tf32=True),
        "Llama, bfloat16": lambda: replace(whole(), autocast=torch.bfloat16),
        "Llama, LoRA, bfloat16": lora,
    }
