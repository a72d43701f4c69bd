"""Finds the binary for the installed torch, or builds it into a per-user cache."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from batchrules._loader import build, locks
from batchrules._loader.build import Torch
from batchrules._loader.errors import BuildError, say

_PACKAGE = Path(__file__).resolve().parent.parent
_BINARIES_KEPT = 8
VERDICT = ".verdict"  # The suffix of the file that holds the outcome of a binary's trial.

# A wheel carries the sources in _source, and perhaps binaries in _binary.
PROJECT = _PACKAGE / "_source" if (_PACKAGE / "_source").is_dir() else _PACKAGE.parent
SHIPPED = _PACKAGE / "_binary"


def location() -> Path:
    if chosen := os.environ.get("BATCHRULES_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "batchrules")


def binary(project: Path = PROJECT) -> Path:
    """The path of an intact binary made from these sources for the installed torch."""
    torch = Torch.installed()
    return (
        build.find_binary(SHIPPED, build.binary_key(project, torch))
        or build.find_binary(SHIPPED, build.release_key(project, torch))
        or cached(project, torch)
    )


def cached(project: Path, torch: Torch) -> Path:
    """The cache's binary for a build of torch, which is compiled if it is not there."""
    folder, key = location() / torch.name, build.binary_key(project, torch)
    try:
        _make_private(folder)
        if found := build.find_binary(folder, key):
            return found
        with locks.locked(folder / "lock") as lock:
            return build.find_binary(folder, key) or _compile(project, torch, folder, lock)
    except OSError as error:
        raise BuildError(
            f"batchrules cannot use its cache at {location()}: {error}. "
            "Set BATCHRULES_CACHE_DIR to a folder that you can write to."
        ) from None


def ship(project: Path = PROJECT) -> Path:
    """Puts the binary beside the package, where every user of this installation finds it."""
    built, key = binary(project), build.binary_key(project, Torch.installed())
    if built.parent == SHIPPED:
        return built
    try:
        shipped = build.store_binary(built, SHIPPED, key)
        if built.with_suffix(VERDICT).exists():
            shutil.copyfile(built.with_suffix(VERDICT), shipped.with_suffix(VERDICT))
        return shipped
    except OSError as error:
        raise BuildError(
            f"batchrules cannot write to {SHIPPED}: {error}. Run this as the user who installed it."
        ) from None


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


def _prune(folder: Path, key: str) -> None:
    """Other nodes may be pruning too, or about to load a binary of theirs for this key."""
    with suppress(FileNotFoundError):
        others = [path for path in folder.glob("*.so") if key not in path.name]
        others.sort(key=lambda path: path.stat().st_mtime, reverse=True)
        for old in others[_BINARIES_KEPT - 1 :]:
            old.unlink()
            old.with_suffix(VERDICT).unlink(missing_ok=True)


def _compile(project: Path, torch: Torch, folder: Path, lock: int) -> Path:
    configure = build.configure_command(project, torch)
    say(f"compiling the rules for torch {torch.version} into {folder} (once, a few minutes)")
    installed = project.name == "_source"
    with locks.own_tree(folder / f"tree-{build.digest(configure)}") as tree:
        if installed:  # Only a checkout is edited, and so gains from what an earlier build left.
            shutil.rmtree(tree, ignore_errors=True)
        while True:
            key = build.binary_key(project, torch)
            built = build.compile_library(torch, configure, tree, held=[lock])
            if key == build.binary_key(project, torch):  # Else a file was edited meanwhile.
                break
        _prune(folder, key)
        stored = build.store_binary(built, folder, key)
        if installed:
            shutil.rmtree(tree, ignore_errors=True)
    return stored
