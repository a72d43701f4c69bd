"""scikit-learn's bundled 8x8 digits, for the examples."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor

Split = tuple[Tensor, Tensor]


def load() -> tuple[Split, Split]:
    """1,500 training and 297 test images of shape [8, 8] in [0, 1], each with its labels."""
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(data.images, dtype=torch.float32)[order] / 16
    labels = torch.tensor(data.target)[order]
    return (images[:1500], labels[:1500]), (images[1500:], labels[1500:])


def accuracy(logits: Tensor, labels: Tensor) -> float:
    return (logits.argmax(-1) == labels).float().mean().item()
