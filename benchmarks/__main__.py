"""Time and weigh per-sample gradients by every method, and print the results as Markdown."""

import argparse
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import torch

from . import chart, measure
from .methods import METHODS, OURS, Step, prepare
from .tasks import TASKS, Task

_SWEPT = ("CNN", "LSTM", "Transformer")


def _row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _header(*names: str) -> None:
    print()
    _row(names)
    _row(["---", *["--:"] * (len(names) - 1)])


def _checked_steps(task: Task, names: Iterable[str], notes: list[str]) -> dict[str, Step]:
    """The methods that run and agree with the loop. Ours must; a peer that does not gets a note."""
    expected = prepare("Loop", task)()
    steps = {"Floor": prepare("Floor", task)}
    for name in names:
        try:
            step = prepare(name, task)
            # Rounding can flip a ReLU or a maximum, which moves a gradient by more than itself.
            measure.check(step(), expected, 0.2 if task.autocast else 0.02)
            steps[name] = step
        except Exception as error:
            if name in OURS:
                raise
            notes.append(f"{name}: {type(error).__name__}: {str(error).splitlines()[0][:100]}")
    return steps


def _compare(tasks: list[str], rounds: int) -> dict[str, dict[str, float]]:
    others = [name for name in METHODS if name != "Floor"]
    ratios, peaks, failures = {}, {}, []
    _header("Time / floor", "Batch", "Floor, ms", *others)
    for label in tasks:
        torch.manual_seed(0)
        task = TASKS[label]()
        notes: list[str] = []
        steps = _checked_steps(task, others, notes)
        times = measure.seconds(steps, rounds)
        row = ratios[label] = {name: time / times["Floor"] for name, time in times.items()}
        cells = (f"{row[name]:.2f}" if name in row else "fails" for name in others)
        _row([label, task.size, f"{times['Floor'] * 1e3:.1f}", *cells])
        peaks[label] = {name: measure.peak_bytes(step) for name, step in steps.items()}
        failures += [f"- {label}, {note}" for note in notes]
    means = (geometric_mean(row[name] for row in ratios.values()) for name in OURS)
    _row(["Geometric mean", "", "", *(f"{mean:.2f}" for mean in means)])

    _header("Peak memory, MB", *METHODS)
    for label, peak in peaks.items():
        _row([label, *(f"{peak[name] / 1e6:.0f}" if name in peak else "fails" for name in METHODS)])
    print("", *failures, sep="\n")
    return ratios


def _sweep(label: str, rounds: int) -> None:
    """From one sample to ten times the usual batch. Linear growth keeps the last columns level."""
    usual = TASKS[label]()
    _header(f"{label}, batch", "Time / floor", "ms a sample", "MB a sample")
    for size in (1, *(usual.size * factor for factor in (1, 2, 5, 10))):
        steps = _checked_steps(replace(usual, size=size), ["batchrules"], [])
        floor, ours = measure.seconds(steps, rounds).values()
        memory = measure.peak_bytes(steps["batchrules"]) / 1e6
        _row([size, f"{ours / floor:.2f}", f"{ours * 1e3 / size:.2f}", f"{memory / size:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of: {'; '.join(TASKS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="where to draw the chart")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"unknown tasks: {', '.join(sorted(unknown))}")
    tasks = options.tasks or list(TASKS)

    warnings.simplefilter("ignore")
    measure.reuse_memory()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {options.rounds} rounds")
    ratios = _compare(tasks, options.rounds)
    if options.chart:
        chart.draw(ratios, options.chart)
    for label in _SWEPT:
        if label in tasks:
            _sweep(label, options.rounds)


if __name__ == "__main__":
    main()
