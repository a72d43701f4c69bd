"""Common layers, each with one sample's inputs, for tests of what holds for every operator."""

import torch
from torch import nn
from torch.func import functional_call, grad
from torch.utils._pytree import tree_leaves


def floats(*shape):
    return lambda size: torch.randn(size, *shape)


def ids(*shape):
    return lambda size: torch.randint(4, (size, *shape))


ROWS, SIGNAL, IMAGE, VOLUME = (
    floats(2, 4),
    floats(2, 4, 6),
    floats(2, 4, 6, 6),
    floats(1, 4, 4, 4, 4),
)
TOKENS = floats(2, 5, 4)

# name -> (layer factory, input factories)
LAYERS = {
    "Linear": (lambda: nn.Linear(4, 5), ROWS),
    "Linear on tokens": (lambda: nn.Linear(4, 5), TOKENS),
    "Linear on a vector": (lambda: nn.Linear(4, 5), floats(4)),
    "Bilinear": (lambda: nn.Bilinear(4, 4, 5), ROWS, ROWS),
    "Conv1d": (lambda: nn.Conv1d(4, 2, 3), SIGNAL),
    "Conv2d": (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), IMAGE),
    "Conv2d reflect": (lambda: nn.Conv2d(4, 2, 3, padding="same", padding_mode="reflect"), IMAGE),
    "Conv3d": (lambda: nn.Conv3d(4, 2, 2), VOLUME),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 2, 2, stride=2), IMAGE),
    "LayerNorm": (lambda: nn.LayerNorm(4), TOKENS),
    "RMSNorm": (lambda: nn.RMSNorm(4), TOKENS),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(4, track_running_stats=False), IMAGE),
    "BatchNorm1d eval": (lambda: nn.BatchNorm1d(4).eval(), SIGNAL),
    "InstanceNorm2d": (lambda: nn.InstanceNorm2d(4, affine=True), IMAGE),
    "LocalResponseNorm": (lambda: nn.LocalResponseNorm(2), IMAGE),
    "PReLU": (lambda: nn.PReLU(4), SIGNAL),
    **{layer.__name__: (layer, ROWS) for layer in (nn.ReLU, nn.GELU, nn.SiLU, nn.Mish, nn.ELU)},
    **{layer.__name__: (layer, ROWS) for layer in (nn.Tanh, nn.Hardswish, nn.LogSigmoid, nn.GLU)},
    "Softmax": (lambda: nn.Softmax(-1), ROWS),
    "MaxPool1d": (lambda: nn.MaxPool1d(2), SIGNAL),
    "MaxPool2d": (lambda: nn.MaxPool2d(2), IMAGE),
    "MaxPool3d": (lambda: nn.MaxPool3d(2), VOLUME),
    "AvgPool2d": (lambda: nn.AvgPool2d(2), IMAGE),
    "AvgPool3d": (lambda: nn.AvgPool3d(2), VOLUME),
    "AdaptiveAvgPool2d": (lambda: nn.AdaptiveAvgPool2d(2), IMAGE),
    "AdaptiveMaxPool2d": (lambda: nn.AdaptiveMaxPool2d(2), IMAGE),
    "Upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE),
    "PixelShuffle": (lambda: nn.PixelShuffle(2), IMAGE),
    "Unfold": (lambda: nn.Unfold(2), IMAGE),
    "ReplicationPad2d": (lambda: nn.ReplicationPad2d(1), IMAGE),
    "Flatten": (nn.Flatten, IMAGE),
    "Embedding": (lambda: nn.Embedding(4, 5, padding_idx=0), ids(2, 3)),
    "EmbeddingBag": (lambda: nn.EmbeddingBag(4, 5), ids(2, 3)),
    "RNN": (lambda: nn.RNN(4, 5), TOKENS),
    "GRU": (lambda: nn.GRU(4, 5, bidirectional=True), TOKENS),
    "LSTM": (lambda: nn.LSTM(4, 5, num_layers=2), TOKENS),
    "GRUCell": (lambda: nn.GRUCell(4, 5), ROWS),
    "LSTMCell": (lambda: nn.LSTMCell(4, 5), ROWS),
    "MultiheadAttention": (lambda: nn.MultiheadAttention(4, 2), TOKENS, TOKENS, TOKENS),
    "TransformerEncoderLayer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu"), TOKENS),
    "CrossEntropyLoss": (nn.CrossEntropyLoss, ROWS, ids(2)),
    "CrossEntropyLoss on images": (nn.CrossEntropyLoss, IMAGE, ids(2, 6, 6)),
    "MSELoss": (nn.MSELoss, ROWS, ROWS),
    "SmoothL1Loss": (nn.SmoothL1Loss, ROWS, ROWS),
    "BCEWithLogitsLoss": (nn.BCEWithLogitsLoss, ROWS, ROWS),
    "CosineSimilarity": (nn.CosineSimilarity, ROWS, ROWS),
}


def build(name, size):
    """The layer as a function of (parameters, *inputs), its parameters, and `size` samples."""
    torch.manual_seed(0)
    factory, *inputs = LAYERS[name]
    layer = factory()
    parameters = {key: value.detach() for key, value in layer.named_parameters()}

    def forward(parameters, *inputs):
        return functional_call(layer, parameters, inputs)

    return forward, parameters, [make(size) for make in inputs]


def gradient(forward):
    """With respect to the parameters, and to the first input if it is floating."""

    def loss(*args):
        return tree_leaves(forward(*args))[0].float().sin().sum()

    def call(parameters, x, *rest):
        argnums = (0,) * bool(parameters) + (1,) * x.is_floating_point()
        return grad(loss, argnums)(parameters, x, *rest)

    return call
