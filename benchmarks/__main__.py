"""Time and weigh clipped sums and stored gradients by every method, and print Markdown."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from . import command, measure
from .clipping import CLIPPED
from .command import Tasks, header, row
from .methods import STORED, Gradients, Method, Step, Suite
from .tasks import TASKS, Task, with_length

_SUITES = {"clipped": CLIPPED, "stored": STORED}
_SWEPT = ("CNN", "LSTM", "Transformer")
_LENGTHS = (128, 512, 2048)


def _best_step(suite: Suite, method: Method, task: Task, expected: Gradients) -> Step:
    """The fastest set-up that agrees with the loop. If there is none, the first one's error."""
    if method.adapt:
        task = method.adapt(task)
        expected = suite.loop.prepare(task)()
    steps, errors = {}, []
    for setup in range(len(method.setups)):
        try:
            step = method.prepare(task, setup)
            # Rounding can flip a ReLU or a maximum, which moves a gradient by more than itself.
            measure.check(step(), expected, 0.2 if task.autocast else 0.02, suite.by_sample)
            steps[str(setup)] = step
        except Exception as error:
            errors.append(error)
    if not steps:
        raise errors[0]
    times = measure.seconds(steps, 3, task.device) if len(steps) > 1 else dict.fromkeys(steps, 0.0)
    return steps[min(times, key=times.__getitem__)]


def _steps(
    suite: Suite, task: Task, names: list[str]
) -> tuple[dict[str, Step], dict[str, Exception]]:
    """The methods that run and agree with the loop, as ours must, and the errors of the others."""
    expected = suite.loop.prepare(task)()
    steps, errors = {suite.base_name: suite.base.prepare(task)}, {}
    for name in names:
        try:
            steps[name] = _best_step(suite, (suite.ours | suite.peers)[name], task, expected)
        except Exception as error:
            if name in suite.ours:
                raise
            errors[name] = error.with_traceback(None)
    return steps, errors


def _compare(
    suite: Suite, tasks: Tasks, names: list[str], rounds: int, device: str, means: bool = True
) -> dict[str, dict[str, dict[str, float]]]:
    """Prints one table. Returns the ratios to the base, by task, measure and method."""
    base, ratios = suite.base_name, {}
    notes: list[str] = []
    header(f"{suite.title}: time, memory / {base}", "Batch", f"{base.capitalize()}: ms, MB", *names)
    for label, task in command.build(tasks, device, notes):
        steps, errors = _steps(suite, task, names)
        times = measure.seconds(steps, rounds, device)
        peaks = {name: measure.peak_bytes(step, device) for name, step in steps.items()}
        time = {name: times[name] / times[base] for name in steps}
        memory = {name: peaks[name] / peaks[base] for name in steps}
        ratios[label] = {"time": time, "memory": memory}
        own = f"{times[base] * 1e3:.1f}, {peaks[base] / 1e6:.1f}"
        row([label, task.size, own, *(_cell(name, time, memory, errors) for name in names)])
        notes += [f"- {label}, {name}: {command.first_line(e)}" for name, e in errors.items()]
    if means and ratios:
        ours = [name for name in names if name in suite.ours]
        time, memory = (
            {name: geometric_mean(each[kind][name] for each in ratios.values()) for name in ours}
            for kind in ("time", "memory")
        )
        row(["Geometric mean", "", "", *(_cell(name, time, memory, {}) for name in ours)])
    print("", *notes, sep="\n")
    return ratios


def _cell(
    name: str, time: Mapping[str, float], memory: Mapping[str, float], errors: Mapping[str, object]
) -> str:
    if name in time:
        return f"{time[name]:.2f}, {memory[name]:.2f}"
    return "absent" if isinstance(errors[name], ModuleNotFoundError) else "fails"


def _sweeps(tasks: Tasks) -> Tasks:
    """From one sample to ten times the usual batch, and to long sequences."""

    def sized(label: str, factor: int) -> Task:
        usual = tasks[label]()
        return replace(usual, size=max(1, usual.size * factor))

    swept = {
        f"{label}, {f'{factor} x the batch' if factor else 'one sample'}": (
            lambda label=label, factor=factor: sized(label, factor)
        )
        for label in _SWEPT
        if label in tasks
        for factor in (0, 3, 10)
    }
    return swept | {
        f"Transformer, {length} tokens": (
            lambda length=length: with_length(tasks["Transformer"](), length)
        )
        for length in _LENGTHS
        if "Transformer" in tasks
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=list(_SUITES), help="one of the two jobs")
    parser.add_argument("--chart", type=Path, help="where to draw the chart of the first job")
    options = command.parse(parser, TASKS)
    rounds, device, path = options.rounds, options.device, options.chart

    measure.reuse_memory()
    for suite in [_SUITES[options.only]] if options.only else _SUITES.values():
        # A GPU has no other path than the portable one.
        ours = [name for name in suite.ours if device == "cpu" or name != "Portable"]
        ratios = _compare(suite, options.tasks, [*ours, *suite.peers], rounds, device)
        if path and ratios:
            from . import chart  # It needs matplotlib.

            chart.draw(suite, ratios, path, device)
            path = None
        if swept := _sweeps(options.tasks):
            peers = [] if suite is STORED else suite.peers
            _compare(suite, swept, [ours[0], *peers], rounds, device, means=False)


if __name__ == "__main__":
    main()
