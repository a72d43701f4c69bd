"""Trains an ensemble in one vmap. Each member has its own weights, batches and dropout."""

import argparse

import digits
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap
from tqdm import trange

import batchrules


def member() -> nn.Module:
    hidden = [nn.Linear(64, 64), nn.LayerNorm(64), nn.PReLU(64), nn.Dropout(0.2)]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=16)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    (images, labels), (test_images, test_labels) = digits.load()
    members = [member() for _ in range(arguments.members)]
    weights, _ = stack_module_state(members)  # Each is [members, *shape].
    template = members[0]

    def predict(weights: dict[str, Tensor], images: Tensor) -> Tensor:
        return functional_call(template, weights, images)

    optimizer = torch.optim.Adam(weights.values(), 3e-3)
    for _ in trange(arguments.steps, leave=False, disable=None):
        rows = torch.randint(len(images), (arguments.members, 32))
        with batchrules.strict():
            logits = vmap(predict, randomness="different")(weights, images[rows])
        optimizer.zero_grad()
        vmap(F.cross_entropy)(logits, labels[rows]).sum().backward()
        optimizer.step()

    template.eval()
    logits = vmap(predict, in_dims=(0, None))(weights, test_images)
    alone = digits.accuracy(logits, test_labels)
    together = digits.accuracy(logits.softmax(-1).mean(0), test_labels)
    print(f"accuracy of the ensemble {together:.1%}, of its average member {alone:.1%}")


if __name__ == "__main__":
    main()
