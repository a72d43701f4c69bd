"""Private training (DP-SGD) of a GRU, which Opacus alone refuses. The unit of privacy is an image.

The engine samples, adds noise and accounts for it. clipped_grad takes the place of backward().
"""

import argparse
import itertools
from collections.abc import Callable

import digits
import privacy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

from batchrules.opacus import PrivacyEngine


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


def options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--save", help="write the trained weights to this file")
    return privacy.parse(parser, steps=200, batch=150, noise=2.0)


def train(
    arguments: argparse.Namespace,
    device: str = "cpu",
    rank: int = 0,
    distribute: Callable[[nn.Module], nn.Module] = lambda model: model,
) -> None:
    """The last two are given when there are several processes."""
    data, test = digits.load()
    torch.manual_seed(0)  # For the first weights, which need not be secret.
    model = Reader().to(device)
    wrapped = distribute(model)
    sampling, noise = privacy.generators(arguments.seed)
    engine = PrivacyEngine(accountant="rdp")
    _, optimizer, loader = engine.make_private(
        module=wrapped,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        data_loader=DataLoader(TensorDataset(*data), generator=sampling),
        sample_rate=min(arguments.batch / len(data[0]), 1),
        noise_multiplier=arguments.noise,
        max_grad_norm=privacy.MAX_NORM,
        noise_generator=noise,
    )
    clipped = optimizer.clipped_grad(model, loss)

    steps = arguments.steps
    batches = itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)
    for images, labels in tqdm(batches, total=steps, leave=False, disable=True if rank else None):
        optimizer.zero_grad()
        optimizer.accumulate(clipped(images.to(device), labels.to(device)))
        optimizer.step()  # An empty batch too: it adds noise, and counts.

    with torch.no_grad():  # A sharded model needs all ranks for these two.
        accuracy = digits.accuracy(model(test[0].to(device)).cpu(), test[1])
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if not rank:
        print(f"accuracy {accuracy:.1%}, {privacy.spent(engine.get_epsilon(privacy.DELTA), steps)}")
        if arguments.save:
            torch.save(weights, arguments.save)


if __name__ == "__main__":
    train(options(argparse.ArgumentParser(description=__doc__)))
