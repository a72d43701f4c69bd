"""Trains a small network on digits, and finds the ones with the largest gradient norms."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import digits
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

import batchrules

Gradients = dict[str, Tensor]


def network() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8)),
        *(nn.Conv2d(1, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.PReLU(32)),
        *(nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.SiLU()),
        *(nn.AvgPool2d(4), nn.Flatten()),
        *(nn.Linear(128, 64), nn.LayerNorm(64), nn.GELU()),
        nn.Linear(64, 10),
    )


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(50):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()


def with_vmap(model: nn.Module, images: Tensor, labels: Tensor) -> Gradients:
    """Plain torch.func. Importing batchrules is the only change."""

    def loss(parameters: Gradients, image: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, parameters, image[None]), label[None])

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    return vmap(grad(loss), in_dims=(None, 0, 0))(parameters, images, labels)


def with_loop(model: nn.Module, images: Tensor, labels: Tensor) -> Gradients:
    names, parameters = zip(*model.named_parameters())
    losses = (F.cross_entropy(model(x[None]), y[None]) for x, y in zip(images, labels))
    rows = [torch.autograd.grad(loss, parameters) for loss in losses]
    return dict(zip(names, map(torch.stack, zip(*rows))))


def milliseconds(function: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def flat(gradients: Gradients) -> Tensor:
    return torch.cat([gradient.flatten(1) for gradient in gradients.values()], dim=1)


def draw(images: Tensor, labels: Tensor, guesses: Tensor, norms: Tensor, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle("The test digits with the largest gradient norms")
    for axes, i in zip(figure.subplots(2, 6).flat, norms.argsort(descending=True)):
        axes.imshow(images[i].numpy(), cmap="gray_r")
        axes.set_title(f"a {labels[i]}, read as {guesses[i]}\nnorm {norms[i]:.1f}", fontsize=9)
        axes.set(xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--samples", type=int, default=297, help="test digits to differentiate")
    parser.add_argument("--picture", type=Path, default=Path("build/demo.png"))
    arguments = parser.parse_args()

    torch.manual_seed(0)
    training, (images, labels) = digits.load()
    model = network()
    train(model, *training, arguments.epochs)
    print(f"Test accuracy: {digits.accuracy(model(images), labels):.1%}")

    images, labels = images[: arguments.samples], labels[: arguments.samples]
    ours, expected = flat(with_vmap(model, images, labels)), flat(with_loop(model, images, labels))
    difference = ((ours - expected).norm(dim=1).max() / expected.norm(dim=1).max()).item()
    if not difference < 1e-3:
        raise SystemExit(f"The gradients differ from a loop's by {difference:.1e}")
    print(f"{len(ours)} gradients of {ours.shape[1]:,} parameters match a loop to {difference:.0e}")

    with batchrules.disabled():
        loop = milliseconds(lambda: with_loop(model, images, labels))
        stock = milliseconds(lambda: with_vmap(model, images, labels))
    fast = milliseconds(lambda: with_vmap(model, images, labels))
    print(f"  a Python loop       {loop:7.1f} ms")
    print(f"  vmap, PyTorch alone {stock:7.1f} ms")
    print(f"  vmap, batchrules    {fast:7.1f} ms   ({stock / fast:.1f} times PyTorch's speed)")

    draw(images, labels, model(images).argmax(1), ours.norm(dim=1), arguments.picture)
    print(f"Saved {arguments.picture}")


if __name__ == "__main__":
    main()
