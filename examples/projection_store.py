"""Projected gradients in a .npy file, written and read a piece at a time."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

PIECE = 2**22  # Numbers in memory at once.


@contextmanager
def whole_or_absent(path: Path) -> Iterator[BinaryIO]:
    """The file gets its name only when it is whole."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, shape: tuple[int, int], pieces: Iterable[Tensor]) -> None:
    with whole_or_absent(path) as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        size = sum(file.write(piece.numpy().astype("<f4").tobytes()) for piece in pieces)
        if size != 4 * shape[0] * shape[1]:
            raise SystemExit(f"{path}: the training set changed while it was projected")


def mapped(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise SystemExit(f"{path} is damaged ({error}). Delete it, and run again.") from None


def extremes(path: Path, query: Tensor, k: int) -> dict[int, float]:
    """The k highest and the k lowest products with `query`, by row, from high to low."""
    count, dim = mapped(path).shape
    step = max(PIECE // dim, 1)
    # A new map frees the old pages.
    pieces = (torch.tensor(mapped(path)[start : start + step]) for start in range(0, count, step))
    return ends((piece @ query for piece in pieces), k)


def ends(pieces: Iterable[Tensor], k: int) -> dict[int, float]:
    """The same of scores that arrive a piece at a time."""
    rows, scores, start = torch.arange(0), torch.zeros(0), 0
    for piece in pieces:
        rows = torch.cat([rows, start + torch.arange(len(piece))])
        scores, start = torch.cat([scores, piece]), start + len(piece)
        order = scores.argsort(descending=True, stable=True)
        kept = torch.cat([order[:k], order[k:][-k:]])
        rows, scores = rows[kept], scores[kept]
    return dict(zip(rows.tolist(), scores.tolist()))
