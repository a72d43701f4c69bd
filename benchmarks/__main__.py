"""Time and weigh per-sample gradients by every method, and print the results as Markdown."""

import argparse
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from . import command, measure
from .command import Tasks, header, row
from .methods import METHODS, OURS, Gradients, Step
from .tasks import TASKS, Task

_SWEPT = ("CNN", "LSTM", "Transformer")


def _best_step(name: str, task: Task, expected: Gradients) -> Step:
    """The fastest set-up that agrees with the loop. If there is none, the first one's error."""
    if adapt := METHODS[name].adapt:
        task = adapt(task)
        expected = METHODS["Loop"].prepare(task)()
    steps, errors = {}, []
    for setup in range(len(METHODS[name].setups)):
        try:
            step = METHODS[name].prepare(task, setup)
            # Rounding can flip a ReLU or a maximum, which moves a gradient by more than itself.
            measure.check(step(), expected, 0.2 if task.autocast else 0.02)
            steps[str(setup)] = step
        except Exception as error:
            errors.append(error)
    if not steps:
        raise errors[0]
    times = measure.seconds(steps, 3, task.device) if len(steps) > 1 else dict.fromkeys(steps, 0.0)
    return steps[min(times, key=times.__getitem__)]


def _steps(task: Task, names: Iterable[str]) -> tuple[dict[str, Step], dict[str, Exception]]:
    """The methods that run and agree with the loop, as ours must, and the errors of the others."""
    expected = METHODS["Loop"].prepare(task)()
    steps, errors = {"Floor": METHODS["Floor"].prepare(task)}, {}
    for name in names:
        try:
            steps[name] = _best_step(name, task, expected)
        except Exception as error:
            if name in OURS:
                raise
            errors[name] = error.with_traceback(None)
    return steps, errors


def _cells(
    names: Iterable[str], found: Mapping[str, str], errors: Mapping[str, object]
) -> list[str]:
    absent = {name for name, error in errors.items() if isinstance(error, ModuleNotFoundError)}
    return [found.get(name, "absent" if name in absent else "fails") for name in names]


def _compare(tasks: Tasks, rounds: int, device: str) -> dict[str, dict[str, float]]:
    # A GPU has no other path than the portable one.
    floor, *others = (name for name in METHODS if device == "cpu" or name != "Portable")
    ratios, peaks = {}, {}
    notes: list[str] = []
    header("Time / floor", "Batch", "Floor, ms", *others)
    for label, task in command.build(tasks, device, notes):
        steps, errors = _steps(task, others)
        times = measure.seconds(steps, rounds, device)
        ratios[label] = {name: time / times[floor] for name, time in times.items()}
        shown = {name: f"{ratio:.2f}" for name, ratio in ratios[label].items()}
        row([label, task.size, f"{times[floor] * 1e3:.1f}", *_cells(others, shown, errors)])
        shown = {name: f"{measure.peak_bytes(steps[name], device) / 1e6:.0f}" for name in steps}
        peaks[label] = _cells([floor, *others], shown, errors)
        notes += [f"- {label}, {name}: {command.first_line(e)}" for name, e in errors.items()]
    if ratios:
        ours = [name for name in others if name in OURS]
        means = (geometric_mean(each[name] for each in ratios.values()) for name in ours)
        row(["Geometric mean", "", "", *(f"{mean:.2f}" for mean in means)])

    header("Peak memory, MB", floor, *others)
    for label, cells in peaks.items():
        row([label, *cells])
    print("", *notes, sep="\n")
    return ratios


def _sweep(label: str, rounds: int, device: str) -> None:
    """From one sample to ten times the usual batch. Linear growth keeps the last columns level."""
    usual = TASKS[label]().on(device)
    header(f"{label}, batch", "Time / floor", "ms a sample", "MB a sample")
    for size in (1, *(usual.size * factor for factor in (1, 2, 5, 10))):
        steps, _ = _steps(replace(usual, size=size), ["batchrules"])
        floor, ours = measure.seconds(steps, rounds, device).values()
        memory = measure.peak_bytes(steps["batchrules"], device) / 1e6
        row([size, f"{ours / floor:.2f}", f"{ours * 1e3 / size:.2f}", f"{memory / size:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="where to draw the chart")
    options = command.parse(parser, TASKS)

    measure.reuse_memory()
    ratios = _compare(options.tasks, options.rounds, options.device)
    if options.chart:
        from . import chart  # It needs matplotlib.

        chart.draw(ratios, options.chart, options.device)
    for label in _SWEPT:
        if label in options.tasks:
            _sweep(label, options.rounds, options.device)


if __name__ == "__main__":
    main()
