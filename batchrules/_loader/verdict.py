"""Runs the trial of a binary once, in a process of its own, and keeps the verdict.

Rules cannot be unregistered, and a changed interface may crash. So the trial comes before the
caller's process loads anything.
"""

import os
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from batchrules._loader import build, cache

_PASSED = "passed"
_PROGRAM = "import sys; from batchrules._loader import trial; trial.main(sys.argv[1])"
_INTERRUPTED = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGKILL)


def _run(binary: Path) -> str:
    variables = {"BATCHRULES_DISABLE": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-c", _PROGRAM, str(binary)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode in _INTERRUPTED:
        raise build.BuildError("batchrules was interrupted while it checked its rules.")
    if done.returncode < 0:
        return f"it crashed with {signal.Signals(-done.returncode).name}"
    return _PASSED if done.returncode == 0 else done.stderr.strip().rpartition("\n")[2]


def _verdict(binary: Path) -> tuple[str, Path]:
    """Kept beside the binary or, if that folder is not ours to write, in the cache."""
    name = binary.with_suffix(cache.VERDICT).name
    places = [binary.parent / name, cache.location() / build.Torch.installed().name / name]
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
        raise build.unsuited(version, cause)
    warnings.warn(
        f"batchrules is tested up to torch {build.NEWEST_TORCH}, and this is {version}. A few "
        "rules of each kind gave what a loop gives. To check all: python -m batchrules.opinfo",
        stacklevel=1,
    )
