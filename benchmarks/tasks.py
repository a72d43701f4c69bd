"""The models, each with a batch of random inputs of its usual size."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

CLASSES = 10


class Unavailable(Exception):
    """What a row needs, and this machine lacks."""


def _classes(inputs: Tensor) -> Tensor:
    return torch.randint(CLASSES, (len(inputs),))


@dataclass(frozen=True)
class Task:
    """A model that gives logits, a maker of `n` inputs, and the batch size."""

    model: nn.Module
    draw: Callable[[int], Tensor]
    size: int
    label: Callable[[Tensor], Tensor] = _classes  # A class for each sample, or for each token.
    max_norm: float | dict[str, float] = 1.0
    autocast: torch.dtype | None = None
    tf32: bool = False
    device: str = "cpu"

    def on(self, device: str) -> "Task":
        return replace(self, model=self.model.to(device), device=device)

    def parameters(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def batch(self) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        inputs = self.draw(self.size)
        return inputs.to(self.device), self.label(inputs).to(self.device)

    def cast(self) -> torch.autocast:
        return torch.autocast(self.device, self.autocast, enabled=self.autocast is not None)

    @contextmanager
    def products(self) -> Iterator[None]:
        """Unlike autocast, TF32 has to be allowed during the backward pass too."""
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.tf32 else before)
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    @property
    def tolerance(self) -> float:
        """Rounding can flip a ReLU or a maximum, which moves a gradient by more than itself."""
        narrow = any(p.element_size() < 4 for p in self.model.parameters())
        return 0.2 if narrow or self.autocast or self.tf32 else 0.02

    def loss(self, model: Callable[[Tensor], Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
        with self.cast():
            logits = model(inputs).flatten(0, -2)
            return nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")


def _reals(*shape: int) -> Callable[[int], Tensor]:
    return lambda n: torch.randn(n, *shape)


def _tokens(vocabulary: int, length: int) -> Callable[[int], Tensor]:
    return lambda n: torch.randint(vocabulary, (n, length))


class _TextClassifier(nn.Module):
    """Averages over the positions of whatever `body` makes of the embedded tokens."""

    def __init__(self, vocabulary: int, width: int, body: nn.Module) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.body = body
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.body(self.embed(tokens))
        logits: Tensor = self.head((states[0] if isinstance(states, tuple) else states).mean(1))
        return logits


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        # Opacus and ExpandedWeights need each embedding's input to have the batch dimension.
        positions = torch.arange(tokens.size(1), device=tokens.device).expand(tokens.shape)
        logits: Tensor = self.model(tokens, position_ids=positions).logits
        return logits


def _perceptron(width: int, size: int) -> Task:
    hidden = [nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return Task(nn.Sequential(*hidden, nn.Linear(width, CLASSES)), _reals(width), size)


def _convnet() -> Task:
    stages = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(4, b), nn.SiLU(), nn.MaxPool2d(2))
        for a, b in ((3, 32), (32, 64), (64, 96))
    ]
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(96 * 16, CLASSES))
    return Task(model, _reals(3, 32, 32), 32)


def _text(body: nn.Module) -> Task:
    return Task(_TextClassifier(2000, 128, body), _tokens(2000, 96), 32)


def resized(task: Task, factor: int) -> Task:
    """With a multiple of the usual batch. 0 gives one sample."""
    return replace(task, size=max(1, task.size * factor))


def with_length(task: Task, length: int) -> Task:
    """A text task with a few sequences of this length."""
    return replace(task, draw=_tokens(2000, length), size=8)


def _encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def _resnet() -> Task:
    from torchvision.models import resnet18

    return Task(resnet18(num_classes=CLASSES).eval(), _reals(3, 224, 224), 8)


def _distilbert() -> Task:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    config = DistilBertConfig(dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
    config.num_labels = CLASSES
    model = _Logits(DistilBertForSequenceClassification(config))
    return Task(model, _tokens(config.vocab_size, 128), 4)


class _Decoder(nn.Module):
    """RMS norm, and attention with shared keys and values, once causal and once masked."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.project = nn.RMSNorm(width), nn.Linear(width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project(self.norm(x)).unflatten(-1, (8, -1)).transpose(1, 2)
        q, k, v = heads.split([4, 2, 2], 1)
        attend = nn.functional.scaled_dot_product_attention
        y = attend(q, k, v, is_causal=True, enable_gqa=True)
        visible = (x[..., 0] > 0).index_fill(1, x.new_zeros(1, dtype=torch.long), True)
        return attend(y, q, y, visible[:, None, None]).transpose(1, 2).flatten(2)


def _other_convolutions() -> Task:
    layers = [
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.PReLU(16)),
        *(nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16), nn.Hardswish()),
        *(nn.Conv2d(16, 24, 1, bias=False), nn.InstanceNorm2d(24, affine=True), nn.GELU()),
        *(nn.ConvTranspose2d(24, 8, 2, 2, groups=2), nn.AdaptiveAvgPool2d(4), nn.Flatten(2)),
        *(nn.Conv1d(8, 4, 5), nn.Flatten(), nn.Linear(48, CLASSES)),
    ]
    return Task(nn.Sequential(*layers).eval(), _reals(3, 16, 16), 32)


def _bag() -> Task:
    return Task(nn.Sequential(nn.EmbeddingBag(500, 32), nn.Linear(32, CLASSES)), _tokens(500, 9), 8)


# Layers that the timed models lack. These are only compared with the loop.
UNTIMED: dict[str, Callable[[], Task]] = {
    "Other convolutions": _other_convolutions,
    "Decoder": lambda: _text(_Decoder(128)),
    "Deep LSTM": lambda: _text(
        nn.LSTM(128, 96, 2, batch_first=True, bidirectional=True, proj_size=64)
    ),
    "RNN": lambda: _text(nn.RNN(128, 128, batch_first=True)),
    "Embedding bag": _bag,
}

TASKS: dict[str, Callable[[], Task]] = {
    "Tiny MLP": lambda: _perceptron(64, 64),
    "MLP": lambda: _perceptron(512, 64),
    "CNN": _convnet,
    "CNN, bfloat16": lambda: replace(_convnet(), autocast=torch.bfloat16),
    "LSTM": lambda: _text(nn.LSTM(128, 128, batch_first=True)),
    "GRU": lambda: _text(nn.GRU(128, 128, batch_first=True)),
    "Transformer": lambda: _text(_encoder()),
    "ResNet-18": _resnet,
    "DistilBERT": _distilbert,
}
