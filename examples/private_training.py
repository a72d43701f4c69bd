"""Private training (DP-SGD) of a GRU, which Opacus alone refuses.

batchrules gives the per-sample gradients. Opacus clips them, adds noise and accounts for it.
"""

import argparse
import secrets

import digits
import torch
import torch.nn.functional as F
from opacus.accountants import RDPAccountant
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn
from tqdm import trange

import batchrules

DELTA = 1e-5


class Reader(nn.Module):
    """Reads an image row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(8, 32, batch_first=True)
        self.head = nn.Linear(8 * 32, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.gru(2 * images - 1)[0].flatten(1))


def options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=150, help="expected samples a step, in all")
    parser.add_argument("--noise", type=float, default=2.0, help="the noise multiplier")
    parser.add_argument("--seed", type=int, help="for tests only: known noise hides nothing")
    parser.add_argument("--save", help="write the trained weights to this file")
    return parser.parse_args()


def train(
    arguments: argparse.Namespace,
    optimizer_class: type[DPOptimizer] = DPOptimizer,
    rank: int = 0,
    ranks: int = 1,
    device: str = "cpu",
) -> None:
    (images, labels), test = digits.load()
    torch.manual_seed(0)  # Every rank starts from the same weights.
    model = Reader().to(device)
    seed = secrets.randbits(62) if arguments.seed is None else arguments.seed
    sampling = torch.Generator().manual_seed(seed)

    gradients_of = batchrules.per_sample_grad(
        model, lambda m, x, y: F.cross_entropy(m(x), y), strict=True
    )
    optimizer = optimizer_class(
        torch.optim.SGD(model.parameters(), lr=1.0),
        noise_multiplier=arguments.noise,
        max_grad_norm=1.0,
        expected_batch_size=arguments.batch / ranks,
        generator=torch.Generator(device).manual_seed(seed + 1),
    )
    accountant, rate = RDPAccountant(), arguments.batch / len(images)
    optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(rate))

    mine = torch.arange(len(images)) % ranks == rank
    for _ in trange(arguments.steps, leave=False, disable=True if rank else None):
        # Poisson sampling. The batch may be empty.
        chosen = mine & (torch.rand(len(images), generator=sampling) < rate)
        gradients = gradients_of(images[chosen].to(device), labels[chosen].to(device))
        for name, parameter in model.named_parameters():
            parameter.grad_sample = gradients[name]  # type: ignore[attr-defined]
        optimizer.step()
        optimizer.zero_grad()

    if rank == 0:
        accuracy = digits.accuracy(model(test[0].to(device)).cpu(), test[1])
        epsilon = accountant.get_epsilon(DELTA)
        print(f"accuracy {accuracy:.1%}, epsilon {epsilon:.2f} at delta {DELTA}")
        if arguments.save:
            torch.save(model.state_dict(), arguments.save)


if __name__ == "__main__":
    train(options(__doc__))
