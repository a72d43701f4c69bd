"""What the commands of this folder share: their arguments, and their Markdown."""

import argparse
import warnings
from collections.abc import Collection, Iterable

import torch


def parse(parser: argparse.ArgumentParser, known: Collection[str]) -> argparse.Namespace:
    """Adds the choice of tasks and of the device."""
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of: {'; '.join(known)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(known):
        parser.error(f"unknown tasks: {', '.join(sorted(unknown))}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    warnings.simplefilter("ignore")
    return options


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"


def row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def header(*names: str) -> str:
    return f"{row(names)}\n{row(['---', *['--:'] * (len(names) - 1)])}"
