"""Time and weigh each method, print Markdown, and keep the measurements in a data file."""

import argparse
import gc
import sys
from pathlib import Path

from . import command, markdown, measure, records
from .records import Machine, Row, Rows
from .tables import CPU_ONLY, DEFAULT, TABLES, Table
from .tasks import Unavailable


def _row(table: Table, label: str, options: argparse.Namespace, machine: Machine) -> Row:
    device = options.device
    if device == "cpu":
        names = table.methods if options.full else table.few.get(label, table.methods)
    else:  # A GPU has no other path than the portable one.
        names = [name for name in table.methods if name != "Portable"]
    try:
        contest = table.rows[label](names, device)
        steps = contest.steps
        for step in steps.values() if device != "cpu" else ():
            step()  # The first call chooses algorithms, and allocates the libraries' workspaces.
        memory = {name: float(measure.peak_bytes(step, device)) for name, step in steps.items()}
        time = measure.seconds(steps, options.rounds, device)
        return Row(machine, str(contest.batch), time, memory, contest.errors)
    except ModuleNotFoundError as error:
        message = f"{markdown.NEEDS}{error.name}"
    except Unavailable as error:
        message = f"{markdown.NEEDS}{error}"
    except Exception as error:
        message = command.first_line(error)
    return Row(machine, "", {}, {}, {table.base: message})


def _run(name: str, options: argparse.Namespace, machine: Machine) -> bool:
    """Prints one table as it is measured. Returns whether all of ours that can run here did."""
    table = TABLES[name]
    labels = [label for label in table.rows if label in (options.tasks or table.rows)]
    if not labels:
        return True
    rows: Rows = {}
    print(f"\n{markdown.header(table)}")
    for label in labels:
        rows[label] = _row(table, label, options, machine)
        records.update(options.data, name, label, rows[label])
        print(markdown.line(table, label, rows[label]), flush=True)
        gc.collect()  # Hooks tie the row's models into cycles.
    errors = [
        (label, method, error)
        for label, row in rows.items()
        for method, error in row.errors.items()
        if not error.startswith(markdown.NEEDS)
    ]
    notes = (f"- {label}, {method}: {error}" for label, method, error in errors)
    print(*markdown.summary(table, rows), "", *notes, sep="\n")
    return all(method in table.peers for _, method, _ in errors)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", action="append", choices=list(TABLES), help="this table. It can be repeated")
    add("--full", action="store_true", help="run the slow methods on the large models too")
    add("--rounds", type=int, default=3)
    add("--data", type=Path, help="the data file, in place of the one in benchmarks/")
    known = dict.fromkeys(label for table in TABLES.values() for label in table.rows)
    options = command.parse(parser, known)
    device = options.device
    usable = [name for name in TABLES if device == "cpu" or name not in CPU_ONLY]
    names = options.only or (usable if options.tasks else DEFAULT[device])
    if not set(names) <= set(usable):
        parser.error(f"the tables {' and '.join(CPU_ONLY)} are for the CPU")
    if absent := set(options.tasks).difference(*(TABLES[name].rows for name in names)):
        parser.error(f"not in these tables: {'; '.join(sorted(absent))}")
    options.data = options.data or records.default_path(device)
    options.data.parent.mkdir(parents=True, exist_ok=True)

    machine = records.this_machine(device)
    print(machine)
    measure.reuse_memory()
    passed = [_run(name, options, machine) for name in names]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
