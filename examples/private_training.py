"""Private training (DP-SGD) of a GRU, which Opacus alone refuses. The unit of privacy is an image.

batchrules gives the sum of the clipped gradients. Opacus samples, adds noise and accounts for it.
"""

import argparse

import digits
import privacy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from tqdm import tqdm


class Reader(nn.Module):
    """Reads an image row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(8, 32, batch_first=True)
        self.head = nn.Linear(8 * 32, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.gru(2 * images - 1)[0].flatten(1))


def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels)


def options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    privacy.add_options(parser, steps=200, batch=150, noise=2.0)
    parser.add_argument("--save", help="write the trained weights to this file")
    return parser.parse_args()


def train(arguments: argparse.Namespace, device: str = "cpu", rank: int | None = None) -> None:
    """`rank` is given when there are several processes."""
    data, test = digits.load()
    torch.manual_seed(0)  # For the first weights, which need not be secret.
    model = Reader().to(device)
    wrapped = model if rank is None else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    run = privacy.Run(arguments, wrapped, loss, optimizer, TensorDataset(*data))

    bar = tqdm(run.batches(), total=run.steps, leave=False, disable=True if rank else None)
    for images, labels in bar:
        run.add(images.to(device), labels.to(device))
        run.optimizer.step()

    if not rank:
        accuracy = digits.accuracy(model(test[0].to(device)).cpu(), test[1])
        print(f"accuracy {accuracy:.1%}, {run.spent()}")
        if arguments.save:
            torch.save(model.state_dict(), arguments.save)


if __name__ == "__main__":
    train(options(__doc__))
