"""Tramèr and Boneh's private CNN on Fashion-MNIST (arXiv:2011.11660): 86.0% at an epsilon of 3.

The data comes from Debian's package dataset-fashion-mnist. With --opacus, the same script runs on
Opacus's hooks.
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy
import opacus
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import batchrules.opacus

BATCH, NOISE, BOUND, RATE, MOMENTUM, DELTA = 2048, 2.15, 0.1, 4.0, 0.9, 1e-5


def read(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    """Images of shape [1, 28, 28] in [0, 1], and their labels."""

    def numbers(name: str, header: int) -> Tensor:
        try:
            content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        except (OSError, EOFError) as error:
            raise SystemExit(f"{error}. Install dataset-fashion-mnist, or give --data.") from None
        return torch.tensor(numpy.frombuffer(content, numpy.uint8, offset=header))

    return numbers("images-idx3", 16).view(-1, 1, 28, 28) / 255, numbers("labels-idx1", 8).long()


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--opacus", action="store_true", help="use Opacus's own engine")
    arguments = parser.parse_args()
    train, test = (read(arguments.data, part) for part in ("train", "t10k"))
    device = "cuda" if torch.cuda.is_available() else "cpu"

    model = network().to(device)
    engine = (opacus if arguments.opacus else batchrules.opacus).PrivacyEngine()
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), RATE, MOMENTUM),
        data_loader=DataLoader(TensorDataset(*train), BATCH),
        noise_multiplier=NOISE,
        max_grad_norm=BOUND,
    )
    clipped = None if arguments.opacus else optimizer.clipped_grad(model, loss)

    start, cpu_start = time.perf_counter(), time.process_time()
    for epoch in range(1, arguments.epochs + 1):
        model.train()
        for batch in loader:
            images, labels = (each.to(device) for each in batch)
            optimizer.zero_grad()
            if clipped:
                optimizer.accumulate(clipped(images, labels))
            else:
                loss(model, images, labels).backward()
            optimizer.step()
        with torch.no_grad():
            guesses = model.eval()(test[0].to(device)).argmax(1).cpu()
        print(f"epoch {epoch}: accuracy {(guesses == test[1]).float().mean():.1%}", flush=True)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    print(f"epsilon {engine.get_epsilon(DELTA):.2f}, {seconds:.0f} s, {cpu:.0f} s of CPU time")


if __name__ == "__main__":
    main()
