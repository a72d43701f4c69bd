"""Finds the binary for the installed torch, or builds it into a per-user cache."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batchrules._loader import build
from batchrules._loader.build import BuildError, Torch

_PACKAGE = Path(__file__).resolve().parent.parent
_BINARIES_KEPT = 8
VERDICT = ".verdict"  # The suffix of the file that holds the outcome of a binary's trial.

# A wheel carries the sources in _source, and perhaps a binary in _binary.
PROJECT = _PACKAGE / "_source" if (_PACKAGE / "_source").is_dir() else _PACKAGE.parent
SHIPPED = _PACKAGE / "_binary"


def location() -> Path:
    if chosen := os.environ.get("BATCHRULES_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "batchrules")


def binary(project: Path = PROJECT) -> Path:
    """The path of an intact binary made from these sources for the installed torch."""
    torch = Torch.installed()
    key = build.binary_key(project, torch)
    if shipped := build.find_binary(SHIPPED, key):
        return shipped
    folder = location() / torch.name
    try:
        _make_private(folder)
        if found := build.find_binary(folder, key):
            return found
        with _locked(folder / "lock") as lock:
            return build.find_binary(folder, key) or _compile(project, torch, folder, lock)
    except OSError as error:
        raise BuildError(
            f"batchrules cannot use its cache at {location()}: {error}. "
            "Set BATCHRULES_CACHE_DIR to a folder that you can write to."
        ) from None


def ship(project: Path = PROJECT) -> Path:
    """Puts the binary beside the package, where every user of this installation finds it."""
    built, key = binary(project), build.binary_key(project, Torch.installed())
    try:
        shipped = build.store_binary(built, SHIPPED, key)
        if built != shipped and built.with_suffix(VERDICT).exists():
            shutil.copyfile(built.with_suffix(VERDICT), shipped.with_suffix(VERDICT))
        return shipped
    except OSError as error:
        raise BuildError(
            f"batchrules cannot write to {SHIPPED}: {error}. Run this as the user who installed it."
        ) from None


def _say(message: str) -> None:
    print(f"batchrules: {message}", file=sys.stderr, flush=True)


def _make_private(folder: Path) -> None:
    """Code is loaded from this folder, so no other user may be able to write to it."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.stat()
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise BuildError(
            f"batchrules will not load code from {folder}, as another user can write to it. "
            "Delete it, or set BATCHRULES_CACHE_DIR to a folder of your own."
        )


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    """The kernel frees this lock when its holders die, so it is never left stale."""
    import fcntl

    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("waiting for another process that is compiling the rules")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


def _compile(project: Path, torch: Torch, folder: Path, lock: int) -> Path:
    configure = build.configure_command(project, torch)
    tree = folder / f"tree-{build.digest(configure)}"
    _say(f"compiling the rules for torch {torch.version} into {folder} (once, a few minutes)")
    installed = project.name == "_source"
    if installed:  # Only a checkout is edited, and so gains from what an earlier build left.
        shutil.rmtree(tree, ignore_errors=True)
    while True:
        key = build.binary_key(project, torch)
        built = build.compile_library(torch, configure, tree, held=[lock])
        if key == build.binary_key(project, torch):  # Else a file was edited meanwhile.
            break
    by_age = sorted(folder.glob("*.so"), key=lambda path: path.stat().st_mtime, reverse=True)
    for old in by_age[_BINARIES_KEPT - 1 :]:
        old.unlink()
        old.with_suffix(VERDICT).unlink(missing_ok=True)
    stored = build.store_binary(built, folder, key)
    if installed:
        shutil.rmtree(tree, ignore_errors=True)
    return stored
