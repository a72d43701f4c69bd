"""Tries a binary on a release of torch that is newer than any we tested.

Rules cannot be unregistered, and a changed interface may crash. So the trial runs in a process of
its own, before the caller's process loads anything.
"""

import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules import _build, _cache, _library, _switch

_PASSED = "passed"
_PROGRAM = "import sys; from batchrules import _trial; _trial.main(sys.argv[1])"
_INTERRUPTED = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGKILL)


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
    for path in (nullcontext, _switch.portable):
        before = _library.calls(f"aten::{name}")
        with path(), _switch.strict():
            found = torch.vmap(torch.func.grad(loss), (None, 0))(weight, samples)
        if _library.calls(f"aten::{name}") == before:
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
    _library.load(Path(binary))
    _switch.enable()
    torch.manual_seed(0)
    for name, function in _CASES.items():
        _compare(name, function)
    _compare_draws()


def _run(binary: Path) -> str:
    variables = {"BATCHRULES_DISABLE": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-c", _PROGRAM, str(binary)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode in _INTERRUPTED:
        raise _build.BuildError("batchrules was interrupted while it checked its rules.")
    if done.returncode < 0:
        return f"it crashed with {signal.Signals(-done.returncode).name}"
    return _PASSED if done.returncode == 0 else done.stderr.strip().rpartition("\n")[2]


def _verdict(binary: Path) -> tuple[str, Path]:
    """Kept beside the binary or, if that folder is not ours to write, in the cache."""
    name = binary.with_suffix(_cache.VERDICT).name
    places = [binary.parent / name, _cache.location() / _build.Torch.installed().name / name]
    for place in places:
        with suppress(OSError):
            if verdict := place.read_text():
                return verdict, place
    verdict = _run(binary)
    for place in places:
        with suppress(OSError):
            place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            place.write_text(verdict)
            break
    return verdict, place


def require_pass(binary: Path) -> None:
    """Warns that the release is untested, or raises if the binary fails its trial."""
    version = str(torch.__version__)
    verdict, place = _verdict(binary)
    if verdict != _PASSED:
        cause = f"in a trial of its rules, {verdict} (to try again, delete {place})"
        raise _build.unsuited(version, cause)
    warnings.warn(
        f"batchrules is tested up to torch {_build.NEWEST_TORCH}, and this is {version}. A few "
        "rules of each kind gave what a loop gives. To check all: python -m batchrules.opinfo",
        stacklevel=1,
    )
