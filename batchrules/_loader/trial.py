"""Tries a binary on a release of torch that is newer than any we tested. `verdict` starts it."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._loader import library, switch


def _gru(x: Tensor, w: Tensor) -> Tensor:
    weights = [w.repeat(3, 1), w.t().repeat(3, 1)]
    return torch.gru(x[:, None], w[None, :1], weights, False, 1, 0.0, False, False, False)[0]


def _attention(x: Tensor, w: Tensor) -> Tensor:
    heads = (x @ w).view(1, 2, 3, 4)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


# Functions of a sample x [6, 4] and a shared w [4, 4], by an operator whose handler each reaches.
_CASES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    # Rules
    "_softmax": lambda x, w: (x * w[0]).softmax(0),
    "embedding": lambda x, w: F.embedding(x.argmax(1), w),
    "nll_loss_forward": lambda x, w: F.cross_entropy(x * w[0], x.argmin(1)),
    # Decompositions
    "addmm": lambda x, w: torch.addmm(w[0], x, w),
    "convolution": lambda x, w: F.conv1d(x.view(1, 2, 12), w.view(4, 2, 2)),
    # Rewrites
    "layer_norm": lambda x, w: F.layer_norm(x, (4,), w[0], w[1]),
    "gru.input": _gru,
    "scaled_dot_product_attention": _attention,
}


def _compare(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    samples, weight = torch.randn(3, 6, 4), torch.randn(4, 4) / 2
    loss = lambda w, x: function(x, w).sin().sum()
    leaf = weight.clone().requires_grad_()
    expected = torch.stack([torch.autograd.grad(loss(leaf, x), leaf)[0] for x in samples])
    for path in (nullcontext, switch.portable):
        before = library.calls(f"aten::{name}")
        with path(), switch.strict():
            found = torch.vmap(torch.func.grad(loss), (None, 0))(weight, samples)
        if library.calls(f"aten::{name}") == before:
            sys.exit(f"the rule for {name} was not called")
        if found.shape != expected.shape or not torch.allclose(found, expected, 1e-3, 1e-4):
            sys.exit(f"the rule for {name} does not give what a loop gives")


def _compare_draws() -> None:
    drop = lambda x: torch.native_dropout(x, 0.5, True)[0]
    torch.manual_seed(0)
    expected = drop(torch.ones(64)).expand(3, 64)
    torch.manual_seed(0)
    same = torch.vmap(drop, randomness="same")(torch.ones(3, 64))
    different = torch.vmap(drop, randomness="different")(torch.ones(3, 64))
    if not torch.equal(same, expected) or torch.equal(different[0], different[1]):
        sys.exit("the rule for native_dropout does not follow vmap's randomness")


def main(binary: str) -> None:
    """The trial. It ends the process with a message if a rule is wrong."""
    library.load(Path(binary))
    switch.enable()
    torch.manual_seed(0)
    for name, function in _CASES.items():
        _compare(name, function)
    _compare_draws()
