"""What the commands of this folder share: their arguments, and their Markdown."""

import argparse
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from .tasks import Task

Tasks = Mapping[str, Callable[[], Task]]


def parse(parser: argparse.ArgumentParser, known: Tasks) -> argparse.Namespace:
    """Adds the choice of tasks and of the device, and prints what the figures will be for."""
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of: {'; '.join(known)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(known):
        parser.error(f"unknown tasks: {', '.join(sorted(unknown))}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    options.tasks = {label: known[label] for label in options.tasks or known}
    warnings.simplefilter("ignore")
    on_gpu = options.device == "cuda"
    where = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {where}")
    return options


def build(tasks: Tasks, device: str, notes: list[str]) -> Iterator[tuple[str, Task]]:
    """Each task in turn. One whose library is not installed gets a note instead."""
    for label, make in tasks.items():
        torch.manual_seed(0)
        try:
            task = make()
        except ModuleNotFoundError as error:
            notes.append(f"- {label} is left out: {error.name} is not installed")
        else:
            yield label, task.on(device)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names: str) -> None:
    print()
    row(names)
    row(["---", *["--:"] * (len(names) - 1)])
