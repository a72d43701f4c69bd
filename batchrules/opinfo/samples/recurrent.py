"""LSTM, GRU and plain RNN: whole layers and single cells."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from . import S, Sample, Spec, T, Table

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
STEPS, ROWS, FEATURES, HIDDEN = 3, 2, 5, 4


def W(*shape: int) -> Spec:
    """Small enough that the recurrence does not amplify rounding errors."""
    return T(*shape).map(lambda t: t / shape[-1] ** 0.5).param()


def weights(gates: int, features: int, state: int, bias: bool) -> list[Spec]:
    return [W(gates, features), W(gates, state), *([W(gates), W(gates)] if bias else [])]


def layer(
    kind: str,
    sizes: tuple[int, int, int, int] = (STEPS, ROWS, FEATURES, HIDDEN),
    layers: int = 1,
    directions: int = 1,
    bias: bool = True,
    batch_first: bool = False,
    projection: int = 0,
    dropout: float = 0.0,
    train: bool = True,
) -> Sample:
    steps, rows, features, hidden = sizes
    state, parameters = projection or hidden, []
    for width in [features, *[state * directions] * (layers - 1)]:
        projector = [W(projection, hidden)] if projection else []
        parameters += (weights(GATES[kind] * hidden, width, state, bias) + projector) * directions
    x = T(rows, steps, features) if batch_first else T(steps, rows, features)
    h, c = (T(layers * directions, rows, size) for size in (state, hidden))
    hx = [h, c] if kind == "lstm" else h
    return S(x, hx, parameters, bias, layers, dropout, train, directions == 2, batch_first)


def packed(kind: str, sample: Sample) -> Sample:
    """The same layer on two sequences, of three steps and of two."""

    def one_by_one(data: Tensor, _: Tensor, hx: Any, *rest: Any) -> list[Tensor]:
        """Under a transform, PyTorch's operator cannot read its batch sizes."""

        def run(row: int) -> Any:
            state = tree_map(lambda h: h[:, row : row + 1].contiguous(), hx)
            return getattr(torch.ops.aten, kind).input(data[row::2, None], state, *rest, False)

        (long, *first), (short, *second) = run(0), run(1)
        steps = torch.cat([long[0], short[0], long[1], short[1], long[2]])
        return [steps, *(torch.cat(pair, 1) for pair in zip(first, second, strict=True))]

    _, *rest, _ = sample.args
    batch_sizes = torch.tensor([2, 2, 1])  # on the CPU, whatever the device of the data
    sample = S(T(5, FEATURES), *rest).via(lambda op, data, *rest: op(data, batch_sizes, *rest))
    # Fake tensors hide the batch sizes from PyTorch's operator too, but not from the reference.
    return sample.against(one_by_one).unless(check="fake cuda")


def cell(kind: str, bias: bool = True) -> Sample:
    h = T(ROWS, HIDDEN)
    parameters = weights(GATES[kind] * HIDDEN, FEATURES, HIDDEN, bias)
    return S(T(ROWS, FEATURES), [h, h] if kind == "lstm" else h, *parameters)


def onednn_backward(bias: bool, reverse: bool) -> Sample:
    """Batched cotangents of one forward pass, which all samples share."""

    def after_forward(op: Any, *cotangents: Tensor) -> Any:
        x, h, c, *parameters = (each.to(cotangents[0]) for each in given)
        with torch.enable_grad():  # Else there is no workspace.
            *results, workspace = torch.ops.aten.mkldnn_rnn_layer(
                x, *parameters, h, c, reverse, [], 2, HIDDEN, 1, bias, False, False, True
            )
        options: Any = (reverse, 2, HIDDEN, 1, bias, True, False, [], False, workspace)
        grads = op(x, *parameters, h, c, *results, *cotangents, *options)
        return grads if bias else (*grads[:3], *grads[5:])

    gates, state = GATES["lstm"] * HIDDEN, (ROWS, HIDDEN)
    shapes = [(STEPS, ROWS, FEATURES), state, state, (gates, FEATURES), (gates, HIDDEN)]
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(shape, generator=generator) / 2 for shape in shapes]
    given += [torch.randn(gates, generator=generator) * bias for _ in range(2)]
    sample = S(T(STEPS, *state), T(*state), T(*state)).via(after_forward)
    return sample.no_grad().only(dtype="float32", check=["vmap", "ran", "nested", "nan"])


def with_bad_input(sample: Sample, *shape: int) -> Sample:
    # In other dtypes, eager LSTM goes to oneDNN, which checks nothing and overruns its buffers.
    return replace(sample, args=(T(*shape), *sample.args[1:])).rejected().only(dtype="float64")


def layers(kind: str) -> list[Sample]:
    return [
        layer(kind).reaches("Recurrence", "RecurrenceBackward"),
        layer(kind, layers=2, directions=2, bias=False, batch_first=True, dropout=0.5, train=False),
        layer(kind, layers=2, bias=False, dropout=0.5),
        with_bad_input(layer(kind, bias=False), STEPS, ROWS, FEATURES + 1),
        with_bad_input(layer(kind, bias=False), 0, ROWS, FEATURES),
    ]


def cells(kind: str) -> list[Sample]:
    return [
        cell(kind),
        cell(kind, bias=False),
        with_bad_input(cell(kind, bias=False), ROWS, FEATURES + 1),
        with_bad_input(cell(kind, bias=False), ROWS + 1, FEATURES),
    ]


SAMPLES: Table = {
    **{f"{kind}.input": layers(kind) for kind in GATES if kind != "lstm"},
    "lstm.input": [*layers("lstm"), layer("lstm", bias=False, projection=2)],
    **{
        f"{kind}.data": [
            packed(kind, layer(kind)),
            packed(kind, layer(kind, directions=2, bias=False)),
        ]
        for kind in GATES
    },
    "mkldnn_rnn_layer_backward": [onednn_backward(True, False), onednn_backward(False, True)],
    **{f"{kind}_cell": cells(kind) for kind in GATES},
}
